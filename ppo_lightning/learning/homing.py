"""Where the bonus leads a policy with continuous actions, while its rewards are rare.

Novelty alone leads outward, and so away from a goal that is a set point, or that was met once.
"""

import numpy as np
import torch

from ppo_lightning.algorithm.exploration import nearness
from ppo_lightning.algorithm.feedback import is_blank, is_prize
from ppo_lightning.envs.values import to_numpy
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.processes import Processes
from ppo_lightning.rollout.state import SavedRun
from ppo_lightning.settings.options import Settings

_INWARD_ROLLOUTS, _INWARD_SHARE = 30, 1 / 3
_GOALS_KEPT, _GOALS_PER_ROLLOUT = 32, 8


class Homing:
    """One group's. For each rollout: `listen_to`, perhaps `pull`, and `commit`.

    While every rollout is blank, the stage is "inward" and then "outward". After that, "rewarded".
    """

    def __init__(
        self, policy: Policy, group: int, settings: Settings, state: SavedRun, processes: Processes
    ) -> None:
        self._policy, self._group, self._settings = policy, group, settings
        self._state, self._processes = state, processes

    def listen_to(self, actions: np.ndarray, rewards: np.ndarray, length_counts: bool) -> None:
        state = self._state
        self._actions, self._rewards = actions, rewards
        self._before = state.homing_stages.get(self._group, "inward")
        self._goals = list(to_numpy(state.goals.get(self._group, torch.empty(0))))
        is_open = self._before != "rewarded"
        self._is_blank = (is_open or bool(self._goals)) and all(
            self._processes.exchange(not length_counts and is_blank(actions, rewards))
        )
        # Whether the bonus is all that there is to learn from.
        self.is_needed = is_open or self._is_blank
        is_early = state.env_steps < _INWARD_SHARE * self._settings.total_timesteps
        if not (is_open and self._is_blank):
            self.stage = "rewarded"
        else:
            self.stage = "inward" if is_early and state.rollouts < _INWARD_ROLLOUTS else "outward"

    def pull(self, sketches: np.ndarray, visited: np.ndarray) -> np.ndarray | None:
        """How near each sample is to a rewarded state, or to the centre of the `visited`."""
        paid = is_prize(self._actions, self._rewards)
        some = sketches[paid][:: paid.sum() // _GOALS_PER_ROLLOUT + 1]
        self._goals = [*self._goals, *np.vstack(self._processes.exchange(some))][-_GOALS_KEPT:]
        mean, spread = visited.mean(0), visited.std(0)
        # Such a column is often an error from a set point, which its mean would miss.
        straddles_zero = abs(mean) <= spread
        aims = [np.where(straddles_zero, 0, mean)] if self.stage == "inward" else self._goals
        # Where moving is free and no set point shows, a pull would hold back a swing or a run-up.
        helps = np.ptp(self._rewards[~paid]) or straddles_zero.all()
        if not (aims and helps and (self._is_blank or paid.any())):
            return None
        return nearness(sketches, np.array(aims), spread)

    def commit(self) -> None:
        self._state.homing_stages[self._group] = self.stage
        if self._goals:
            self._state.goals[self._group] = torch.from_numpy(np.array(self._goals))
        turns = (self._before, self.stage) == ("inward", "outward")
        if turns and self._settings.exploration.fit_noise and not self._policy.is_frozen:
            # Keeping still has narrowed the noise.
            self._policy.actor.log_std.detach().fill_(self._settings.network.log_std_init)
