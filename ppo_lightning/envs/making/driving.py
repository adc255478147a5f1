"""Chooses and builds the `EnvRunner` for a set of environments, locally or in subprocesses."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from ppo_lightning.envs.making.recipe import EnvIdentity, EnvRecipe, is_batch
from ppo_lightning.envs.making.wrappers import Watcher, time_limit_of
from ppo_lightning.envs.multi_agent import MultiAgentSetup
from ppo_lightning.envs.spaces.layout import SpaceLayout
from ppo_lightning.envs.stepping.base import EnvRunner
from ppo_lightning.envs.stepping.local import LocalRunner
from ppo_lightning.envs.stepping.single import SingleEnv
from ppo_lightning.envs.stepping.subprocesses import RemoteEnv, SubprocessRunner
from ppo_lightning.envs.stepping.vector import VectorEnvRunner
from ppo_lightning.envs.stepping.worker_process import WorkerEnv
from ppo_lightning.envs.stepping.workers import EnvProxy, start_remotes


def make_local_runner(
    recipe: EnvRecipe,
    made: Sequence[Any],
    layout: SpaceLayout,
    multi_agent: MultiAgentSetup | None,
    watch: Watcher | None = None,
    cutoff: int | None = None,
    env_identities: Sequence[EnvIdentity] = (),
) -> EnvRunner:
    """Return the runner that steps the existing environments `made` in this process.

    A sub-environment can be recreated after a failure only if `env_identities` has its index and
    seed. The callback `watch` gets each observation, except from a vector environment.
    """
    options, keys, owned = recipe.options, recipe.options.info_keys, not recipe.is_instance
    remakers = [
        functools.partial(recipe.remake, *identity) for identity in env_identities[: len(made)]
    ]
    pairs = list(itertools.zip_longest(made, remakers))
    envs: EnvRunner
    if multi_agent:
        envs = multi_agent.make_local_runner(recipe, pairs, watch)
    elif is_batch(made[0]):
        envs = VectorEnvRunner(made[0], layout, keys, owned, options.vectorization == "envpool")
    else:
        sub_envs = [SingleEnv(env, keys, cutoff, remake, watch) for env, remake in pairs]
        envs = LocalRunner(sub_envs, layout, time_limit_of(made[0]) or cutoff, owned)
    envs.claim(made, recipe.setting)
    return envs


def make_subprocess_runner(
    recipe: EnvRecipe,
    env_identities: Sequence[EnvIdentity],
    first: EnvProxy | None,
    layout: SpaceLayout,
    multi_agent: MultiAgentSetup | None,
    cutoff: int | None,
) -> EnvRunner:
    """Make environments in worker subprocesses, and return the runner that steps them.

    `first` is the proxy of environment 0, if that has been made already.
    """
    options = recipe.options
    if multi_agent:
        return multi_agent.make_subprocess_runner(recipe, env_identities, first)
    how = options.info_keys, cutoff, layout.finds_masks, layout.step_keys
    remotes = start_remotes(
        RemoteEnv, recipe, env_identities, functools.partial(WorkerEnv, *how), first
    )
    return SubprocessRunner(remotes, layout, cutoff)
