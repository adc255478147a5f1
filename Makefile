# Each target installs what it needs into .venv, at the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
PYTEST := pytest --numprocesses auto --maxprocesses 4 --dist worksteal
CONTRACTS := tests/envs/test_simulator_contracts.py
FOR_CONTRACTS := --quiet --no-compile torch==2.13.0 hypothesis onnxruntime pytest --editable '.[export]'

.PHONY: train test test-quick test-oldest test-simulators test-gpu lint docs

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

# Each simulator pins packages of its own, and so gets an environment of its own.
test-simulators: .venv-mjlab/.test .venv-maniskill/.test
	MUJOCO_GL=disable .venv-mjlab/bin/pytest $(CONTRACTS) -k real_mjlab
	.venv-maniskill/bin/pytest $(CONTRACTS) -k real_maniskill

test-gpu: .venv/.dev
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'PyTorch finds no GPU'"
	$(INSTALL) rsl-rl-lib
	$(BIN)/pytest tests/update/test_accelerators.py tests/update/test_device_loop.py -k "gpu or cuda"
	$(BIN)/python benchmarks/speed.py gpu-robots gpu-cartpole gpu-pong --rounds 3 --seconds 1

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

# Two of mjlab's requirements serve only its own training, and would replace PyTorch.
.venv-mjlab/.test: setup.cfg | .venv-mjlab
	.venv-mjlab/bin/pip install --quiet --no-compile --no-deps mjlab==1.6.1 rsl-rl-lib==5.4.2
	.venv-mjlab/bin/pip install $(FOR_CONTRACTS) GitPython imageio-ffmpeg mediapy 'mjviser<0.0.17' \
		'mujoco~=3.11.0' 'mujoco-warp~=3.11.0' prettytable tensorboard tensordict trimesh tyro
	MUJOCO_GL=disable .venv-mjlab/bin/python -c "import mjlab.tasks"
	touch $@

.venv-maniskill/.test: setup.cfg | .venv-maniskill
	.venv-maniskill/bin/pip install $(FOR_CONTRACTS) mani-skill==3.0.1
	.venv-maniskill/bin/python -c "import mani_skill.envs"
	touch $@

.venv .venv-oldest .venv-mjlab .venv-maniskill:
	$(PYTHON) -m venv $@

unexport PYTHONDONTWRITEBYTECODE
