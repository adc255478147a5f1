"""Implements `preset="auto"`, which chooses the settings that the user has left out.

One recipe serves every task, and each value is continuous in the budget, `total_timesteps`. What
only the run can show is left to the adaptive settings that the preset turns on. docs/preset.md
lists the values, and what they have been measured on.
"""

import math
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

from ppo_lightning.algorithm.adaptation import entropy_factor, noise_factor
from ppo_lightning.envs.spaces.layout import SpaceLayout
from ppo_lightning.policy.images import is_board, is_grid
from ppo_lightning.settings.options import DEFAULT_N_ENVS, PRESET_SETTINGS, Settings
from ppo_lightning.update.many_envs import for_many_envs, uses_robot_recipe

_MINIBATCHES, _LEAST_STEPS = 8, 16
# The choices that a user is likeliest to want to change.
_WORTH_SHOWING = (
    *("n_envs", "n_steps", "batch_size", "n_epochs"),
    *("learning_rate", "network.hidden_sizes"),
)


def left_open(settings: Settings) -> list[str]:
    """Return the names of the hyperparameters that the user has left for `preset` to choose."""
    return [name for name in PRESET_SETTINGS if settings.preset and not settings.was_given(name)]


def choose(
    settings: Settings, layouts: Sequence[SpaceLayout], n_envs: int | None, can_stagger: bool = True
) -> dict[str, Any]:
    """Return automatically chosen values for the hyperparameters that the user has not set.

    The keys are dotted names, such as `update.bootstrap`. `n_envs` is given only if `env` is an
    instance or a ready-made batch, which fixes the number of environments.
    """
    millions = settings.total_timesteps / 1e6
    images = [leaf for layout in layouts for leaf in layout.observations.images]
    dimensions = max(layout.actions.n_gaussian for layout in layouts)
    # Late in a long run failures are rare, and a small rollout would seldom hold one.
    batch = 64 * round(_clamp(4 * math.sqrt(millions), 2, 16))
    recipe: dict[str, Any] = {
        "n_envs": n_envs or (16 if images else 8),
        "batch_size": batch,
        "env_options.vectorization": "auto",
        "update.popart": True,
        **_for_time_limits(settings),
        "exploration.novelty": (0.5, 0.0, 0.0),
        "exploration.only_if_sparse": not settings.was_given("exploration.novelty"),
    }
    if dimensions:
        recipe |= _for_continuous_actions(dimensions, millions)
        recipe |= _for_noise(settings, dimensions, layouts)
        recipe["env_options.stagger"] = can_stagger and not _is_warm_start(settings)
    else:
        recipe |= _for_discrete_actions(layouts)
    if images:
        recipe |= _for_images(settings, are_grids := all(map(is_grid, images)), millions)
        if are_grids and not dimensions:
            recipe |= _for_grid_games(settings, layouts, all(map(is_board, images)))
    if any(layout.observations.sets for layout in layouts):
        recipe |= {"n_epochs": 4, "exploration.novelty": 0.0, "ent_coef": (0.01, 0.0)}
    if _is_warm_start(settings):
        # Exploring, and large steps, would cost more than they could find.
        recipe |= {"exploration.novelty": 0.0, "ent_coef": 0.0, "target_kl": 0.02}
        recipe |= {"update.fit_actor_rate": not settings.was_given("learning_rate")}
    count = (
        (settings.n_envs or n_envs or DEFAULT_N_ENVS)
        if settings.was_given("n_envs")
        else recipe["n_envs"]
    )
    movers = max(layout.movers for layout in layouts)
    if settings.was_given("batch_size"):
        # A smaller minibatch means more of them, not a rollout too small to learn from.
        batch = max(batch, settings.batch_size or 0)
    recipe["n_steps"] = max(_MINIBATCHES * batch // (count * min(movers, 2)), _LEAST_STEPS)
    takes_large_steps = dimensions or recipe.get("network.shallow_cnn")
    if takes_large_steps and not (uses_robot_recipe(count) or _is_warm_start(settings)):
        # A tighter limit on the gradient would give each one the same size after all.
        recipe |= {"normalize.advantages": "running", "max_grad_norm": 10.0}
        # Larger steps would outrun a constraint's multiplier.
        if not settings.constraints:
            recipe["clip_range"] = 0.3
    recipe |= for_many_envs(recipe, settings, count, _is_warm_start(settings))
    if n_envs:
        del recipe["n_envs"]
    return {name: recipe[name] for name in left_open(settings) if name in recipe}


def _for_time_limits(settings: Settings) -> dict[str, Any]:
    """Return default settings that maximise the return up to the episode's time limit.

    There are none if the user has asked for bootstrapping or for the average reward. With
    durations, the objective is the discounted return in time, whatever its unit.
    """
    update = settings.update
    if settings.env_options.duration_key is not None:
        return {"update.fit_time_unit": not settings.was_given("gamma")}
    if update.bootstrap if settings.was_given("update.bootstrap") else update.average_reward:
        return {}
    has_own_horizon = settings.was_given("gamma") or settings.was_given("gae_lambda")
    return {
        "update.bootstrap": False,
        "update.time_aware": True,
        "update.fit_horizon": not has_own_horizon,
    }


def _for_continuous_actions(dimensions: int, millions: float) -> dict[str, Any]:
    """Return the settings for continuous actions, on a budget of that many `millions` of steps."""
    # With many dimensions, a long horizon settles for the first safe behaviour that it finds.
    # Past 250 steps, the critic's errors drown a reward that comes at once.
    horizon = _clamp(1000 * millions**2 * min(2 / dimensions, 1) ** 4, 100, 250)
    rate = 8e-4 / math.sqrt(max(2 * millions, 1))
    return {
        "learning_rate": (float(f"{rate:.2g}"), 0.0),
        "n_epochs": round(_clamp(60 / dimensions, 5, 10)),
        "gamma": round(1 - 1 / horizon, 4),
        "gae_lambda": _gae_lambda(dimensions, longest=12),
        "target_kl": 0.2,
        "network.hidden_sizes": (128, 128),
        "network.activation": "relu",
        "network.layer_norm": dimensions > 2,
    }


def _gae_lambda(dimensions: int, longest: float) -> float:
    """Return GAE's lambda for a continuous action with that many `dimensions`.

    An advantage's variance grows with the dimensions and with GAE's horizon, 1 / (1 - lambda). So
    more dimensions get a shorter horizon, and it is at most `longest` steps.
    """
    return round(1 - 1 / _clamp(50 / dimensions, 2, longest), 3)


def _for_noise(
    settings: Settings, dimensions: int, layouts: Sequence[SpaceLayout]
) -> dict[str, Any]:
    """Return the settings for the exploration noise of continuous actions.

    The noise's size is known only for the built-in Gaussian, in units of the action bounds.
    """
    network = settings.network
    is_known = network.distribution is None and network.rescale_actions
    is_bounded = is_known and all(layout.actions.is_bounded for layout in layouts)
    is_free = is_bounded and network.learn_std and not settings.was_given("network.log_std_init")
    fits = is_free and not (settings.was_given("ent_coef") or _is_warm_start(settings))
    # Noise starts wide if the run may narrow it, and otherwise halfway.
    factor = 1.0 if fits else noise_factor(dimensions, 0.5)
    return {
        "exploration.fit_noise": fits,
        "ent_coef": (round(0.06 / math.sqrt(dimensions) * entropy_factor(factor), 5), 0.0),
        "network.censor_actions": is_bounded and not _is_warm_start(settings),
        **({"network.log_std_init": round(math.log(1.2 * factor), 2)} if is_known else {}),
        # A policy can come to rely on its noise, and then fail when it acts deterministically.
        **({"network.max_std": (1.6, 1.6, 0.8, 0.08)} if is_free else {}),
    }


def _is_warm_start(settings: Settings) -> bool:
    """Return whether the run starts from trained weights or from demonstrations."""
    return bool(settings.init_from) or settings.demonstrations is not None


def _for_discrete_actions(layouts: Sequence[SpaceLayout]) -> dict[str, Any]:
    """Return the settings for discrete actions."""
    choices = max(len(layout.actions.segments) for layout in layouts)
    columns = max(layout.observations.width for layout in layouts)
    return {
        "learning_rate": (1e-3, 0.0),
        "gamma": 0.997,
        "gae_lambda": _gae_lambda(choices, longest=10),
        "target_kl": 0.04,
        "ent_coef": tuple(round(point / choices, 5) for point in (0.07, 0.02, 0.01, 0)),
        "network.hidden_sizes": (32 * round(_clamp(math.sqrt(columns), 2, 4)),) * 2,
    }


def _for_images(settings: Settings, are_grids: bool, millions: float) -> dict[str, Any]:
    """Return the settings for images. An epoch costs far more with them, so a long run has few."""
    network = settings.network
    return {
        "n_epochs": round(_clamp(2.5 / math.sqrt(millions), 4, 10)) if are_grids else 4,
        "learning_rate": (1e-3 if are_grids else 5e-4, 0.0),
        "gamma": 0.99,
        "gae_lambda": 0.8 if are_grids else 0.9,
        "ent_coef": (0.01, 0.0),
        "update.recompute_advantages": False,
        # A network of the user's own may expect the image itself.
        "network.share_encoder": network.actor is None and network.critic is None,
    }


def _for_grid_games(
    settings: Settings, layouts: Sequence[SpaceLayout], are_boards: bool
) -> dict[str, Any]:
    """Return the settings for small grids with discrete actions, as in board and arcade games."""
    network = settings.network
    # A recurrent policy can tell that it has stalled.
    recipe: dict[str, Any] = {"target_kl": 0.1, "exploration.avoid_stalls": network.memory is None}
    has_more = any(layout.observations.width or layout.observations.sets for layout in layouts)
    if not (has_more or network.memory or network.has_custom_modules):
        # The CNN ends in a hidden layer of its own, and more of them only slow the learning.
        recipe["network.hidden_sizes"] = ()
    may_be_shallow = network.shallow_cnn or not settings.was_given("network.shallow_cnn")
    if are_boards and may_be_shallow and not network.has_custom_modules:
        # Only this CNN, with its LayerNorm, bears such a learning rate.
        recipe |= {"network.shallow_cnn": True, "learning_rate": (2.5e-3, 0.0)}
        # A low lambda has less variance, but corrects the critic too slowly for a short run.
        gae_lambda = _clamp(1 - 0.35 * math.sqrt(settings.total_timesteps / 1e6), 0.65, 0.9)
        recipe |= {"gae_lambda": round(gae_lambda, 3), "ent_coef": (0.05, 0.02)}
    return recipe


def _clamp(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


def stored_values(hyper_parameters: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """Return the named settings' values from a checkpoint's nested `hyper_parameters`."""
    places = {name: name.partition(".") for name in names}
    return {
        name: hyper_parameters[head][tail] if tail else hyper_parameters[head]
        for name, (head, _, tail) in places.items()
    }


def describe(settings: Settings, names: Sequence[str]) -> str:
    """Return the message, shown as training starts, that lists automatically chosen settings.

    `names` are the settings that the user has left for the preset to choose.
    """
    values = {name: attrgetter(name)(settings) for name in _WORTH_SHOWING if name in names}
    chosen = [
        f"{name} {list(value) if isinstance(value, tuple) else value}"
        for name, value in values.items()
    ]
    opening = f"The preset chose {', '.join(chosen)}. " if chosen else ""
    return f"{opening}All settings are in module.settings, the checkpoints and a run's config.yaml."
