"""Holds every use of Lightning's private API. The tests in tests/callbacks pin what it does."""

import contextlib
from collections.abc import Callable, Iterator
from datetime import timedelta
from operator import attrgetter
from typing import Any

import lightning
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import launchers

from ppo_lightning.errors import unknown_version

# Checked up front, since assigning to an attribute that Lightning has removed would fail silently.
_TRAINER_ATTRIBUTES = (
    "strategy._lightning_optimizers",
    "fit_loop.epoch_loop.manual_optimization.optim_step_progress",
    "fit_loop.epoch_loop._batches_that_stepped",
    "_checkpoint_connector.dump_checkpoint",
    "_checkpoint_connector._select_ckpt_path",
    "_checkpoint_connector._user_managed",
    "_checkpoint_connector.hpc_save_path",
    "_accelerator_connector.cluster_environment",
    "_callback_connector",
)
_MODEL_CHECKPOINT_ATTRIBUTES = (
    *("_save_on_train_epoch_end", "_every_n_train_steps", "_train_time_interval"),
    *("_last_global_step_saved", "_should_skip_saving_checkpoint", "_monitor_candidates"),
    *("_save_topk_checkpoint", "_save_last_checkpoint"),
)


def require_known_names(trainer: Trainer) -> None:
    """Raise if the installed Lightning lacks a private attribute that the library relies on."""
    try:
        attrgetter(*_TRAINER_ATTRIBUTES)(trainer)
        attrgetter(*_MODEL_CHECKPOINT_ATTRIBUTES)(ModelCheckpoint())
        attrgetter("_check_on_train_epoch_end")(EarlyStopping(""))
        attrgetter("_MultiProcessingLauncher")(launchers)
    except AttributeError as error:
        raise unknown_version(
            "Lightning", lightning.__version__, "2.5 to 2.6", error.name
        ) from error


def trainer_of(module: LightningModule) -> Trainer | None:
    """Return the module's Trainer, or None where `module.trainer` would raise."""
    return module._trainer


def callbacks_of(trainer: Any) -> list[Callback]:
    """Return the Trainer's own mutable list of callbacks, which its class does not declare."""
    return trainer.callbacks


@contextlib.contextmanager
def on_the_cpu(strategy: Any) -> Iterator[None]:
    """Make a `SingleDeviceStrategy` use the CPU within the block, whatever it was made for."""
    before = strategy._root_device, strategy.accelerator
    strategy._root_device, strategy.accelerator = torch.device("cpu"), CPUAccelerator()
    try:
        yield
    finally:
        strategy._root_device, strategy.accelerator = before


def is_fast_dev_run(trainer: Any) -> bool:
    return bool(trainer.fast_dev_run)


def swap_log_interval(trainer: Any, interval: int) -> int:
    """Set `log_every_n_steps`, which the Trainer does not declare, and return the old value."""
    before, trainer.log_every_n_steps = trainer.log_every_n_steps, interval
    return before


def silence_step_counters(trainer: Trainer) -> None:
    """Keep each minibatch from advancing `global_step`, until this `training_step` ends."""
    for optimizer in trainer.strategy._lightning_optimizers:
        optimizer._on_before_step = optimizer._on_after_step = lambda: None


def set_global_step(trainer: Trainer, step: int) -> None:
    """Set `trainer.global_step`. Lightning saves no checkpoint while that stands still."""
    counter = trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
    for part in (counter.total, counter.current):
        part.ready = part.completed = step


def set_logging_step(trainer: Trainer, env_steps: int) -> None:
    """Make metrics that users log through `self.log` use `env_steps` as their step, too."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = env_steps


def move_to_epoch_boundary(checkpoint: dict[str, Any]) -> None:
    """Rewrite a checkpoint's loop counters as if it was saved between two Lightning epochs.

    A checkpoint always holds whole updates, whenever it was saved. Without this, a resume would
    finish the interrupted epoch, and skip its hooks or repeat it.
    """
    done, loop = checkpoint["global_step"], checkpoint["loops"]["fit_loop"]
    epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
    for counters, value in [
        (epochs["total"], done),
        (epochs["current"], done),
        (batches["total"], done),
        (batches["current"], 0),
    ]:
        counters.update(dict.fromkeys(counters, value))
    batches["is_last_batch"] = False


def dump_checkpoint(trainer: Trainer) -> dict[str, Any]:
    """Return the Trainer's full checkpoint as a dict, without writing it.

    Unlike `save_checkpoint`, this does not wait for the other processes, which may have died.
    """
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def choose_checkpoint(trainer: Trainer, choose: Callable[[Any, Callable[[], Any]], Any]) -> None:
    """Make the Trainer ask the function `choose` which checkpoint to load next.

    No callback could decide that, because the Trainer picks the file before any hook runs. `choose`
    gets the `ckpt_path` that was given, and a function that returns Lightning's own choice. It is
    called only once.
    """
    connector: Any = trainer._checkpoint_connector

    def select(stage: Any, ckpt_path: Any, **kwargs: Any) -> Any:
        del connector._select_ckpt_path
        given = ckpt_path or (trainer.ckpt_path if connector._user_managed else None)

        def lightning_choice() -> Any:
            """Return the checkpoint that Lightning would load, ignoring SLURM requeue files."""
            path = connector._select_ckpt_path(stage, ckpt_path, **kwargs)
            if given or path is None or path != connector._hpc_resume_path:
                return path
            # Under SLURM, Lightning takes the file of whichever job was requeued last.
            if kwargs["model_provided"]:
                return None
            return connector._select_ckpt_path(stage, "best", **kwargs)

        return choose(given, lightning_choice)

    connector._select_ckpt_path = select


def save_for_requeue_in(trainer: Trainer, folder: str) -> None:
    """Make Lightning write its checkpoints for a SLURM requeue into `folder`."""
    connector: Any = trainer._checkpoint_connector
    connector.hpc_save_path = lambda _: type(connector).hpc_save_path(folder)


class SingleTaskSlurmEnvironment(SLURMEnvironment):
    """A `SLURMEnvironment` that lets each task of `srun` run its own single-process fit.

    Lightning's own refuses `srun -n4`, which it takes for one fit.
    """

    @staticmethod
    def _validate_srun_variables() -> None:
        pass


def version_given(logger: Any) -> int | str | None:
    """Return the version of a `CSVLogger` or `TensorBoardLogger`, or None if it has none yet.

    Reading `logger.version` would make the logger pick one.
    """
    return logger._version


def set_version(logger: Any, version: int | str) -> None:
    logger._version = version


def requeue_signal(trainer: Trainer) -> int | None:
    """Return the signal that tells this job to requeue, or None if there is none."""
    return getattr(trainer._accelerator_connector.cluster_environment, "requeue_signal", None)


def is_in_child_process(trainer: Trainer) -> bool:
    """Return whether the fit runs in child processes, as with ddp_spawn, ddp_fork or ddp_notebook.

    Only the module's `state_dict` then goes back to the caller.
    """
    return isinstance(trainer.strategy.launcher, launchers._MultiProcessingLauncher)


def drop_checkpoint_advertisement(trainer: Trainer) -> None:
    """Suppress the tip about LitModels that Lightning would print."""
    trainer._callback_connector._pending_litmodels_tip = False


def check_at_epoch_end(callback: EarlyStopping | ModelCheckpoint, checks: bool) -> None:
    """Set whether an `EarlyStopping` or `ModelCheckpoint` checks its metric when an epoch ends."""
    if isinstance(callback, EarlyStopping):
        callback._check_on_train_epoch_end = checks
    else:
        callback._save_on_train_epoch_end = checks


def options_of(saver: ModelCheckpoint) -> dict[str, Any]:
    """Return a `ModelCheckpoint`'s attributes, for comparison with another's.

    Its file system is left out, because after a fork two of those may differ for no reason.
    """
    return vars(saver) | {"_fs": None}


def forget_files(saver: ModelCheckpoint) -> None:
    """Reset a `ModelCheckpoint`'s record of the files that it has saved, and of their scores.

    Otherwise it would replace or delete another run's files as its own.
    """
    fresh = vars(ModelCheckpoint(mode=saver.mode))
    for name in (
        *("best_k_models", "kth_best_model_path", "kth_value", "best_model_score", "current_score"),
        *("best_model_path", "last_model_path", "_last_checkpoint_saved"),
        "_last_global_step_saved",
    ):
        setattr(saver, name, fresh[name])


def step_triggers(saver: ModelCheckpoint) -> tuple[int, timedelta | None]:
    """Return a `ModelCheckpoint`'s `every_n_train_steps` (0 if unset) and `train_time_interval`."""
    return saver._every_n_train_steps, saver._train_time_interval


def save_now(saver: ModelCheckpoint, trainer: Trainer) -> None:
    """Make a `ModelCheckpoint` save its top-k and last checkpoints now, and only once this step."""
    if not saver._should_skip_saving_checkpoint(trainer):
        candidates = saver._monitor_candidates(trainer)
        saver._save_topk_checkpoint(trainer, candidates)
        saver._save_last_checkpoint(trainer, candidates)
    skip_this_step(saver, trainer)


def skip_this_step(saver: ModelCheckpoint, trainer: Trainer) -> None:
    """Keep a `ModelCheckpoint` from saving at this step on its own step or time interval."""
    saver._last_time_checked = None
    if (every := saver._every_n_train_steps) and trainer.global_step % every == 0:
        saver._last_global_step_saved = trainer.global_step


def averaged_model(averaging: Any) -> Any:
    """Return the `AveragedModel` that a `WeightAveraging` callback holds."""
    return averaging._average_model


class WandbLoggerParts:
    """Reads and sets the private attributes in which a `WandbLogger` tracks its W&B run."""

    def __init__(self, logger: WandbLogger) -> None:
        self._logger = logger

    @property
    def has_run(self) -> bool:
        return self._logger._experiment is not None

    @property
    def logs_models(self) -> bool:
        return bool(self._logger._log_model)

    @property
    def user_options(self) -> dict[str, Any]:
        """The `project`, `entity` and `mode` that the user gave the logger, each None if unset."""
        given = {key: self._logger._wandb_init.get(key) for key in ("project", "entity", "mode")}
        return given | ({"project": None} if given["project"] == "lightning_logs" else {})

    def open_next(self, identity: dict[str, Any]) -> None:
        """Set which W&B run the logger opens or resumes when it next needs one."""
        self._logger._wandb_init |= {**identity, "resume": "allow"}

    def forget_run(self, identity: dict[str, Any]) -> None:
        """Drop the logger's finished W&B run, so that it reopens that run if it is used again."""
        self._logger._experiment, self._logger._id = None, identity["id"]
        self.open_next(identity)
