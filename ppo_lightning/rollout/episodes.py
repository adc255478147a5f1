"""Tracks the returns and lengths of episodes, which can span several rollouts."""

import math
from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from ppo_lightning.algorithm.advantages import discounted_sum
from ppo_lightning.envs.stepping.buffer import RolloutBuffer
from ppo_lightning.envs.values import COST, Episode

# The logged means are over this many of the latest episodes.
EPISODE_WINDOW = 100
# The return at the start of a run is a mean over about this many episodes.
_OPENING_EPISODES = 20


def with_first_returns(
    kept: Sequence[list[float]], new: Sequence[list[float]]
) -> list[list[float]]:
    """Add `new` episode returns to those `kept`, up to the first few of each environment.

    They show how well the policy did at the start of the run.
    """
    if kept and len(kept) != len(new):
        return list(kept)
    count = math.ceil(_OPENING_EPISODES / len(new))
    return [(old + more)[:count] for old, more in zip(kept or [[]] * len(new), new, strict=True)]


def opening_returns(first_returns: Sequence[list[float]]) -> list[float]:
    """Return the episode returns that show how well the policy did at the start of the run.

    Each environment gives equally many, since the episodes that end first are short.
    """
    count = min(map(len, first_returns), default=0)
    return [one for returns in first_returns for one in returns[:count]]


class EpisodeTracker:
    """Adds up the length, the return and the costs of each environment's current episode.

    `totals` has a row for each environment, with its columns in that order. `skipped` holds the
    steps by which each current episode was started late. Such an episode is not a whole one, so it
    is not reported.
    """

    def __init__(self, n_envs: int, constraints: Sequence[str]) -> None:
        self._names = ["length", "return", *(COST + key for key in constraints)]
        self.totals = np.zeros((n_envs, len(self._names)))
        self.skipped = np.zeros(n_envs, np.int64)

    @property
    def lengths(self) -> np.ndarray:
        return self.totals[:, 0]

    def finished(self, steps: RolloutBuffer) -> list[tuple[int, Episode]]:
        """Add `steps` to the totals, and return each episode that ended, with its environment."""
        costs = steps.grid(steps.infos)[..., : len(self._names) - 2]
        sums = np.dstack([steps.grid(steps.valid), steps.grid(steps.rewards), costs]).cumsum(0)
        episodes = []
        if steps.endings:
            rows, reports = zip(*sorted(steps.endings, key=itemgetter(0)), strict=True)
            times, envs = np.divmod(rows, steps.n_envs)
            totals, skipped = self._close(envs, sums[times, envs])
            episodes = [
                (env, dict(zip(self._names, own, strict=True)) | report)
                for env, own, report, late in zip(
                    envs.tolist(), totals, reports, skipped, strict=True
                )
                if report is not None and not late
            ]
        self.totals = self.totals + sums[-1]
        return episodes

    def _close(self, envs: np.ndarray, sums: np.ndarray) -> tuple[list[list[float]], list[int]]:
        """End an episode in each of `envs`, in that order. Return their totals and skipped steps.

        `sums` holds what each one's environment had added up in this rollout when it ended.
        """
        order = np.argsort(envs, kind="stable")
        envs, sums = envs[order], sums[order]
        is_first = np.diff(envs, prepend=-1) != 0
        # An environment's later episodes begin where its previous one ended.
        totals = sums + np.where(is_first[:, None], self.totals[envs], -np.roll(sums, 1, 0))
        skipped = self.skipped[envs] * is_first
        is_last = np.roll(is_first, -1)
        self.totals[envs[is_last]], self.skipped[envs] = -sums[is_last], 0
        back = np.argsort(order)
        return totals[back].tolist(), skipped[back].tolist()

    def so_far(self, env: int) -> Episode:
        """Return the totals of one environment's unfinished episode."""
        return dict(zip(self._names, self.totals[env].tolist(), strict=True))


class RewardGrid(NamedTuple):
    """A rollout's rewards in full precision, laid out as [steps, environments].

    `first` marks the steps that begin an episode, and `valid` those that are transitions.
    `head_starts` holds the steps by which each environment's episode was started late.
    """

    rewards: np.ndarray
    first: np.ndarray
    valid: np.ndarray
    head_starts: np.ndarray | int = 0

    def blank(self) -> "RewardGrid":
        """Return a copy with the same episode boundaries and rewards of 0, as for a cost critic."""
        return self._replace(rewards=np.zeros_like(self.rewards))

    def exact(self, shaped: np.ndarray) -> np.ndarray:
        """Return the float32 rewards `shaped`, from `PPOModule.rewards`, in float64.

        They are in the rollout's order. One that still equals the environment's reward gets back
        the digits that float32 has dropped.
        """
        exact = self.rewards.T[self.valid.T]
        return np.where(shaped == exact.astype(np.float32), exact, shaped)

    def discounted_returns(
        self, shaped: np.ndarray, carried: np.ndarray, gamma: float | np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the running discounted return at each valid step, and each environment's latest.

        G[t] = r[t] + gamma G[t - 1] since the episode began. r is `shaped`, in the rollout's order.
        `carried` is the latest G of the rollout before. `gamma` may have a value for each sample.
        """
        rewards = self.rewards.copy()
        rewards.T[self.valid.T] = shaped
        if isinstance(of_samples := gamma, np.ndarray):
            gamma = np.ones_like(rewards)
            gamma.T[self.valid.T] = of_samples
        returns = self._running_sums(rewards, carried, gamma)
        return returns[self.valid], returns[-1].copy()

    def ages(self, carried: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return how many steps into its episode each sample is, and each environment's last count.

        `carried` holds those last counts from the rollout before.
        """
        steps = self.valid.astype(float)
        steps[0] += self.head_starts
        ages = self._running_sums(steps, carried, 1.0)
        return ages.T[self.valid.T], ages[-1].copy()

    def _running_sums(
        self, terms: np.ndarray, carried: np.ndarray, gamma: float | np.ndarray
    ) -> np.ndarray:
        """Return the running discounted sum of `terms` within each episode.

        `carried` is each environment's sum at the end of the rollout before.
        """
        discounts = np.vstack(
            [np.zeros(len(carried)), np.where(self.valid, gamma, 1) * ~self.first]
        )
        return discounted_sum(np.vstack([carried, terms])[::-1], discounts[::-1])[-2::-1]
