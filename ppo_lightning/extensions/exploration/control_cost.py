"""Measures how much of a rollout's rewards is only control cost, a penalty on action size."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

# A reward that this share of the steps get needs no help to be found again.
_RARE = 0.02
# A regression with too few samples for its terms explains anything, and a wide one is slow.
_SAMPLES_PER_GROUP, _MOST_GROUPS = 32, 32


@dataclass
class ControlCost:
    """Separates a rollout's rewards into control cost and the rest, by regression on the actions.

    `actions` is [samples, continuous dimensions], and `rewards` is [samples].
    """

    actions: np.ndarray
    rewards: np.ndarray

    @property
    def dominance(self) -> float:
        """How fully control cost explains the rewards, from 0 to 1.

        It is 1 if each reward is only its action's cost, and near 0 once 5% of their variance is
        not. It is 0 if the rewards are constant or any is positive.
        """
        if not (self.actions.size and np.ptp(self.rewards)) or self.rewards.max() > 0:
            return 0.0
        return float(np.exp(-100 * self._residuals.var()))

    @property
    def is_uninformative(self) -> bool:
        """Whether the rewards say nothing of the states: constant, or only a penalty on actions."""
        return not np.ptp(self.rewards) or self.dominance > 0.9

    @property
    def is_sparse_reward(self) -> np.ndarray:
        """A mask of the rare rewards that stand far above the rest, as on reaching a goal.

        It is all False unless the rest are constant, or only a penalty on the size of actions.
        """
        if not self.is_uninformative:
            rare = abs(self._residuals) > abs(self._residuals).max() / 4
            if (
                rare.mean() < _RARE
                and ControlCost(self.actions[~rare], self.rewards[~rare]).is_uninformative
            ):
                return rare & (self._residuals > 0)
        return np.zeros(len(self.rewards), bool)

    @cached_property
    def _residuals(self) -> np.ndarray:
        """The residuals of a regression of the rewards on the actions and their sizes.

        They are in standard deviations of the rewards. Where the dimensions are many, neighbouring
        ones form a group, which shares its terms.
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
    """Return whether episode length drives the return, so that a termination is itself a signal.

    That is so if some episode terminates, and each step pays or costs about the same.
    """
    return bool(terminated.any() and abs(rewards).min() > np.ptp(rewards))
