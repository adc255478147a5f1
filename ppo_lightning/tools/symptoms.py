"""What the rollouts of random play show of the observations, the rewards and the episodes' ends."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from ppo_lightning.rollout.rollout import Rollout

_ENOUGH_EPISODES, _ENOUGH_STEPS, _ENDLESS_STEPS = 8, 100, 5_000
_KEPT_ROWS = 10_000


class RolloutSymptoms:
    """Those of one group of agents."""

    def __init__(self) -> None:
        self._samples = self._followed = self._changed = 0
        self._rewards: set[float] = set()
        # Of the episodes that have ended, how many had each length.
        self._terminated, self._truncated = Counter[int](), Counter[int]()
        self._depths: np.ndarray | None = None
        self._clocked: list[np.ndarray] = []

    def add(self, rollout: Rollout) -> None:
        count, goes_on = rollout.n_samples, ~rollout.terminated.numpy()
        if not count:
            return
        features, images, sets = rollout.observations
        changed = np.zeros(count, bool)
        for one in sets:
            are_equal = map(np.array_equal, one[:count], one[rollout.successor.numpy()])
            changed |= ~np.fromiter(are_equal, bool)
        for part in (features, *images):
            changed |= (part[:count] != part[rollout.successor]).flatten(1).any(1).numpy()
        self._samples, self._followed = self._samples + count, self._followed + goes_on.sum()
        self._changed += (changed & goes_on).sum()
        self._rewards |= {float(rollout.rewards.min()), float(rollout.rewards.max())}
        depths = self._depths_in(rollout)
        self._terminated.update(depths[~goes_on].tolist())
        self._truncated.update(depths[rollout.truncated.numpy() & goes_on].tolist())
        if self._samples - count < _KEPT_ROWS:
            totals = [image[:count].flatten(1).sum(1).numpy() for image in images]
            totals += [[*map(len, one[:count])] for one in sets]
            totals += [
                [elements.sum(0)[k] for elements in one[:count]]
                for one in sets
                for k in range(one[0].shape[1])
            ]
            self._clocked.append(np.column_stack([depths, features[:count].numpy(), *totals]))

    def _depths_in(self, rollout: Rollout) -> np.ndarray:
        """Each sample's number within its episode, from 1."""
        _, first, valid = rollout.reward_grid
        depths, latest = np.zeros(valid.shape, int), 0 if self._depths is None else self._depths
        for t in range(len(valid)):
            depths[t] = latest = latest * ~(first[t] & valid[t]) + valid[t]
        self._depths = depths[-1]
        return depths.T[valid.T]

    @property
    def _returns_vary(self) -> bool:
        lengths = self._terminated + self._truncated
        return len(self._rewards) > 1 or (self._rewards != {0} and len(lengths) > 1)

    @property
    def is_settled(self) -> bool:
        """Whether more play is unlikely to change the findings."""
        ended = self._terminated.total() + self._truncated.total()
        return self._returns_vary and ended >= _ENOUGH_EPISODES

    def problems(self, time_limit: int | None) -> Iterator[str]:
        if self._followed >= _ENOUGH_STEPS and not self._changed:
            yield (
                f"The observation is frozen: it did not change in any of {self._followed:,} steps. "
                "Let step return the new state."
            )
        if self._samples >= _ENOUGH_STEPS and not self._returns_vary:
            yield (
                f"The reward never varies: it was {min(self._rewards):g} in all {self._samples:,} "
                "random steps. Unless it is meant to be that rare, look at how it is computed."
            )
        longest = 0 if self._depths is None else self._depths.max()
        if not (self._terminated or self._truncated or time_limit) and longest >= _ENDLESS_STEPS:
            yield (
                f"Episodes never end: none did within {longest:,} steps, so there is no return to "
                "log or to evaluate. Set env_options.max_episode_steps."
            )
        if length := self._hidden_time_limit():
            yield (
                f"A time limit is reported as a termination: {self._terminated[length]:,} episodes "
                f"terminated at step {length:,} and none later, and the observation does not show "
                "the time. Return truncated=True and terminated=False there."
            )

    def _hidden_time_limit(self) -> int | None:
        longest = max(self._terminated + self._truncated, default=0)
        if longest < 5 or self._terminated[longest] < 3 + 4 * self._terminated[longest - 1]:
            return None
        # A task with a fixed horizon rightly terminates, if it tells the policy how far it is.
        rows = np.vstack(self._clocked).astype(float)
        rows -= rows.mean(0)
        depths, seen = rows[:, 0], rows[:, 1:] / (rows[:, 1:].std(0) + 1e-12)
        left = depths - seen @ np.linalg.lstsq(seen, depths, rcond=None)[0]
        return longest if left.var() > 0.01 * depths.var() else None
