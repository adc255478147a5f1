"""Makes the user's `EarlyStopping` and `ModelCheckpoint` work under PPO's manual optimisation."""

import time

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_warn

from ppo_lightning.callbacks import private
from ppo_lightning.callbacks.metrics import intermittent_keys
from ppo_lightning.errors import PPOError
from ppo_lightning.run.live import LiveRun

# The metrics in which higher is better.
_SCORES = (
    *("rollout/ep_rew_mean", "rollout/success_rate", "rollout/against_pool"),
    *("eval/mean_reward", "eval/success_rate", "eval/against_random", "eval/against_pool"),
)


class MonitorSupport(Callback):
    """Lets `EarlyStopping` and `ModelCheckpoint` monitor metrics that only some rollouts log.

    They check such a metric only when it is fresh. So a metric that has not appeared yet is no
    error, `patience` counts evaluations, and a checkpoint is never ranked by the score of earlier
    weights. This callback must come before the checkpoint callbacks.
    """

    def __init__(self, run: LiveRun) -> None:
        self._run = run
        self._waiting: set[ModelCheckpoint] = set()
        self._due_at: dict[ModelCheckpoint, float] = {}

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        """Raise if a callback would take the lowest return or success rate for the best."""
        scores = intermittent_keys(self._run).intersection(_SCORES)
        for one in private.callbacks_of(trainer):
            if not isinstance(one, EarlyStopping | ModelCheckpoint):
                continue
            ranks = isinstance(one, EarlyStopping) or one.save_top_k > 0
            if ranks and one.monitor in scores and one.mode == "min":
                raise PPOError(
                    f'{type(one).__name__} has mode="min", which is its default, so it would take '
                    f'the lowest {one.monitor} for the best. Give it mode="max".'
                )

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._started = time.monotonic()

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: object) -> None:
        stale = (keys := intermittent_keys(self._run)) - self._run.row.keys()
        for callback in private.callbacks_of(trainer):
            if isinstance(callback, EarlyStopping | ModelCheckpoint) and callback.monitor in keys:
                private.check_at_epoch_end(callback, callback.monitor not in stale)
            if isinstance(callback, ModelCheckpoint):
                is_logged = callback.monitor is None or callback.monitor in trainer.callback_metrics
                self._save_if_due(trainer, callback, is_logged and callback.monitor not in stale)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        for key in {saver.monitor for saver in self._waiting} - trainer.callback_metrics.keys():
            rank_zero_warn(f"A ModelCheckpoint has saved nothing: {key} was never logged.")

    def _save_if_due(self, trainer: Trainer, saver: ModelCheckpoint, is_fresh: bool) -> None:
        """Make a `ModelCheckpoint` save once its interval has passed and its metric is fresh.

        By itself, it would ignore `train_time_interval`, and take an old score for a new one.
        """
        every, interval = private.step_triggers(saver)
        if interval is not None:
            now, seconds = time.monotonic(), interval.total_seconds()
            if self._run.processes.broadcast(
                now >= self._due_at.get(saver, self._started + seconds)
            ):
                self._due_at[saver] = now + seconds
                self._waiting.add(saver)
        elif not every:
            return
        elif trainer.global_step % every == 0:
            self._waiting.add(saver)
        if saver in self._waiting and is_fresh:
            self._waiting.remove(saver)
            private.save_now(saver, trainer)
        else:
            private.skip_this_step(saver, trainer)
