"""Callbacks that decide when a run stops."""

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from ppo_lightning.callbacks.signals import StopSignals
from ppo_lightning.run.live import LiveRun


class StopAtBudget(Callback):
    """Stops the fit at `total_timesteps`, in place of Lightning's default of 1,000 epochs."""

    def __init__(self, run: LiveRun, trainer: Trainer) -> None:
        self._run = run
        if trainer.max_epochs is None:
            trainer.fit_loop.max_epochs = -1

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        if self._run.budget_is_spent:
            rank_zero_info(
                f"The budget of {self._run.settings.total_timesteps:,} steps is already spent. "
                "Raise total_timesteps to go on, or use init_from to start afresh from these "
                "weights."
            )
            self._stop(trainer)

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: object) -> None:
        if self._run.budget_is_spent:
            self._stop(trainer)

    def _stop(self, trainer: Trainer) -> None:
        """Stop the Trainer, and warn if that overrules its `min_epochs` or `min_steps`."""
        trainer.should_stop = True
        least = max(trainer.min_epochs or 0, trainer.min_steps or 0)
        if trainer.global_step < least:
            rank_zero_warn(
                f"The budget is spent after {trainer.global_step:,} rollouts, so the run stops "
                f"short of min_epochs or min_steps, {least:,}. Raise total_timesteps."
            )
            trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None


class AgreeOnStopping(Callback):
    """Makes all processes stop, or requeue their SLURM job, when any one of them asks to."""

    def __init__(self, run: LiveRun, signals: StopSignals) -> None:
        self._run, self._signals = run, signals

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        (trainer.should_stop,) = self._run.processes.any(trainer.should_stop)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        trainer.should_stop, requeue = self._run.processes.any(
            trainer.should_stop, self._signals.requeue_is_due
        )
        if requeue:
            self._signals.requeue()
