"""Decides when `last.ckpt` and `best.ckpt` are saved."""

import contextlib
import math
import os
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_info

from ppo_lightning.callbacks import private
from ppo_lightning.callbacks.checkpoint_folders import (
    SAVER_KEY,
    RunPosition,
    claim_run_folder,
    exists,
    is_same_path,
    run_name_of,
    saver_state,
)
from ppo_lightning.callbacks.logs import flush, warn_on_failure
from ppo_lightning.callbacks.metrics import score_in
from ppo_lightning.callbacks.run_folder import SaveConfig
from ppo_lightning.checkpoint.atomic import local_path
from ppo_lightning.checkpoint.file import peek_checkpoint
from ppo_lightning.errors import PPOError
from ppo_lightning.run.live import LiveRun
from ppo_lightning.settings.references import to_plain

# The attribute in which a `ModelCheckpoint` keeps its given and redirected folders between fits.
_REDIRECT = "ppo_lightning_move"
SAVE_SECONDS = 60.0
# The `env_options` that change the task, and so make scores incomparable.
_TASK_OPTIONS = "kwargs", "max_episode_steps", "wrappers", "episode_cutoff"


def is_default_saver(callback: Callback) -> bool:
    """Return whether the callback is a `ModelCheckpoint` with default options.

    The library replaces such a callback. It would save after every rollout, which takes a tenth as
    long as the rollout itself with the compiled Numba kernels.
    """
    return type(callback) is ModelCheckpoint and (
        private.options_of(callback) == private.options_of(ModelCheckpoint())
    )


def saver_for(run: LiveRun, callbacks: Sequence[Callback]) -> "RunCheckpoints | None":
    """Return the `RunCheckpoints` callback for a fit, or None if checkpointing is off.

    It saves in the folder of the Trainer's first `ModelCheckpoint`. Any `ModelCheckpoint` that an
    earlier fit redirected gets its original folder back.
    """
    if not any(isinstance(callback, Checkpoint) for callback in callbacks):
        return None
    savers = [callback for callback in callbacks if isinstance(callback, ModelCheckpoint)]
    for saver in savers:
        given, moved = vars(saver).get(_REDIRECT, (None, None))
        if moved and saver.dirpath == moved:
            saver.dirpath = given
        elif saver.dirpath:
            # Lightning takes a `file://` URL for a path within the working folder.
            saver.dirpath = _as_path(str(saver.dirpath), f"{Path.cwd().resolve()}{os.sep}")
    return RunCheckpoints(run, savers[0].dirpath if savers else None)


def _as_path(url: str, prefix: str = "") -> str:
    """Return a local URL as a path, and a remote one unchanged.

    A `prefix` that stands before `file:` is removed first.
    """
    url = url.removeprefix(prefix) if url.startswith(f"{prefix}file:") else url
    return local_path(url) or url


def _redirect(saver: ModelCheckpoint, given: str, run_folder: str, continues_run: bool) -> None:
    """Make a `ModelCheckpoint` save in this run's own folder instead of the folder `given`.

    One that saves elsewhere keeps its folder. Unless the fit continues the same run there, the
    callback also forgets the files that it saved, so that it cannot delete another run's.
    """
    _, before = vars(saver).get(_REDIRECT, (None, None))
    if is_same_path(str(saver.dirpath), given):
        vars(saver)[_REDIRECT] = saver.dirpath, run_folder
        continues_run, saver.dirpath = continues_run and before in (None, run_folder), run_folder
        if saver.save_last == "link" or saver.save_weights_only:
            # Neither a link nor a weights-only file may replace the run's own last.ckpt.
            saver.CHECKPOINT_NAME_LAST = "last-v1"
    if not continues_run:
        private.forget_files(saver)


class SaveOnException(Callback):
    """Saves `last.ckpt` when a fit raises.

    It is the first callback, so that it saves before another callback, or the closing of an
    environment, can fail too.
    """

    def __init__(self, saver: "RunCheckpoints") -> None:
        self._saver = saver

    def on_exception(
        self, trainer: Trainer, module: LightningModule, exception: BaseException
    ) -> None:
        self._saver.save_after_exception(trainer)


class RunCheckpoints(ModelCheckpoint):
    """Saves a run's `last.ckpt` and `best.ckpt`.

    `last.ckpt` is saved after the first update, then each minute, and at any stop. `best.ckpt` is
    saved when an evaluation is the best so far. This is a `ModelCheckpoint` so that
    `ckpt_path="last"`, `ckpt_path="best"` and the loggers find it.
    """

    def __init__(self, run: LiveRun, dirpath: Any) -> None:
        super().__init__(save_top_k=0, save_last=True)
        self.dirpath, self._run = dirpath, run
        self._saved_at = -float("inf")
        self._is_against_random, self._excess, self._success_rate = False, 0.0, 0.0
        self._lock = contextlib.ExitStack()
        self._failure: Exception | None = None
        self.run_id: str | None = None
        self.start_from(None, None, None)

    def start_from(self, start: RunPosition | None, source: str | None, folder: str | None) -> None:
        """Record the run id and step from which the fit resumes, to find that run's folder later.

        `start` holds both, and `source` is the checkpoint that it was read from. A `folder`
        overrides the Trainer's checkpoint folder.
        """
        self._start, self._source, self._folder = start, source, folder

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        """Choose and lock the run's checkpoint folder on rank 0, and tell every process of it."""
        super().setup(trainer, module, stage)
        if stage != "fit" or private.is_fast_dev_run(trainer):
            return
        given = _as_path(str(self.dirpath))
        outcome: Any
        try:
            outcome = self._claim(self._folder or given) if trainer.is_global_zero else None
        except PPOError as error:
            outcome = error
        if isinstance(outcome := trainer.strategy.broadcast(outcome), PPOError):
            raise outcome
        run_folder, continues_run, self.run_id, best = outcome
        self._run.name, self._run.run_id = run_name_of(run_folder), self.run_id
        for saver in private.callbacks_of(trainer):
            if isinstance(saver, ModelCheckpoint):
                _redirect(saver, given, run_folder, continues_run)
        # A second fit of a module loads no checkpoint, and must still beat the best.
        self.load_state_dict(best)

    def _claim(self, folder: str) -> tuple[str, bool, str, dict[str, Any]]:
        """Lock a folder for this run's checkpoints.

        Returns the folder, whether it already holds the run, the run's id, and this callback's
        state as stored in the folder's `best.ckpt`.
        """
        run_folder, continues_run = self._lock.enter_context(
            claim_run_folder(folder, self._start, self._source)
        )
        last, best = (
            saver_state(peek_checkpoint(f"{run_folder}/{n}.ckpt")) for n in ("last", "best")
        )
        return run_folder, continues_run, last.get("run") or uuid.uuid4().hex, best

    def teardown(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self._lock.close()

    @property
    def state_key(self) -> str:
        return SAVER_KEY

    def state_dict(self) -> dict[str, Any]:
        return {
            "run": self.run_id,
            "best_score": None if self.best_model_score is None else float(self.best_model_score),
            "against_random": self._is_against_random,
            "excess": self._excess,
            "success_rate": self._success_rate,
            "scored_under": self._scoring(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the best score, if `best.ckpt` exists and was scored under the same settings."""
        score = state_dict.get("best_score")
        # In a new folder there is no best file yet, so any score earns one.
        is_open = self.best_model_score is None and exists(self._path("best"))
        # A score from other episodes, or under other constraints, is not comparable.
        is_open &= state_dict.get("scored_under", self._scoring()) == self._scoring()
        if is_open and isinstance(score, float | torch.Tensor):
            self.best_model_path = self._path("best")
            self.best_model_score = torch.tensor(float(score), dtype=torch.float64)
            self._is_against_random = state_dict.get("against_random", False)
            self._success_rate = state_dict.get("success_rate", 0.0)
            self._excess = state_dict.get(
                "excess", math.inf if self._run.settings.constraints else 0
            )

    def _scoring(self) -> dict[str, Any]:
        """Return the settings that decide an evaluation's score, as plain values."""
        stored = to_plain(self._run.plain_settings())
        names = "n_episodes", "env", "kwargs", "deterministic"
        return {
            "evaluation": {name: stored["evaluation"][name] for name in names},
            "env": [stored["env"], *map(stored["env_options"].get, _TASK_OPTIONS)],
            "constraints": stored["constraints"],
        }

    def _path(self, name: str) -> str:
        return f"{self.dirpath}/{name}.ckpt"

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        pass

    def on_validation_end(self, *_: Any, **__: Any) -> None:
        pass

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        super().on_train_start(trainer, module)
        self._save_if_best(trainer)
        if self._run.state.arrived_trained and not self._run.state.rollouts:
            # If the budget cannot afford to score it, no later policy is shown to be better.
            self._save_best_unscored(trainer)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._save_if_best(trainer)
        if time.monotonic() - self._saved_at >= SAVE_SECONDS:
            self._save(trainer, "last")

    def _save_if_best(self, trainer: Trainer) -> None:
        """Save `best.ckpt` and `last.ckpt` if the latest metrics hold the best evaluation yet."""
        row, excess = self._run.row, self._run.excess
        if (score := score_in(row)) is not None and self.is_the_best(row, excess):
            self.best_model_path = self._path("best")
            self.best_model_score = torch.tensor(score, dtype=torch.float64)
            self._is_against_random, self._excess = "eval/against_random" in row, excess
            self._success_rate = row.get("eval/success_rate", 0.0)
            # last.ckpt too, or a resume from an older one could replace this with a worse best.
            self._save(trainer, "best", "last")

    def _save_best_unscored(self, trainer: Trainer) -> None:
        """Save the current policy as `best.ckpt` if no evaluation has scored any policy.

        In a run that began with a trained policy, an existing `best.ckpt` is kept.
        """
        if self.best_model_score is None:
            is_new = not exists(self._path("best"))
            self.best_model_path = self._path("best")
            if is_new or not self._run.state.arrived_trained:
                self._save(trainer, "best", "last")

    def is_the_best(self, row: Mapping[str, float], excess: float) -> bool:
        """Return whether the evaluation metrics in `row` beat those of the best policy so far.

        `excess` is how far the policy is from being shown to satisfy its cost constraints. The
        lower excess wins, and the score decides between equal ones.
        """
        score, best = score_in(row), self.best_model_score
        assert score is not None
        if best is None or self._is_against_random != ("eval/against_random" in row):
            return True
        # A policy that is shown to satisfy the constraints beats any other. Else the nearer wins.
        if excess != self._excess:
            return excess < self._excess
        rate = row.get("eval/success_rate", self._success_rate)
        if self._run.settings.update.absorbing_success and rate != self._success_rate:
            # Hovering near a goal would have the higher return.
            return rate > self._success_rate
        if not self._is_against_random:
            return bool(score > best)
        # A random player is soon always beaten, so a tie goes to the later policy. The opponent
        # pool grows stronger, so scores against it cannot be ranked, but must not be below par.
        par = row["eval/mean_reward"]
        return bool(score >= best) and row.get("eval/against_pool", par) >= par

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self._run.is_scored_unasked and self._run.budget_is_spent:
            self._save_best_unscored(trainer)
        self._save(trainer, "last")
        rank_zero_info(f"Saved {self.last_model_path}")
        trainer.strategy.barrier()

    def save_after_exception(self, trainer: Trainer) -> None:
        """Save `last.ckpt` after an exception, if the state is consistent, and say how to resume.

        If saving fails, `on_exception` raises that error later, so that the other callbacks can
        still clean up.
        """
        with self._lock:
            if not self._run.can_save:
                return
            try:
                self._save(trainer, "last")
            except Exception as error:
                self._failure = error
                return
        rank_zero_info(
            f"Stopped after {self._run.state.env_steps:,} steps, all saved. To resume: "
            f"{self._resume_command(trainer)}"
        )

    def on_exception(
        self, trainer: Trainer, module: LightningModule, exception: BaseException
    ) -> None:
        failure, self._failure = self._failure, None
        if self._run.processes.failed_together:
            # The launcher kills every process as soon as one exits, so none may leave sooner.
            trainer.strategy.barrier()
        if failure:
            raise failure

    def _resume_command(self, trainer: Trainer) -> str:
        """Return the shell command, or else the Python call, that resumes from `last.ckpt`."""
        for callback in private.callbacks_of(trainer):
            if isinstance(callback, SaveConfig):
                return callback.resume_command(self.last_model_path)
        return f"trainer.fit(module, ckpt_path={self.last_model_path!r})"

    def _save(self, trainer: Trainer, *names: str) -> None:
        """Flush the loggers, and write one checkpoint under each of `names`, on rank 0 only."""
        self.last_model_path, self._saved_at = self._path("last"), time.monotonic()
        if not trainer.is_global_zero or private.is_fast_dev_run(trainer):
            return
        # First, so that the logs never end before the checkpoint.
        flush(trainer)
        checkpoint = private.dump_checkpoint(trainer)
        # If this save fails, `on_exception` need not try the same again.
        self._run.can_save = False
        for name in names:
            trainer.strategy.save_checkpoint(checkpoint, self._path(name))
        self._run.can_save = True
        for logger in trainer.loggers:
            with warn_on_failure(logger):
                logger.after_save_checkpoint(self)
