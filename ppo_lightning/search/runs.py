"""One seed of one config, trained and scored. This runs in a worker."""

import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import wandb
from jsonargparse import Namespace

from ppo_lightning.errors import PPOError
from ppo_lightning.launch.fitting import prepare_fit, trainer_parser
from ppo_lightning.module import returns_of_rule
from ppo_lightning.rollout.evaluation import score_of
from ppo_lightning.search.configs import Config

Rule = Callable[[Any], Any]


def score_run(config: Config, seed: int, folder: Path | None = None) -> float:
    """The final policy's score. A run in `folder` is resumed. Without one, none is kept."""
    if folder is None:
        with tempfile.TemporaryDirectory() as temporary:
            return score_run(config, seed, Path(temporary))
    given = config.changed({"seed": seed}).given()
    options = trainer_parser().parse_args([*given.rest, "--trainer.enable_progress_bar=false"])
    options.update(Namespace(module=config.module, ckpt_path=None, seed_everything=False))
    folder.mkdir(parents=True, exist_ok=True)
    trainer, module = prepare_fit(options, given, folder)
    if trainer.world_size > 1:
        raise PPOError("Each run has one process here. Leave trainer.devices out, and raise jobs.")
    last = folder / "checkpoints" / "last.ckpt"
    try:
        trainer.fit(module, ckpt_path=last if last.exists() else None)
    finally:
        # Otherwise the worker's next run would log into the same one.
        wandb.finish()
    return score_of(module.evaluate())


def score_rule(config: Config, seed: int, rule: Rule) -> float:
    """On the episodes that score the config's run with that seed."""
    return statistics.fmean(returns_of_rule(config.changed({"seed": seed}).build(), rule))
