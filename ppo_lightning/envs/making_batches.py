"""Make a whole batch of environments from one id: EnvPool's, or the environment's own."""

import importlib
import warnings
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv

from ppo_lightning.envs.batches import attribute
from ppo_lightning.envs.making import factory_of, is_batch
from ppo_lightning.errors import PPOError
from ppo_lightning.settings.options import EnvOptions


def _keywords(options: EnvOptions) -> dict[str, Any]:
    limit = {"max_episode_steps": options.max_episode_steps} if options.max_episode_steps else {}
    return {**options.kwargs, **limit}


def make_pool(name: str, options: EnvOptions, n_envs: int, seed: int, trains: bool) -> VectorEnv:
    kwargs = {"num_envs": n_envs, "seed": seed // 2, **_keywords(options)}
    if not trains:
        # A score is of whole games, in the game's own points.
        kwargs |= dict.fromkeys(kwargs.keys() & {"reward_clip", "episodic_life"}, False)
    envpool = importlib.import_module("envpool")
    if name not in envpool.list_all_envs():
        raise PPOError(f"EnvPool has no {name!r}; envpool.list_all_envs() lists its ids.")
    pool = envpool.make_gymnasium(name, **kwargs)
    # It builds its spaces at first use, from bounds that Gymnasium warns about.
    with warnings.catch_warnings(action="ignore"):
        _ = pool.single_observation_space, pool.single_action_space
    return pool


def make_native(env: Any, options: EnvOptions, n_envs: int) -> VectorEnv:
    """`env` is an id with a vector entry point, or a factory that takes `num_envs`."""
    if factory := factory_of(env):
        batch = factory(num_envs=n_envs, **_keywords(options))
        if not is_batch(batch) or attribute(batch, "num_envs") != n_envs:
            raise PPOError(
                "With env_options.vectorization native, a factory must return a VectorEnv of "
                f"num_envs environments. For {n_envs}, it gave {batch!r:.80}."
            )
        return batch
    name = env.rpartition(":")[2]
    if (spec := gymnasium.registry.get(name)) and spec.vector_entry_point is None:
        raise PPOError(
            f"env_options.vectorization is native, but {name} has no batched implementation: it "
            "is registered without a vector_entry_point. Use sync, async or envpool."
        )
    return gymnasium.make_vec(name, n_envs, "vector_entry_point", **_keywords(options))
