"""One call of `fit`: collects rollouts, and commits each update whole or not at all."""

import contextlib
import functools
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from ppo_lightning.algorithm.moments import pool
from ppo_lightning.algorithm.schedules import Coefficients, coefficients_at
from ppo_lightning.algorithm.seeds import Stream, generator, spawn_seeds
from ppo_lightning.engines.base import Engine, PassReport, Targets
from ppo_lightning.engines.choice import choose_engine
from ppo_lightning.envs.contract import Envs
from ppo_lightning.errors import PPOError, diverged
from ppo_lightning.references import to_plain
from ppo_lightning.rollout.collector import Collector, Summary
from ppo_lightning.rollout.processes import Processes
from ppo_lightning.rollout.record import Rollout
from ppo_lightning.training import internals
from ppo_lightning.training.metrics import (
    EPISODE_WINDOW,
    EpisodeMetrics,
    intermittent_keys,
    publish,
    update_metrics,
)
from ppo_lightning.training.optimizers import LearningRates
from ppo_lightning.training.signals import StopSignals
from ppo_lightning.training.state import hand_back

_FLUSH_SECONDS = 2


@dataclass
class Update:
    """What `training_step` needs for one rollout, and what it leaves for the logs."""

    coefficients: Coefficients
    rng: np.random.Generator
    targets: Targets = field(init=False)
    first_targets: Targets = field(init=False)
    reports: list[PassReport] = field(default_factory=list)

    def record(self, report: PassReport) -> None:
        if not self.reports:
            self.first_targets = self.targets
        self.reports.append(report)


class Run(Callback):
    """A callback, so that a subclass of `PPOModule` may override any hook without calling super.

    `metrics` is the latest rollout's row.
    """

    def __init__(self, module: Any, base: type) -> None:
        self.module, self._base = module, base
        self.signals, self.processes = StopSignals(), Processes()
        self.metrics: dict[str, float] = {}
        # True once there are weights and optimisers worth saving, and while they are whole.
        self.can_save = False
        # True when every process is raising at the same point, so that they can still meet.
        self.failed_together = False
        self._episode_metrics = EpisodeMetrics(module.settings.env_options.info_keys)
        self._envs: Envs | None = None
        self._engine: Engine | None = None
        self._collector: Collector | None = None
        self._summaries: list[Summary] = []

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        if trainer.global_step and not module.env_steps:
            raise PPOError(
                "This Trainer has fitted another run, whose checkpoints and logs this one would "
                "overwrite. Make a new Trainer for each run."
            )
        state, name = module._state, type(module).__name__
        if state.trained_by not in ("", name):
            rank_zero_warn(f"{state.trained_by} has trained this run so far, and {name} goes on.")
        state.trained_by = name
        self.processes = Processes(trainer.global_rank, trainer.world_size, module.device)
        self._rates = LearningRates(trainer.optimizers, module.settings.learning_rate)
        state.seed = self.processes.broadcast(state.seed)
        module._refresh_hyperparameters()
        for logger in trainer.loggers:
            logger.log_hyperparams(to_plain(dict(module.hparams)))
        if (module.settings.batch_size or math.inf) < trainer.world_size:
            raise PPOError(
                f"batch_size counts samples over all {trainer.world_size} processes, so it must be "
                f"at least that, not {module.settings.batch_size}."
            )
        if module.env_steps >= module.settings.total_timesteps:
            rank_zero_info(
                f"The budget of {module.settings.total_timesteps:,} steps is already spent. Raise "
                "total_timesteps to go on, or use init_from to start afresh from these weights."
            )
            trainer.should_stop = True

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        if trainer.ckpt_path is None:
            for optimizer, state in zip(trainer.optimizers, module._optimizer_states, strict=False):
                optimizer.load_state_dict(state)
        self.signals.install(internals.requeue_signal(trainer))
        self._started = self._flushed = time.perf_counter()
        self._steps_before, self._seconds_before = module.env_steps, module._state.seconds
        self.can_save = True

    def on_train_epoch_start(self, trainer: Trainer, module: Any) -> None:
        self._coefficients = coefficients_at(module.settings, module.env_steps)
        self._rates.set(self._coefficients.learning_rate)

    @property
    def engine(self) -> Engine:
        """Chosen at first use, by when every callback has had its chance to add hooks."""
        if self._engine is None:
            self._engine = choose_engine(self.module, self._base, self.processes)
        return self._engine

    def collect(self) -> Rollout:
        """If one process fails or is told to stop, all of them raise."""
        engine, state, first = self.engine, self.module._state, self._collector is None
        try:
            with self.signals.allowed():
                loss_of_episodes = self._start() if first else None
                assert self._collector is not None
                rollout, summary = self._collector.collect(engine.act, state.rollouts)
        except BaseException as error:
            self._share(error)
            raise
        self._summaries = self._share(summary)
        if first:
            self.module.policy.trained_with_masks.fill_(rollout.masks is not None)
            for reason in [r for r in self.processes.exchange(loss_of_episodes) if r][:1]:
                rank_zero_info(f"Starting new episodes, so the resume is not exact: {reason}.")
        rollout.shares = tuple(summary.samples for summary in self._summaries)
        rollout.return_moments = functools.reduce(pool, [s.return_moments for s in self._summaries])
        return rollout

    def _start(self) -> str | None:
        """Make the environments. Gives the reason, if episodes in progress are lost."""
        module, rank = self.module, self.processes.rank
        state, settings, policy = module._state, module.settings, module.policy
        (seed,) = spawn_seeds(1, state.seed, Stream.ENVIRONMENTS, rank, state.rollouts)
        cutoff = settings.env_options.whole_episodes
        self._envs = module._source.open(
            policy.layout, module._source.count(settings.n_envs), seed, cutoff
        )
        if cutoff and self._envs.time_limit is None:
            rank_zero_info(
                "The environment has no time limit, so whole_episodes cuts an episode at "
                f"{settings.env_options.episode_cutoff:,} steps (env_options.episode_cutoff)."
            )
        self._collector = Collector(self._envs, settings, policy.state_size, state.seed, rank)
        if not state.bookmarks:
            return None
        if len(state.bookmarks) != self.processes.count:
            return "the number of processes has changed"
        return self._collector.restore(state.bookmarks[rank])

    def _share(self, outcome: Summary | BaseException) -> list[Any]:
        failed = isinstance(outcome, BaseException)
        outcomes = self.processes.exchange(repr(outcome) if failed else outcome)
        failures = [(rank, error) for rank, error in enumerate(outcomes) if isinstance(error, str)]
        self.failed_together = bool(failures)
        if failures and not failed:
            raise PPOError("Stopping, because process {} did: {}".format(*failures[0]))
        return outcomes

    @contextlib.contextmanager
    def updating(self) -> Iterator[Update]:
        """If the update fails, diverges or is interrupted, the previous weights are put back."""
        module, engine, state = self.module, self.engine, self.module._state
        place = self.processes.rank, state.rollouts
        update = Update(self._coefficients, generator(state.seed, Stream.MINIBATCHES, *place))
        internals.silence_step_counters(module.trainer)
        internals.set_logging_step(
            module.trainer, state.env_steps + sum(s.samples for s in self._summaries)
        )
        restore = engine.snapshot()
        self.can_save = False
        try:
            # A process that left in the middle would leave the others waiting for it.
            with self.signals.allowed(self.processes.count == 1), self._own_randomness(*place):
                yield update
                diagnostics = engine.conclude(update.first_targets, update.reports)
            metrics = update_metrics(
                diagnostics, update.coefficients, module.settings.vf_coef, module.actor.log_std
            )
            self._require_finite(metrics)
        except BaseException:
            restore()
            self.can_save = True
            raise
        self._commit(int(diagnostics["passes"]))
        self.can_save = True
        self._report(metrics)

    @contextlib.contextmanager
    def _own_randomness(self, *place: int) -> Iterator[None]:
        """Dropout and users' losses draw from the global generator. Make that resumable."""
        if self.engine.name == "fused":
            yield
            return
        device = self.module.device
        with torch.random.fork_rng(
            [] if device.type == "cpu" else [device], device_type=device.type
        ):
            torch.manual_seed(spawn_seeds(1, self.module._state.seed, Stream.DROPOUT, *place)[0])
            yield

    def _require_finite(self, metrics: dict[str, float]) -> None:
        broken = [name for name, value in metrics.items() if not math.isfinite(value)]
        if broken or not self.engine.weights_are_finite():
            self.failed_together = True
            raise diverged(
                f"the update after step {self.module.env_steps:,} left "
                f"{broken[0] if broken else 'a weight'} not finite, and has been undone"
            )

    def _commit(self, passes: int) -> None:
        state, policy = self.module._state, self.module.policy
        for summary in self._summaries:
            policy.observation_statistics.absorb(summary.observation_moments)
            policy.return_statistics.absorb(summary.return_moments)
            state.env_steps += summary.samples
        # Each process's latest episodes, so that none crowds the others out of the window.
        share = math.ceil(EPISODE_WINDOW / len(self._summaries))
        latest = [episode for summary in self._summaries for episode in summary.episodes[-share:]]
        state.recent_episodes = (state.recent_episodes + latest)[-EPISODE_WINDOW:]
        state.bookmarks = [summary.bookmark for summary in self._summaries]
        state.rollouts += 1
        state.passes += passes
        state.seconds = self._seconds_before + time.perf_counter() - self._started
        internals.count_global_step(self.module.trainer)
        if state.env_steps >= self.module.settings.total_timesteps:
            self.module.trainer.should_stop = True

    def _report(self, update_metrics: dict[str, float]) -> None:
        state = self.module._state
        self.metrics = self._episode_metrics(state.recent_episodes) | update_metrics
        self.metrics |= {
            "train/n_updates": state.passes,
            "time/fps": (state.env_steps - self._steps_before)
            / (state.seconds - self._seconds_before),
            "time/iterations": state.rollouts,
            "time/time_elapsed": state.seconds,
            "time/total_timesteps": state.env_steps,
        }
        publish(self.module.trainer, self.metrics, state.env_steps)

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        internals.wake_monitors(trainer, intermittent_keys(module.settings), self.metrics)
        if time.perf_counter() - self._flushed > _FLUSH_SECONDS:
            self._flushed = time.perf_counter()
            for logger in trainer.loggers:
                logger.save()

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self.signals.raise_if_received()

    def teardown(self, trainer: Trainer, module: Any, stage: str) -> None:
        self._close(trainer)
        if internals.is_in_child_process(trainer):
            module.register_state_dict_post_hook(hand_back)

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        # The environments may be past closing properly, and the checkpoint is still to be saved.
        with contextlib.suppress(Exception):
            self._close(trainer)

    def _close(self, trainer: Trainer) -> None:
        engine, envs, self._engine, self._envs, self._collector = (
            self._engine,
            self._envs,
            None,
            None,
            None,
        )
        if engine is not None:
            engine.close()
            self.module._optimizer_states = [
                optimizer.state_dict() for optimizer in trainer.optimizers
            ]
        if envs is not None:
            envs.close()
