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

_KEPT, _COLUMNS = 1024, 64
# States share this many counters. It is prime, so that all the bits of a hash count.
_SLOTS = 65_521
# Where rewards hardly vary, the bonus is sized as if they varied by this, in the critic's units.
_LEAST_SPREAD = 0.01
# Where effort is all that counts so far, the bonus must outweigh it, or the policy learns to idle.
_OVER_EFFORT = 6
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
        return {"groups": {group: dict(one.kept) for group, one in enumerate(self.trackers)}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for group, kept in state["groups"].items():
            self.trackers[group].kept.update(kept)


class NoveltyTracker:
    """Measures how new each state is to one policy, and turns that into a reward bonus.

    States that recur exactly are counted. Others are compared with a sample of earlier ones.

    Attributes:
        kept: Its state: a sample of the `visited` states, the `visits` to those that recur, the
            first rollout's `reward_spread`, and the `stage` and the `goals` of goal shaping.
    """

    def __init__(self, context: ExtensionContext, group: int) -> None:
        policy, settings, state = context.policies[group], context.settings, context.state
        self._layout, self._actions = policy.layout.observations, policy.layout.actions
        self._settings, self._extensions = settings, context.extensions
        self._state, self._seed, self._processes = state, state.seed, context.processes
        self.kept: dict[str, Any] = {}
        options = settings.exploration
        # Without constraints, rewards that only charge for effort must hide a prize, or the task
        # would be to do nothing. With them, the least effort is a task in itself.
        self._expects_prize = options.only_if_sparse and not settings.constraints
        homes = self._expects_prize and options.novelty != 0 and self._actions.n_gaussian
        self._goal_shaping = GoalShaping(policy, context, self.kept) if homes else None
        self._visited: np.ndarray | None = None
        self._visits: np.ndarray | None = None
        self._categorical = np.flatnonzero(self._layout.low == 0)
        self._numeric = np.flatnonzero(self._layout.low != 0)

    def sketch(self, observations: Observations) -> np.ndarray:
        """At most `_COLUMNS` numbers for each row, however wide it is."""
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
        """For each sample, by the state that it led to, in units of the spread of `rewards`.

        Its mean is 0, and so is that of a termination: it favours neither living on nor ending.
        """
        self._visited = self._visits = None
        control_cost = ControlCost(
            self._actions.clipped_numbers(to_numpy(rollout.actions)), rewards
        )
        is_timed = length_counts(rewards, to_numpy(rollout.terminated))
        if self._goal_shaping:
            self._goal_shaping.listen_to(control_cost, is_timed)
        spreads = self._processes.exchange(deviation(rewards - rewards[:1]) * scale)
        if not (weight := self._scheduled_weight(any(spreads))):
            return None
        if self._settings.exploration.only_if_sparse:
            efforts = self._processes.exchange(
                control_cost.alone if self._expects_prize and not is_timed else 0
            )
            weight *= rollout.sparsity**2 + _OVER_EFFORT * min(efforts)
        # A state that is first reached at the time limit is worth going on from.
        rollout.share_past_limit = min(weight / _FULL_WEIGHT, 1)
        self._first_spread = self.kept.get("reward_spread", min(spreads))
        sketches, goes_on = self.sketch(rollout.observations), ~to_numpy(rollout.terminated)
        self._visited = self._sample_with(sketches)
        by_count, recurring = self._counted(sketches, rollout)
        spread, share = max(deviation(rewards), _LEAST_SPREAD), min(2 * recurring, 1)
        # Otherwise a policy that learns to avoid every cost would lose its bonus with them.
        bonus = share * centered(by_count, goes_on) * max(spread, self._first_spread / scale)
        by_distance = np.zeros(rollout.n_samples)
        if share < 1:
            by_distance = novelty(sketches, self._visited)[to_numpy(rollout.successor)]
        if self._goal_shaping:
            by_distance = self._goal_shaping.steer(by_distance, rollout, sketches, self._visited)
        bonus += (1 - share) * centered(by_distance, goes_on) * spread
        return weight * bonus

    def _scheduled_weight(self, rewards_vary: bool) -> float:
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

    def _counted(self, sketches: np.ndarray, rollout: Rollout) -> tuple[np.ndarray, float]:
        """1 / sqrt(visits) for a state that is new to its trajectory, and the share that recur."""
        weights = generator(self._seed, RandomStream.NOVELTY).standard_normal(sketches.shape[1])
        hashes = ((sketches * weights).sum(1) + 0.0).view(np.uint64)
        _, states, counts = np.unique(hashes, return_inverse=True, return_counts=True)
        slots, recurring = (hashes % _SLOTS).astype(np.int32), float(np.mean(counts[states] > 1))
        everyones = self._processes.exchange(slots if recurring else slots[:0])
        if not any(map(len, everyones)):
            return np.zeros(rollout.n_samples), 0.0
        self._visits = np.bincount(np.concatenate(everyones), minlength=_SLOTS).astype(np.float32)
        self._visits += to_numpy(self.kept.get("visits", 0))
        following = to_numpy(rollout.successor)
        is_new = is_first_visit(states[: len(following)], states[following], to_numpy(rollout.last))
        return is_new / np.sqrt(self._visits[slots[following]].clip(1)), recurring

    def _sample_with(self, sketches: np.ndarray) -> np.ndarray:
        """Each rollout so far has an equal share of it, and so has each process."""
        rollouts, processes = self._state.rollouts, self._processes
        older = self.kept.get("visited")
        share = processes.count * (1 if older is None else rollouts + 1)
        rng = generator(self._seed, RandomStream.NOVELTY, rollouts, processes.rank)
        parts = processes.exchange(rng.choice(sketches, -(-_KEPT // share)))
        if older is not None:
            parts.append(
                generator(self._seed, RandomStream.NOVELTY, rollouts).permutation(to_numpy(older))
            )
        return np.vstack(parts)[:_KEPT]

    def commit(self) -> None:
        if self._visited is not None:
            self.kept["visited"] = torch.from_numpy(self._visited)
            self.kept["reward_spread"] = self._first_spread
        if self._goal_shaping:
            self._goal_shaping.commit()
        if self._visits is not None:
            self.kept["visits"] = torch.from_numpy(self._visits)


def _folded(rows: Tensor, rng: np.random.Generator) -> np.ndarray:
    """Wider rows become random sums of every `_COLUMNS`th number, which keep distances roughly."""
    if rows.shape[1] <= _COLUMNS:
        return to_numpy(rows)
    weights = torch.from_numpy(rng.standard_normal(rows.shape[1], np.float32)).to(rows.device)
    sums = torch.zeros(len(rows), _COLUMNS, device=rows.device)
    for part, weight in zip(rows.split(_COLUMNS, 1), weights.split(_COLUMNS), strict=True):
        sums[:, : len(weight)].addcmul_(part.float(), weight)
    return to_numpy(sums)
