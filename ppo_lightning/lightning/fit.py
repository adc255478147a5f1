"""The callbacks that a Trainer is given, one for each job, in the order in which they act."""

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.trainer.states import TrainerFn

from ppo_lightning import torch_private
from ppo_lightning.lightning import private, refusals, resuming
from ppo_lightning.lightning.alone import Alone
from ppo_lightning.lightning.averaging import AveragedPolicy, averages_weights
from ppo_lightning.lightning.budget import AgreeOnStopping, Budget
from ppo_lightning.lightning.checkpoint_io import save_atomically
from ppo_lightning.lightning.evaluation import Evaluator, evaluator_for
from ppo_lightning.lightning.jobs import Job
from ppo_lightning.lightning.loop import TrainingLoop
from ppo_lightning.lightning.metrics import Reporter
from ppo_lightning.lightning.monitors import Monitors
from ppo_lightning.lightning.noise import HideNoise
from ppo_lightning.lightning.progress import over_the_budget
from ppo_lightning.lightning.saving import (
    RunCheckpoints,
    SaveFirst,
    is_default_saver,
    saver_for,
)
from ppo_lightning.lightning.signals import StopSignals
from ppo_lightning.lightning.threads import Threads
from ppo_lightning.lightning.verdict import Verdict
from ppo_lightning.lightning.weights_and_biases import WandbExtras
from ppo_lightning.run.live import LiveRun


def attach(trainer: Trainer, module: LightningModule, run: LiveRun, base: type) -> None:
    """Suit a Trainer, even a bare one, to a run that is counted in environment steps.

    `base` is `PPOModule`, against which `module`'s methods count as overridden.
    """
    private.require_known_names(trainer)
    torch_private.require_known_names()
    save_atomically(trainer)
    private.drop_checkpoint_advertisement(trainer)
    callbacks = private.callbacks_of(trainer)
    if not any(isinstance(callback, HideNoise) for callback in callbacks):
        callbacks.append(HideNoise())
    if trainer.state.fn not in (TrainerFn.FITTING, TrainerFn.TESTING):
        return
    callbacks[:] = [one for one in callbacks if not isinstance(one, Alone)]
    if trainer.state.fn == TrainerFn.FITTING:
        _prepare_to_fit(trainer, module, run, base)
    else:
        resuming.choose_for_test(trainer, module, run.state)
    callbacks.append(alone := Alone())
    alone.begin(trainer)


def _prepare_to_fit(trainer: Trainer, module: LightningModule, run: LiveRun, base: type) -> None:
    refusals.check_trainer(trainer, run.settings)
    run.begin_fit()
    if private.is_in_child_process(trainer):
        run.source.release()
    callbacks, signals = private.callbacks_of(trainer), StopSignals()
    saver = saver_for(run, callbacks)
    logger = next((logger for logger in trainer.loggers if isinstance(logger, WandbLogger)), None)
    wandb = WandbExtras(run, logger, saver) if logger else None
    # The command has looked its job up already, to find the run's folder.
    job = next((one for one in callbacks if isinstance(one, Job)), Job())
    resuming.choose_for_fit(trainer, module, run.state, job, saver, wandb)
    # A Trainer that has fitted before holds that fit's callbacks.
    users = [one for one in callbacks if not isinstance(one, _OURS) and not is_default_saver(one)]
    averagers = [one for one in users if averages_weights(one)]
    savers = [one for one in users if isinstance(one, Checkpoint)]
    ordered: list[Callback | None] = [
        SaveFirst(saver) if saver else None,
        signals,
        TrainingLoop(run, signals, base),
        Threads(run),
        Budget(run, trainer),
        Reporter(run),
        *averagers,
        *map(AveragedPolicy, averagers),
        evaluator_for(run, signals, saver),
        *(over_the_budget(one, run) for one in users if one not in averagers + savers),
        Monitors(run),
        *savers,
        AgreeOnStopping(run, signals),
        saver,
        job,
        wandb,
        Verdict(run),
    ]
    callbacks[:] = [callback for callback in ordered if callback is not None]


_OURS = (
    *(SaveFirst, StopSignals, TrainingLoop, Budget, Reporter, AveragedPolicy, Evaluator, Monitors),
    *(Threads, AgreeOnStopping, RunCheckpoints, Job, WandbExtras, Verdict),
)
