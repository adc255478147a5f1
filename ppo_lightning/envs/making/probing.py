"""Reads an environment's spaces and time limit, and the size of a vector environment.

Worker subprocesses run this module too, so it does not import PyTorch.
"""

from typing import Any, NamedTuple

from ppo_lightning.envs.making.implied import implied_settings, is_simulator, observation_groups
from ppo_lightning.envs.making.recipe import EnvRecipe, is_batch, is_multi_agent
from ppo_lightning.envs.making.wrappers import attribute, refuse_normalizing_wrappers, time_limit_of
from ppo_lightning.envs.spaces.leaves import EnvSpaces, MultiAgentSpaces, without
from ppo_lightning.envs.stepping import batches
from ppo_lightning.errors import PPOError


class EnvDescription(NamedTuple):
    """An environment's spaces and time limit.

    A vector environment also has its number of environments, `batch_size`. It may be one simulator,
    with a `device`, named observation `groups`, and settings that its conventions imply.
    """

    spaces: EnvSpaces | MultiAgentSpaces
    time_limit: int | None
    batch_size: int | None = None
    is_simulator: bool = False
    device: str | None = None
    groups: tuple[str, ...] = ()
    implied_settings: tuple[tuple[str, Any], ...] = ()


def examine(env: Any, recipe: EnvRecipe, central: bool) -> EnvDescription:
    """Return the spaces and time limit of a single-agent, multi-agent or vector environment.

    With `central`, a multi-agent environment's spaces include the state for a central critic.
    """
    options = recipe.options
    refuse_normalizing_wrappers(env)
    if is_multi_agent(env):
        from ppo_lightning.multiagent.spaces import spaces_of

        return EnvDescription(spaces_of(env, options, central), options.max_episode_steps)
    if is_batch(env):
        observation, action = batches.spaces_of(env)
        spaces = EnvSpaces(without(observation, options.ignore_keys), action)
        limit = options.max_episode_steps or batches.vector_time_limit(env)
        groups, device = observation_groups(env, spaces.observation), attribute(env, "device")
        return EnvDescription(
            spaces,
            limit,
            attribute(env, "num_envs"),
            is_simulator(env),
            None if device is None else str(device),
            groups,
            tuple(implied_settings(env, groups).items()),
        )
    if not (hasattr(env, "observation_space") and hasattr(env, "action_space")):
        raise PPOError(f"{recipe.setting} must set observation_space and action_space.")
    return EnvDescription(EnvSpaces(env.observation_space, env.action_space), time_limit_of(env))
