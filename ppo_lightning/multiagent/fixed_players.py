"""The players of `agents.fixed`, who never learn."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np

from ppo_lightning.envs.spaces.layout import SpaceLayout
from ppo_lightning.envs.stepping.buffer import ActionChooser
from ppo_lightning.errors import PPOError
from ppo_lightning.multiagent.env import AgentObservation
from ppo_lightning.multiagent.groups import AgentGroups
from ppo_lightning.multiagent.players import BatchedPlayer
from ppo_lightning.policy.agents import AgentPolicy
from ppo_lightning.rollout.behaviours import BehaviourPolicy, at_random, by_policy

RANDOM = "random"


def fixed_player(
    multi_agent: AgentGroups, agent: int, n_games: int, rng: np.random.Generator, rounds: int
) -> BatchedPlayer:
    given, layout = multi_agent.fixed[agent](), multi_agent.layouts[multi_agent.roles[agent].group]
    if isinstance(given, AgentPolicy):
        return _CheckpointPlayer(given, n_games, rounds)
    if given == RANDOM:
        return BatchedPlayer(layout, n_games, at_random(rng), rounds)
    return _ScriptedPlayer(given, layout, n_games, rounds)


class _CheckpointPlayer(BatchedPlayer):
    """A checkpoint's policy takes its most likely move, from the place that it had in its run."""

    def __init__(self, part: AgentPolicy, n_games: int, rounds: int) -> None:
        super().__init__(part.policy.layout, n_games, by_policy(part.policy, None), rounds)
        self._place = part.place or 0

    def show(
        self, t: int, game: int, place: int, observed: AgentObservation, state: Any, memory: Any
    ) -> int:
        return super().show(t, game, self._place, observed, None, memory)


class _ScriptedPlayer(BatchedPlayer):
    """A function of the raw observation moves as soon as it is shown one."""

    def __init__(
        self, rule: Callable[[Any], Any], layout: SpaceLayout, n_games: int, rounds: int
    ) -> None:
        has_moved = BehaviourPolicy(lambda _: nullcontext(ActionChooser(lambda _: True)))
        super().__init__(layout, n_games, has_moved, rounds)
        self._rule = rule

    def show(
        self, t: int, game: int, place: int, observed: AgentObservation, state: Any, memory: Any
    ) -> int:
        row, steps = super().show(t, game, place, observed, state, memory), self.steps
        actions, move = steps.layout.actions, self._rule(observed.observation)
        steps.env_actions[row] = actions.env_actions_of(move, 1)[0].clip(*actions.mapping[2:])
        if steps.masked and not actions.are_allowed(actions.encode(move, 1), steps.masks[[row]])[0]:
            raise PPOError(f"its fixed player chose {move!r}, which the action mask forbids")
        return row
