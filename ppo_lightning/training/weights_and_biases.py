"""What a `WandbLogger` gets beyond metrics: one run across resumes, videos and the best policy."""

import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.seed import isolate_rng

from ppo_lightning.training.checkpoint_file import SECTION, read_checkpoint
from ppo_lightning.training.run import Run
from ppo_lightning.training.saving import RunCheckpoints
from ppo_lightning.training.video import record

_VIDEO_STEPS = 500


def stored_run(checkpoint: dict[str, Any]) -> dict[str, Any] | None:
    """The `id`, `project` and `entity` of the W&B run that wrote `checkpoint`."""
    stored = checkpoint[SECTION].get("wandb")
    return stored and {key: stored[key] for key in ("id", "project", "entity")}


class WandbExtras(Callback):
    def __init__(self, run: Run, logger: WandbLogger, checkpoints: RunCheckpoints | None) -> None:
        self._run, self._logger, self._checkpoints = run, logger, checkpoints
        self._films = run.module.settings.evaluation.video
        self._identity: dict[str, Any] | None = None
        # A run that the user opened with wandb.init is the user's to close.
        self._closes = logger._experiment is not None or not getattr(
            sys.modules.get("wandb"), "run", None
        )

    def continue_run_of(self, path: Any) -> None:
        """Unless the user has named or opened another."""
        stored = stored_run(read_checkpoint(path))
        if stored and self._logger.version is None:
            self._logger._wandb_init |= {**stored, "resume": "allow"}

    @rank_zero_only
    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        run = self._logger.experiment
        self._identity = {"id": run.id, "project": run.project, "entity": run.entity or None}

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint.setdefault(SECTION, {})["wandb"] = self._identity

    @rank_zero_only
    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        if not self._films or "eval/mean_reward" not in self._run.metrics:
            return
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "evaluation.mp4")
            try:
                with isolate_rng():
                    record(
                        module.policy,
                        module._evaluation_source(),
                        path,
                        1,
                        module._state.seed,
                        _VIDEO_STEPS,
                    )
            except Exception as error:
                # No video is worth a run.
                self._films = False
                warnings.warn(
                    f"No evaluation videos (evaluation.video=False hides this): {error}",
                    stacklevel=1,
                )
                return
            self._logger.log_video("eval/video", [str(path)], module.env_steps, format=["mp4"])

    def teardown(self, trainer: Trainer, module: Any, stage: str) -> None:
        self._finish(exit_code=0)

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        self._finish(exit_code=1)

    @rank_zero_only
    def _finish(self, exit_code: int) -> None:
        if self._identity is None:
            return
        run = self._logger.experiment
        best = self._checkpoints and self._checkpoints.best_model_path
        if best and not self._logger._log_model:
            run.log_artifact(best, name=f"model-{run.id}", type="model", aliases=["best"])
        if self._closes:
            run.finish(exit_code)
            # If the logger is used again, it opens the same run.
            self._logger._experiment, self._logger._id = None, run.id
            self._logger._wandb_init |= {**self._identity, "resume": "allow"}
        self._identity = None
