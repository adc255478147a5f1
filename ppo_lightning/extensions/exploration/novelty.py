"""A bonus for reaching states that the run has seldom visited."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppo_lightning.algorithm.schedules import coefficients_at
from ppo_lightning.algorithm.seeds import RandomStream, generator
from ppo_lightning.envs.spaces.observations import Observations
from ppo_lightning.envs.values import to_numpy
from ppo_lightning.extensions.constraints.lagrangian import Lagrangian
from ppo_lightning.extensions.exploration.control_cost import ControlCost, length_counts
from ppo_lightning.extensions.exploration.distances import (
    centered,
    deviation,
    is_first_visit,
    novelty,
)
from ppo_lightning.extensions.exploration.goal_shaping import GoalShaping
from ppo_lightning.rollout.collector import RolloutStatistics
from ppo_lightning.rollout.rollout import Rollout
from ppo_lightning.update.extension import CONSTRAINTS, NOVELTY, Extension, ExtensionContext

_SAMPLE_SIZE, _COLUMNS = 1024, 64
# States share this many counters. It is prime, so that all the bits of a hash count.
_SLOTS = 65_521
# Where rewards hardly vary, the bonus is sized as if they varied by this, in the critic's units.
_LEAST_SPREAD = 0.01
# Where the rewards are only control cost, the bonus must outweigh it, or the policy learns to idle.
_OVER_CONTROL_COST = 6
# From this weight on, the bonus is what the policy mainly learns from.
_FULL_WEIGHT = 0.25


class NoveltyBonus(Extension):
    """Adds a bonus for seldom-visited states to the rewards of each policy."""

    name = NOVELTY

    def __init__(self, context: ExtensionContext) -> None:
        groups = range(len(context.policies))
        self.trackers = [NoveltyTracker(context, group) for group in groups]

    def bonus(
        self, group: int, rollout: Rollout, rewards: np.ndarray, scale: float
    ) -> np.ndarray | None:
        return self.trackers[group].bonus(rollout, rewards, scale)

    def commit(self, group: int, seen: Sequence[RolloutStatistics]) -> None:
        self.trackers[group].commit()

    def state_dict(self) -> dict[str, Any]:
        return {"groups": {group: dict(one.saved_state) for group, one in enumerate(self.trackers)}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for group, saved_state in state["groups"].items():
            self.trackers[group].saved_state.update(saved_state)


class NoveltyTracker:
    """Measures how new each state is to one policy, and turns that into a reward bonus.

    States that recur exactly are counted. Others are compared with a sample of earlier ones.

    Attributes:
        saved_state: What checkpoints store: a sample of the `visited` states, the `visits` to those
            that recur, the first rollout's `reward_spread`, and the `stage` and the `goals` of goal
            shaping.
    """

    def __init__(self, context: ExtensionContext, group: int) -> None:
        policy, settings, state = context.policies[group], context.settings, context.state
        self._layout, self._actions = policy.layout.observations, policy.layout.actions
        self._settings, self._extensions = settings, context.extensions
        self._state, self._seed, self._processes = state, state.seed, context.processes
        self.saved_state: dict[str, Any] = {}
        options = settings.exploration
        # Without constraints, pure control cost must hide a sparse reward, or the task would be
        # to do nothing. With them, minimising control cost is a task in itself.
        self._expects_sparse_reward = options.only_if_sparse and not settings.constraints
        shapes_goals = (
            self._expects_sparse_reward and options.novelty != 0 and self._actions.n_gaussian
        )
        self._goal_shaping = (
            GoalShaping(policy, context, self.saved_state) if shapes_goals else None
        )
        self._visited: np.ndarray | None = None
        self._visits: np.ndarray | None = None
        self._categorical = np.flatnonzero(self._layout.low == 0)
        self._numeric = np.flatnonzero(self._layout.low != 0)

    def sketch(self, observations: Observations) -> np.ndarray:
        """Return a short vector for each observation, by a fixed random projection.

        The numeric features, and each image and set, take at most `_COLUMNS` numbers, however wide
        they are. The categorical features take 16.
        """
        features, rng = to_numpy(observations.features), generator(self._seed, RandomStream.NOVELTY)
        parts = [_folded(torch.from_numpy(features[:, self._numeric]), rng)]
        if len(self._categorical):
            # Each category of each column gets a code of its own, with no table to hold them.
            rates, phases = rng.uniform(0, 2 * np.pi, (2, len(self._categorical), 16))
            columns = zip(features[:, self._categorical].T, rates, phases, strict=True)
            codes = (np.cos(np.outer(x, rate) + phase) for x, rate, phase in columns)
            parts.append(functools.reduce(np.add, codes))
        parts += [_folded(image.flatten(1), rng) for image in observations.images]
        for layout, sets in zip(self._layout.sets, observations.sets, strict=True):
            sums = [[len(one), *one[:, layout.n_links :].sum(0)] for one in sets]
            parts.append(_folded(torch.tensor(sums), rng))
        return np.hstack(parts)

    def bonus(self, rollout: Rollout, rewards: np.ndarray, scale: float) -> np.ndarray | None:
        """Return an exploration bonus for each sample's next state, or None if its weight is 0.

        The bonus is sized by the spread of `rewards`. Its mean is 0, and so is a termination's
        bonus, so it favours neither surviving nor ending the episode.
        """
        self._visited = self._visits = None
        control_cost = ControlCost(
            self._actions.clipped_numbers(to_numpy(rollout.actions)), rewards
        )
        is_timed = length_counts(rewards, to_numpy(rollout.terminated))
        if self._goal_shaping:
            self._goal_shaping.observe_rewards(control_cost, is_timed)
        spreads = self._processes.exchange(deviation(rewards - rewards[:1]) * scale)
        # Once the goal is found, a bonus would only pay for hovering around it.
        if rollout.pays_successes or not (weight := self._scheduled_weight(any(spreads))):
            return None
        if self._settings.exploration.only_if_sparse:
            dominances = self._processes.exchange(
                control_cost.dominance if self._expects_sparse_reward and not is_timed else 0
            )
            weight *= rollout.sparsity**2 + _OVER_CONTROL_COST * min(dominances)
        # A state that is first reached at the time limit is worth going on from.
        rollout.share_past_limit = min(weight / _FULL_WEIGHT, 1)
        self._first_spread = self.saved_state.get("reward_spread", min(spreads))
        sketches, goes_on = self.sketch(rollout.observations), ~to_numpy(rollout.terminated)
        self._visited = self._updated_sample(sketches)
        by_count, recurring = self._count_based_bonus(sketches, rollout)
        spread, share = max(deviation(rewards), _LEAST_SPREAD), min(2 * recurring, 1)
        # Otherwise a policy that learns to avoid every cost would lose its bonus with them.
        bonus = share * centered(by_count, goes_on) * max(spread, self._first_spread / scale)
        by_distance = np.zeros(rollout.n_samples)
        if share < 1:
            by_distance = novelty(sketches, self._visited)[to_numpy(rollout.successor)]
        if self._goal_shaping:
            by_distance = self._goal_shaping.add_shaping(
                by_distance, rollout, sketches, self._visited
            )
        bonus += (1 - share) * centered(by_distance, goes_on) * spread
        return weight * bonus

    def _scheduled_weight(self, rewards_vary: bool) -> float:
        """Return the exploration bonus's scheduled weight, or 0 while a cost constraint is active.

        A constraint is active while its Lagrange multiplier is above 0.
        """
        state = self._state
        # A bonus would hold the policy away from the edge of a constraint that binds.
        lagrangian = self._extensions.get(CONSTRAINTS)
        if isinstance(lagrangian, Lagrangian) and lagrangian.is_binding:
            return 0.0
        returns = {episode["return"] for episode in state.recent_episodes}.union(
            *state.first_returns
        )
        # Until a return has differed from another, there is nothing else to learn from.
        waits = self._settings.exploration.only_if_sparse and len(returns) < 2 and not rewards_vary
        slowing = self._goal_shaping.slowing if self._goal_shaping else 1
        return coefficients_at(self._settings, 0 if waits else state.env_steps // slowing).novelty

    def _count_based_bonus(
        self, sketches: np.ndarray, rollout: Rollout
    ) -> tuple[np.ndarray, float]:
        """Return each sample's count-based bonus, and the share of states that recur exactly.

        The bonus is 1 / sqrt(visits) if the next state is new to its trajectory, and 0 otherwise.
        """
        weights = generator(self._seed, RandomStream.NOVELTY).standard_normal(sketches.shape[1])
        hashes = ((sketches * weights).sum(1) + 0.0).view(np.uint64)
        _, states, counts = np.unique(hashes, return_inverse=True, return_counts=True)
        slots, recurring = (hashes % _SLOTS).astype(np.int32), float(np.mean(counts[states] > 1))
        everyones = self._processes.exchange(slots if recurring else slots[:0])
        if not any(map(len, everyones)):
            return np.zeros(rollout.n_samples), 0.0
        self._visits = np.bincount(np.concatenate(everyones), minlength=_SLOTS).astype(np.float32)
        self._visits += to_numpy(self.saved_state.get("visits", 0))
        following = to_numpy(rollout.successor)
        is_new = is_first_visit(states[: len(following)], states[following], to_numpy(rollout.last))
        return is_new / np.sqrt(self._visits[slots[following]].clip(1)), recurring

    def _updated_sample(self, sketches: np.ndarray) -> np.ndarray:
        """Return the sample of states that novelty is measured against, with new ones mixed in.

        Each rollout so far has an equal share of the sample, and so has each process.
        """
        rollouts, processes = self._state.rollouts, self._processes
        older = self.saved_state.get("visited")
        share = processes.count * (1 if older is None else rollouts + 1)
        rng = generator(self._seed, RandomStream.NOVELTY, rollouts, processes.rank)
        parts = processes.exchange(rng.choice(sketches, -(-_SAMPLE_SIZE // share)))
        if older is not None:
            parts.append(
                generator(self._seed, RandomStream.NOVELTY, rollouts).permutation(to_numpy(older))
            )
        return np.vstack(parts)[:_SAMPLE_SIZE]

    def commit(self) -> None:
        """Store a rollout's visited states and visit counts, once its update has succeeded.

        They go into `saved_state`, with the reward spread and goals, for later exploration bonuses.
        """
        if self._visited is not None:
            self.saved_state["visited"] = torch.from_numpy(self._visited)
            self.saved_state["reward_spread"] = self._first_spread
        if self._goal_shaping:
            self._goal_shaping.commit()
        if self._visits is not None:
            self.saved_state["visits"] = torch.from_numpy(self._visits)


def _folded(rows: Tensor, rng: np.random.Generator) -> np.ndarray:
    """Return the rows reduced to at most `_COLUMNS` numbers each, roughly preserving distances.

    Wider rows become randomly weighted sums of every `_COLUMNS`th number.
    """
    if rows.shape[1] <= _COLUMNS:
        return to_numpy(rows)
    weights = torch.from_numpy(rng.standard_normal(rows.shape[1], np.float32)).to(rows.device)
    sums = torch.zeros(len(rows), _COLUMNS, device=rows.device)
    for part, weight in zip(rows.split(_COLUMNS, 1), weights.split(_COLUMNS), strict=True):
        sums[:, : len(weight)].addcmul_(part.float(), weight)
    return to_numpy(sums)
