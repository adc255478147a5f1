"""Implements `PPOModule.from_sb3`, which builds a module that acts as an SB3 model does."""

from collections.abc import Mapping
from operator import attrgetter
from typing import Any

from ppo_lightning.envs.making.recipe import EnvIdentity
from ppo_lightning.envs.making.source import EnvSource
from ppo_lightning.envs.spaces.images import channels_setting
from ppo_lightning.envs.spaces.leaves import EnvSpaces, leaves_of
from ppo_lightning.envs.spaces.observations import observed_leaves
from ppo_lightning.errors import PPOError
from ppo_lightning.sb3.frame_stack import frame_stack_settings
from ppo_lightning.sb3.model_file import (
    SB3Model,
    policy_settings,
    read_model,
    training_settings,
)
from ppo_lightning.sb3.spaces import channels_first_in
from ppo_lightning.sb3.vec_normalize import read_statistics
from ppo_lightning.sb3.weights import copy_model
from ppo_lightning.settings.options import GROUPS, Settings


def import_model(cls: Any, path: Any, env: Any, statistics: Any, given: Mapping[str, Any]) -> Any:
    """Return a module of class `cls` with the settings and weights of the model at `path`.

    `statistics` is the model's `VecNormalize` or its file, and `given` holds the user's settings.
    """
    model = read_model(path)
    module = cls(env, **_arguments_for(model, statistics, env, given))
    copy_model(model, statistics, module.policy)
    module.live_run.state.arrived_trained = True
    return module


def _arguments_for(
    model: SB3Model, statistics: Any, env: Any, given: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the module's arguments: the model's settings, merged with the user's `given` ones.

    The user's may override how the model was trained, but not anything that changes how it acts.
    """
    settings = Settings.among(given)
    if settings.init_from:
        raise PPOError("init_from cannot be given to from_sb3, which brings its own weights.")
    fixed, normalized = policy_settings(model), read_statistics(statistics, model)
    fixed["normalize.observations"] = bool(normalized.observations)
    fixed["normalize.rewards"] = normalized.returns is not None
    found = training_settings(model, given)
    for name, value in fixed.items():
        if settings.was_given(name) and attrgetter(name)(settings) != value:
            raise PPOError(f"{name} must be {value!r}, for the module to act as the model does.")
    if isinstance(env, str) or callable(env):
        found["n_envs"] = model.data["n_envs"]
    found["preset"] = None
    settings = settings.changed(
        {k: v for k, v in (found | fixed).items() if not settings.was_given(k)}
    )
    settings = settings.changed(frame_stack_settings(model, normalized, env, settings.env_options))
    if settings.network.channels is None and (channels := _channels_like(model, env, settings)):
        settings = settings.changed({"network.channels": channels})
    values = settings.given_values()
    return {**given, **{k: v.given_values() if k in GROUPS else v for k, v in values.items()}}


def _channels_like(model: SB3Model, env: Any, settings: Settings) -> str | None:
    """Return the `network.channels` under which images are read as the model reads them."""
    theirs, options = model.spaces.observation, settings.env_options
    if all(len(leaf.shape) != 3 for leaf in leaves_of(theirs, "observation")):
        return None
    spaces = EnvSource(env, Settings(env_options=options), EnvIdentity(0, 0)).spaces()
    if not isinstance(spaces, EnvSpaces):
        return None
    leaves = observed_leaves(spaces.observation, (), options.frame_stack)
    return channels_setting(channels_first_in(theirs, leaves))
