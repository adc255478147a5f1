"""The players of `agents.fixed`, which control agents but never learn."""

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
    multi_agent: AgentGroups, agent: int, n_envs: int, rng: np.random.Generator, capacity: int
) -> BatchedPlayer:
    """Return the player of one agent in `agents.fixed`: a checkpoint, random, or a function."""
    given, layout = multi_agent.fixed[agent](), multi_agent.layouts[multi_agent.slots[agent].group]
    if isinstance(given, AgentPolicy):
        return _CheckpointPlayer(given, n_envs, capacity)
    if given == RANDOM:
        return BatchedPlayer(layout, n_envs, at_random(rng), capacity)
    return _ScriptedPlayer(given, layout, n_envs, capacity)


class _CheckpointPlayer(BatchedPlayer):
    """A fixed player that takes the most likely action of a checkpoint's policy.

    The policy observes the index that the agent had within its group in the checkpoint's run.
    """

    def __init__(self, agent_policy: AgentPolicy, n_envs: int, capacity: int) -> None:
        super().__init__(
            agent_policy.policy.layout, n_envs, by_policy(agent_policy.policy, None), capacity
        )
        self._place = agent_policy.place or 0

    def show(
        self,
        t: int,
        env: int,
        place: int,
        observed: AgentObservation,
        state: Any,
        hidden_state: Any,
    ) -> int:
        return super().show(t, env, self._place, observed, None, hidden_state)


class _ScriptedPlayer(BatchedPlayer):
    """A non-learning player whose actions come from a user's function of the raw observation.

    Each action is chosen as its observation is queued (`show`), so the batch step (`decide`) has
    nothing left to do.
    """

    def __init__(
        self, function: Callable[[Any], Any], layout: SpaceLayout, n_envs: int, capacity: int
    ) -> None:
        already_chosen = BehaviourPolicy(lambda _: nullcontext(ActionChooser(lambda _: True)))
        super().__init__(layout, n_envs, already_chosen, capacity)
        self._function = function

    def show(
        self,
        t: int,
        env: int,
        place: int,
        observed: AgentObservation,
        state: Any,
        hidden_state: Any,
    ) -> int:
        row, steps = super().show(t, env, place, observed, state, hidden_state), self.steps
        actions, action = steps.layout.actions, self._function(observed.observation)
        steps.env_actions[row] = actions.env_actions_of(action, 1)[0].clip(*actions.mapping[2:])
        if (
            steps.masked
            and not actions.are_allowed(actions.encode(action, 1), steps.masks[[row]])[0]
        ):
            raise PPOError(f"its fixed player chose {action!r}, which the action mask forbids")
        return row
