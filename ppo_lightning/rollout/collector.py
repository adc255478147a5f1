"""Runs the policies in one process's environments, a rollout or an evaluation at a time."""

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
from ppo_lightning.envs.spaces.arrays import like
from ppo_lightning.envs.stepping.base import EnvRunner, SingleAgentRunner
from ppo_lightning.envs.stepping.buffer import ActionChooser, RolloutBuffer, UnusableValueError
from ppo_lightning.envs.stepping.local import LocalRunner
from ppo_lightning.envs.stepping.single import AttributeSchedule, EpisodeReplay, ReplayMismatchError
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
from ppo_lightning.rollout.behaviours import BehaviourPolicy, noise_for
from ppo_lightning.rollout.episodes import EPISODE_WINDOW, EpisodeTracker
from ppo_lightning.rollout.rollout import Rollout
from ppo_lightning.rollout.state import AttributeChange, CollectorState, RunState
from ppo_lightning.settings.options import REPLAY_LIMIT, Settings

_EVALUATION_STEPS = 100
_NO_REPLAY = "these environments cannot be replayed"
E = TypeVar("E", bound=EnvRunner)
# An engine's `act`: it sets a policy to work in those steps, with that noise.
Act = Callable[[RolloutBuffer, np.ndarray], AbstractContextManager[ActionChooser]]


class RolloutStatistics(NamedTuple):
    """Of one group's part of a rollout."""

    samples: int
    observation_moments: Moments | None
    has_masks: bool
    set_moments: list[Moments | None]
    costs: dict[str, float]

    @classmethod
    def of(cls, rollout: Rollout, has_masks: bool, policy: Policy) -> "RolloutStatistics":
        own, *of_sets = policy.moments_of(rollout.observations.take(slice(rollout.n_samples)))
        costs = {key: float(rollout.infos[key].double().sum()) for key in policy.layout.constraints}
        return cls(rollout.n_samples, own, has_masks, of_sets, costs)


class RolloutSummary(NamedTuple):
    """What the other processes, the statistics and the logs need to know of a rollout."""

    env_steps: int
    groups: list[RolloutStatistics]
    episodes: list[Episode]
    collector_state: CollectorState
    restarts: int
    # The returns of those episodes, for each of the first environments.
    returns_by_env: list[list[float]]
    # The keys that some info has lacked.
    sparse_keys: set[str]


class CollectedSteps(NamedTuple):
    """`rollouts` and `has_masks` have an entry for each group. Each episode is with its env."""

    rollouts: list[Rollout]
    has_masks: list[bool]
    episodes: list[tuple[int, Episode]]
    env_steps: int
    keys_seen: InfoKeysSeen


class Collector(abc.ABC, Generic[E]):
    """What a single agent and a game share. Each adds its loop, and how its episodes are stored."""

    def __init__(
        self, envs: E, policies: Sequence[Policy], settings: Settings, state: RunState, rank: int
    ) -> None:
        self._envs, self._policies, self._settings = envs, policies, settings
        self._state, self._seed, self._rank = state, state.seed, rank
        options = self._options = settings.env_options
        self._replay_limit = REPLAY_LIMIT if options.replay_limit is None else options.replay_limit
        if options.stagger and not isinstance(envs, LocalRunner):
            raise PPOError(
                "env_options.stagger needs separate copies of an environment with one agent, and "
                "not a batch or a game. Set it to false."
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
        """One from each seed, with a behaviour for each group. Nothing is learned from them.

        In each round every environment plays one episode, so that short ones are not favoured.
        """

    @abc.abstractmethod
    def _play(self, acts: Sequence[Act], number: int) -> CollectedSteps:
        """Go on until some group has a sample, and count the steps into `elapsed`."""

    @abc.abstractmethod
    def _lengths(self) -> np.ndarray:
        """Those of the episodes in progress."""

    @abc.abstractmethod
    def _in_progress(self) -> CollectorState:
        """What `_replay` needs besides their lengths, or else `lost_because`."""

    @abc.abstractmethod
    def _replay(
        self, collector_state: CollectorState, changes: Sequence[AttributeSchedule]
    ) -> str | None:
        """As `restore`, with each environment's `changes`. It may raise `ReplayMismatchError`."""

    def collect(self, acts: Sequence[Act], number: int) -> tuple[list[Rollout], RolloutSummary]:
        """The run's rollout `number`, counted from 0. Each group has an actor, and gets a part."""
        played = self._play(acts, number)
        self._check_costs(played)
        groups = list(map(RolloutStatistics.of, played.rollouts, played.has_masks, self._policies))
        rollouts = [
            part.narrowed(seen.observation_moments).replace(present=policy.presenter())
            for policy, part, seen in zip(self._policies, played.rollouts, groups, strict=True)
        ]
        collector_state = {"elapsed": self.elapsed} | self._collector_state()
        restarts = self._envs.restarts.new
        episodes = [episode for _, episode in played.episodes]
        returns = [list[float]() for _ in range(min(self._envs.n_envs, EPISODE_WINDOW))]
        for env, episode in played.episodes:
            if env < len(returns):
                returns[env].append(episode["return"])
        return rollouts, RolloutSummary(
            played.env_steps,
            groups,
            episodes,
            collector_state,
            restarts,
            returns,
            played.keys_seen.lacked,
        )

    def _check_costs(self, played: CollectedSteps) -> None:
        for key in self._settings.constraints:
            if not (key in played.keys_seen.held or key in self._state.sparse_costs):
                raise PPOError(
                    f"constraints names {key!r}, which no info has held in a whole rollout. Give "
                    "it at every step, as 0 where there is no cost."
                )
            if not all(rollout.infos[key].isfinite().all() for rollout in played.rollouts):
                raise PPOError(f"info[{key!r}], which constraints names, was NaN or infinite.")

    def _seeds(self, number: int) -> list[int]:
        """For new episodes in all the environments. After a crash, they are other ones."""
        place = self._rank, number, *range(1, self._state.crashes + 1)
        return spawn_seeds(self._envs.n_envs, self._seed, RandomStream.ENVIRONMENTS, *place)

    def _noise(self, steps: RolloutBuffer, rng: np.random.Generator) -> np.ndarray:
        exponent = coefficients_at(self._settings, self._state.env_steps).noise_exponent
        return noise_for(steps, rng, exponent)

    def _collector_state(self) -> CollectorState:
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
        """Go on with the episodes in progress, or give the reason why new ones will start."""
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


def play(
    envs: SingleAgentRunner,
    steps: RolloutBuffer,
    at_work: AbstractContextManager[ActionChooser],
    count: int,
) -> None:
    """Run the environments on the policy's commands, and raise if either went wrong."""
    try:
        with at_work as acting:
            envs.run(steps, acting, count)
    except UnusableValueError:
        steps.check()
        raise diverged("the policy's actions are no longer finite") from None
    steps.check()


class SingleAgentCollector(Collector[SingleAgentRunner]):
    _steps: RolloutBuffer | None = None

    @staticmethod
    def run_episodes(
        envs: SingleAgentRunner,
        behaviours: Sequence[BehaviourPolicy],
        seeds: list[int],
        cutoff: int,
    ) -> list[Episode]:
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
            while not steps.idle.all():
                left = cutoff - int(tracker.lengths[~steps.idle].max())
                play(envs, steps, behaviour.begin(steps), min(steps.capacity, left))
                finished.update(tracker.finished(steps))
                sums += _checksum_of_each_env(steps)
                steps.idle |= tracker.lengths >= cutoff
                steps.rewind()
            unreported = {*envs.layout.constraints} - steps.keys.held
            episodes += [
                (finished.get(env) or tracker.so_far(env))
                | {CHECKSUM: int(sums[env])}
                | {UNREPORTED + key: 1 for key in unreported}
                for env in range(len(wanted))
            ]
        return episodes

    def _reset(self, number: int, scripts: Sequence[EpisodeReplay] = ()) -> RolloutBuffer:
        n_envs, (policy,) = self._envs.n_envs, self._policies
        steps = self._envs.reset(self._seeds(number), self._capacity, policy.device, scripts)
        steps.add_memory(policy.state_size)
        steps.elapsed, steps.closes_at, self._reset_at = self.elapsed, self._closes_at, number
        self._tracker = EpisodeTracker(n_envs, steps.layout.constraints)
        # For each episode in progress, while it is short enough to replay: a row for each step,
        # with its command and then the checksum of the observation that it answered.
        self._histories = [np.zeros((0, steps.layout.actions.width + 1))] * n_envs
        return steps

    def _play(self, acts: Sequence[Act], number: int) -> CollectedSteps:
        (act,) = acts
        if self._steps is None or self._options.whole_episodes:
            self._steps = self._reset(number)
        steps, rng = self._steps, generator(self._seed, RandomStream.ACTIONS, self._rank, number)
        steps.reallocate()
        # A very short buffer can hold nothing but reset steps.
        while not steps.grid(steps.valid).any():
            if steps.length:
                steps.rewind()
            play(self._envs, steps, act(steps, self._noise(steps, rng)), steps.capacity)
        episodes = self._tracker.finished(steps)
        if self._envs.sub_envs and not self._options.whole_episodes:
            self._extend_histories(steps)
        rollout = Rollout.from_steps(steps)
        steps.rewind()
        self.elapsed = steps.elapsed
        if self._options.stagger:
            self._stagger(steps, number + 1)
        return CollectedSteps(
            [rollout], [steps.has_own_masks], episodes, rollout.n_samples, steps.keys
        )

    def _stagger(self, steps: RolloutBuffer, rollouts: int) -> None:
        """k rollouts after all were reset, copy k starts over if it is in phase in a long episode.

        Otherwise each rollout would show one part of the episode, and the rest be forgotten.
        """
        envs, env, lengths = self._envs, rollouts - self._reset_at, self._lengths()
        if env < envs.n_envs and lengths[env] == lengths[0] >= self._capacity:
            assert isinstance(envs, LocalRunner)
            envs.start_over(steps, env, self._seeds(rollouts)[env])
            self._tracker.totals[env], self._histories[env] = 0, self._histories[env][:0]

    def _extend_histories(self, steps: RolloutBuffer) -> None:
        seen = checksums(*steps.observations.take(slice(steps.length * steps.n_envs))[:2])
        moves = np.dstack([steps.grid(steps.env_actions), steps.grid(seen)])
        for env, length in enumerate(self._lengths()):
            count = length if length <= self._replay_limit else 0
            history = np.concatenate([self._histories[env], moves[:, env]])
            self._histories[env] = history[len(history) - count :]

    def _lengths(self) -> np.ndarray:
        return self._tracker.lengths.astype(int)

    def _in_progress(self) -> CollectorState:
        if None in (origins := [copy.origin() for copy in self._envs.sub_envs]):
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
        moves = np.column_stack([env_actions, to_numpy(collector_state["checksums"])])
        histories, layout = np.split(moves, lengths.cumsum()[:-1]), self._envs.layout
        seen = list(layout.observations.columns), layout.observations.images
        scripts = [
            EpisodeReplay(
                origin,
                [layout.actions.decode(command) for command in history[:, :-1]],
                history[:, -1].astype(np.int64).tolist(),
                functools.partial(checksum_of, *seen),
                own,
            )
            for origin, history, own in zip(
                collector_state["origins"], histories, changes, strict=True
            )
        ]
        steps = self._reset(0, scripts)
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
    """Return the sum of the checksums of the observations that each environment has acted on."""
    features, images, _ = steps.observations.take(slice(steps.length * steps.n_envs))
    # Images on a device are not worth fetching for this.
    rows = checksums(to_numpy(features), images if steps.device is None else ())
    return (steps.grid(rows) * steps.grid(steps.valid)).sum(0)


def _fingerprint(steps: RolloutBuffer) -> int:
    features, images, sets = steps.observations.take(steps.rows(0))
    arrays = features.astype("f"), *images, *itertools.chain(*sets)
    return zlib.crc32(b"".join(array.tobytes() for array in arrays))
