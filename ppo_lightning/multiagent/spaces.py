"""Reads the spaces of a multi-agent environment's agents, and the space of its global state."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Space, flatdim
from gymnasium.vector.utils import batch_space

from ppo_lightning.algorithm.randomness import IsolatedGenerators
from ppo_lightning.envs.making.wrappers import require_room_for_frames
from ppo_lightning.envs.spaces.leaves import EnvSpaces, MultiAgentSpaces, leaves_of, without
from ppo_lightning.envs.values import to_numpy
from ppo_lightning.errors import PPOError
from ppo_lightning.settings.options import EnvOptions

_MAX_CENTRAL_AGENTS = 256


def spaces_of(env: Any, options: EnvOptions, central: bool) -> MultiAgentSpaces:
    """Check a PettingZoo environment, and return its agents' spaces after frame stacking.

    For a `central` critic, the environment is also reset to find the space of its state.
    """
    if type(env).__name__ == "turn_based_aec_to_parallel_wrapper":
        raise PPOError(
            "turn_based_aec_to_parallel has every agent act at each turn, and ignores all but one. "
            "Give the AECEnv itself."
        )
    agents = list(getattr(env, "possible_agents", ()))
    names = [str(agent) for agent in agents]
    if not names or len(set(names)) < len(names):
        raise PPOError(
            f"{type(env).__name__} must list every agent once in possible_agents, not {names}."
        )
    frames = frame_spaces(env, options)
    own = {
        name: EnvSpaces(_stacked(frame, options.frame_stack), env.action_space(agent))
        for name, agent, frame in zip(names, agents, frames, strict=True)
    }
    takes_turns = isinstance(env, sys.modules["pettingzoo"].AECEnv)
    if central and len(agents) > _MAX_CENTRAL_AGENTS and not takes_turns:
        raise PPOError(
            f"agents.critic central keeps the state once for each agent, so its limit is "
            f"{_MAX_CENTRAL_AGENTS} agents that act at once, not {len(agents):,}. "
            "Set agents.critic to own."
        )
    return MultiAgentSpaces(own, _state_space(env, frames) if central else None, takes_turns)


def frame_spaces(env: Any, options: EnvOptions) -> list[Space]:
    """Return each agent's observation space before frame stacking, without `ignore_keys`."""
    return [without(env.observation_space(one), options.ignore_keys) for one in env.possible_agents]


def _stacked(frame: Space, count: int) -> Space:
    """Return the space of `count` stacked frames."""
    # Called for its error, which names an unsupported leaf by the key that the user knows.
    leaves_of(frame, "observation")
    if count == 1:
        return frame
    require_room_for_frames(frame, count)
    return batch_space(frame, count)


def _state_space(env: Any, frames: Sequence[Space]) -> Space:
    """Return the space of the environment's `state()`, or else of all observations joined."""
    IsolatedGenerators().call(env.reset, seed=0)
    if (state := own_state(env)) is None:
        return Box(-np.inf, np.inf, (sum(map(flatdim, frames)),))
    declared = getattr(env, "state_space", None)
    return Box(-np.inf, np.inf, to_numpy(state).shape) if declared is None else declared


def own_state(env: Any) -> Any:
    """Return the environment's `state()`, or None if it does not implement that method."""
    try:
        # Some environments keep their own data under that name.
        return env.state() if callable(env.unwrapped.state) else None
    except NotImplementedError:
        return None
