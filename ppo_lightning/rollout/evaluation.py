"""Evaluates policies, or a user's function, on whole episodes."""

import collections
import contextlib
import dataclasses
import math
import statistics
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import nn

from ppo_lightning.algorithm.randomness import seeded_globals
from ppo_lightning.algorithm.seeds import RandomStream, generator, one_seed, spawn_seeds
from ppo_lightning.envs.making.source import EnvSource
from ppo_lightning.envs.spaces.layout import SpaceLayout
from ppo_lightning.envs.stepping.base import EnvRunner
from ppo_lightning.envs.values import CHECKSUM, COST, RETURN_OF, UNREPORTED, Episode
from ppo_lightning.errors import PPOError
from ppo_lightning.policy.modes import evaluating
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.action_rate import ACTION_CHANGE, N_ACTION_CHANGES
from ppo_lightning.rollout.behaviours import BehaviourPolicy, by_policy, by_rule
from ppo_lightning.rollout.dataset import collector_for
from ppo_lightning.rollout.state import RunState

MAX_ENVS = 10
# Takes each group's behaviour policy, and returns those that are to act in their place.
Substitution = Callable[[list[BehaviourPolicy]], list[BehaviourPolicy]]


@dataclass(frozen=True)
class Evaluation:
    """The results of evaluating a policy on whole episodes.

    Attributes:
        returns: Each episode's return. With several agents, it is the mean over them.
        lengths: Each episode's number of steps.
        success_rate: The mean of `is_success`, or else `success`, in the episodes' last info.
            It is None without either.
        info: The mean of each of `env_options.info_keys` that the last infos held.
        by_agent: With several agents, each one's mean return.
        against_random: Where agents are rivals, the mean return against a random player.
        against_pool: The mean return against the pool of earlier policies, if there is one.
        costs: For each key of `constraints`, the mean over the episodes of its sum.
        episode_costs: For each key of `constraints`, its sum over each episode.
        n_cut: How many episodes were cut before their end, at `env_options.episode_cutoff`.
        is_one_episode: Whether all the episodes were the same, as in a backtest on fixed data.
        unreported_costs: The keys of `constraints` that no info held, and that count as 0.
        action_rate: The mean absolute change of a continuous action from one step to the next, as
            a share of its range, or in its own units where it has no bounds. Every step of every
            episode counts alike. It is None without continuous actions.
        episode_action_rates: Each episode's own action rate, which is 0 if it had one step. The
            list is empty without continuous actions.
    """

    returns: list[float]
    lengths: list[int]
    success_rate: float | None
    info: dict[str, float] = field(default_factory=dict)
    by_agent: dict[Any, float] = field(default_factory=dict)
    against_random: float | None = None
    against_pool: float | None = None
    costs: dict[str, float] = field(default_factory=dict)
    episode_costs: dict[str, list[float]] = field(default_factory=dict)
    n_cut: int = 0
    is_one_episode: bool = False
    unreported_costs: frozenset[str] = field(default=frozenset(), repr=False)
    action_rate: float | None = None
    episode_action_rates: list[float] = field(default_factory=list)

    @classmethod
    def of(
        cls, episodes: Sequence[Episode], agents: Sequence[Any] = (), fixed: Collection[int] = ()
    ) -> "Evaluation":
        """Build an evaluation from each episode's return, length and other totals.

        With several `agents`, `fixed` has the indices of those that are not being trained. They do
        not count towards `returns`.
        """
        keys = dict.fromkeys(key for one in episodes for key in one if key.startswith("info/"))
        info = {
            key.removeprefix("info/"): statistics.fmean(one[key] for one in episodes if key in one)
            for key in keys
        }
        returns, lengths = ([one[key] for one in episodes] for key in ("return", "length"))
        # An agent that takes part in only some episodes has a return of 0 in the others.
        own = {
            agent: [one.get(f"{RETURN_OF}{agent!s}", 0.0) for one in episodes]
            for agent in agents
            if any(f"{RETURN_OF}{agent!s}" in one for one in episodes)
        }
        ours = [own[a] for place, a in enumerate(agents) if a in own and place not in fixed]
        returns = list(map(statistics.fmean, zip(*ours, strict=True))) or returns
        by_agent = {agent: statistics.fmean(totals) for agent, totals in own.items()}
        costs = {
            key.removeprefix(COST): [one[key] for one in episodes]
            for key in episodes[0]
            if key.startswith(COST)
        }
        unreported = [key for key in costs if all(UNREPORTED + key in one for one in episodes)]
        changes = [one.get(ACTION_CHANGE, 0.0) for one in episodes]
        counts = [one.get(N_ACTION_CHANGES, 0) for one in episodes]
        rates = [change / max(count, 1) for change, count in zip(changes, counts, strict=True)]
        is_continuous = any(ACTION_CHANGE in one for one in episodes)
        return cls(
            returns,
            list(map(int, lengths)),
            info.pop("is_success", None),
            info,
            by_agent,
            costs={key: statistics.fmean(values) for key, values in costs.items()},
            episode_costs=costs,
            is_one_episode=CHECKSUM in episodes[0] and all(one == episodes[0] for one in episodes),
            unreported_costs=frozenset(unreported),
            action_rate=sum(changes) / max(sum(counts), 1) if is_continuous else None,
            episode_action_rates=rates if is_continuous else [],
        )

    @property
    def mean_return(self) -> float:
        """The mean of `returns`."""
        return statistics.fmean(self.returns)

    @property
    def confidence_interval(self) -> tuple[float, float]:
        """Student's 95% confidence interval for the mean return. It is infinite for one episode."""
        from scipy.special import stdtrit

        count = len(self.returns)
        if count < 2 or self.is_one_episode:
            return -math.inf, math.inf
        margin = (
            float(stdtrit(count - 1, 0.975)) * statistics.stdev(self.returns) / math.sqrt(count)
        )
        return self.mean_return - margin, self.mean_return + margin

    def describe(self, spec: str = ".2f") -> str:
        """Return the mean return as text, with its episode count and confidence interval.

        `spec` formats the numbers.
        """
        count, (low, high) = len(self.returns), self.confidence_interval
        if count == 1:
            sample, notes = "one episode", []
        elif self.is_one_episode:
            sample, notes = "one episode", [f"all {count} were the same"]
        elif len(set(self.returns)) == 1:
            sample, notes = f"{count} episodes", ["each had that return"]
        else:
            sample = f"{count} episodes"
            notes = [f"95% confidence interval {low:{spec}} to {high:{spec}}"]
        if self.n_cut:
            notes.append(f"{self.n_cut} cut at {max(self.lengths):,} steps")
        return f"{self.mean_return:{spec}} over {sample}" + f" ({'; '.join(notes)})" * bool(notes)


def excess_of(costs: Mapping[str, float], limits: Mapping[str, float]) -> float:
    """Return the sum of the amounts by which the costs exceed their thresholds, `limits`.

    Each is relative to its threshold, so the sum has no unit. It is 0 if none is exceeded.
    """
    over = ((costs[key], limit) for key, limit in limits.items() if costs[key] > limit)
    return sum((cost - limit) / (abs(limit) or 1) for cost, limit in over)


def evaluate_in(
    envs: EnvRunner,
    policies: Sequence[Policy],
    state: RunState,
    n_episodes: int,
    seed: int,
    deterministic: bool,
    cutoff: int,
    max_steps: int | None,
    substitute: Substitution = list,
) -> Evaluation:
    """Evaluate the policies in `envs`, with the global random number generators seeded.

    Competing agents are also scored against a random player, and against any earlier policies that
    self-play has kept as opponents. `substitute` can disturb the policies, or replace them.
    """
    with (
        # An environment may draw from the global generators, which training's environments share.
        seeded_globals(one_seed(seed, RandomStream.EVALUATION, 2), policies[0].device),
        as_behaviour_policies(policies, seed, deterministic) as (ours, rng),
    ):
        ours = substitute(ours)
        evaluation = evaluate(envs, ours, n_episodes, seed, cutoff, max_steps)
        for key in sorted(evaluation.unreported_costs - {*state.sparse_costs}):
            raise PPOError(
                f"constraints names {key!r}, which no info has held in an evaluation, so its cost "
                "is not known. Give it at every step, as 0 where there is no cost."
            )
        if not (envs.multi_agent and envs.multi_agent.are_rivals(state)) or envs.multi_agent.fixed:
            return evaluation
        how = n_episodes, seed, envs.time_limit or cutoff, rng
        at_random, pooled = envs.multi_agent.score_against_others(envs, policies, ours, state, *how)
        return dataclasses.replace(evaluation, against_random=at_random, against_pool=pooled)


def evaluate_rule(
    source: EnvSource, layout: SpaceLayout, rule: Callable[[Any], Any], n_episodes: int, seed: int
) -> Evaluation:
    """Evaluate a function from the raw observation to an action, on a policy's episode seeds."""
    latest = collections.deque[Any](maxlen=1)
    envs = source.watched(layout, lambda seen, _: latest.append(seen))
    with contextlib.closing(envs):
        behaviours = [by_rule(rule, latest.pop)]
        return evaluate(envs, behaviours, n_episodes, seed, source.options.episode_cutoff)


@contextlib.contextmanager
def as_behaviour_policies(
    policies: Sequence[Policy], seed: int, deterministic: bool
) -> Iterator[tuple[list[BehaviourPolicy], np.random.Generator]]:
    """Put the policies in evaluation mode, and yield them wrapped for running episodes.

    It also yields the seeded random number generator that all of the evaluation's sampling uses.
    """
    rng = generator(seed, RandomStream.EVALUATION, 1)
    with evaluating(nn.ModuleList(policies)):
        yield [by_policy(policy, None if deterministic else rng) for policy in policies], rng


def evaluate(
    envs: EnvRunner,
    behaviours: Sequence[BehaviourPolicy],
    n_episodes: int,
    seed: int,
    cutoff: int,
    max_steps: int | None = None,
) -> Evaluation:
    """Run `n_episodes` evaluation episodes, and return their results.

    `behaviours` chooses the actions, with one entry for each group of agents. Episode k always has
    the same seed, however many environments there are. An episode is cut at `cutoff` if it has no
    time limit, and in any case at `max_steps`.
    """
    seeds = spawn_seeds(n_episodes, seed, RandomStream.EVALUATION)
    # A time limit ends episodes by itself, but may count each life of a video game anew.
    limit = min(max(envs.time_limit or 0, cutoff), max_steps or sys.maxsize)
    episodes = collector_for(envs).run_episodes(envs, behaviours, seeds, limit)
    evaluation = Evaluation.of(
        episodes, envs.agents, envs.multi_agent.fixed if envs.multi_agent else ()
    )
    if not (max_steps or envs.time_limit) and cutoff in evaluation.lengths:
        warnings.warn(
            f"The environment has no time limit, so an episode was cut at {cutoff:,} steps "
            "(env_options.episode_cutoff).",
            stacklevel=4,
        )
    n_cut = 0 if limit == envs.time_limit else evaluation.lengths.count(limit)
    return dataclasses.replace(evaluation, n_cut=n_cut)
