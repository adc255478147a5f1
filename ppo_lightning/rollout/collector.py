"""Collects rollouts and evaluation episodes by running the policies in a process's environments."""

import abc
import functools
import itertools
import math
import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from ppo_lightning.algorithm.moments import Moments
from ppo_lightning.algorithm.schedules import coefficients_at
from ppo_lightning.algorithm.seeds import RandomStream, generator, spawn_seeds
from ppo_lightning.envs.spaces.arrays import Array, like
from ppo_lightning.envs.stepping.base import EnvRunner, SingleAgentRunner
from ppo_lightning.envs.stepping.buffer import ActionChooser, RolloutBuffer, UnusableValueError
from ppo_lightning.envs.stepping.single import AttributeSchedule, EpisodeReplay, ReplayMismatchError
from ppo_lightning.envs.stepping.vector import VectorEnvRunner
from ppo_lightning.envs.values import (
    CHECKSUM,
    UNREPORTED,
    Episode,
    InfoKeysSeen,
    checksum_of,
    checksums,
    to_numpy,
)
from ppo_lightning.errors import PPOError, diverged
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.action_rate import action_changes
from ppo_lightning.rollout.behaviours import BehaviourPolicy, noise_for
from ppo_lightning.rollout.episode_log import EpisodeLog
from ppo_lightning.rollout.episodes import EPISODE_WINDOW, EpisodeTracker
from ppo_lightning.rollout.rollout import Rollout
from ppo_lightning.rollout.state import AttributeChange, CollectorState, RunState
from ppo_lightning.rollout.trajectories import Trajectories
from ppo_lightning.settings.options import REPLAY_LIMIT, Settings

_EVALUATION_STEPS = 100
_NO_REPLAY = "these environments cannot be replayed"
E = TypeVar("E", bound=EnvRunner)
# An engine's `act`: given a buffer and sampling noise, it opens a context that chooses actions.
Act = Callable[[RolloutBuffer, Array], AbstractContextManager[ActionChooser]]


class RolloutStatistics(NamedTuple):
    """What one process measured in a rollout, for one policy: counts, moments and total costs.

    The processes' statistics are merged after the update.
    """

    samples: int
    observation_moments: Moments | None
    has_masks: bool
    set_moments: list[Moments | None]
    costs: dict[str, float]

    @classmethod
    def of(cls, rollout: Rollout, has_masks: bool, policy: Policy) -> "RolloutStatistics":
        """Measure the observations and the costs of `rollout`."""
        own, *of_sets = policy.moments_of(rollout.observations.take(slice(rollout.n_samples)))
        costs = {key: float(rollout.infos[key].double().sum()) for key in policy.layout.constraints}
        return cls(rollout.n_samples, own, has_masks, of_sets, costs)


class RolloutSummary(NamedTuple):
    """A summary of one process's rollout, for the other processes, the statistics and the logs."""

    env_steps: int
    groups: list[RolloutStatistics]
    episodes: list[Episode]
    collector_state: CollectorState
    restarts: int
    # The returns of `episodes` by environment, for the first `EPISODE_WINDOW` environments.
    returns_by_env: list[list[float]]
    # The requested info keys that some step's info has lacked.
    sparse_keys: set[str]
    # The mean of each number that a simulator has logged.
    env_logs: dict[str, float]


class CollectedSteps(NamedTuple):
    """The raw result of a collector's stepping loop, before it is summarised.

    `rollouts` and `has_masks` have an entry for each group of agents. Each finished episode is
    paired with the index of its environment.
    """

    rollouts: list[Rollout]
    has_masks: list[bool]
    episodes: list[tuple[int, Episode]]
    env_steps: int
    keys_seen: InfoKeysSeen


class Collector(abc.ABC, Generic[E]):
    """Collects rollouts from one process's environments, and restores their episodes on a resume.

    This is the base of the single-agent and the multi-agent collector. Each adds its stepping loop,
    and its way to store and replay unfinished episodes.
    """

    def __init__(
        self, envs: E, policies: Sequence[Policy], settings: Settings, state: RunState, rank: int
    ) -> None:
        self._envs, self._policies, self._settings = envs, policies, settings
        self._state, self._seed, self._rank = state, state.seed, rank
        options = self._options = settings.env_options
        self._replay_limit = REPLAY_LIMIT if options.replay_limit is None else options.replay_limit
        if options.stagger and not (envs.can_reset_one or envs.has_clocks):
            raise PPOError(
                "env_options.stagger needs separate single-agent environments, EnvPool, or a "
                "simulator with episode_length_buf and max_episode_length. Set it to false."
            )
        # An environment whose episode ends at step `closes_at` of a rollout or later goes idle.
        self._capacity, self._closes_at, self._cutoff = settings.n_steps, math.inf, math.inf
        if options.whole_episodes:
            self._cutoff = longest = envs.time_limit or options.episode_cutoff
            self._capacity, self._closes_at = settings.n_steps + longest, settings.n_steps - 1
        # The steps that each environment has taken, over the whole run.
        self.elapsed = 0

    @staticmethod
    @abc.abstractmethod
    def run_episodes(
        envs: E, behaviours: Sequence[BehaviourPolicy], seeds: list[int], cutoff: int, /
    ) -> list[Episode]:
        """Run an evaluation episode from each seed, and return each one's return and other totals.

        `behaviours` chooses the actions for each group of agents. Nothing is learned. In each round
        every environment runs one episode, so that short ones are not favoured.
        """

    @abc.abstractmethod
    def _collect_steps(self, acts: Sequence[Act], number: int) -> CollectedSteps:
        """Step the environments for rollout `number`, and advance the step counter `elapsed`.

        With several groups of agents, stepping goes on until at least one has a transition.
        """

    @abc.abstractmethod
    def _lengths(self) -> np.ndarray:
        """Return the length so far of each environment's unfinished episode."""

    @abc.abstractmethod
    def _in_progress(self) -> CollectorState:
        """Return what `_replay` needs to restore the unfinished episodes, besides their lengths.

        If they cannot be restored, the result holds the reason under `lost_because`.
        """

    @abc.abstractmethod
    def _replay(
        self, collector_state: CollectorState, changes: Sequence[AttributeSchedule]
    ) -> str | None:
        """Restore a resumed run's unfinished episodes by repeating their recorded actions.

        `changes` holds the attributes that were set on each environment along the way. Return None,
        or the reason why the episodes cannot be restored. It may raise `ReplayMismatchError`.
        """

    def collect(self, acts: Sequence[Act], number: int) -> tuple[list[Rollout], RolloutSummary]:
        """Collect the run's rollout `number`, counted from 0, and return it with its summary.

        `acts` holds the function that chooses actions for each group of agents, and each group gets
        its own `Rollout`.
        """
        collected = self._collect_steps(acts, number)
        self._check_costs(collected)
        groups = list(
            map(RolloutStatistics.of, collected.rollouts, collected.has_masks, self._policies)
        )
        rollouts = [
            part.narrowed(statistics.observation_moments).replace(
                present=policy.presenter(), layout=policy.layout.observations
            )
            for policy, part, statistics in zip(
                self._policies, collected.rollouts, groups, strict=True
            )
        ]
        collector_state = {"elapsed": self.elapsed} | self._collector_state()
        restarts = self._envs.restarts.new
        episodes = [episode for _, episode in collected.episodes]
        returns = [list[float]() for _ in range(min(self._envs.n_envs, EPISODE_WINDOW))]
        for env, episode in collected.episodes:
            if env < len(returns):
                returns[env].append(episode["return"])
        return rollouts, RolloutSummary(
            collected.env_steps,
            groups,
            episodes,
            collector_state,
            restarts,
            returns,
            collected.keys_seen.lacked,
            self._envs.take_logs(),
        )

    def _check_costs(self, collected: CollectedSteps) -> None:
        """Raise if a constraint's cost is missing from the infos, or is not finite."""
        for key in self._settings.constraints:
            if not (key in collected.keys_seen.held or key in self._state.sparse_costs):
                raise PPOError(
                    f"constraints names {key!r}, which no info has held in a whole rollout. Give "
                    "it at every step, as 0 where there is no cost."
                )
            if not all(rollout.infos[key].isfinite().all() for rollout in collected.rollouts):
                raise PPOError(f"info[{key!r}], which constraints names, was NaN or infinite.")

    def _seeds(self, number: int) -> list[int]:
        """Return a reset seed for each environment. The seeds change after each crash."""
        place = self._rank, number, *range(1, self._state.crashes + 1)
        return spawn_seeds(self._envs.n_envs, self._seed, RandomStream.ENVIRONMENTS, *place)

    def _noise(self, steps: RolloutBuffer, rng: np.random.Generator) -> Array:
        """Draw the noise from which a rollout's actions are sampled."""
        exponent = coefficients_at(self._settings, self._state.env_steps).noise_exponent
        return noise_for(steps, rng, exponent)

    def _collector_state(self) -> CollectorState:
        """Return what a resume needs to restore the unfinished episodes, or why it cannot."""
        if self._options.whole_episodes:
            return {}
        lengths, limit = self._lengths(), self._replay_limit
        if not (limit and self._envs.sub_envs):
            return {"lost_because": _NO_REPLAY if limit else "replay_limit was 0"}
        if lengths.max() > limit:
            return {"lost_because": f"an episode was past replay_limit, {limit:,} steps"}
        return {"lengths": lengths} | self._in_progress()

    def restore(
        self,
        n_processes: int,
        changes: Callable[[], list[AttributeChange]],
        say: Callable[[str], None],
    ) -> str | None:
        """Restore the unfinished episodes of a resumed run, by replaying their actions.

        If they are lost, return the reason why new episodes will start instead.
        """
        collector_states, envs, limit = self._state.collector_states, self._envs, self._replay_limit
        collector_state = collector_states[self._rank % len(collector_states)]
        self.elapsed = collector_state["elapsed"]
        if len(collector_states) != n_processes:
            return "the number of processes has changed"
        if (
            "lost_because" in collector_state
            or "lengths" not in collector_state
            or self._options.whole_episodes
        ):
            return collector_state.get("lost_because")
        if len(lengths := to_numpy(collector_state["lengths"])) != envs.n_envs:
            return "the number of environments has changed"
        if lengths.max() > limit or not limit:
            return f"replay_limit is {limit:,}"
        if lengths.any() and not envs.owned and self._options.replay_limit is None:
            return "env is an instance, which is replayed only if you set env_options.replay_limit"
        if not envs.sub_envs:
            return _NO_REPLAY
        if lengths.any():
            say(
                f"Sending {lengths.sum():,} actions again, to restore the episodes in progress "
                "(env_options.replay_limit: 0 sends none)."
            )
        timed = changes()
        schedules = [
            [(at - self.elapsed + length, name, values[env]) for at, name, values in timed]
            for env, length in enumerate(lengths.tolist())
        ]
        try:
            return self._replay(collector_state, schedules)
        except ReplayMismatchError:
            return "replaying them did not lead to the saved observations"


def run_steps(
    envs: SingleAgentRunner,
    steps: RolloutBuffer,
    acting_context: AbstractContextManager[ActionChooser],
    count: int,
) -> None:
    """Take `count` steps in the environments, and raise if they or the policy gave a bad value."""
    try:
        with acting_context as acting:
            envs.run(steps, acting, count)
    except UnusableValueError:
        steps.check()
        raise diverged("the policy's actions are no longer finite") from None
    steps.check()


class SingleAgentCollector(Collector[SingleAgentRunner]):
    """Collects rollouts from single-agent environments, and records their episodes for replay."""

    _steps: RolloutBuffer | None = None

    @staticmethod
    def run_episodes(
        envs: SingleAgentRunner,
        behaviours: Sequence[BehaviourPolicy],
        seeds: list[int],
        cutoff: int,
        trajectories: list[Trajectories] | None = None,
    ) -> list[Episode]:
        """Run an episode from each seed. Their steps are appended to any list of `trajectories`."""
        (behaviour,), episodes = behaviours, []
        for start in range(0, len(seeds), envs.n_envs):
            wanted = seeds[start : start + envs.n_envs]
            spare = envs.n_envs - len(wanted)
            steps = envs.reset(wanted + wanted[:1] * spare, _EVALUATION_STEPS, behaviour.device)
            steps.add_memory(behaviour.state_size)
            steps.closes_at = 0
            for env in range(len(wanted), envs.n_envs):
                steps.retire(env, 0)
            tracker, finished = (
                EpisodeTracker(envs.n_envs, envs.layout.constraints),
                dict[int, Episode](),
            )
            sums = np.zeros(envs.n_envs, np.int64)
            log = EpisodeLog(len(wanted), records=trajectories is not None)
            while not steps.idle.all():
                left = cutoff - int(tracker.lengths[~steps.idle].max())
                run_steps(envs, steps, behaviour.begin(steps), min(steps.capacity, left))
                finished.update(tracker.finished(steps))
                sums += _checksum_of_each_env(steps)
                log.add(steps)
                steps.idle |= tracker.lengths >= cutoff
                steps.rewind()
            unreported = {*envs.layout.constraints} - steps.keys.held
            for env in range(len(wanted)):
                episode = finished.get(env) or tracker.so_far(env)
                actions = log.env_actions(env, int(episode["length"]))
                if trajectories is not None:
                    trajectories.append(log.trajectory(env, len(actions)))
                episodes.append(
                    episode
                    | action_changes(envs.layout.actions, actions)
                    | {CHECKSUM: int(sums[env])}
                    | {UNREPORTED + key: 1 for key in unreported}
                )
        return episodes

    def _reset(self, number: int, replays: Sequence[EpisodeReplay] = ()) -> RolloutBuffer:
        """Reset the environments, or replay the given episodes, and return a new buffer."""
        n_envs, (policy,) = self._envs.n_envs, self._policies
        steps = self._envs.reset(self._seeds(number), self._capacity, policy.device, replays)
        steps.add_memory(policy.state_size)
        steps.elapsed, steps.closes_at, self._reset_at = self.elapsed, self._closes_at, number
        self._tracker = EpisodeTracker(n_envs, steps.layout.constraints)
        is_staggered = self._options.stagger and not self._options.whole_episodes
        if is_staggered and isinstance(self._envs, VectorEnvRunner) and self._envs.has_clocks:
            rng = generator(self._seed, RandomStream.STAGGERING, self._rank, number)
            self._tracker.skipped = self._envs.stagger_clocks(rng)
        # The steps of each episode that were skipped, until a rollout has been told of them.
        self._head_starts = self._tracker.skipped.copy()
        # For each episode in progress, while it is short enough to replay: a row for each step,
        # with its action and then the checksum of the observation that the action answered.
        self._histories = [np.zeros((0, steps.layout.actions.width + 1))] * n_envs
        return steps

    def _collect_steps(self, acts: Sequence[Act], number: int) -> CollectedSteps:
        (act,) = acts
        if self._steps is None or self._options.whole_episodes:
            self._steps = self._reset(number)
        steps, rng = self._steps, generator(self._seed, RandomStream.ACTIONS, self._rank, number)
        steps.reallocate()
        # A very short buffer can hold nothing but reset steps.
        while not steps.grid(steps.valid).any():
            if steps.length:
                self._tracker.finished(steps)
                steps.rewind()
            run_steps(self._envs, steps, act(steps, self._noise(steps, rng)), steps.capacity)
        episodes = self._tracker.finished(steps)
        if self._envs.sub_envs and not self._options.whole_episodes:
            self._extend_histories(steps)
        rollout = Rollout.from_steps(steps, self._head_starts)
        self._head_starts = np.zeros_like(self._head_starts)
        steps.rewind()
        self.elapsed = steps.elapsed
        if self._options.stagger and self._envs.can_reset_one:
            self._stagger(steps, number + 1)
        return CollectedSteps(
            [rollout], [steps.has_own_masks], episodes, rollout.n_samples, steps.keys
        )

    def _stagger(self, steps: RolloutBuffer, rollouts: int) -> None:
        """Reset one environment early, so that long episodes do not all run in phase.

        k rollouts after all were reset, environment k starts over if it is still in phase in a long
        episode. Otherwise each rollout would show one part of the episode, and the policy would
        forget the rest.
        """
        env, lengths = rollouts - self._reset_at, self._lengths()
        if env < self._envs.n_envs and lengths[env] == lengths[0] >= self._capacity:
            self._envs.reset_one(steps, env, self._seeds(rollouts)[env])
            self._tracker.totals[env], self._histories[env] = 0, self._histories[env][:0]

    def _extend_histories(self, steps: RolloutBuffer) -> None:
        """Record the buffer's actions and observation checksums, for replay on a resume."""
        observed = checksums(*steps.observations.take(slice(steps.length * steps.n_envs))[:2])
        records = np.dstack([steps.grid(steps.env_actions), steps.grid(observed)])
        for env, length in enumerate(self._lengths()):
            count = length if length <= self._replay_limit else 0
            history = np.concatenate([self._histories[env], records[:, env]])
            self._histories[env] = history[len(history) - count :]

    def _lengths(self) -> np.ndarray:
        return self._tracker.lengths.astype(int)

    def _in_progress(self) -> CollectorState:
        if None in (origins := [sub_env.origin() for sub_env in self._envs.sub_envs]):
            return {"lost_because": "an environment's np_random is not Gymnasium's"}
        steps, history = self._steps, np.concatenate(self._histories)
        assert steps is not None
        return {
            "origins": origins,
            "reset_at": self._reset_at,
            "commands": history[:, :-1],
            "checksums": history[:, -1],
            "returns": self._tracker.totals[:, 1].copy(),
            "costs": dict(
                zip(steps.layout.constraints, self._tracker.totals.T[2:].copy(), strict=True)
            ),
            "states": steps.states[steps.rows(0)].copy(),
            "first": steps.first[steps.rows(0)].copy(),
            "fingerprint": _fingerprint(steps),
        }

    def _replay(
        self, collector_state: CollectorState, changes: Sequence[AttributeSchedule]
    ) -> None:
        lengths, env_actions = (
            to_numpy(collector_state["lengths"]),
            to_numpy(collector_state["commands"]),
        )
        records = np.column_stack([env_actions, to_numpy(collector_state["checksums"])])
        histories, layout = np.split(records, lengths.cumsum()[:-1]), self._envs.layout
        leaves = list(layout.observations.columns), layout.observations.images
        replays = [
            EpisodeReplay(
                origin,
                [layout.actions.decode(env_action) for env_action in history[:, :-1]],
                history[:, -1].astype(np.int64).tolist(),
                functools.partial(checksum_of, *leaves),
                own,
            )
            for origin, history, own in zip(
                collector_state["origins"], histories, changes, strict=True
            )
        ]
        steps = self._reset(0, replays)
        self._reset_at = collector_state.get("reset_at", 0)
        if _fingerprint(steps) != collector_state["fingerprint"]:
            raise ReplayMismatchError
        steps.first[steps.rows(0)] = to_numpy(collector_state.get("first", lengths == 0))
        steps.states[steps.rows(0)] = like(collector_state["states"], steps.states)
        costs = (
            collector_state.get("costs", {}).get(key, 0 * lengths) for key in layout.constraints
        )
        self._tracker.totals[:] = np.column_stack(
            [lengths, *map(to_numpy, [collector_state["returns"], *costs])]
        )
        self._steps, self._histories = steps, histories


def _checksum_of_each_env(steps: RolloutBuffer) -> np.ndarray:
    """Return, for each environment, a checksum of the observations that it has acted on.

    It is the sum of their own checksums, and serves to tell whether episodes were identical.
    """
    features, images, _ = steps.observations.take(slice(steps.length * steps.n_envs))
    # Images on a device are not worth fetching for this.
    rows = checksums(to_numpy(features), images if steps.device is None else ())
    return (steps.grid(rows) * steps.grid(steps.valid)).sum(0)


def _fingerprint(steps: RolloutBuffer) -> int:
    """Return a checksum of the observations in the buffer's first step, to verify a replay."""
    features, images, sets = steps.observations.take(steps.rows(0))
    arrays = features.astype("f"), *images, *itertools.chain(*sets)
    return zlib.crc32(b"".join(array.tobytes() for array in arrays))
