"""What one environment shows of itself. A subprocess runs this too, so it imports no PyTorch."""

from typing import Any, NamedTuple

from ppo_lightning.envs.making.recipe import EnvRecipe, is_batch, is_multi_agent
from ppo_lightning.envs.making.wrappers import attribute, refuse_moving_statistics, time_limit_of
from ppo_lightning.envs.spaces.leaves import EnvSpaces, MultiAgentSpaces, without
from ppo_lightning.envs.stepping import batches
from ppo_lightning.errors import PPOError


class EnvDescription(NamedTuple):
    """A batch also has its number of environments, and perhaps settings that it implies."""

    spaces: EnvSpaces | MultiAgentSpaces
    time_limit: int | None
    batch_size: int | None = None
    implied_settings: tuple[tuple[str, Any], ...] = ()


def examine(env: Any, recipe: EnvRecipe, central: bool) -> EnvDescription:
    """With `central`, the spaces of several agents include that of their state."""
    options = recipe.options
    refuse_moving_statistics(env)
    if is_multi_agent(env):
        from ppo_lightning.multiagent.spaces import spaces_of

        return EnvDescription(spaces_of(env, options, central), options.max_episode_steps)
    if is_batch(env):
        observation, action = batches.spaces_of(env)
        spaces = EnvSpaces(without(observation, options.ignore_keys), action)
        limit = options.max_episode_steps or batches.vector_time_limit(env)
        implied = batches.implied_settings(env, spaces.observation)
        return EnvDescription(spaces, limit, attribute(env, "num_envs"), tuple(implied.items()))
    if not (hasattr(env, "observation_space") and hasattr(env, "action_space")):
        raise PPOError(f"{recipe.setting} must set observation_space and action_space.")
    return EnvDescription(EnvSpaces(env.observation_space, env.action_space), time_limit_of(env))
