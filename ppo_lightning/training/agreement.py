"""Decisions that every process must take together."""

from typing import Any

from lightning.pytorch import Callback, Trainer

from ppo_lightning.training.run import Run


class AgreeOnStopping(Callback):
    """A stop or a requeue that one process asks for is everyone's. It follows users' callbacks."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def on_train_epoch_start(self, trainer: Trainer, module: Any) -> None:
        (trainer.should_stop,) = self._run.processes.any(trainer.should_stop)

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        processes, signals = self._run.processes, self._run.signals
        trainer.should_stop, requeue = processes.any(trainer.should_stop, signals.requeue_is_due)
        if requeue:
            signals.requeue()
