"""What a rollout says of its task, and the horizon and the rate that suit it."""

import numpy as np

# Within a horizon of fewer steps than this, an action's effect may not show at all.
_SHORTEST_HORIZON = 5
# In episodes of fewer steps, the horizon is shorter than they are.
_SHORT_EPISODE = 75
# A trained actor has little noise, so that a usual step would move it very far.
FIRST_RATE_FACTOR = 0.03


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


def horizon(steps_per_truncation: float, sparsity: float) -> float:
    """The most steps that it pays to look ahead, where time limits cut episodes that often.

    Past the limit a critic feeds only on its own errors, which matters the more, the shorter the
    episodes are. But a sparse reward may lie at the very end.
    """
    share = steps_per_truncation / _SHORT_EPISODE + 10 * sparsity**4
    return max(share * steps_per_truncation, _SHORTEST_HORIZON)


def rate_factor(before: float, kl: float, target_kl: float, was_cut_short: bool) -> float:
    """The next factor on the actor's rate. It aims at half of `target_kl`; KL goes as rate^2."""
    change = 0.5 if was_cut_short else np.clip(np.sqrt(target_kl / (2 * kl + 1e-12)), 0.5, 1.5)
    return float(min(before * change, 1))
