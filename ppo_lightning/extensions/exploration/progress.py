"""Steers the size of the exploration bonus by whether the run has found a reward to learn from."""

import numpy as np

from ppo_lightning.algorithm.adaptation import sparsity

_SPARSE = 0.8
_GROWTH, _FALL, _LARGEST_BOOST = 1.3, 4, 5
# The share of steps that must succeed for a run to need no help: to touch a goal, or to stay in it.
_TOUCHING, _STAYING = 0.002, 0.2
# A regression with too few samples for its terms explains anything, and a wide one is slow.
_GROUPS = 32


def prize_threshold(actions: np.ndarray, rewards: np.ndarray, last: np.ndarray) -> float | None:
    """Return the reward above which a step stands out from random play, as reaching a goal does.

    Return None if the rewards are dense: if, net of control cost, they follow the state or pay for
    staying alive. `actions` is [samples, continuous dimensions], and the rest [samples].
    """
    low, high = np.quantile(rewards, (0.1, 0.9), method="nearest").tolist()
    if np.mean(rewards == high) >= 0.1:
        # Many steps get just this reward, so it is what avoiding every cost would earn.
        return high + 1e-6 * abs(high) if high <= 0 and sparsity(rewards, last) > _SPARSE else None
    groups = min(actions.shape[1], _GROUPS, len(rewards) // _GROUPS + 1)
    starts = np.arange(groups) * actions.shape[1] // max(groups, 1)
    sizes = [np.add.reduceat(one, starts, 1, float) for one in (abs(actions), actions**2)]
    terms, margin = np.column_stack([np.ones(len(rewards)), *sizes]), 2 * (high - low)
    usual = (low - margin <= rewards) & (rewards <= high + margin)
    # The first coefficient is the reward for doing nothing, and the others price the actions.
    fit = np.linalg.lstsq(terms[usual], rewards[usual], rcond=None)[0]
    # Without rounding, a pure control cost would leave round-off with patterns of its own.
    is_sparse = sparsity(np.round((rewards - terms @ fit) / margin, 3), last) > _SPARSE
    return max(float(fit[0]), high) + margin if is_sparse and 8 * fit[0] < margin else None


def is_progress(success_share: float, must_stay: bool) -> bool:
    """Return whether a rollout reached the goal often enough to learn from the reward alone."""
    return success_share >= (_STAYING if must_stay else _TOUCHING)


def next_boost(boost: float, has_progressed: bool) -> float:
    """Return the next multiplier of the exploration bonus, which grows until a reward is found."""
    return max(boost / _FALL, 1.0) if has_progressed else min(boost * _GROWTH, _LARGEST_BOOST)
