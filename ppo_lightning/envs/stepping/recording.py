"""Records the rewards, episode ends and infos of a vector environment's steps, on the host."""

import collections
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ppo_lightning.envs.spaces.arrays import Array, like
from ppo_lightning.envs.spaces.observations import Observations
from ppo_lightning.envs.stepping import batches
from ppo_lightning.envs.stepping.buffer import RolloutBuffer
from ppo_lightning.envs.stepping.restarts import RestartBudget
from ppo_lightning.envs.values import Episode


class StepOutcome(NamedTuple):
    """The small results of one step of a vector environment, with an entry for each environment.

    `faults` flags those whose observation or reward was not finite, or is None if nobody looked.
    """

    rewards: Array
    terminated: Array
    truncated: Array
    faults: Array | None
    info: Mapping[str, Any]


class StepRecorder:
    """Writes each `StepOutcome` into the rollout buffer, and keeps track of the episodes.

    Attributes:
        resetting: Under next-step autoreset, the environments whose next step is only a reset.
        spoiled: The environments whose episode has had a NaN, and is dropped until it ends.
    """

    def __init__(self, env: Any, n_envs: int, info_keys: Sequence[str], recorders: Any) -> None:
        self._n_envs, self._endings = n_envs, batches.EpisodeEndReader(env, info_keys, recorders)
        self.resetting, self.spoiled = np.zeros((2, n_envs), bool)
        self._logs = collections.defaultdict[str, list[float]](list)

    def restart(self) -> None:
        """Forget the episodes in progress, after all the environments have been reset."""
        self.resetting, self.spoiled = np.zeros((2, self._n_envs), bool)
        self._endings.restart()
        self._logs.clear()

    def record(
        self,
        steps: RolloutBuffer,
        t: int,
        outcome: StepOutcome,
        finals: Observations | None,
        resets_late: bool,
        restarts: RestartBudget,
    ) -> None:
        """Record step `t`, whose `outcome` is in NumPy arrays.

        `finals` holds the observations from before any reset within the step, if they are known.
        """
        rewards, terminated, truncated, faults, info = outcome
        rows, done = steps.rows(t), terminated | truncated
        valid = ~(self.resetting | steps.idle)
        if faults is not None:
            valid = self._without_faults(steps, t, valid, faults, restarts)
            self.spoiled &= ~done
        steps.valid[rows], steps.rewards[rows] = valid, np.where(valid, rewards, 0)
        steps.first[steps.rows(t + 1)] = self.resetting if resets_late else done
        if resets_late:
            self.resetting = done
        if steps.layout.step_keys:
            _write_infos(steps, rows, info, done, valid)
        for key, value in batches.logged_numbers(info, done) if info else ():
            self._logs[key].append(value)
        if len(ended := (done & valid).nonzero()[0]):
            steps.terminated[rows], steps.truncated[rows] = terminated & valid, truncated & valid
            if not resets_late:
                _keep_finals(steps, rows, ended, finals)
        _report(steps, t, self._endings.read(ended.tolist(), truncated, info))

    def after_resets(self, steps: RolloutBuffer, t: int) -> None:
        """Record the episodes that only the resets after step `t` have shown to be over."""
        if reports := self._endings.after_resets(steps.first[steps.rows(t + 1)]):
            _report(steps, t, reports)

    def _without_faults(
        self,
        steps: RolloutBuffer,
        t: int,
        valid: np.ndarray,
        faults: np.ndarray,
        restarts: RestartBudget,
    ) -> np.ndarray:
        """Cut each episode that has just had a NaN, and return which steps are still `valid`."""
        for env in np.flatnonzero(valid & faults & ~self.spoiled).tolist():
            cause = "an observation or a reward was not finite"
            restarts.spend(steps.where(t * self._n_envs + env), cause, "Its episode is cut there")
            steps.cut(t * self._n_envs + env)
            self.spoiled[env] = True
        return valid & ~self.spoiled

    def take_logs(self) -> dict[str, float]:
        """Return the mean of each number that the simulator has logged since the last call."""
        means = {key: statistics.fmean(values) for key, values in self._logs.items()}
        self._logs.clear()
        return means


def _write_infos(
    steps: RolloutBuffer, rows: slice, info: Mapping[str, Any], done: np.ndarray, valid: np.ndarray
) -> None:
    """Store the numbers that the run tracks from each step's info, such as costs."""
    for column, key in enumerate(steps.layout.step_keys):
        ongoing, final = (
            batches.info_column(one, key, steps.n_envs)
            for one in (info, info.get("final_info", info))
        )
        numbers, held = (np.where(done, *pair) for pair in zip(final, ongoing, strict=True))
        steps.infos[rows, column] = np.where(valid, numbers, 0)
        if (valid & held).any():
            steps.keys.held.add(key)
        if (valid & ~held).any():
            steps.keys.lacked.add(key)


def _keep_finals(
    steps: RolloutBuffer, rows: slice, ended: np.ndarray, finals: Observations | None
) -> None:
    """Store the final observations of the environments that `ended` at the step of these `rows`.

    Without `finals`, each episode's last observation that was seen stands in, as in rsl_rl.
    """
    if finals is None:
        finals, steps.lacks_finals = steps.observations.take(rows), True
    steps.keep_final((rows.start + ended).tolist(), finals.take(like(ended, finals.features)))


def _report(steps: RolloutBuffer, t: int, reports: Mapping[int, Episode]) -> None:
    """Record finished episodes' statistics in the buffer.

    An environment stops collecting if its episode ended at step `steps.closes_at` or later.
    """
    first_row = t * steps.n_envs
    steps.endings += [(first_row + env, report) for env, report in reports.items()]
    for env in reports if t >= steps.closes_at else ():
        steps.retire(env, t + 1)
