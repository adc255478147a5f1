"""Finds faults in an environment's observations, rewards and episode ends from random rollouts."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from ppo_lightning.rollout.rollout import Rollout

_ENOUGH_EPISODES, _ENOUGH_STEPS, _ENDLESS_STEPS = 8, 100, 5_000
_KEPT_ROWS = 10_000


class RolloutSymptoms:
    """Accumulates statistics of one policy's random-action rollouts, and reports faults in them.

    It detects frozen observations, constant rewards, episodes that never end, and a time limit that
    is reported as a termination.
    """

    def __init__(self) -> None:
        # All steps, those that did not terminate, and those of them that changed the observation.
        self._samples = self._non_terminal = self._changed = 0
        self._rewards: set[float] = set()
        # Of the episodes that have ended, how many had each length.
        self._terminated, self._truncated = Counter[int](), Counter[int]()
        # The step number that each sub-environment has reached in its episode.
        self._last_step_numbers: np.ndarray | None = None
        # Rows of a step number followed by features of that step's observation.
        self._timed_features: list[np.ndarray] = []

    def add(self, rollout: Rollout) -> None:
        """Add a rollout to the statistics. It must continue from the previous one."""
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
        self._samples, self._non_terminal = (
            self._samples + count,
            self._non_terminal + goes_on.sum(),
        )
        self._changed += (changed & goes_on).sum()
        self._rewards |= {float(rollout.rewards.min()), float(rollout.rewards.max())}
        step_numbers = self._step_numbers_in(rollout)
        self._terminated.update(step_numbers[~goes_on].tolist())
        self._truncated.update(step_numbers[rollout.truncated.numpy() & goes_on].tolist())
        if self._samples - count < _KEPT_ROWS:
            totals = [image[:count].flatten(1).sum(1).numpy() for image in images]
            totals += [[*map(len, one[:count])] for one in sets]
            totals += [
                [elements.sum(0)[k] for elements in one[:count]]
                for one in sets
                for k in range(one[0].shape[1])
            ]
            self._timed_features.append(
                np.column_stack([step_numbers, features[:count].numpy(), *totals])
            )

    def _step_numbers_in(self, rollout: Rollout) -> np.ndarray:
        """Return each sample's step number within its episode, counted from 1."""
        first, valid = rollout.reward_grid.first, rollout.reward_grid.valid
        step_numbers, latest = (
            np.zeros(valid.shape, int),
            0 if self._last_step_numbers is None else self._last_step_numbers,
        )
        for t in range(len(valid)):
            step_numbers[t] = latest = latest * ~(first[t] & valid[t]) + valid[t]
        self._last_step_numbers = step_numbers[-1]
        return step_numbers.T[valid.T]

    @property
    def _returns_vary(self) -> bool:
        """Whether returns can differ: rewards vary, or lengths do while the reward is not 0."""
        lengths = self._terminated + self._truncated
        return len(self._rewards) > 1 or (self._rewards != {0} and len(lengths) > 1)

    @property
    def is_settled(self) -> bool:
        """Whether enough random-action episodes have been seen for the environment check to stop.

        More rollouts are then unlikely to change the faults that it finds.
        """
        ended = self._terminated.total() + self._truncated.total()
        return self._returns_vary and ended >= _ENOUGH_EPISODES

    def problems(self, time_limit: int | None) -> Iterator[str]:
        """Yield a message for each environment fault that the random-action rollouts showed.

        `time_limit` is the environment's, if it has one.
        """
        if self._non_terminal >= _ENOUGH_STEPS and not self._changed:
            yield (
                "The observation is frozen: it did not change in any of "
                f"{self._non_terminal:,} steps. Let step return the new state."
            )
        if self._samples >= _ENOUGH_STEPS and not self._returns_vary:
            yield (
                f"The reward never varies: it was {min(self._rewards):g} in all {self._samples:,} "
                "random steps. Unless it is meant to be that rare, look at how it is computed."
            )
        longest = 0 if self._last_step_numbers is None else self._last_step_numbers.max()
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
        """Return the step at which a time limit seems to be reported as a termination, or None.

        The sign is that many episodes terminate at the greatest length, while a linear fit cannot
        predict the step number from the observation.
        """
        longest = max(self._terminated + self._truncated, default=0)
        if longest < 5 or self._terminated[longest] < 3 + 4 * self._terminated[longest - 1]:
            return None
        # A task with a fixed horizon rightly terminates, if its observation shows the time.
        rows = np.vstack(self._timed_features).astype(float)
        rows -= rows.mean(0)
        step_numbers, seen = rows[:, 0], rows[:, 1:] / (rows[:, 1:].std(0) + 1e-12)
        residuals = step_numbers - seen @ np.linalg.lstsq(seen, step_numbers, rcond=None)[0]
        return longest if residuals.var() > 0.01 * step_numbers.var() else None
