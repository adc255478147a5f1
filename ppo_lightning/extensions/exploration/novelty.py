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
from ppo_lightning.extensions.exploration import progress
from ppo_lightning.extensions.exploration.distances import (
    SAMPLE_SIZE,
    Transitions,
    centered,
    deviation,
    distance_scale,
    is_first_visit,
    novelty,
)
from ppo_lightning.extensions.exploration.goal_shaping import GoalShaping
from ppo_lightning.rollout.collector import RolloutStatistics
from ppo_lightning.rollout.rollout import Rollout
from ppo_lightning.update.extension import CONSTRAINTS, NOVELTY, Extension, ExtensionContext

_COLUMNS = 64
# States share this many counters. It is prime, so that all the bits of a hash count.
_SLOTS = 65_521
# Where rewards hardly vary, the bonus is sized as if they varied by this, in the critic's units.
_LEAST_SPREAD = 0.01
# From this weight on, the bonus is what the policy mainly learns from.
_FULL_WEIGHT = 0.25
# During a search, the bonus's schedule runs late by this share of the budget.
_SEARCH_DELAY = 0.4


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
            that recur, and the first rollout's `reward_spread`. A search for a sparse reward adds
            the threshold of a `prize`, whether one `lasts` and the policy `has_stayed` in it, the
            `boost` on the bonus, the `goals` found, the episodes' `starts`, and whether it leads
            `inward`.
    """

    def __init__(self, context: ExtensionContext, group: int) -> None:
        policy, settings, state = context.policies[group], context.settings, context.state
        self._layout, self._actions = policy.layout.observations, policy.layout.actions
        self._settings, self._extensions = settings, context.extensions
        self._goal_shaping = GoalShaping(policy, context)
        self._state, self._seed, self._processes = state, state.seed, context.processes
        self.saved_state: dict[str, Any] = {}
        # What `saved_state` becomes if the update succeeds.
        self._next_state: dict[str, Any] = {}
        # With constraints, minimising a control cost may be the whole task.
        self._may_search = settings.exploration.only_if_sparse and not settings.constraints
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
        bonus, so it favours neither surviving nor ending the episode. Only goal shaping pays for
        ending one at a goal.
        """
        state = self._next_state = dict(self.saved_state)
        is_prize = self._follow_progress(rollout, rewards * scale) if self._may_search else None
        boost = state.get("boost", 1.0)
        # Once the goal is found, a bonus would only pay for hovering around it.
        if rollout.pays_successes or not (weight := self._scheduled_weight(boost > 1)):
            return None
        share = rollout.sparsity**2 if self._settings.exploration.only_if_sparse else 1
        # A state that is first reached at the time limit is worth going on from.
        rollout.share_past_limit = min(weight * (share + boost - 1) / _FULL_WEIGHT, 1)
        spreads = self._processes.exchange(deviation(rewards - rewards[:1]) * scale)
        first_spread = state.setdefault("reward_spread", min(spreads)) / scale

        sketches, goes_on = self.sketch(rollout.observations), ~to_numpy(rollout.terminated)
        state["visited"] = torch.from_numpy(visited := self._updated_sample(sketches))
        before = sketches[: rollout.n_samples]
        after = np.where(goes_on[:, None], sketches[to_numpy(rollout.successor)], before)
        factors = self._processes.exchange(distance_scale(before[goes_on], after[goes_on], visited))
        transitions = Transitions(before, after, visited, np.mean(factors, 0))
        by_count, recurring = self._count_based_bonus(sketches, rollout)
        counted = min(2 * recurring, 1)
        bonus = counted * centered(by_count, goes_on)
        if counted < 1:
            bonus += (1 - counted) * centered(novelty(after, visited, transitions.scale), goes_on)
        if is_prize is not None:
            bonus = self._goal_shaping.shaped(bonus, rollout, transitions, is_prize, state)

        # Without the first spread, a policy that learns to avoid every cost would lose its bonus.
        spread = max(deviation(rewards), first_spread * max(counted, boost > 1), _LEAST_SPREAD)
        # Long chains of counted states need a size at which continuous control learns badly.
        return weight * spread * (share + (boost - 1) * (1 + counted)) * bonus

    def _follow_progress(self, rollout: Rollout, rewards: np.ndarray) -> np.ndarray | None:
        """Scale the exploration bonus up if a rollout seldom reached the goal, and down otherwise.

        Return which samples earned a sparse reward, or None if the rewards are dense.
        """
        state, exchange, last = self._next_state, self._processes.exchange, to_numpy(rollout.last)
        if "prize" not in state:
            states = self.sketch(rollout.observations)[: rollout.n_samples]
            actions = to_numpy(rollout.actions).clip(*self._actions.bounds)
            first = exchange(progress.prize_threshold(states, actions, rewards, last))
            state["prize"] = None if None in first else first[0]
        if state["prize"] is None:
            return None
        is_prize = rewards > state["prize"]
        # Where every step has a cost, ending the episode is the success.
        succeeded = is_prize | (to_numpy(rollout.terminated) & (state["prize"] < 0))
        repeats = self._actions.n_gaussian and (is_prize[1:] & is_prize[:-1] & ~last[:-1]).any()
        stays = np.bincount(np.cumsum(last) - last, is_prize).max() == rollout.lengths.max()
        share, repeats, stays = np.mean(exchange((succeeded.mean(), repeats, stays)), 0)
        state["lasts"] = bool(repeats or state.get("lasts"))
        state["has_stayed"] = bool(stays or state.get("has_stayed"))
        # Until a whole trajectory has stayed in the goal, the policy may only be passing through.
        has_progressed = progress.is_progress(share, state["lasts"] and not state["has_stayed"])
        state["boost"] = progress.next_boost(state.get("boost", 1.0), has_progressed)
        return is_prize

    def _scheduled_weight(self, is_searching: bool) -> float:
        """Return the bonus's scheduled weight. Its decay is delayed until a reward is found."""
        # A bonus would hold the policy away from the edge of a constraint that binds.
        lagrangian = self._extensions.get(CONSTRAINTS)
        if isinstance(lagrangian, Lagrangian) and lagrangian.is_binding:
            return 0.0
        steps = self._state.env_steps
        if is_searching:
            steps = max(int(steps - _SEARCH_DELAY * self._settings.total_timesteps), 0)
        return coefficients_at(self._settings, steps).novelty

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
        visits = np.bincount(np.concatenate(everyones), minlength=_SLOTS).astype(np.float32)
        visits += to_numpy(self.saved_state.get("visits", 0))
        self._next_state["visits"] = torch.from_numpy(visits)
        following = to_numpy(rollout.successor)
        is_new = is_first_visit(states[: len(following)], states[following], to_numpy(rollout.last))
        return is_new / np.sqrt(visits[slots[following]].clip(1)), recurring

    def _updated_sample(self, sketches: np.ndarray) -> np.ndarray:
        """Return the sample of states that novelty is measured against, with new ones mixed in.

        Each rollout so far has an equal share of the sample, and so has each process.
        """
        rollouts, processes = self._state.rollouts, self._processes
        older = self.saved_state.get("visited")
        share = processes.count * (1 if older is None else rollouts + 1)
        rng = generator(self._seed, RandomStream.NOVELTY, rollouts, processes.rank)
        parts = processes.exchange(rng.choice(sketches, -(-SAMPLE_SIZE // share)))
        if older is not None:
            parts.append(
                generator(self._seed, RandomStream.NOVELTY, rollouts).permutation(to_numpy(older))
            )
        return np.vstack(parts)[:SAMPLE_SIZE]

    def commit(self) -> None:
        """Store the rollout's visited states, counts and goals, once its update has succeeded."""
        self._goal_shaping.commit(self.saved_state, self._next_state)
        self.saved_state = self._next_state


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
