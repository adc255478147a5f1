"""Installs the library's callbacks on a Trainer, in the order in which they must act."""

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.trainer.states import TrainerFn

from ppo_lightning import torch_private
from ppo_lightning.callbacks import private, refusals, resuming
from ppo_lightning.callbacks.averaging import AveragedPolicySync, averages_weights
from ppo_lightning.callbacks.budget import AgreeOnStopping, StopAtBudget
from ppo_lightning.callbacks.checkpoint_io import save_atomically
from ppo_lightning.callbacks.evaluation import EvaluationCallback, evaluators_for
from ppo_lightning.callbacks.jobs import ClusterJob
from ppo_lightning.callbacks.loop import TrainingLoop
from ppo_lightning.callbacks.metrics import MetricsLogger
from ppo_lightning.callbacks.monitors import MonitorSupport
from ppo_lightning.callbacks.placement import SmallPolicyOnCpu
from ppo_lightning.callbacks.progress import replace_progress_bar
from ppo_lightning.callbacks.saving import (
    RunCheckpoints,
    SaveOnException,
    is_default_saver,
    saver_for,
)
from ppo_lightning.callbacks.signals import StopSignals
from ppo_lightning.callbacks.single_process import SingleProcessRank
from ppo_lightning.callbacks.summary import FitSummary
from ppo_lightning.callbacks.threads import ThreadLimit
from ppo_lightning.callbacks.warning_filter import WarningFilter
from ppo_lightning.callbacks.weights_and_biases import WandbExtras
from ppo_lightning.run.live import LiveRun


def attach(trainer: Trainer, module: LightningModule, run: LiveRun, base: type) -> None:
    """Add the callbacks and checkpoint handling that PPO needs to a Lightning Trainer.

    Even a Trainer with default arguments then counts the run in environment steps. `base` is
    `PPOModule`, with which `module` is compared to find the methods that the user overrode.
    """
    private.require_known_names(trainer)
    torch_private.require_known_names()
    save_atomically(trainer)
    private.drop_checkpoint_advertisement(trainer)
    callbacks = private.callbacks_of(trainer)
    if not any(isinstance(callback, WarningFilter) for callback in callbacks):
        callbacks.append(WarningFilter())
    if trainer.state.fn not in (TrainerFn.FITTING, TrainerFn.TESTING):
        return
    callbacks[:] = [one for one in callbacks if not isinstance(one, SingleProcessRank)]
    if trainer.state.fn == TrainerFn.FITTING:
        _prepare_to_fit(trainer, module, run, base)
    else:
        resuming.choose_for_test(trainer, module, run.state)
    callbacks.append(single_process := SingleProcessRank())
    single_process.begin(trainer)


def _prepare_to_fit(trainer: Trainer, module: LightningModule, run: LiveRun, base: type) -> None:
    """Check the Trainer's options, and put the library's and the user's callbacks in order."""
    refusals.check_trainer(trainer, run.settings)
    run.begin_fit()
    if private.is_in_child_process(trainer):
        run.source.release()
    callbacks, signals = private.callbacks_of(trainer), StopSignals()
    saver = saver_for(run, callbacks)
    logger = next((logger for logger in trainer.loggers if isinstance(logger, WandbLogger)), None)
    wandb = WandbExtras(run, logger, saver) if logger else None
    # The command has looked its job up already, to find the run's folder.
    job = next((one for one in callbacks if isinstance(one, ClusterJob)), ClusterJob())
    resuming.choose_for_fit(trainer, module, run.state, job, saver, wandb)
    # A Trainer that has fitted before holds that fit's callbacks.
    users = [
        one
        for one in callbacks
        if not isinstance(one, _LIBRARY_CALLBACKS) and not is_default_saver(one)
    ]
    averagers = [one for one in users if averages_weights(one)]
    savers = [one for one in users if isinstance(one, Checkpoint)]
    ordered: list[Callback | None] = [
        SaveOnException(saver) if saver else None,
        signals,
        TrainingLoop(run, signals, base),
        ThreadLimit(run),
        StopAtBudget(run, trainer),
        MetricsLogger(run),
        *averagers,
        *map(AveragedPolicySync, averagers),
        *evaluators_for(run, signals, saver),
        *(replace_progress_bar(one, run) for one in users if one not in averagers + savers),
        MonitorSupport(run),
        *savers,
        AgreeOnStopping(run, signals),
        saver,
        job,
        wandb,
        FitSummary(run),
        SmallPolicyOnCpu(trainer, module, run),
    ]
    callbacks[:] = [callback for callback in ordered if callback is not None]


_LIBRARY_CALLBACKS = (
    *(
        SaveOnException,
        StopSignals,
        TrainingLoop,
        StopAtBudget,
        MetricsLogger,
        AveragedPolicySync,
        EvaluationCallback,
        MonitorSupport,
    ),
    *(ThreadLimit, AgreeOnStopping, RunCheckpoints, ClusterJob, WandbExtras, FitSummary),
    SmallPolicyOnCpu,
)
