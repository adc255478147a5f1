"""A run's training environments: made when first needed, and taken up where the run stopped."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.utils.data import IterableDataset

from ppo_lightning.algorithm.randomness import seeded_globals
from ppo_lightning.algorithm.seeds import Stream, one_seed
from ppo_lightning.envs.agents import MultiAgentSetup
from ppo_lightning.envs.contract import Envs
from ppo_lightning.envs.making import makings
from ppo_lightning.envs.restarts import Restarts
from ppo_lightning.envs.source import EnvSource
from ppo_lightning.errors import PPOError
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.changes import Changes
from ppo_lightning.rollout.collector import Act, Collector, SingleAgentCollector, Summary
from ppo_lightning.rollout.independence import SHARED_STATE, share_state
from ppo_lightning.rollout.pace import Pace
from ppo_lightning.rollout.processes import Processes
from ppo_lightning.rollout.record import Rollout, Rollouts
from ppo_lightning.rollout.state import SavedRun
from ppo_lightning.settings.options import Settings

# The test of independence takes about three times its steps, or 1.5% of a small budget.
_TESTED_STEPS, _BUDGET_PER_TESTED_STEP = 64, 200


def collector_for(envs: Envs) -> type[Collector]:
    """The one place where training and evaluation tell a game from a single agent."""
    return envs.roster.collector if envs.roster else SingleAgentCollector


class Experience:
    """`say` tells the user how the environments start."""

    def __init__(
        self,
        source: EnvSource,
        roster: MultiAgentSetup | None,
        policies: Sequence[Policy],
        settings: Settings,
        state: SavedRun,
        processes: Processes,
        say: Callable[[str], None],
    ) -> None:
        self._source, self._settings, self._say = source, settings, say
        self._roster, self._policies = roster, policies
        self._state, self._processes = state, processes
        self._collector: Collector | None = None
        self.notes: list[str] = []
        self.pace = Pace(source)
        seed = one_seed(state.seed, Stream.RESTARTS, processes.rank, state.crashes)
        self.restarts = Restarts(settings.env_options.max_restarts, seed, before=state.restarts)

    @property
    def envs(self) -> Envs:
        """With the changes that the run has made to them."""
        return self._changes.envs

    def _open(self) -> Envs:
        state, settings, options = self._state, self._settings, self._settings.env_options
        source, rank, layout = self._source, self._processes.rank, self._policies[0].layout
        # EnvPool is seeded only as it is made, and must not play the run's first episodes again.
        place = (state.rollouts, state.crashes) if options.vectorization == "envpool" else ()
        seed = one_seed(state.seed, Stream.ENVIRONMENTS, *place) if place else state.seed
        wanted = makings(source.count(settings.n_envs), seed, rank, self._processes.count)
        envs = source.open(layout, self._roster, wanted, settings.update, self.restarts)
        if self._shares_state(envs.n_envs):
            envs.close()
            raise PPOError(SHARED_STATE)
        if options.whole_episodes and self._source.time_limit is None:
            self.notes.append(
                "The environment has no time limit, so whole_episodes cuts an episode at "
                f"{options.episode_cutoff:,} steps (env_options.episode_cutoff)."
            )
        return envs

    def _shares_state(self, count: int) -> bool:
        """Test two further environments, so that those of training start untouched."""
        source, settings = self._source, self._settings
        n_steps = min(settings.total_timesteps // _BUDGET_PER_TESTED_STEP, _TESTED_STEPS)
        # These settings say that the simulator has only so many ports or licences.
        is_scarce = settings.env_options.index_key or settings.evaluation.reuse_envs
        if self._state.rollouts or is_scarce or not (n_steps and source.shares_a_process(count)):
            return False
        # The test would move at random for agents that the user has given to a fixed player.
        if settings.agents.fixed:
            return False
        try:
            pair = source.open_pair(self._policies[0].layout, self._roster)
        except Exception:
            # There is room for no more than the run has asked for.
            return False
        with contextlib.closing(pair):
            return share_state(
                pair, collector_for(pair).play_episodes, len(self._policies), n_steps
            )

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

    def collect(self, acts: Sequence[Act]) -> tuple[list[Rollout], Summary]:
        """`acts` has one for each group, as the result has a rollout for each."""
        if self._collector is None:
            self._collector = self._start()
        state, rank = self._state, self._processes.rank
        # For an environment that draws from the global generators too seldom to have its own.
        with seeded_globals(one_seed(state.seed, Stream.GLOBALS, rank, state.rollouts)):
            rollouts, summary = self._collector.collect(self.pace.timing(acts), state.rollouts)
        if self._processes.count > 1:
            summary.bookmark["changes"] = self._changes.checksum()
        return rollouts, summary

    def _start(self) -> Collector:
        envs, state, processes = self.envs, self._state, self._processes
        collector = collector_for(envs)(envs, self._policies, self._settings, state, processes.rank)
        changes = self._changes.timed
        if state.bookmarks and (reason := collector.restore(processes.count, changes, self._say)):
            self.notes.append(f"Starting new episodes, so the resume is not exact: {reason}.")
            self._changes.forget_times()
        return collector

    def adopt(self, settings: Settings) -> None:
        """Collect under these settings. It is for use before the first rollout."""
        self._settings = settings

    def lend(self) -> Envs:
        """For an evaluation, which ends the episodes in progress."""
        envs, self._collector = self.envs, None
        self._state.drop_episodes(self._processes.rank)
        return envs

    def note_commit(self) -> None:
        self.restarts.before, self.restarts.new = self._state.restarts, 0

    def note_crash(self) -> None:
        """The same actions in the same episodes would lead a resumed run into it again."""
        self._state.crashes += 1
        self._state.restarts += self.restarts.new
        for rank in range(len(self._state.bookmarks)):
            self._state.drop_episodes(rank, "the last ones led to a failure")

    def set_attr(self, name: str, values: Sequence[Any]) -> None:
        self._changes.set_attr(name, values, self._elapsed)

    def call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        return self._changes.call(name, args, kwargs, self._elapsed)

    def close(self) -> None:
        self._collector = None
        if changes := vars(self).pop("_changes", None):
            changes.envs.close()


class RolloutDataset(IterableDataset[Rollout | Rollouts]):
    """One rollout an epoch, collected only when Lightning asks for it.

    Without `__len__`, Lightning would fetch one ahead, from a policy that is an update behind.
    """

    def __init__(self, collect: Callable[[], Rollout | Rollouts]) -> None:
        self._collect = collect

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[Rollout | Rollouts]:
        yield self._collect()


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
