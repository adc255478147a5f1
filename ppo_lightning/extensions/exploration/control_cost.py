"""How much of a rollout's rewards is only the cost of its actions."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

# A reward that this share of the steps get needs no help to be found again.
_RARE = 0.02
# A regression with too few samples for its terms explains anything, and a wide one is slow.
_SAMPLES_PER_GROUP, _MOST_GROUPS = 32, 32


@dataclass
class ControlCost:
    """`actions` is [samples, continuous dimensions], and `rewards` is [samples]."""

    actions: np.ndarray
    rewards: np.ndarray

    @property
    def alone(self) -> float:
        """1 where each reward is its own action's cost, and 0 once 5% of their variance is not."""
        if not (self.actions.size and np.ptp(self.rewards)) or self.rewards.max() > 0:
            return 0.0
        return float(np.exp(-100 * self._surplus.var()))

    @property
    def is_blank(self) -> bool:
        """Whether the rewards say nothing of the states: they are constant, or a cost of effort."""
        return not np.ptp(self.rewards) or self.alone > 0.9

    @property
    def is_prize(self) -> np.ndarray:
        """Which rewards stand far above the rest, where nearly all are blank."""
        if not self.is_blank:
            rare = abs(self._surplus) > abs(self._surplus).max() / 4
            if (
                rare.mean() < _RARE
                and ControlCost(self.actions[~rare], self.rewards[~rare]).is_blank
            ):
                return rare & (self._surplus > 0)
        return np.zeros(len(self.rewards), bool)

    @cached_property
    def _surplus(self) -> np.ndarray:
        """What a regression on the actions' sizes leaves of the rewards, in their deviations.

        Where the dimensions are many, neighbouring ones form a group, which shares its terms.
        """
        actions, rewards = self.actions, self.rewards
        samples, dimensions = actions.shape
        groups = min(dimensions, _MOST_GROUPS, samples // _SAMPLES_PER_GROUP + 1)
        starts = np.arange(groups) * dimensions // groups
        sizes = actions, abs(actions), actions**2
        terms = np.hstack([np.add.reduceat(one, starts, 1, float) for one in sizes])
        terms, rewards = terms - terms.mean(0), (rewards - rewards.mean()) / np.ptp(rewards)
        explained = terms @ np.linalg.lstsq(terms.T @ terms, terms.T @ rewards, None)[0]
        return (rewards - explained) / rewards.std()


def length_counts(rewards: np.ndarray, terminated: np.ndarray) -> bool:
    """Whether each step pays or costs about the same, so that a termination is itself a reward."""
    return bool(terminated.any() and abs(rewards).min() > np.ptp(rewards))
