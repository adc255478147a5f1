"""Returns and lengths of episodes, which run on from one buffer of steps to the next."""

from typing import NamedTuple

import numpy as np

from ppo_lightning.algorithm.advantages import discounted_sum
from ppo_lightning.envs.steps import Steps
from ppo_lightning.envs.values import Episode

# The logged means are over this many of the latest.
EPISODE_WINDOW = 100


class EpisodeTracker:
    """The totals so far of each environment's episode in progress."""

    def __init__(self, n_envs: int) -> None:
        self.returns, self.lengths = np.zeros((2, n_envs))

    def finished(self, steps: Steps) -> list[tuple[int, Episode]]:
        """Count in `steps`. Gives each episode that ended there, with its environment."""
        returns = steps.grid(steps.rewards).cumsum(0)
        lengths = steps.grid(steps.real).cumsum(0)
        episodes = []
        for row, report in sorted(steps.endings, key=lambda ending: ending[0]):
            t, env = divmod(row, steps.n_envs)
            episode = {
                "return": float(self.returns[env] + returns[t, env]),
                "length": float(self.lengths[env] + lengths[t, env]),
            }
            self.returns[env], self.lengths[env] = -returns[t, env], -lengths[t, env]
            if report is not None:
                episodes.append((env, episode | report))
        self.returns = self.returns + returns[-1]
        self.lengths = self.lengths + lengths[-1]
        return episodes

    def so_far(self, env: int) -> Episode:
        return {"return": float(self.returns[env]), "length": float(self.lengths[env])}


class RewardGrid(NamedTuple):
    """A rollout's exact rewards as [steps, environments], with the `first` and the `real` steps."""

    rewards: np.ndarray
    first: np.ndarray
    real: np.ndarray

    def exact(self, shaped: np.ndarray) -> np.ndarray:
        """In float64, where one that was left alone gets back what float32 has dropped."""
        exact = self.rewards.T[self.real.T]
        return np.where(shaped == exact.astype(np.float32), exact, shaped)

    def discounted_returns(
        self, shaped: np.ndarray, carried: np.ndarray, gamma: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """G[t] = r[t] + gamma G[t - 1] since the episode began, and each environment's latest G.

        r is `shaped`, in the rollout's order. `carried` is the latest G of the rollout before.
        """
        rewards = self.rewards.copy()
        rewards.T[self.real.T] = shaped
        discounts = np.vstack([np.zeros(len(carried)), np.where(self.real, gamma, 1) * ~self.first])
        returns = discounted_sum(np.vstack([carried, rewards])[::-1], discounts[::-1])[::-1]
        return returns[1:][self.real], returns[-1].copy()
