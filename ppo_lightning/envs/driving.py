"""Which kind of `Envs` runs what has been made: copies, games or a batch, here or in workers."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from ppo_lightning.envs.agents import MultiAgentSetup
from ppo_lightning.envs.contract import Envs
from ppo_lightning.envs.layout import Layout
from ppo_lightning.envs.local import LocalEnvs
from ppo_lightning.envs.making import Making, Recipe, is_batch
from ppo_lightning.envs.single import SingleEnv
from ppo_lightning.envs.subprocesses import RemoteEnv, SubprocessEnvs
from ppo_lightning.envs.vector import VectorEnvs
from ppo_lightning.envs.worker import ServedEnv
from ppo_lightning.envs.workers import Remote, start_remotes
from ppo_lightning.envs.wrappers import Watcher, time_limit_of


def drive_here(
    recipe: Recipe,
    made: Sequence[Any],
    layout: Layout,
    roster: MultiAgentSetup | None,
    watch: Watcher | None = None,
    bootstraps: bool = False,
    cutoff: int | None = None,
    makings: Sequence[Making] = (),
) -> Envs:
    """A copy can be made anew if it has one of `makings`. Nothing can `watch` a batch."""
    options, keys, owned = recipe.options, recipe.options.info_keys, not recipe.is_instance
    remakers = [functools.partial(recipe.remake, *making) for making in makings[: len(made)]]
    pairs = list(itertools.zip_longest(made, remakers))
    envs: Envs
    if roster:
        envs = roster.drive_here(recipe, pairs, watch)
    elif is_batch(made[0]):
        takes_seeds = options.vectorization != "envpool"
        envs = VectorEnvs(made[0], layout, keys, owned, bootstraps, takes_seeds)
    else:
        copies = [SingleEnv(env, keys, cutoff, remake, watch) for env, remake in pairs]
        envs = LocalEnvs(copies, layout, time_limit_of(made[0]) or cutoff, owned)
    envs.claim(made, recipe.setting)
    return envs


def drive_in_workers(
    recipe: Recipe,
    makings: Sequence[Making],
    first: Remote | None,
    layout: Layout,
    roster: MultiAgentSetup | None,
    cutoff: int | None,
) -> Envs:
    """The `first` may have been made already."""
    options = recipe.options
    if roster:
        return roster.drive_in_workers(recipe, makings, first)
    how = options.info_keys, cutoff, layout.finds_masks, layout.step_keys
    remotes = start_remotes(RemoteEnv, recipe, makings, functools.partial(ServedEnv, *how), first)
    return SubprocessEnvs(remotes, layout, cutoff)
