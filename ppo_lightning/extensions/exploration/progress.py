"""Steers the size of the exploration bonus by whether the run has found a reward to learn from."""

from typing import NamedTuple

import numpy as np

from ppo_lightning.algorithm.adaptation import sparsity
from ppo_lightning.extensions.exploration.distances import deviation

# A reward that this share of the steps get needs no help to be found again.
RARE = 0.02
_SPARSE = 0.8
_GROWTH, _FALL, _LARGEST_BOOST = 1.3, 4, 5
# A regression with too few samples for its terms explains anything, and a wide one is slow.
_SAMPLES_PER_GROUP = _MOST_GROUPS = 32


class Baseline(NamedTuple):
    """Statistics of a random policy's rewards, with which later rollouts are compared.

    Attributes:
        is_sparse: Whether they say so little of the states that the run has to search.
        prices: The control cost: what each of `_action_sizes` adds to a reward.
        level: The reward for a step, net of control cost, that a policy gets for doing nothing.
        error: How far `level` may be off.
        spread: How much the costs vary, which a bonus has to outweigh.
        prize: A reward above this stands out from the rest, as one for reaching a goal does.
    """

    is_sparse: bool
    prices: list[float]
    level: float
    error: float
    spread: float
    prize: float


def _action_sizes(actions: np.ndarray, groups: int) -> np.ndarray:
    """Return the sums of |action| and of its square, over `groups` runs of dimensions."""
    starts = np.arange(groups) * actions.shape[1] // max(groups, 1)
    return np.hstack([np.add.reduceat(one, starts, 1, float) for one in (abs(actions), actions**2)])


def baseline_of(actions: np.ndarray, rewards: np.ndarray, last: np.ndarray) -> Baseline:
    """Measure a `Baseline` on random play. `actions` is [samples, continuous dimensions]."""
    low, high, nearly_high = np.quantile(rewards, (RARE, 1 - RARE, 0.9)).tolist()
    rounding = 1e-6 * abs(high)
    prize = 2 * high - low + rounding
    usual = (rewards <= prize) & (rewards >= 2 * low - high)
    if high == nearly_high:
        # Many steps get just this reward, so it is what avoiding every cost would earn.
        is_sparse = high <= 0 and sparsity(rewards, last) > _SPARSE
        return Baseline(is_sparse, [], high, rounding, deviation(rewards[usual] - high), prize)
    groups = min(actions.shape[1], _MOST_GROUPS, len(rewards) // _SAMPLES_PER_GROUP + 1)
    sizes = _action_sizes(actions, groups)
    solver = np.linalg.pinv(np.column_stack([np.ones(usual.sum()), sizes[usual]]))
    level, *prices = (solver @ rewards[usual]).tolist()
    net = rewards - sizes @ prices
    spread = deviation(sizes @ prices)
    # A cost of another form than the regression's would leave a small bias.
    error = float(np.linalg.norm(solver[0]) * net[usual].std()) + spread / 40
    # Rounding gives a pure control cost residuals with patterns of their own.
    is_sparse = sparsity(np.round((net - level) / (high - low), 3), last) > _SPARSE
    return Baseline(is_sparse, prices, min(level, 0.0), error, spread, prize)


def gains(
    baseline: Baseline, actions: np.ndarray, rewards: np.ndarray, steps_saved: np.ndarray
) -> np.ndarray:
    """Return how much more each step earned than doing nothing would, net of control cost.

    Where each step has a cost, a termination earns that of its `steps_saved`.
    """
    costs = _action_sizes(actions, len(baseline.prices) // 2) @ baseline.prices
    return rewards - costs - baseline.level * (1 + steps_saved)


def is_progress(baseline: Baseline, mean_gain: float, error: float) -> bool:
    """Return whether a rollout beat doing nothing by two standard errors, given its `gains`."""
    return mean_gain > 2 * (error + baseline.error)


def next_boost(boost: float, has_progressed: bool) -> float:
    """Return the next multiplier of the exploration bonus, which grows until a reward is found."""
    return max(boost / _FALL, 1.0) if has_progressed else min(boost * _GROWTH, _LARGEST_BOOST)
