"""Reads from a vector environment the settings that its own conventions decide."""

from typing import Any

from gymnasium import Space
from gymnasium.spaces import Dict
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from ppo_lightning.envs.making.simulators import RslRlAdapter, SimulatorAdapter
from ppo_lightning.envs.stepping.batches import has_episode_clock

_ACTOR_GROUPS, _CRITIC_GROUPS = {"actor", "policy", "state"}, {"critic", "privileged_state"}
# Every setting that an environment may imply. A resume reads them from its checkpoint.
IMPLIED_SETTINGS = (
    *("network.actor_keys", "network.critic_only_keys"),
    *("update.bootstrap", "update.absorbing_success", "env_options.stagger"),
)


def is_simulator(batch: Any) -> bool:
    """Return whether a vector environment is one simulator, and not a list of environments."""
    return not isinstance(batch.unwrapped, SyncVectorEnv | AsyncVectorEnv)


def observation_groups(batch: Any, space: Space) -> tuple[str, ...]:
    """Return the names of a simulator's observation groups, or none if it has no such groups."""
    keys = tuple(space.keys()) if isinstance(space, Dict) else ()
    if isinstance(batch, SimulatorAdapter):
        return keys if batch.has_groups else ()
    return keys if is_simulator(batch) and {"actor", "policy"} & {*keys} else ()


def implied_settings(batch: Any, groups: tuple[str, ...]) -> dict[str, Any]:
    """Return the settings, by dotted name, that a vector environment's properties imply.

    `network.actor_keys` is left out if the names of the observation `groups` leave it in doubt.
    """
    implied: dict[str, Any] = {}
    if is_simulator(batch):
        implied["update.absorbing_success"] = True
    if has_episode_clock(batch):
        implied["env_options.stagger"] = True
    if len(public := {*groups} - _CRITIC_GROUPS) == 1 and public <= _ACTOR_GROUPS:
        implied["network.actor_keys"] = tuple(public)
    if isinstance(batch, SimulatorAdapter):
        is_finite = batch.configured("is_finite_horizon")
        if is_finite is not None or isinstance(batch, RslRlAdapter):
            implied["update.bootstrap"] = not is_finite
    return implied
