"""One call of `Trainer.fit`, from start to end.

`attach` gives the Trainer a callback for each job. Then Lightning calls the methods of `Fit` in the
order in which they stand here, with one epoch, of one batch, for each rollout.
"""

import contextlib
from collections.abc import Iterator
from functools import partial

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info

from ppo_lightning import torch_private
from ppo_lightning.errors import PPOError
from ppo_lightning.files.checkpoint.content import plain_settings
from ppo_lightning.files.checkpoint.run import Run
from ppo_lightning.learning import preset
from ppo_lightning.learning.learner import Learner
from ppo_lightning.learning.team import Team
from ppo_lightning.lightning import private, refusals, resuming
from ppo_lightning.lightning.alone import Alone
from ppo_lightning.lightning.averaging import AveragedPolicy, averages_weights
from ppo_lightning.lightning.budget import AgreeOnStopping, Budget
from ppo_lightning.lightning.checkpoint_io import save_atomically
from ppo_lightning.lightning.evaluation import Evaluator
from ppo_lightning.lightning.host import TrainerHost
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
from ppo_lightning.lightning.slurm import SlurmJob
from ppo_lightning.lightning.status import Fitted, Status
from ppo_lightning.lightning.threads import Threads
from ppo_lightning.lightning.weights_and_biases import WandbExtras
from ppo_lightning.rollout.collector import Summary
from ppo_lightning.rollout.experience import Experience
from ppo_lightning.rollout.processes import Processes
from ppo_lightning.rollout.record import Rollout, Rollouts
from ppo_lightning.settings.references import importable_name, to_plain


def attach(trainer: Trainer, module: Fitted, run: Run, base: type) -> None:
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
        _prepare_to_fit(trainer, Status(module, run), base)
    else:
        resuming.choose_for_test(trainer, module, run.state)
    callbacks.append(alone := Alone())
    alone.begin(trainer)


def _prepare_to_fit(trainer: Trainer, status: Status, base: type) -> None:
    refusals.check_trainer(trainer, status.settings)
    callbacks, signals = private.callbacks_of(trainer), StopSignals()
    saver = saver_for(status, callbacks)
    logger = next((logger for logger in trainer.loggers if isinstance(logger, WandbLogger)), None)
    wandb = WandbExtras(status, logger, saver) if logger else None
    # The command has looked its job up already, to find the run's folder.
    job = next((one for one in callbacks if isinstance(one, SlurmJob)), SlurmJob())
    resuming.choose_for_fit(trainer, status.module, status.state, job, saver, wandb)
    # A Trainer that has fitted before holds that fit's callbacks.
    users = [one for one in callbacks if not isinstance(one, _OURS) and not is_default_saver(one)]
    averagers = [one for one in users if averages_weights(one)]
    savers = [one for one in users if isinstance(one, Checkpoint)]
    ordered: list[Callback | None] = [
        SaveFirst(saver) if saver else None,
        signals,
        Fit(status, signals, base),
        Threads(status),
        Budget(status, trainer),
        Reporter(status),
        *averagers,
        *map(AveragedPolicy, averagers),
        Evaluator(status, signals),
        *(over_the_budget(one, status) for one in users if one not in averagers + savers),
        Monitors(status),
        *savers,
        AgreeOnStopping(status, signals),
        saver,
        job,
        wandb,
    ]
    callbacks[:] = [callback for callback in ordered if callback is not None]


class Fit(Callback):
    """A callback, so that a subclass of `PPOModule` may override any hook without calling super."""

    def __init__(self, status: Status, signals: StopSignals, base: type) -> None:
        self._status, self._signals, self._base = status, signals, base
        self._experience: Experience | None = None
        # Each process's, from the collection of a rollout until it is counted in.
        self._summaries: list[Summary] = []

    @classmethod
    def of(cls, module: LightningModule) -> "Fit":
        trainer = private.trainer_of(module)
        for callback in private.callbacks_of(trainer) if trainer else []:
            if isinstance(callback, cls) and callback._experience is not None:
                return callback
        raise PPOError(
            "The training environments exist only during a fit, from on_fit_start to on_fit_end. "
            "Use a hook such as on_train_epoch_start, or env_options.kwargs."
        )

    @property
    def experience(self) -> Experience:
        assert self._experience is not None
        return self._experience

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        """The optimisers exist. Of a checkpoint, all but their state has been restored."""
        status, state, name = self._status, self._status.state, type(module).__name__
        run, settings = status.run, status.settings
        self._host = host = TrainerHost(trainer, status.module, self._base)
        refusals.check_start(trainer, status, host)
        state.trained_by, state.class_path = name, importable_name(type(module))
        status.processes = Processes(trainer.global_rank, trainer.world_size, module.device)
        state.seed = status.processes.broadcast(state.seed)
        module.hparams.update(plain_settings(status.run, settings))
        if settings.preset:
            rank_zero_info(preset.describe(settings, run.left_open))
        for logger in trainer.loggers:
            logger.log_hyperparams(to_plain(dict(module.hparams)))
        self._team = Team(status.module.group_policies, settings, state, host, status.processes)
        self._experience = Experience(
            run.source, run.roster, status.policies, settings, state, status.processes, host.say
        )

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.ckpt_path is None:
            self._host.load_optimizers(self._status.run)
        self._team.rates.notice_changes()
        self._is_first, self._status.can_save = True, True

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._check_changes(module)
        self._host.check_schedulers()
        self._team.begin_rollout()
        self.experience.pace.begin_rollout()
        self._global_step = trainer.global_step

    def collect(self) -> Rollout | Rollouts:
        """The dataset's one batch. If one process fails or is told to stop, all of them raise."""
        status, policies, rollouts = self._status, self._team.policies, list[Rollout]()

        def collect_here() -> tuple[Summary, list[str]]:
            with self._signals.allowed():
                parts, summary = self.experience.collect([one.act for one in self._team.learners])
            rollouts.extend(parts)
            return summary, self.experience.notes if self._is_first else []

        outcomes = status.processes.together(collect_here)
        self._summaries = [summary for summary, _ in outcomes]
        status.incoming_steps = sum(summary.env_steps for summary in self._summaries)
        for group, (policy, rollout) in enumerate(zip(policies.values(), rollouts, strict=True)):
            seen = [summary.groups[group] for summary in self._summaries]
            rollout.shares = tuple(one.samples for one in seen)
            has_masks = any(one.has_masks for one in seen)
            # An agent that has masks may first appear in any rollout.
            if has_masks if status.run.roster else self._is_first:
                policy.trained_with_masks.fill_(has_masks)
        for note in dict.fromkeys(note for _, notes in outcomes for note in notes):
            rank_zero_info(note)
        if len(rollouts) == 1:
            return rollouts[0]
        return Rollouts(groups=dict(zip(policies, rollouts, strict=True)))

    def on_train_batch_start(
        self, trainer: Trainer, module: LightningModule, batch: object, index: int
    ) -> None:
        if not self._summaries:
            raise PPOError(
                "PPOModule collects its own data, so give fit no dataloader or datamodule."
            )

    @contextlib.contextmanager
    def updating(
        self, module: LightningModule, batch: Rollout | Rollouts
    ) -> Iterator[list[tuple[Learner, Rollout]]]:
        """Around the passes of `training_step`, which count in whole or not at all."""
        status = self._status
        if not self._summaries:
            raise PPOError("training_step learns from a rollout only once. Raise n_epochs instead.")
        self._check_changes(module)
        private.silence_step_counters(module.trainer)
        status.can_save = False
        try:
            # A process that left in the middle would leave the others waiting for it.
            with (
                self._team.updating(_parts(batch)) as lessons,
                self._signals.allowed(status.processes.count == 1),
            ):
                yield lessons
        except BaseException:
            status.can_save = True
            raise
        self._commit(module.trainer)

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: object, batch: Rollout, index: int
    ) -> None:
        if self._summaries:
            # A subclass's `training_step` has made an update of its own, or none.
            self._commit(trainer)

    def _commit(self, trainer: Trainer) -> None:
        status = self._status
        status.can_save = False
        self._team.commit(self._summaries)
        private.set_global_step(trainer, self._global_step + 1)
        status.diagnostics, status.can_save = self._team.diagnostics, True
        if advice := self.experience.pace.advice(self._summaries[0].env_steps):
            rank_zero_info(advice)
        self._summaries, self._is_first = [], False

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self._summaries:
            raise PPOError(
                "on_train_batch_start returned -1, but a rollout cannot be dropped. To skip its "
                "update, return early from training_step."
            )

    def on_save_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, object]
    ) -> None:
        if self._experience is not None:
            self._team.rates.notice_changes()

    def teardown(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self._close()
        if private.is_in_child_process(trainer):
            # PyTorch marks the hook, which a bound method does not allow.
            module.register_state_dict_post_hook(partial(self._status.run.add_progress_to))

    def on_exception(
        self, trainer: Trainer, module: LightningModule, exception: BaseException
    ) -> None:
        # The environments may be past closing properly, and the checkpoint is still to be saved.
        with contextlib.suppress(Exception):
            self._close()

    def _close(self) -> None:
        experience, self._experience = self._experience, None
        if experience is None:
            return
        if self._status.can_save:
            self._team.rates.notice_changes()
            self._host.keep_optimizers(self._status.run)
        experience.close()

    def _check_changes(self, module: LightningModule) -> None:
        refusals.check_changes(self._status.module, module.hparams, self._team.policies)


def _parts(batch: Rollout | Rollouts) -> list[Rollout]:
    return list(batch.groups.values()) if isinstance(batch, Rollouts) else [batch]


_OURS = (
    *(SaveFirst, StopSignals, Fit, Budget, Reporter, AveragedPolicy, Evaluator, Monitors),
    *(Threads, AgreeOnStopping, RunCheckpoints, SlurmJob, WandbExtras),
)
