"""Goal shaping: steers the exploration bonus of a continuous policy while rewards are sparse.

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
# The straight way to a goal may be blocked, so novelty keeps this weight beside the shaping.
_NOVELTY_KEPT = 0.7


class GoalShaping:
    """Adds a term for nearness to likely goals to one policy's novelty bonus.

    For each rollout, call `observe_rewards`, perhaps `add_shaping`, and then `commit`. While all
    rewards so far are uninformative, the stage is first "inward" (toward the centre of the visited
    states) and then "outward" (novelty alone). After that it is "rewarded", and the goals are
    states where a sparse reward was found.
    """

    def __init__(
        self, policy: Policy, context: ExtensionContext, saved_state: dict[str, Any]
    ) -> None:
        """Set up the goal-seeking part of one policy's exploration bonus.

        Its stage and goal states are kept in `saved_state`, which the `NoveltyTracker` owns.
        """
        self._policy, self._settings, self._saved_state = policy, context.settings, saved_state
        self._state, self._processes = context.state, context.processes

    def observe_rewards(self, control_cost: ControlCost, length_counts: bool) -> None:
        """Choose from a rollout's rewards where the exploration bonus leads, and how fast it fades.

        The stage becomes "inward" (to the centre of the visited states), "outward" (to novel
        states) or "rewarded" (to where rewards were found). `slowing` stretches the bonus's
        schedule.
        """
        state, self._control_cost = self._state, control_cost
        self._goals = list(to_numpy(self._saved_state.get("goals", torch.empty(0))))
        is_open = self._saved_state.get("stage") != "rewarded"
        # A policy that has lost its reward must search again, unlike one paid at every step.
        may_search = is_open or bool(self._goals) or control_cost.rewards.max() <= 0
        self._is_uninformative = all(
            self._processes.exchange(
                may_search and not length_counts and control_cost.is_uninformative
            )
        )
        # The bonus fades more slowly while it is all that there is to learn from.
        self.slowing = 2 if is_open or self._is_uninformative else 1
        is_early = state.env_steps < _INWARD_SHARE * self._settings.total_timesteps
        if not (is_open and self._is_uninformative):
            self._stage = "rewarded"
        else:
            self._stage = "inward" if is_early and state.rollouts < _INWARD_ROLLOUTS else "outward"

    def add_shaping(
        self, novelty: np.ndarray, rollout: Rollout, sketches: np.ndarray, visited: np.ndarray
    ) -> np.ndarray:
        """Return each sample's novelty score, mixed with how near its next state is to a goal.

        Goals are states where a sparse reward was found, and this rollout's are added to them. In
        the early "inward" stage, nearness to the centre of the `visited` states replaces novelty.
        Where shaping would not help, novelty is returned as it is.
        """
        rewarded, goes_on = self._control_cost.is_sparse_reward, ~to_numpy(rollout.terminated)
        # A terminal state is not kept, so the one before it stands in.
        reached = np.where(goes_on, to_numpy(rollout.successor), np.arange(len(goes_on)))
        some = sketches[reached[rewarded][:: rewarded.sum() // _GOALS_PER_ROLLOUT + 1]]
        self._goals = [*self._goals, *np.vstack(self._processes.exchange(some))][-_GOALS_KEPT:]
        mean, spread = visited.mean(0), visited.std(0)
        # Such a column is often an error from a set point, which its mean would miss.
        straddles_zero = abs(mean) <= spread
        aims = [np.where(straddles_zero, 0, mean)] if self._stage == "inward" else self._goals
        # Where moving is free and no set point shows, shaping would hinder a swing or a run-up.
        helps = np.ptp(self._control_cost.rewards[~rewarded]) or straddles_zero.all()
        if not (aims and helps and (self._is_uninformative or rewarded.any())):
            return novelty
        shaping = centered(nearness(sketches[reached], np.array(aims), spread), goes_on)
        return (
            shaping
            if self._stage == "inward"
            else _NOVELTY_KEPT * centered(novelty, goes_on) + shaping
        )

    def commit(self) -> None:
        """Keep the goal states and the stage of exploration for later rollouts and checkpoints.

        The action noise is reset when the bonus stops drawing the policy to the centre of the
        visited states ("inward") and starts to reward novelty alone ("outward").
        """
        settings = self._settings
        turns = self._saved_state.get("stage", "inward") == "inward" and self._stage == "outward"
        if turns and settings.exploration.fit_noise and not self._policy.is_frozen:
            # Keeping still has narrowed the noise.
            self._policy.actor.log_std.detach().fill_(settings.network.log_std_init)
        self._saved_state["stage"] = self._stage
        if self._goals:
            self._saved_state["goals"] = torch.from_numpy(np.array(self._goals))
