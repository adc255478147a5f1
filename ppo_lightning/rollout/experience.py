"""A run's training environments: made when first needed, and taken up where the run stopped."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ppo_lightning.algorithm.randomness import seeded_globals
from ppo_lightning.algorithm.seeds import Stream, one_seed
from ppo_lightning.envs.contract import Envs
from ppo_lightning.envs.games.batch import Games
from ppo_lightning.envs.games.roster import Roster
from ppo_lightning.envs.single import OtherCourseError
from ppo_lightning.envs.source import EnvSource
from ppo_lightning.envs.values import to_numpy
from ppo_lightning.errors import PPOError
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.changes import Changes
from ppo_lightning.rollout.collector import Actor, Collector, Summary, replay_limit
from ppo_lightning.rollout.games.collector import GameCollector
from ppo_lightning.rollout.pace import Pace
from ppo_lightning.rollout.processes import Processes
from ppo_lightning.rollout.record import Rollout
from ppo_lightning.rollout.state import RunState
from ppo_lightning.settings.options import Settings


class Experience:
    """`say` tells the user how the environments start."""

    def __init__(
        self,
        source: EnvSource,
        roster: Roster | None,
        policies: Sequence[Policy],
        settings: Settings,
        state: RunState,
        processes: Processes,
        say: Callable[[str], None],
    ) -> None:
        self._source, self._settings, self._say = source, settings, say
        self._roster, self._policies = roster, policies
        self._state, self._processes = state, processes
        self._collector: Collector | GameCollector | None = None
        self.notes: list[str] = []
        self.pace = Pace(source)

    @property
    def envs(self) -> Envs | Games:
        """With the changes that the run has made to them."""
        return self._changes.envs

    def _open(self) -> Envs | Games:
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
        return envs

    @functools.cached_property
    def _changes(self) -> Changes:
        changes = Changes(self._open(), self._state, self._elapsed)
        self.notes += changes.gaps()
        return changes

    @property
    def _elapsed(self) -> int:
        if self._collector is not None:
            return self._collector.elapsed
        return self._state.bookmarks[0]["elapsed"] if self._state.bookmarks else -1

    def collect(self, acts: Sequence[Actor]) -> tuple[list[Rollout], Summary]:
        """`acts` has one for each group, as the result has a rollout for each."""
        if self._collector is None:
            self._collector = self._start()
        state, timed = self._state, [lambda steps, noise: self.pace.timing(acts[0](steps, noise))]
        # For an environment that draws from the global generators too seldom to have its own.
        with seeded_globals(
            one_seed(state.seed, Stream.GLOBALS, self._processes.rank, state.rollouts)
        ):
            parts, summary = self._collector.collect(
                acts if self._roster else timed, state.rollouts
            )
        if self._processes.count > 1:
            summary.bookmark["changes"] = self._changes.checksum()
        rollouts = [
            part.narrowed(seen.observation_moments).replace(present=policy.presenter())
            for policy, part, seen in zip(self._policies, parts, summary.groups, strict=True)
        ]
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
        if state.bookmarks and (reason := self._restore(collector)):
            self.notes.append(f"Starting new episodes, so the resume is not exact: {reason}.")
            self._changes.forget_times()
        return collector

    def _restore(self, collector: Collector | GameCollector) -> str | None:
        """Go on with the episodes in progress, or give the reason why new ones will start."""
        bookmarks, options = self._state.bookmarks, self._settings.env_options
        collector.elapsed = bookmarks[self._processes.rank % len(bookmarks)]["elapsed"]
        if len(bookmarks) != self._processes.count:
            return "the number of processes has changed"
        bookmark = bookmarks[self._processes.rank]
        if "lengths" not in bookmark or options.whole_episodes:
            return bookmark.get("lost_because")
        lengths, limit = to_numpy(bookmark["lengths"]), replay_limit(options)
        if len(lengths) != self.envs.n_envs:
            return "the number of environments has changed"
        if lengths.max() > limit or not limit:
            return f"replay_limit is {limit:,}"
        if lengths.any() and self._source.is_instance and options.replay_limit is None:
            return "env is an instance, which is replayed only if you set env_options.replay_limit"
        if lengths.any():
            self._say(
                f"Sending {lengths.sum():,} actions again, to restore the episodes in progress "
                "(env_options.replay_limit: 0 sends none)."
            )
        try:
            return collector.restore(bookmark, self._changes.timed())
        except OtherCourseError:
            return "replaying them did not lead to the saved observations"

    def set_attr(self, name: str, values: Sequence[Any]) -> None:
        self._changes.set_attr(name, values, self._elapsed)

    def call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        return self._changes.call(name, args, kwargs, self._elapsed)

    def close(self) -> None:
        self._collector = None
        if changes := vars(self).pop("_changes", None):
            changes.envs.close()


class TrainingEnvs:
    """`module.envs`: this process's training environments, reached through their wrappers."""

    def __init__(self, experience: Callable[[], Experience]) -> None:
        self._experience = experience

    @property
    def num_envs(self) -> int:
        return self._experience().envs.n_envs

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of each environment, and give the results."""
        return self._experience().call(name, args, kwargs)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Each environment's value of an attribute."""
        return self._experience().envs.call(name)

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
