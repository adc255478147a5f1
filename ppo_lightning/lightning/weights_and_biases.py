"""What a `WandbLogger` gets beyond metrics: one run across resumes, videos and the best policy."""

import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_only

from ppo_lightning.algorithm.randomness import seeded_globals
from ppo_lightning.checkpoint.file import read_checkpoint
from ppo_lightning.checkpoint.migrations import SECTION
from ppo_lightning.lightning import private
from ppo_lightning.lightning.saving import RunCheckpoints
from ppo_lightning.lightning.status import Status
from ppo_lightning.rollout.video import record

_VIDEO_STEPS = 500


def stored_run(checkpoint: dict[str, Any]) -> dict[str, Any] | None:
    """The `id`, `project` and `entity` of the W&B run that wrote `checkpoint`."""
    stored = checkpoint[SECTION].get("wandb")
    return stored and {key: stored[key] for key in ("id", "project", "entity")}


class WandbExtras(Callback):
    def __init__(
        self, status: Status, trainer: Trainer, logger: WandbLogger, saver: RunCheckpoints | None
    ) -> None:
        self._status, self._logger, self._saver = status, logger, saver
        self._parts = private.WandbLoggerParts(logger)
        self._films = status.settings.evaluation.video
        self._identity: dict[str, Any] | None = None
        # A run that the user opened with wandb.init is the user's to close.
        self._closes = self._parts.has_run or not getattr(sys.modules.get("wandb"), "run", None)
        private.before_resume(trainer, self._continue_run_of)

    def _continue_run_of(self, path: Any) -> None:
        """Unless the user has named or opened another."""
        stored = stored_run(read_checkpoint(path))
        if stored and self._logger.version is None:
            self._parts.open_next(stored)

    @rank_zero_only
    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        run = self._logger.experiment
        self._identity = {"id": run.id, "project": run.project, "entity": run.entity or None}

    def on_save_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint.setdefault(SECTION, {})["wandb"] = self._identity

    @rank_zero_only
    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        status = self._status
        if not self._films or "eval/mean_reward" not in status.row:
            return
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "evaluation.mp4")
            try:
                source = status.run.evaluation_source(status.settings, in_training=True)
                with seeded_globals(0):
                    record(status.module.policy, source, path, 1, status.state.seed, _VIDEO_STEPS)
            except Exception as error:
                # No video is worth a run.
                self._films = False
                warnings.warn(
                    f"No evaluation videos (evaluation.video=False hides this): {error}",
                    stacklevel=1,
                )
                return
            self._logger.log_video(
                "eval/video", [str(path)], status.state.env_steps, format=["mp4"]
            )

    def teardown(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self._finish(exit_code=0)

    def on_exception(
        self, trainer: Trainer, module: LightningModule, exception: BaseException
    ) -> None:
        self._finish(exit_code=1)

    @rank_zero_only
    def _finish(self, exit_code: int) -> None:
        if self._identity is None:
            return
        run = self._logger.experiment
        best = self._saver and self._saver.best_model_path
        if best and not self._parts.logs_models:
            run.log_artifact(best, name=f"model-{run.id}", type="model", aliases=["best"])
        if self._closes:
            run.finish(exit_code)
            # If the logger is used again, it opens the same run.
            self._parts.forget_run(self._identity)
        self._identity = None
