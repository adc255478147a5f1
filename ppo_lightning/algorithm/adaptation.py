"""What a rollout says of its task, and the noise and the rate that suit it."""

import numpy as np

# A trained actor has little noise, so that a usual step would move it very far.
FIRST_RATE_FACTOR = 0.03
# Noise is dear if it costs this share of the rewards' spread, or ends an episode in so many steps.
_DEAR_LOSS, _SHORT_LIFE = 0.3, 500


def sparsity(rewards: np.ndarray, last: np.ndarray) -> float:
    """From 0, where each reward says how good its state is, to 1, where few say anything.

    A reward says little if it is the commonest one, or if it does not carry over to the next step,
    as the cost of an action does not. Inputs are [samples], one trajectory after another.
    """
    commonest = np.unique(rewards, return_counts=True)[1].max() / len(rewards)
    if commonest == 1 or last[:-1].all():
        return 1.0
    # Ranks, so that one rare large reward does not count for more than the rest.
    ranks = np.searchsorted(np.sort(rewards), rewards)
    change = np.mean(np.diff(ranks)[~last[:-1]] ** 2.0) / (2 * ranks.var())
    return float(min(max(commonest, change), 1))


def rate_factor(before: float, kl: float, target_kl: float, was_cut_short: bool) -> float:
    """The next factor on the actor's rate. It aims at half of `target_kl`; KL goes as rate^2."""
    change = 0.5 if was_cut_short else np.clip(np.sqrt(target_kl / (2 * kl + 1e-12)), 0.5, 1.5)
    return float(min(before * change, 1))


def cost_of_noise(
    actions: np.ndarray, rewards: np.ndarray, last: np.ndarray, terminated: np.ndarray
) -> float:
    """From 0, where large random actions are free, to 1, where they lose reward or end episodes.

    `actions` is [samples, dimensions], and the rest [samples], one trajectory after another.
    """
    sizes = np.square(actions, dtype=float).sum(1)
    # Differences leave out what the state contributes, which changes slowly.
    size_changes, reward_changes = np.diff(sizes)[~last[:-1]], np.diff(rewards)[~last[:-1]]
    loss = 0.0
    if size_changes.any() and reward_changes.any():
        slope = size_changes @ (reward_changes / np.ptp(rewards)) / (size_changes @ size_changes)
        loss = -slope * sizes.mean() / (rewards / np.ptp(rewards)).std()
    return float(np.clip(max(loss / _DEAR_LOSS, terminated.mean() * _SHORT_LIFE), 0, 1))


def noise_factor(dimensions: int, price: float) -> float:
    """The factor on the standard deviation. Each dimension adds to what noise costs."""
    return float(min(dimensions**0.7, 4) ** -price)


def entropy_factor(noise_factor: float) -> float:
    """The bonus falls a little less, so that a cost of effort does not take all the noise away."""
    return float(noise_factor**0.75)
