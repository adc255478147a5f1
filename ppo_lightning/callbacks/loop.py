"""The training loop: collects a rollout, and then commits or rolls back its update.

Lightning calls the methods in the order in which they stand here. Each rollout is one Lightning
epoch of one batch.
"""

import contextlib
import itertools
import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info

from ppo_lightning.algorithm.schedules import base_rate
from ppo_lightning.callbacks import private, refusals
from ppo_lightning.callbacks.adapter import LightningAdapter
from ppo_lightning.callbacks.signals import StopSignals
from ppo_lightning.errors import PPOError
from ppo_lightning.rollout.collector import RolloutSummary
from ppo_lightning.rollout.dataset import RolloutSource
from ppo_lightning.rollout.processes import ProcessGroup
from ppo_lightning.rollout.rollout import GroupRollouts, Rollout
from ppo_lightning.run.live import LiveRun
from ppo_lightning.run.planning import check_evaluation
from ppo_lightning.settings.memory_limit import within_memory
from ppo_lightning.settings.references import importable_name, to_plain
from ppo_lightning.update import preset
from ppo_lightning.update.extension import CLONE_PENALTY, TEACHER, Extension
from ppo_lightning.update.learner import Learner
from ppo_lightning.update.learner_group import LearnerGroup


class TrainingLoop(Callback):
    """Drives a fit: owns the training environments and the learners, and commits each update.

    It is a callback so that a subclass of `PPOModule` may override any hook without calling super.
    """

    def __init__(self, run: LiveRun, signals: StopSignals, base: type) -> None:
        self._run, self._signals, self._base = run, signals, base
        self._rollout_source: RolloutSource | None = None
        # One summary for each process, held from a rollout's collection until it is committed.
        self._summaries: list[RolloutSummary] = []

    @classmethod
    def running(cls, module: LightningModule) -> "TrainingLoop | None":
        """Return the callback that drives the module's current fit, or None outside a fit."""
        trainer = private.trainer_of(module)
        loops = private.callbacks_of(trainer) if trainer else []
        return next((one for one in loops if isinstance(one, cls) and one.is_running), None)

    @property
    def is_running(self) -> bool:
        return self._rollout_source is not None

    @classmethod
    def of(cls, module: LightningModule) -> "TrainingLoop":
        """Return the callback that drives the module's current fit, or raise outside a fit."""
        if loop := cls.running(module):
            return loop
        raise PPOError(
            "The training environments exist only during a fit, from on_fit_start to on_fit_end. "
            "Use a hook such as on_train_epoch_start, or env_options.kwargs."
        )

    @property
    def rollout_source(self) -> RolloutSource:
        assert self._rollout_source is not None
        return self._rollout_source

    @property
    def learners(self) -> list[Learner]:
        """The learner of each group of agents."""
        return self._learners.learners

    @property
    def extensions(self) -> dict[str, Extension]:
        """The run's optional additions to PPO, such as exploration or constraints, by name."""
        return self._learners.extensions

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        """Check the setup, create the rollout source and learners, and run any behaviour cloning.

        By now the optimisers exist, and all of a checkpoint but their state has been restored.
        """
        run, state, settings = self._run, self._run.state, self._run.settings
        self._adapter = adapter = LightningAdapter(trainer, module, self._base)
        adapter.accept_old_optimizers()
        refusals.check_start(trainer, run, adapter)
        run.source.use_device(str(module.device))
        if run.has_new_rate:
            adapter.warn_of_unused_rate(base_rate(settings.learning_rate), bool(state.rollouts))
            run.has_new_rate = False
        state.trained_by, state.class_path = type(module).__name__, importable_name(type(module))
        run.processes = ProcessGroup(trainer.global_rank, trainer.world_size, module.device)
        state.seed = run.processes.broadcast(state.seed)
        if (
            settings.evaluation.every
            or run.is_scored_unasked
            or settings.demonstrations is not None
        ):
            check_evaluation(run)
        policies = list(module.group_policies.values())
        self._rollout_source = RolloutSource(
            run.source, run.multi_agent, policies, settings, state, run.processes, adapter.say
        )
        has_begun = (
            {CLONE_PENALTY, TEACHER} & state.features.keys()
            or state.is_arrival_scored
            or state.rollouts
        )
        if settings.demonstrations is not None and not has_begun:
            from ppo_lightning.extensions.cloning.start import clone_demonstrations

            clone_demonstrations(run, module.policy, trainer, self._rollout_source)
            self._rollout_source.adopt(settings := run.settings)
        module.hparams.update(run.plain_settings())
        if settings.preset:
            rank_zero_info(preset.describe(settings, run.left_open))
        for logger in trainer.loggers:
            logger.log_hyperparams(to_plain(dict(module.hparams)))
        agents = len(run.multi_agent.agents) - len(run.multi_agent.fixed) if run.multi_agent else 1
        self._learners = LearnerGroup(
            module.group_policies,
            settings,
            state,
            adapter,
            run.processes,
            agents,
            module.configure_extensions,
        )

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.ckpt_path is None:
            self._adapter.load_optimizers(self._run)
        self._learners.rates.notice_changes()
        self._is_first, self._run.can_save = True, True

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        refusals.check_changes(module, self._learners.policies)
        self._adapter.check_schedulers()
        self._learners.begin_rollout()
        self.rollout_source.throughput.begin_rollout()
        self._global_step = trainer.global_step

    def collect(self) -> Rollout | GroupRollouts:
        """Collect one rollout, which is the only batch of a Lightning epoch.

        If one process fails or is told to stop, all of them raise.
        """
        run, policies, rollouts = self._run, self._learners.policies, list[Rollout]()

        def collect_here() -> tuple[RolloutSummary, list[str]]:
            """Collect this process's rollouts, and return their summary and any notes to log."""
            with self._signals.allowed(), within_memory("A rollout"):
                parts, summary = self.rollout_source.collect(
                    [one.act for one in self._learners.learners]
                )
            rollouts.extend(parts)
            return summary, self.rollout_source.notes if self._is_first else []

        try:
            outcomes = run.processes.together(collect_here)
        finally:
            if run.processes.has_crashed:
                self.rollout_source.note_crash()
        self._summaries = [summary for summary, _ in outcomes]
        logs = [summary.env_logs for summary in self._summaries]
        run.env_logs = {
            key: statistics.fmean(one[key] for one in logs if key in one)
            for key in dict.fromkeys(itertools.chain(*logs))
        }
        run.incoming_steps = sum(summary.env_steps for summary in self._summaries)
        for group, (policy, rollout) in enumerate(zip(policies.values(), rollouts, strict=True)):
            seen = [summary.groups[group] for summary in self._summaries]
            rollout.shares = tuple(one.samples for one in seen)
            has_masks = any(one.has_masks for one in seen)
            # An agent that has masks may first appear in any rollout.
            if has_masks if run.multi_agent else self._is_first:
                policy.trained_with_masks.fill_(has_masks)
        for note in dict.fromkeys(note for _, notes in outcomes for note in notes):
            rank_zero_info(note)
        if len(rollouts) == 1:
            return rollouts[0]
        return GroupRollouts(groups=dict(zip(policies, rollouts, strict=True)))

    def on_train_batch_start(
        self, trainer: Trainer, module: LightningModule, batch: object, index: int
    ) -> None:
        if not self._summaries:
            raise PPOError(
                "PPOModule collects its own data, so give fit no dataloader or datamodule."
            )

    @contextlib.contextmanager
    def updating(
        self, module: LightningModule, batch: Rollout | GroupRollouts
    ) -> Iterator[list[tuple[Learner, Rollout]]]:
        """Wrap the PPO epochs of `training_step`: commit the update, or roll it back on an error.

        Yields each learner together with its rollout.
        """
        run = self._run
        if not self._summaries:
            raise PPOError("training_step learns from a rollout only once. Raise n_epochs instead.")
        refusals.check_changes(module, self._learners.policies)
        private.silence_step_counters(module.trainer)
        run.can_save = False
        try:
            # A process that left in the middle would leave the others waiting for it.
            with (
                within_memory("An update"),
                self._learners.updating(_parts(batch)) as learning_pairs,
                self._signals.allowed(run.processes.count == 1),
            ):
                yield learning_pairs
        except BaseException:
            run.can_save = True
            raise
        self._commit(module.trainer)

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: object, batch: Rollout, index: int
    ) -> None:
        if self._summaries:
            # A subclass's `training_step` has made an update of its own, or none.
            self._commit(trainer)

    def _commit(self, trainer: Trainer) -> None:
        """Finalise a PPO update: add it to the run's state, and advance `global_step`."""
        run = self._run
        run.can_save = False
        self._learners.commit(self._summaries)
        if run.multi_agent:
            run.multi_agent.end_rollout(run.state)
        self.rollout_source.reset_restart_count()
        private.set_global_step(trainer, self._global_step + 1)
        run.diagnostics, run.can_save = self._learners.diagnostics, True
        if advice := self.rollout_source.throughput.advice(self._summaries[0].env_steps):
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
        if self._rollout_source is not None:
            self._learners.store_state()

    def teardown(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        """Close the environments and, in a child process, send the run's state to the parent."""
        self._close()
        if private.is_in_child_process(trainer):
            # PyTorch sets an attribute on the hook, which a bound method does not allow.
            module.register_state_dict_post_hook(partial(self._run.add_progress_to))

    def on_exception(
        self, trainer: Trainer, module: LightningModule, exception: BaseException
    ) -> None:
        # The environments may be past closing properly, and the checkpoint is still to be saved.
        with contextlib.suppress(Exception):
            self._close()

    def _close(self) -> None:
        """Close the training environments, after storing the training state for later use.

        The state of the learners and optimisers is not stored if an update was left half done.
        """
        rollout_source, self._rollout_source = self._rollout_source, None
        if rollout_source is None:
            return
        if self._run.can_save:
            self._learners.store_state()
            self._adapter.keep_optimizers(self._run)
        rollout_source.close()


def _parts(batch: Rollout | GroupRollouts) -> list[Rollout]:
    """Return a batch as a list with one rollout for each group of agents."""
    return list(batch.groups.values()) if isinstance(batch, GroupRollouts) else [batch]
