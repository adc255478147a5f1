"""Steers the size of the exploration bonus by whether the run has found a reward to learn from."""

import numpy as np

from ppo_lightning.algorithm.adaptation import sparsity

_SPARSE = 0.8
_GROWTH, _FALL, _LARGEST_BOOST = 1.3, 4, 5
# The share of steps that must succeed for a run to need no help: to touch a goal, or to stay in it.
_TOUCHING, _STAYING = 0.002, 0.2
# A regression with too few samples for its terms explains anything, and a wide one is slow.
_GROUPS = 32


def prize_threshold(
    states: np.ndarray, actions: np.ndarray, rewards: np.ndarray, last: np.ndarray
) -> float | None:
    """Return the reward above which a step stands out from random play, as reaching a goal does.

    Return None if the rewards are dense: if, net of control cost, they follow the state or pay for
    staying alive. `states` and `actions` are [samples, columns], and the rest [samples].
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
    rest = np.round((rewards - terms @ fit) / margin, 3)
    is_dense = sparsity(rest, last) <= _SPARSE or follows_state(rest * usual, states, actions)
    return None if is_dense or 8 * fit[0] >= margin else max(float(fit[0]), high) + margin


def follows_state(rewards: np.ndarray, states: np.ndarray, actions: np.ndarray) -> bool:
    """Return whether the rewards depend on the observation by more than chance would explain.

    It tests their correlation with each feature, and with each feature times each action. That
    tells a noisy dense reward, such as a trader's profit, from mere noise on a sparse one.
    """
    products = rewards[:, None] * (states - states.mean(0, float))
    factors = np.column_stack([np.ones(len(rewards)), actions - actions.mean(0)])
    t_squared = (products.T @ factors) ** 2 / ((products**2).T @ factors**2 + 1e-300)
    # Pure noise passes this bound, for all the pairs together, less than once in a hundred.
    return bool((t_squared > 2 * np.log1p(100 * t_squared.size)).any())


def is_progress(success_share: float, must_stay: bool) -> bool:
    """Return whether a rollout reached the goal often enough to learn from the reward alone."""
    return success_share >= (_STAYING if must_stay else _TOUCHING)


def next_boost(boost: float, has_progressed: bool) -> float:
    """Return the next multiplier of the exploration bonus, which grows until a reward is found."""
    return max(boost / _FALL, 1.0) if has_progressed else min(boost * _GROWTH, _LARGEST_BOOST)
