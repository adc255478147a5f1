"""Where the bonus leads a policy with continuous actions, while its rewards are rare.

Novelty alone leads outward, and so away from a goal that is a set point, or that was met once.
"""

from typing import Any

import numpy as np
import torch

from ppo_lightning.envs.values import to_numpy
from ppo_lightning.extensions.exploration.control_cost import ControlCost
from ppo_lightning.extensions.exploration.distances import centered, nearness
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.rollout import Rollout
from ppo_lightning.update.extension import ExtensionContext

_INWARD_ROLLOUTS, _INWARD_SHARE = 30, 1 / 3
_GOALS_KEPT, _GOALS_PER_ROLLOUT = 32, 8
# The straight way to a goal may be blocked, so novelty keeps this weight beside the pull.
_NOVELTY_KEPT = 0.7


class GoalShaping:
    """One group's. For each rollout: `listen_to`, perhaps `steer`, and `commit`.

    While every rollout is blank, the stage is "inward" and then "outward". After that, "rewarded".
    """

    def __init__(self, policy: Policy, context: ExtensionContext, kept: dict[str, Any]) -> None:
        """It stores its stage and its goals in `kept`, the state of the novelty bonus."""
        self._policy, self._settings, self._kept = policy, context.settings, kept
        self._state, self._processes = context.state, context.processes

    def listen_to(self, control_cost: ControlCost, length_counts: bool) -> None:
        state, self._control_cost = self._state, control_cost
        self._goals = list(to_numpy(self._kept.get("goals", torch.empty(0))))
        is_open = self._kept.get("stage") != "rewarded"
        # A policy that has lost its reward must search again, unlike one paid at every step.
        may_search = is_open or bool(self._goals) or control_cost.rewards.max() <= 0
        self._is_blank = all(
            self._processes.exchange(may_search and not length_counts and control_cost.is_blank)
        )
        # The bonus fades more slowly while it is all that there is to learn from.
        self.slowing = 2 if is_open or self._is_blank else 1
        is_early = state.env_steps < _INWARD_SHARE * self._settings.total_timesteps
        if not (is_open and self._is_blank):
            self._stage = "rewarded"
        else:
            self._stage = "inward" if is_early and state.rollouts < _INWARD_ROLLOUTS else "outward"

    def steer(
        self, novelty: np.ndarray, rollout: Rollout, sketches: np.ndarray, visited: np.ndarray
    ) -> np.ndarray:
        """Mix in how near each sample led to a rewarded state, or to the `visited` ones' centre."""
        paid, goes_on = self._control_cost.is_prize, ~to_numpy(rollout.terminated)
        # A terminal state is not kept, so the one before it stands in.
        reached = np.where(goes_on, to_numpy(rollout.successor), np.arange(len(goes_on)))
        some = sketches[reached[paid][:: paid.sum() // _GOALS_PER_ROLLOUT + 1]]
        self._goals = [*self._goals, *np.vstack(self._processes.exchange(some))][-_GOALS_KEPT:]
        mean, spread = visited.mean(0), visited.std(0)
        # Such a column is often an error from a set point, which its mean would miss.
        straddles_zero = abs(mean) <= spread
        aims = [np.where(straddles_zero, 0, mean)] if self._stage == "inward" else self._goals
        # Where moving is free and no set point shows, a pull would hold back a swing or a run-up.
        helps = np.ptp(self._control_cost.rewards[~paid]) or straddles_zero.all()
        if not (aims and helps and (self._is_blank or paid.any())):
            return novelty
        pull = centered(nearness(sketches[reached], np.array(aims), spread), goes_on)
        return (
            pull if self._stage == "inward" else _NOVELTY_KEPT * centered(novelty, goes_on) + pull
        )

    def commit(self) -> None:
        settings = self._settings
        turns = self._kept.get("stage", "inward") == "inward" and self._stage == "outward"
        if turns and settings.exploration.fit_noise and not self._policy.is_frozen:
            # Keeping still has narrowed the noise.
            self._policy.actor.log_std.detach().fill_(settings.network.log_std_init)
        self._kept["stage"] = self._stage
        if self._goals:
            self._kept["goals"] = torch.from_numpy(np.array(self._goals))
