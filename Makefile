# Each target installs what it needs into .venv, at the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: train test lint

train: .venv/.core
	$(BIN)/python -m ppo_lightning fit --config configs/cartpole.yaml --model.evaluation.every 100_000

test: .venv/.dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

.venv/.core: setup.cfg constraints.txt | .venv
	$(INSTALL) --editable .
	touch $@

# Most of these files are never imported, and compiling them all would take minutes.
.venv/.dev: setup.cfg constraints.txt | .venv
	$(INSTALL) --no-compile --editable '.[dev]'
	touch $@ .venv/.core

.venv:
	$(PYTHON) -m venv $@

unexport PYTHONDONTWRITEBYTECODE
