"""Goal shaping: turns the exploration bonus toward a goal, where one is known or likely.

Novelty alone leads outward, and so away from a goal that is a set point, or that was met once.
"""

from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, MultiBinary

from ppo_lightning.envs.values import to_numpy
from ppo_lightning.extensions.exploration.distances import (
    SAMPLE_SIZE,
    Transitions,
    centered,
    goal_distance,
)
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.rollout import Rollout
from ppo_lightning.update.extension import ExtensionContext

# The pull is -log(offset + distance), and the offset is at least this.
_LEAST_OFFSET = 0.1
# Novelty keeps up to this weight beside the pull, since the straight way may be blocked.
_NOVELTY_KEPT = 0.7
# A goal to stay in is judged from where the present motion leads in up to this many steps.
_LOOKAHEAD = 10


class GoalShaping:
    """Adds a pull toward a goal to one policy's novelty bonus, in a task with sparse rewards.

    The goal is the observation's `desired_goal` if it has one. Otherwise, for continuous actions,
    it is where prizes were found, or early in a search the centre of the episodes' first states.
    The methods record what they find in `state`, the next `NoveltyTracker.saved_state`.
    """

    def __init__(self, policy: Policy, context: ExtensionContext) -> None:
        self._policy, self._context = policy, context
        self._stated = [
            columns
            for leaf, columns in policy.layout.observations.columns.items()
            if leaf.key in ("achieved_goal", "desired_goal")
            and isinstance(leaf.space, Box | MultiBinary)
        ]

    def shaped(
        self,
        novelty: np.ndarray,
        rollout: Rollout,
        transitions: Transitions,
        is_prize: np.ndarray,
        state: dict[str, Any],
    ) -> np.ndarray:
        """Return the `novelty` bonus plus a shaping reward for being near the goal, if any.

        `is_prize` marks the samples that earned a sparse reward.
        """
        distance, kept = self._to_stated_goal(rollout), _NOVELTY_KEPT / 2
        if distance is None and self._policy.layout.actions.n_gaussian:
            if len(goals := self._remember(state, "goals", transitions.before[is_prize])):
                distance, kept = distance_to_rewarded_states(transitions, goals, state["lasts"])
                state["inward"] = False
            else:
                distance, kept = self._to_centre(rollout, transitions, state), 0.0
        if distance is None:
            return novelty
        pull = centered(-np.log(_LEAST_OFFSET + distance), goes_on := ~to_numpy(rollout.terminated))
        # Arriving is paid as staying would be, or the policy would hover beside the goal.
        stay = min(rollout.lengths.max(), 1 / max(1 - rollout.gamma, 1e-9))
        pull[is_prize & ~(goes_on & state["lasts"])] = pull.max() * stay
        return pull + kept * novelty

    def _to_stated_goal(self, rollout: Rollout) -> np.ndarray | None:
        """Return how far each sample's `achieved_goal` ends up from its `desired_goal`, or None."""
        goals = [to_numpy(rollout.observations.features[:, one]) for one in self._stated]
        if len(goals) < 2 or goals[0].shape != goals[1].shape:
            return None
        gaps = goals[0] - goals[1]
        return goal_distance(gaps[to_numpy(rollout.successor)], 0, 1 / (gaps.std() or 1))

    def _to_centre(
        self, rollout: Rollout, transitions: Transitions, state: dict[str, Any]
    ) -> np.ndarray | None:
        """Return each next state's distance from the centre of the start states, or None.

        That centre is a guess at the goal, since episodes tend to start around a set point. A
        column whose values lie about 0 is likely an error from one. There is no such goal if
        episodes start at the centre itself.
        """
        if not state.get("inward", True):
            return None
        is_first = rollout.reward_grid.first.T[rollout.reward_grid.valid.T]
        # A resumed run may have no first state to go by.
        is_first[0] |= "starts" not in state
        starts = self._remember(state, "starts", transitions.before[is_first])
        visited = transitions.visited
        centre = np.where(abs(visited.mean(0)) < visited.std(0), 0, starts.mean(0))
        is_away = (abs(starts - centre).mean(0) > 3 * transitions.moves.std(0) + 1e-6).any()
        is_away = state.get("inward") or all(self._context.processes.exchange(is_away))
        is_early = 3 * self._context.state.env_steps < self._context.settings.total_timesteps
        state["inward"] = bool(is_away and is_early and state["boost"] > 1)
        return (
            goal_distance(transitions.after, centre, transitions.scale) if state["inward"] else None
        )

    def _remember(self, state: dict[str, Any], name: str, rows: np.ndarray) -> np.ndarray:
        """Add all processes' new `rows` to the recent states in `state[name]`, and return them."""
        parts = [*self._context.processes.exchange(rows), to_numpy(state.get(name, rows[:0]))]
        state[name] = torch.from_numpy(latest := np.vstack(parts)[:SAMPLE_SIZE].copy())
        return latest

    def commit(self, before: dict[str, Any], state: dict[str, Any]) -> None:
        """Reset the action noise and the actor's last layer if a guessed goal gave no reward."""
        actor, settings = self._policy.actor, self._context.settings
        turns = before.get("inward") and not state["inward"] and not len(state["goals"])
        may_reset = settings.exploration.fit_noise and not self._policy.is_frozen
        if turns and may_reset and state["boost"] > 1:
            # A policy that has learned to keep still would undo any noise.
            actor.log_std.detach().fill_(settings.network.log_std_init)
            actor.scale_outputs(0.01)


def distance_to_rewarded_states(
    transitions: Transitions, goals: np.ndarray, lasts: bool
) -> tuple[np.ndarray, float]:
    """Return each next state's distance from the rewarded states, and the novelty bonus's weight.

    `goals` holds those states, and `lasts` says whether the reward is for staying in them. A column
    counts by how much they agree on it, so one that the reward ignores drops out.
    """
    centre, ahead = goals.mean(0), transitions.after
    agreement = 1 - goals.var(0) / (np.square(transitions.visited - centre).mean(0) + 1e-30)
    scale = transitions.scale * np.sqrt(agreement.clip(0))
    if lasts:
        # This pays for slowing down. A column that changes quickly cannot be followed as far.
        reach = transitions.visited.std(0) / (transitions.moves.std(0) + 1e-30)
        ahead = ahead + transitions.moves * reach.clip(max=_LOOKAHEAD)
    distance, width = (goal_distance(one, centre, scale) for one in (ahead, goals))
    kept = min(goal_distance(transitions.after, centre, scale).min(), _NOVELTY_KEPT)
    # A wide goal gets a broad pull.
    return distance + max(width.mean() - _LEAST_OFFSET, 0), kept
