"""The spaces of a game's agents, and that of its state."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Space, flatdim

from ppo_lightning.algorithm.randomness import OwnGenerators
from ppo_lightning.envs.games.kinds import takes_turns
from ppo_lightning.envs.layout import GameSpaces, Spaces
from ppo_lightning.envs.spaces import leaves_of, without
from ppo_lightning.envs.values import to_numpy
from ppo_lightning.errors import PPOError
from ppo_lightning.settings.options import EnvOptions

_MAX_CENTRAL_AGENTS = 256
# Each setting that a game cannot follow, and what to do instead.
_REFUSED = {
    "frame_stack": "Set network.memory, or stack the frames in one of env_options.wrappers.",
    "vectorization": "To step it on several cores, run several processes: --trainer.devices.",
    "whole_episodes": "A move that is open at a rollout's end is carried into the next.",
}


def spaces_of(env: Any, options: EnvOptions, central: bool) -> GameSpaces:
    """For a `central` critic, finding the state's space takes a reset."""
    for name, advice in _REFUSED.items():
        if getattr(options, name) != getattr(EnvOptions, name):
            raise PPOError(f"env_options.{name} cannot apply to a PettingZoo environment. {advice}")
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
    own = [
        Spaces(without(env.observation_space(agent), options.ignore_keys), env.action_space(agent))
        for agent in agents
    ]
    for spaces in own:
        # It names any leaf that is not supported, by the key that the user knows.
        leaves_of(spaces.observation, "observation")
    if central and len(agents) > _MAX_CENTRAL_AGENTS and not takes_turns(env):
        raise PPOError(
            f"agents.critic central keeps the state once for each agent, so its limit is "
            f"{_MAX_CENTRAL_AGENTS} agents that move at once, not {len(agents):,}. Use own."
        )
    state = _state_space(env, own) if central else None
    return GameSpaces(dict(zip(names, own, strict=True)), state, takes_turns(env))


def _state_space(env: Any, agents: Sequence[Spaces]) -> Space:
    OwnGenerators().call(env.reset, seed=0)
    if (state := own_state(env)) is None:
        return Box(-np.inf, np.inf, (sum(flatdim(one.observation) for one in agents),))
    declared = getattr(env, "state_space", None)
    return Box(-np.inf, np.inf, to_numpy(state).shape) if declared is None else declared


def own_state(env: Any) -> Any:
    """None if it has no `state` method of its own."""
    try:
        # Some environments keep their own data under that name.
        return env.state() if callable(env.unwrapped.state) else None
    except NotImplementedError:
        return None
