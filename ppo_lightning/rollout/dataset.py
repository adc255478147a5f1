"""Supplies rollouts to Lightning, from training environments that are made when first needed."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.utils.data import IterableDataset

from ppo_lightning.algorithm.randomness import seeded_globals
from ppo_lightning.algorithm.seeds import RandomStream, one_seed
from ppo_lightning.envs.making.recipe import EnvIdentity, env_identities
from ppo_lightning.envs.making.source import EnvSource
from ppo_lightning.envs.multi_agent import MultiAgentSetup
from ppo_lightning.envs.stepping.base import EnvRunner
from ppo_lightning.envs.stepping.restarts import RestartBudget
from ppo_lightning.envs.values import to_numpy
from ppo_lightning.errors import PPOError
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.attribute_log import AttributeLog
from ppo_lightning.rollout.auto_workers import (
    can_act_in_workers,
    can_move_to_workers,
    time_a_step,
    workers_pay,
)
from ppo_lightning.rollout.collector import Act, Collector, RolloutSummary, SingleAgentCollector
from ppo_lightning.rollout.cores import usable_cores
from ppo_lightning.rollout.independence import SHARED_STATE, share_state
from ppo_lightning.rollout.processes import ProcessGroup
from ppo_lightning.rollout.rollout import GroupRollouts, Rollout
from ppo_lightning.rollout.state import RunState
from ppo_lightning.rollout.throughput import ThroughputHint
from ppo_lightning.settings.options import Settings

# The test for state shared between environments takes about three times its steps, or 1.5% of a
# small budget.
_TESTED_STEPS, _BUDGET_PER_TESTED_STEP = 64, 200


def collector_for(envs: EnvRunner) -> type[Collector]:
    """Return the collector class for these environments: single-agent or multi-agent.

    This is the one place where training and evaluation tell the two apart.
    """
    return envs.multi_agent.collector if envs.multi_agent else SingleAgentCollector


class RolloutSource:
    """Owns one process's training environments, and collects rollouts from them.

    The environments are made when first needed, and a resumed run takes up its unfinished episodes.
    Messages for the user, such as that a resume is not exact, go to the function `say` or the list
    `notes`.
    """

    def __init__(
        self,
        source: EnvSource,
        multi_agent: MultiAgentSetup | None,
        policies: Sequence[Policy],
        settings: Settings,
        state: RunState,
        processes: ProcessGroup,
        say: Callable[[str], None],
    ) -> None:
        self._source, self._settings, self._say = source, settings, say
        self._multi_agent, self._policies = multi_agent, policies
        self._state, self._processes = state, processes
        self._collector: Collector | None = None
        self.notes: list[str] = []
        self.throughput = ThroughputHint(source)
        seed = one_seed(state.seed, RandomStream.RESTARTS, processes.rank, state.crashes)
        self.restarts = RestartBudget(
            settings.env_options.max_restarts, seed, before=state.restarts
        )

    @property
    def envs(self) -> EnvRunner:
        """The training environments, with the attribute changes that the run has made to them."""
        return self._attribute_log.envs

    def _open(self) -> EnvRunner:
        """Make the training environments, and raise if they share state with each other."""
        state, settings, options = self._state, self._settings, self._settings.env_options
        source, rank, layout = self._source, self._processes.rank, self._policies[0].layout
        # EnvPool is seeded only as it is made, and must not repeat the run's first episodes.
        place = (state.rollouts, state.crashes) if options.vectorization == "envpool" else ()
        seed = one_seed(state.seed, RandomStream.ENVIRONMENTS, *place) if place else state.seed
        wanted = env_identities(source.count(settings.n_envs), seed, rank, self._processes.count)
        opening = functools.partial(source.open, layout, self._multi_agent)
        envs = None
        if options.vectorization == "auto" and can_move_to_workers(source):
            # If anything fails, the environments are made here, and report any fault of theirs.
            with contextlib.suppress(Exception):
                envs = self._open_in_workers(opening, wanted)
        envs = envs or opening(wanted, settings.update, self.restarts)
        if self._shares_state(envs.n_envs):
            envs.close()
            raise PPOError(SHARED_STATE)
        if options.whole_episodes and self._source.time_limit is None:
            self.notes.append(
                "The environment has no time limit, so whole_episodes cuts an episode at "
                f"{options.episode_cutoff:,} steps (env_options.episode_cutoff)."
            )
        return envs

    def _open_in_workers(
        self, opening: Callable[..., EnvRunner], wanted: Sequence[EnvIdentity]
    ) -> EnvRunner | None:
        """Make the environments in subprocesses if a timing shows that it pays, or return None."""
        settings, n_processes = self._settings, self._processes.count
        # The fewest workers that give none more environments than it must have.
        count = math.ceil(len(wanted) / math.ceil(len(wanted) / usable_cores(n_processes)))
        if count < 2 or settings.agents.fixed:
            return None
        with contextlib.closing(opening(wanted[:1], None, RestartBudget())) as one:
            seconds = time_a_step(one, collector_for(one).run_episodes, len(self._policies))
        n_steps = (settings.total_timesteps - self._state.env_steps) // n_processes
        have_own_actors = not self._multi_agent and can_act_in_workers(self._policies[0], settings)
        if not workers_pay(seconds, n_steps, have_own_actors):
            return None
        envs = opening(wanted, settings.update, self.restarts, count)
        self._say(f"Stepping the environments in {count} subprocesses (env_options.vectorization).")
        self.throughput.has_workers = True
        return envs

    def _shares_state(self, count: int) -> bool:
        """Return whether a test shows that the environments share state with each other.

        The test uses two further environments, so that those of training start untouched.
        """
        source, settings = self._source, self._settings
        n_steps = min(settings.total_timesteps // _BUDGET_PER_TESTED_STEP, _TESTED_STEPS)
        # These settings say that the simulator has only so many ports or licences.
        is_scarce = settings.env_options.index_key or settings.evaluation.reuse_envs
        if self._state.rollouts or is_scarce or not (n_steps and source.shares_a_process(count)):
            return False
        # The test would act at random for agents that the user has given to a fixed player.
        if settings.agents.fixed:
            return False
        try:
            pair = source.open_pair(self._policies[0].layout, self._multi_agent)
        except Exception:
            # There is room for no more than the run has asked for.
            return False
        with contextlib.closing(pair):
            return share_state(pair, collector_for(pair).run_episodes, len(self._policies), n_steps)

    @functools.cached_property
    def _attribute_log(self) -> AttributeLog:
        """The training environments, with the record of the attributes that a user has set on them.

        Its first use makes the environments.
        """
        changes = AttributeLog(self._open(), self._state, self._elapsed)
        self.notes += changes.gaps()
        return changes

    @property
    def _elapsed(self) -> int:
        """The number of steps that each environment has taken, or -1 before the first reset."""
        if self._collector is not None:
            return self._collector.elapsed
        return self._state.collector_states[0]["elapsed"] if self._state.collector_states else -1

    def collect(self, acts: Sequence[Act]) -> tuple[list[Rollout], RolloutSummary]:
        """Collect the next rollout for each policy, and return them with a summary.

        `acts` holds the function through which each policy chooses its actions.
        """
        if self._collector is None:
            self._collector = self._start()
        state, rank = self._state, self._processes.rank
        # For an environment that uses the global generators too seldom to get isolated ones.
        with seeded_globals(one_seed(state.seed, RandomStream.GLOBALS, rank, state.rollouts)):
            rollouts, summary = self._collector.collect(
                self.throughput.timing(acts), state.rollouts
            )
        if (key := self._settings.env_options.duration_key) is not None:
            _check_durations(key, rollouts, summary)
        if self._processes.count > 1:
            summary.collector_state["changes"] = self._attribute_log.checksum()
        return rollouts, summary

    def _start(self) -> Collector:
        """Make the collector, and restore the unfinished episodes if the run is being resumed."""
        envs, state, processes = self.envs, self._state, self._processes
        collector = collector_for(envs)(envs, self._policies, self._settings, state, processes.rank)
        changes = self._attribute_log.timed
        if state.collector_states and (
            reason := collector.restore(processes.count, changes, self._say)
        ):
            self.notes.append(f"Starting new episodes, so the resume is not exact: {reason}.")
            self._attribute_log.forget_times()
        return collector

    def adopt(self, settings: Settings) -> None:
        """Replace the settings under which rollouts are collected. Call it before the first one."""
        self._settings = settings

    def lend(self) -> EnvRunner:
        """Return the training environments for an evaluation, which ends their current episodes."""
        envs, self._collector = self.envs, None
        self._state.drop_episodes(self._processes.rank)
        return envs

    def reset_restart_count(self) -> None:
        """Zero this process's count of failed environments' restarts, now in the run's total."""
        self.restarts.before, self.restarts.new = self._state.restarts, 0

    def note_crash(self) -> None:
        """Record a crash during collection, and drop the unfinished episodes.

        The same actions in the same episodes would lead a resumed run into the crash again.
        """
        self._state.crashes += 1
        self._state.restarts += self.restarts.new
        for rank in range(len(self._state.collector_states)):
            self._state.drop_episodes(rank, "the last ones led to a failure")

    def set_attr(self, name: str, values: Sequence[Any]) -> None:
        self._attribute_log.set_attr(name, values, self._elapsed)

    def call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        return self._attribute_log.call(name, args, kwargs, self._elapsed)

    def close(self) -> None:
        """Close the environments, if they have been made."""
        self._collector = None
        if changes := vars(self).pop("_attribute_log", None):
            changes.envs.close()


def _check_durations(key: str, rollouts: Sequence[Rollout], summary: RolloutSummary) -> None:
    """Raise unless each step's info has held a finite duration of 0 or more under `key`."""
    if key in summary.sparse_keys:
        raise PPOError(
            f"env_options.duration_key is {key!r}, which some step's info has lacked. Give it at "
            "every step, as 0 if no time has passed."
        )
    for durations in (to_numpy(rollout.infos[key]) for rollout in rollouts):
        if len(wrong := durations[~((durations >= 0) & (durations < math.inf))]):
            raise PPOError(f"info[{key!r}] is a step's duration, but it was {wrong[0]:g}.")


class RolloutDataset(IterableDataset[Rollout | GroupRollouts]):
    """A dataset that yields one rollout in each Trainer epoch, collected only when asked for.

    Without `__len__`, Lightning would fetch one ahead, from a policy that is an update behind.
    """

    def __init__(self, collect: Callable[[], Rollout | GroupRollouts]) -> None:
        self._collect = collect

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[Rollout | GroupRollouts]:
        yield self._collect()


class TrainingEnvs:
    """Gives access to this process's training environments, through their wrappers.

    It is the type of `PPOModule.envs`.
    """

    def __init__(self, rollout_source: Callable[[], RolloutSource]) -> None:
        self._rollout_source = rollout_source

    @property
    def num_envs(self) -> int:
        return self._rollout_source().envs.n_envs

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of each environment, and return the results."""
        return self._rollout_source().call(name, args, kwargs)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Return each environment's value of an attribute."""
        return self._rollout_source().envs.call(name)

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
        self._rollout_source().set_attr(name, values)
