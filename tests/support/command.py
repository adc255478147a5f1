"""The command, called in this process."""

import shlex
from pathlib import Path

import yaml

from ppo_lightning.cli import main

SHORT = "--model.preset null --model.total_timesteps 256 --model.n_steps 32 --model.n_epochs 1"
CARTPOLE = f"fit --model.env CartPole-v1 {SHORT}"
RUN = Path("runs/CartPole-v1_1")
LAST = RUN / "checkpoints/last.ckpt"


def run(line):
    main(shlex.split(line))


def settings_of(folder):
    return yaml.safe_load((folder / "config.yaml").read_text())["model"]
