"""Goal shaping: turns the exploration bonus toward a goal, where one is known or likely.

Novelty alone leads outward, and so away from a goal that is a set point, or that was met once.
"""

from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, MultiBinary
from torch import nn

from ppo_lightning.envs.values import to_numpy
from ppo_lightning.extensions.exploration.distances import centered, goal_distance
from ppo_lightning.extensions.exploration.progress import RARE
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.rollout import Rollout
from ppo_lightning.update.extension import ExtensionContext

_GOALS_KEPT, _INWARD_ROLLOUTS, _NOVELTY_KEPT = 8, 70, 0.7
# The pull is -log(offset + distance). A goal to stay in needs a broader one than a goal to touch.
_SHARP, _BROAD = 0.1, 0.4


def is_passing_by(state: dict[str, Any]) -> bool:
    """Return whether the task rewards staying at a goal, and the policy only passes through it."""
    return state.get("lasts", False) and state["prize_share"] < 10 * RARE


class GoalShaping:
    """Adds a pull toward a goal to one policy's novelty bonus, in a task with sparse rewards.

    The goal is the observation's `desired_goal` if it has one. Otherwise, for continuous actions,
    it is where a rare reward was found, or early in a search the centre of the visited states.
    """

    def __init__(self, policy: Policy, context: ExtensionContext) -> None:
        self._policy, self._context = policy, context
        self._stated = {
            leaf.key: columns
            for leaf, columns in policy.layout.observations.columns.items()
            if leaf.key in ("achieved_goal", "desired_goal")
            and isinstance(leaf.space, Box | MultiBinary)
        }

    def shaped(
        self,
        novelty: np.ndarray,
        rollout: Rollout,
        state: dict[str, Any],
        is_prize: np.ndarray,
        sketches: np.ndarray,
        scale: np.ndarray,
    ) -> np.ndarray:
        """Return each sample's bonus, and record the goals and the direction in `state`.

        `is_prize` marks the samples with a rare reward. `sketches` has a row for each of the
        rollout's observations, and `scale` is a factor on its columns.
        """
        goes_on = ~to_numpy(rollout.terminated)
        # A terminal state is not kept, so the one before it stands in.
        reached = np.where(goes_on, to_numpy(rollout.successor), np.arange(len(goes_on)))
        offset, kept = _SHARP, _NOVELTY_KEPT / 2
        if (distance := self._stated_distance(rollout)) is None:
            if not self._policy.layout.actions.n_gaussian:
                return novelty
            self._keep_goals(state, rollout, is_prize, sketches[reached], sketches, scale)
            state["inward"] = self._leads_inward(state)
            if state["inward"]:
                distance, kept = goal_distance(sketches, _centre(state["visited"]), scale), 0.0
            elif state["prize_share"] < RARE or is_passing_by(state):
                if "goals" not in state:
                    return novelty
                distance = goal_distance(sketches, to_numpy(state["goals"]), scale)
                # If the policy gets nowhere near, the straight way may be blocked.
                kept = min(distance.min(), _NOVELTY_KEPT)
                offset = _BROAD if state["lasts"] else _SHARP
            else:
                return novelty
        pull = centered(-np.log(offset + distance[reached]), goes_on)
        # Arriving is paid as staying would be, or the policy would hover beside the goal.
        steps = min(rollout.lengths.max(), 1 / max(1 - rollout.gamma, 1e-9))
        pull[is_prize & ~goes_on] = pull.max() * steps / 2
        return pull + kept * novelty

    def _stated_distance(self, rollout: Rollout) -> np.ndarray | None:
        """Return how far each observation's `achieved_goal` is from its `desired_goal`, or None."""
        goals = [to_numpy(rollout.observations.features[:, one]) for one in self._stated.values()]
        if len(goals) < 2 or goals[0].shape != goals[1].shape:
            return None
        gaps = goals[0] - goals[1]
        return goal_distance(gaps, np.zeros((1, 1)), np.array(1 / (gaps.std() or 1)))

    def _keep_goals(
        self,
        state: dict[str, Any],
        rollout: Rollout,
        is_prize: np.ndarray,
        reached: np.ndarray,
        sketches: np.ndarray,
        scale: np.ndarray,
    ) -> None:
        """Remember states that earned a rare reward, as goals for the exploration bonus.

        Those that were entered at the lowest speed are kept, since a policy can stay near them.
        `lasts` says whether such a reward has come twice in a row.
        """
        lasts = bool((is_prize[1:] & is_prize[:-1] & ~to_numpy(rollout.last)[:-1]).any())
        own = reached[is_prize], (reached - sketches[: len(reached)])[is_prize], lasts
        found = self._context.processes.exchange(own)
        if "goals" in state:
            found.append((to_numpy(state["goals"]), to_numpy(state["moves"]), state["lasts"]))
        goals, moves = (np.vstack([one[part] for one in found]) for part in (0, 1))
        if len(goals):
            slowest = np.argsort(np.square(moves * scale).sum(1), kind="stable")[:_GOALS_KEPT]
            state["goals"], state["moves"] = map(torch.from_numpy, (goals[slowest], moves[slowest]))
            state["lasts"] = any(one[2] for one in found)

    def _leads_inward(self, state: dict[str, Any]) -> bool:
        """Return whether the exploration bonus should pull toward the centre of the states."""
        run, visited = self._context.state, to_numpy(state["visited"])
        is_early = 3 * run.env_steps < self._context.settings.total_timesteps
        # Where moving is free and no set point shows, the centre would hinder a swing or a run-up.
        helps = state["baseline"]["spread"] or (abs(visited.mean(0)) <= visited.std(0)).all()
        is_searching = state["boost"] > 1 and "goals" not in state
        return bool(is_searching and helps and is_early and run.rollouts < _INWARD_ROLLOUTS)

    def commit(self, before: dict[str, Any], state: dict[str, Any]) -> None:
        """Reset the actor's standard deviation and output layer, so that it explores again.

        That happens once, if the pull toward the centre of the states ends with no reward found.
        """
        actor, settings = self._policy.actor, self._context.settings
        turns = before.get("inward") and not state["inward"] and "goals" not in state
        if (
            turns
            and state["boost"] > 1
            and settings.exploration.fit_noise
            and not self._policy.is_frozen
        ):
            # A policy that has learned to keep still would undo any noise.
            actor.log_std.detach().fill_(settings.network.log_std_init)
            *_, last = actor.body.modules()
            if settings.network.actor is None and isinstance(last, nn.Linear):
                for parameter in last.parameters():
                    parameter.detach().mul_(0.01)


def _centre(visited: torch.Tensor) -> np.ndarray:
    """Return the states' mean as one row, but with 0 where a column has taken both signs.

    Such a column is often an error from a set point, which its mean would miss.
    """
    states = to_numpy(visited)
    return np.where(states.min(0) * states.max(0) < 0, 0, states.mean(0))[None]
