# Each target installs what it needs into .venv, at the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
PYTEST := pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: train test test-quick test-oldest lint docs

train: .venv/.core
	$(BIN)/python -m ppo_lightning fit --config configs/cartpole.yaml --model.evaluation.every 100_000

test: .venv/.dev
	$(BIN)/$(PYTEST)

# The mathematics, the graph, the networks, the update and the settings.
test-quick: .venv/.quick
	$(BIN)/$(PYTEST) tests/algorithm tests/fused/graph tests/fused/kernels tests/policy tests/settings \
		tests/fused/test_agreement.py tests/update/test_updates.py tests/test_module.py

test-oldest: .venv-oldest/.test
	.venv-oldest/bin/$(PYTEST)

docs: .venv/.dev
	$(BIN)/mkdocs build --strict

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
	touch $@ .venv/.core .venv/.quick

.venv/.quick: setup.cfg constraints.txt | .venv
	$(INSTALL) --no-compile --editable '.[test-quick]'
	touch $@ .venv/.core

.venv-oldest/.test: setup.cfg constraints-oldest.txt | .venv-oldest
	.venv-oldest/bin/pip install --quiet --no-compile -c constraints-oldest.txt --editable '.[test]'
	touch $@

.venv .venv-oldest:
	$(PYTHON) -m venv $@

unexport PYTHONDONTWRITEBYTECODE
