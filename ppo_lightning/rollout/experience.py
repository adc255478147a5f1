"""A run's training environments: made when first needed, and taken up where the run stopped."""

import copy
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ppo_lightning.algorithm.randomness import shared_positions
from ppo_lightning.algorithm.seeds import Stream, one_seed
from ppo_lightning.config import Settings
from ppo_lightning.envs.contract import Envs
from ppo_lightning.envs.games.batch import Games
from ppo_lightning.envs.games.roster import Roster
from ppo_lightning.envs.source import EnvSource
from ppo_lightning.errors import PPOError
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.collector import Actor, Collector, Summary
from ppo_lightning.rollout.games.collector import GameCollector
from ppo_lightning.rollout.pace import Pace
from ppo_lightning.rollout.processes import Processes
from ppo_lightning.rollout.record import Rollout
from ppo_lightning.rollout.resolution import warn_of_invisible_changes
from ppo_lightning.rollout.state import Change, RunState
from ppo_lightning.torch_private import tree_leaves


class Experience:
    """`notes` gathers what the user should hear of how the environments started."""

    def __init__(
        self,
        source: EnvSource,
        roster: Roster | None,
        policies: Sequence[Policy],
        settings: Settings,
        state: RunState,
        processes: Processes,
    ) -> None:
        self._source, self._settings = source, settings
        self._roster, self._policies = roster, policies
        self._state, self._processes = state, processes
        self._collector: Collector | GameCollector | None = None
        self.notes: list[str] = []
        self.pace = Pace(source)

    @functools.cached_property
    def envs(self) -> Envs | Games:
        state, options = self._state, self._settings.env_options
        place = self._processes.rank, state.rollouts
        seed = one_seed(state.seed, Stream.ENVIRONMENTS, *place)
        count = self._source.count(self._settings.n_envs)
        envs: Envs | Games
        if self._roster:
            envs = self._source.open_games(self._roster, count, seed)
        else:
            envs = self._source.open(self._policies[0].layout, count, seed, self._settings.update)
        if options.whole_episodes and self._source.time_limit is None:
            self.notes.append(
                "The environment has no time limit, so whole_episodes cuts an episode at "
                f"{options.episode_cutoff:,} steps (env_options.episode_cutoff)."
            )
        # A stop can fall between a change and the update that would have made it count.
        state.changes = [
            (at, name, [values[env % len(values)] for env in range(envs.n_envs)])
            for at, name, values in state.changes
            if at <= self._elapsed
        ]
        _make_changes(envs, state.changes)
        return envs

    @property
    def _elapsed(self) -> int:
        if self._collector is not None:
            return self._collector.elapsed
        return self._state.bookmarks[0]["elapsed"] if self._state.bookmarks else -1

    def collect(self, acts: Sequence[Actor]) -> tuple[list[Rollout], Summary]:
        """`acts` has one for each group, as the result has a rollout for each."""
        is_first = self._collector is None
        if self._collector is None:
            self._collector = self._start()
        positions = shared_positions()
        timed = [lambda steps, noise: self.pace.timing(acts[0](steps, noise))]
        rollouts, summary = self._collector.collect(
            acts if self._roster else timed, self._state.rollouts
        )
        if shared_positions() != positions:
            warnings.warn(
                "The environment draws from np.random or random only now and then, which seed "
                "cannot cover, so two runs may differ. Draw from self.np_random instead.",
                stacklevel=1,
            )
        for policy, rollout, seen in zip(self._policies, rollouts, summary.groups, strict=True):
            if is_first and seen.observation_moments:
                warn_of_invisible_changes(policy.layout.observations, seen.observation_moments)
            rollout.present = policy.presenter()
        return rollouts, summary

    def _start(self) -> Collector | GameCollector:
        state, rank = self._state, self._processes.rank
        envs, policies, settings = self.envs, self._policies, self._settings
        collector: Collector | GameCollector
        if isinstance(envs, Games):
            assert self._roster is not None
            collector = GameCollector(envs, self._roster, policies, settings, state, rank)
        else:
            collector = Collector(envs, settings, policies[0], state.seed, rank)
        if not state.bookmarks:
            return collector
        if len(state.bookmarks) == self._processes.count:
            reason = collector.restore(state.bookmarks[rank], state.changes)
        else:
            reason = "the number of processes has changed"
        if reason:
            self.notes.append(f"Starting new episodes, so the resume is not exact: {reason}.")
            state.changes = _settled(state.changes)
            _make_changes(self.envs, state.changes)
        return collector

    def set_attr(self, name: str, values: Sequence[Any]) -> None:
        """Also note it for a resume, which makes the same change at the same step."""
        envs, state = self.envs, self._state
        noted = []
        if all(name != other for _, other, _ in state.changes) and _is_storable(values):
            # An episode in progress may have begun under the environment's own value.
            noted.append((-1, name, list(envs.call(name))))
        envs.set_attr(name, values)
        noted.append((self._elapsed, name, list(values)))
        changes = [change for change in state.changes if change[1] != name or _is_storable(values)]
        changes += [copy.deepcopy(change) for change in noted if _is_storable(change[2])]
        # Before the oldest episode in progress began, only the latest value matters.
        starts = [mark["elapsed"] - int(max(mark.get("lengths", [0]))) for mark in state.bookmarks]
        oldest = min(starts, default=0)
        state.changes = _settled([change for change in changes if change[0] < oldest])
        state.changes += [change for change in changes if change[0] >= oldest]

    def close(self) -> None:
        self._collector = None
        if envs := vars(self).pop("envs", None):
            envs.close()


def _is_storable(values: Sequence[Any]) -> bool:
    """Plain values, and arrays of numbers."""
    return all(
        leaf.dtype.kind in "biuf"
        if isinstance(leaf, np.ndarray | np.generic)
        else leaf is None or type(leaf) in (bool, int, float, str)
        for leaf in tree_leaves(list(values))
    )


def _settled(changes: Sequence[Change]) -> list[Change]:
    """Each attribute's latest value, as if it had been there from the start."""
    return list({name: (-1, name, values) for _, name, values in changes}.values())


def _make_changes(envs: Envs | Games, changes: Sequence[Change]) -> None:
    for _, name, values in _settled(changes):
        envs.set_attr(name, copy.deepcopy(values))


class TrainingEnvs:
    """`module.envs`: this process's training environments, reached through their wrappers."""

    def __init__(self, experience: Callable[[], Experience]) -> None:
        self._experience = experience

    @property
    def num_envs(self) -> int:
        return self._experience().envs.n_envs

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of each environment, and give the results."""
        return self._experience().envs.call(name, *args, **kwargs)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Each environment's value of an attribute."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute. A list or a tuple holds one value for each environment."""
        count = self.num_envs
        if not isinstance(values, list | tuple):
            values = [values] * count
        if len(values) != count:
            raise PPOError(
                f"set_attr reads a list or a tuple as one value for each of the {count} "
                f"environments, and got {len(values)}. To give each the same, pass "
                "[value] * module.envs.num_envs."
            )
        self._experience().set_attr(name, values)
