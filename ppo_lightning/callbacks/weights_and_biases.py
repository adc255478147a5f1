"""Adds to Weights & Biases (W&B) logging: one run across resumes, videos and the best policy."""

import os
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_info, rank_zero_only

from ppo_lightning.algorithm.randomness import seeded_globals
from ppo_lightning.callbacks import private
from ppo_lightning.callbacks.averaging import averaged_weights
from ppo_lightning.callbacks.saving import RunCheckpoints
from ppo_lightning.checkpoint.file import peek_checkpoint
from ppo_lightning.checkpoint.migrations import SECTION
from ppo_lightning.run.evaluator import PolicyEvaluator
from ppo_lightning.run.live import LiveRun

_VIDEO_STEPS = 500


def stored_run(checkpoint: dict[str, Any]) -> dict[str, Any] | None:
    """Return the record of the W&B run that wrote a checkpoint, or None if there is none.

    It holds the run's `id`, `project` and `entity`, whether it was `offline`, and the path of its
    `last` checkpoint.
    """
    return checkpoint[SECTION].get("wandb")


def _is_overtaken(checkpoint: dict[str, Any], path: Any) -> bool:
    """Return whether the W&B run that wrote a checkpoint has since trained past it.

    If so, resuming that run would log steps that go backwards.
    """
    run, steps = checkpoint[SECTION]["wandb"], checkpoint[SECTION]["run"]["env_steps"]
    for last in {run["last"], os.path.join(os.path.dirname(path), "last.ckpt")} - {None}:  # noqa: PTH118, PTH120
        later = peek_checkpoint(last)
        is_same_run = later and (stored_run(later) or {}).get("id") == run["id"]
        if later and is_same_run and later[SECTION]["run"]["env_steps"] > steps:
            return True
    return False


class WandbExtras(Callback):
    """Continues one W&B run across resumes, and uploads evaluation videos and `best.ckpt` to it."""

    def __init__(self, run: LiveRun, logger: WandbLogger, saver: RunCheckpoints | None) -> None:
        self._run, self._logger, self._saver = run, logger, saver
        self._parts = private.WandbLoggerParts(logger)
        # Recording a video needs an environment of its own.
        self._records_videos = run.settings.evaluation.video and not run.reuses_envs
        self._identity: dict[str, Any] | None = None
        # A run that the user opened with wandb.init is the user's to close.
        self._closes = self._parts.has_run or not getattr(sys.modules.get("wandb"), "run", None)

    def follow(self, checkpoint: dict[str, Any], path: Any) -> None:
        """Make the logger resume the W&B run that wrote the checkpoint.

        It does not if the user has named or opened another run, or named another project or entity.
        If the run has gone past the checkpoint, a new run starts in the same project.
        """
        if not (stored := stored_run(checkpoint)):
            return
        user_options, place = (
            self._parts.user_options,
            {key: stored[key] for key in ("project", "entity")},
        )
        if self._logger.version or any(user_options[k] not in (None, v) for k, v in place.items()):
            return
        if stored["offline"] and not (user_options["mode"] or os.environ.get("WANDB_MODE")):
            place["mode"] = "offline"
        if _is_overtaken(checkpoint, path):
            rank_zero_info("The W&B run has gone past this checkpoint, so a new one starts.")
            self._parts.open_next(place)
        else:
            self._parts.open_next(place | {"id": stored["id"]})

    @rank_zero_only
    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        wandb = self._logger.experiment
        self._identity = {"id": wandb.id, "project": wandb.project, "entity": wandb.entity or None}
        self._is_offline = wandb.offline

    def on_save_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint.setdefault(SECTION, {})["wandb"] = self._identity and self._identity | {
            "offline": self._is_offline,
            "last": self._saver and f"{os.path.abspath(str(self._saver.dirpath))}/last.ckpt",  # noqa: PTH100
        }

    @rank_zero_only
    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        """Record and upload a video of one episode, if the policy has just been evaluated."""
        run = self._run
        if not self._records_videos or "eval/mean_reward" not in run.row:
            return
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "evaluation.mp4")
            try:
                with seeded_globals(0), averaged_weights(trainer, private.callbacks_of(trainer)):
                    policies = list(module.group_policies.values())
                    PolicyEvaluator(run).record(policies, path, 1, _VIDEO_STEPS, in_training=True)
            except Exception as error:
                # A failed video must not end the run.
                self._records_videos = False
                warnings.warn(
                    f"No evaluation videos (evaluation.video=False hides this): {error}",
                    stacklevel=1,
                )
                return
            self._logger.log_video("eval/video", [str(path)], run.state.env_steps, format=["mp4"])

    def teardown(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self._finish(exit_code=0)

    def on_exception(
        self, trainer: Trainer, module: LightningModule, exception: BaseException
    ) -> None:
        self._finish(exit_code=1)

    @rank_zero_only
    def _finish(self, exit_code: int) -> None:
        """Upload `best.ckpt`, and close the W&B run unless the user opened it."""
        if self._identity is None:
            return
        wandb = self._logger.experiment
        best = self._saver and self._saver.best_model_path
        if best and not self._parts.logs_models:
            wandb.log_artifact(best, name=f"model-{wandb.id}", type="model", aliases=["best"])
        if self._closes:
            # With log_model, this uploads the checkpoints. Lightning would do so after the close.
            self._logger.finalize("failed" if exit_code else "success")
            wandb.finish(exit_code)
            # If the logger is used again, it opens the same run.
            self._parts.forget_run(self._identity)
        self._identity = None
