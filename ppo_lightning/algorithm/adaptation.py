"""Measures a task from a rollout, and derives the exploration noise and learning rate to use."""

import numpy as np

# The first factor on a trained actor's learning rate. It has little noise, so a step of the usual
# size would move it very far.
FIRST_RATE_FACTOR = 0.03
# The largest such factor, which falls to 1 by this share of the run. Later on, a larger one would
# undo the decay of the learning rate, which lets the policy settle.
_LARGEST_RATE_FACTOR, _RAISES_UNTIL = 10, 0.25
# Noise is costly if it loses this share of the rewards' spread, or ends episodes in so many steps.
_COSTLY_LOSS, _SHORT_EPISODE = 0.3, 500


def sparsity(rewards: np.ndarray, last: np.ndarray) -> float:
    """Return how sparse the rewards are, from 0 (each is informative) to 1 (few are).

    A reward says little of its state if it is the commonest one, or if it does not carry over to
    the next step, as a control cost does not. Inputs are [samples], one trajectory after another.
    """
    commonest = np.unique(rewards, return_counts=True)[1].max() / len(rewards)
    if commonest == 1 or last[:-1].all():
        return 1.0
    # Ranks, so that one rare large reward does not count for more than the rest.
    ranks = np.searchsorted(np.sort(rewards), rewards)
    change = np.mean(np.diff(ranks)[~last[:-1]] ** 2.0) / (2 * ranks.var())
    return float(min(max(commonest, change), 1))


def rate_factor(
    before: float, kl: float, target_kl: float, was_cut_short: bool, progress: float
) -> float:
    """Return the next factor on the actor's learning rate, given the last update's KL.

    It aims at half of `target_kl`, taking the KL to grow with the square of the rate. `progress`
    is the share of training that is done.
    """
    change = 0.5 if was_cut_short else np.clip(np.sqrt(target_kl / (2 * kl + 1e-12)), 0.5, 1.5)
    largest = _LARGEST_RATE_FACTOR ** max(1 - progress / _RAISES_UNTIL, 0)
    return float(min(before * change, largest))


def cost_of_noise(
    actions: np.ndarray, rewards: np.ndarray, last: np.ndarray, terminated: np.ndarray
) -> float:
    """Return how costly large random actions are, from 0 to 1.

    They are costly if they lose reward or end episodes. `actions` is [samples, dimensions], and the
    rest [samples], one trajectory after another.
    """
    sizes = np.square(actions, dtype=float).sum(1)
    # Differences leave out what the state contributes, which changes slowly.
    size_changes, reward_changes = np.diff(sizes)[~last[:-1]], np.diff(rewards)[~last[:-1]]
    loss = 0.0
    if size_changes.any() and reward_changes.any():
        slope = size_changes @ (reward_changes / np.ptp(rewards)) / (size_changes @ size_changes)
        loss = -slope * sizes.mean() / (rewards / np.ptp(rewards)).std()
    return float(np.clip(max(loss / _COSTLY_LOSS, terminated.mean() * _SHORT_EPISODE), 0, 1))


def noise_factor(dimensions: int, noise_cost: float) -> float:
    """Return the factor that shrinks the policy's initial standard deviation if noise is costly.

    `noise_cost` is from 0 to 1, as `cost_of_noise` measures it. The factor falls with the action's
    dimensions, since each adds to that cost.
    """
    return float(min(dimensions**0.7, 4) ** -noise_cost)


def entropy_factor(noise_factor: float) -> float:
    """Return the factor on `ent_coef` for a policy whose action noise was scaled by `noise_factor`.

    The entropy bonus falls a little less than the noise, so that a penalty on large actions does
    not take all the noise away.
    """
    return float(noise_factor**0.75)
