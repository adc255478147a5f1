"""Fit a `Trainer`, even a bare one, to a run that is counted in environment steps."""

import warnings
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, RichProgressBar, TQDMProgressBar
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.plugins import TorchCheckpointIO

from ppo_lightning.errors import PPOError
from ppo_lightning.training import internals
from ppo_lightning.training.agreement import AgreeOnStopping
from ppo_lightning.training.checkpoint_file import AtomicCheckpointIO
from ppo_lightning.training.evaluating import Evaluator
from ppo_lightning.training.progress import BudgetProgressBar
from ppo_lightning.training.run import Run
from ppo_lightning.training.saving import RunCheckpoints
from ppo_lightning.training.weights_and_biases import WandbExtras

_OURS = (Run, Evaluator, AgreeOnStopping, RunCheckpoints, WandbExtras)


def hide_noise() -> None:
    """Warnings about the insides of Lightning and its dependencies, which no user can act on."""
    warnings.filterwarnings("ignore", r".*isinstance\(treespec, LeafSpec\)")
    warnings.filterwarnings("ignore", r"Starting from v1\.9\.0, `tensorboardX` has been removed")


def guard_checkpoints(trainer: Trainer) -> None:
    if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
        trainer.strategy.checkpoint_io = AtomicCheckpointIO()


def attach(trainer: Any, run: Run) -> None:
    if trainer.gradient_clip_val:
        raise PPOError(
            "Set max_grad_norm on PPOModule, in place of the Trainer's gradient_clip_val."
        )
    if trainer.accumulate_grad_batches != 1:
        raise PPOError(
            "Raise batch_size on PPOModule, in place of the Trainer's accumulate_grad_batches."
        )
    evaluation = run.module.settings.evaluation
    if evaluation.target_return is not None and not evaluation.every:
        raise PPOError("evaluation.target_return needs evaluations: set evaluation.every as well.")
    internals.drop_checkpoint_advertisement(trainer)
    if trainer.max_epochs is None:
        trainer.fit_loop.max_epochs = -1
    # An epoch is one step, and each is logged.
    trainer.log_every_n_steps = 1

    savers = [callback for callback in trainer.callbacks if isinstance(callback, ModelCheckpoint)]
    checkpoints = RunCheckpoints(run, savers[0].dirpath) if savers else None
    callbacks: list[Callback] = [run, Evaluator(run)] if evaluation.every else [run]
    for callback in trainer.callbacks:
        if type(callback) in (TQDMProgressBar, RichProgressBar):
            callbacks.append(BudgetProgressBar())
        elif not isinstance(callback, _OURS) and not _is_default_saver(callback):
            callbacks.append(callback)
    callbacks.append(AgreeOnStopping(run))
    if checkpoints:
        callbacks.append(checkpoints)
    for logger in trainer.loggers:
        if isinstance(logger, WandbLogger):
            callbacks.append(extras := WandbExtras(run, logger, checkpoints))
            internals.before_resume(trainer, extras.continue_run_of)
            break
    trainer.callbacks = callbacks


def _is_default_saver(callback: Callback) -> bool:
    """It would save after every rollout, which takes a tenth as long as a fused one."""
    return type(callback) is ModelCheckpoint and _options(callback) == _options(ModelCheckpoint())


def _options(saver: ModelCheckpoint) -> tuple[Any, ...]:
    names = ("dirpath", "filename", "save_last", "save_top_k", "save_weights_only", "state_key")
    return tuple(getattr(saver, name) for name in names)
