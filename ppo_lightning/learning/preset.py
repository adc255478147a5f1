"""`preset="auto"`: one recipe for every task, which fills in what the user has left out.

docs/tuning.md lists the values, and what they have been measured on.
"""

import math
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

from ppo_lightning.envs.layout import Layout
from ppo_lightning.policy.images import is_grid
from ppo_lightning.settings.options import DEFAULT_N_ENVS, Settings

# The choices that go into making the networks.
OF_THE_WEIGHTS = (
    *("network.hidden_sizes", "network.activation"),
    *("network.log_std_init", "network.share_encoder"),
)
# Whatever this preset or an earlier one may choose. A resume takes these from its checkpoint.
CHOOSABLE = (
    *("n_envs", "n_steps", "batch_size", "n_epochs", "learning_rate", "gamma", "gae_lambda"),
    *("clip_range", "ent_coef", "vf_coef", "max_grad_norm", "target_kl"),
    *OF_THE_WEIGHTS,
    *("network.max_std", "update.recompute_advantages", "update.average_reward"),
)
_ROLLOUT, _LEAST_STEPS = 2048, 32
# The usual discount already sees to the end of an episode of at most this many steps.
_SHORT_EPISODE = 200
# A run of fewer steps has no time to profit from a long horizon, and needs larger updates.
_SHORT_RUN = 500_000
# Up to this many, an advantage spans enough steps for the longest horizon.
_FEW_DIMENSIONS = 3
# From this many, the noise in the rewards that follow drowns the effect of any one of them.
_MANY_DIMENSIONS = 7


def left_open(settings: Settings) -> list[str]:
    return [name for name in CHOOSABLE if settings.preset and not settings.was_given(name)]


def choose(
    settings: Settings, layouts: Sequence[Layout], n_envs: int | None, time_limit: int | None
) -> dict[str, Any]:
    """By their dotted names. `n_envs` is that of an instance, which has its own number."""
    images = [leaf for layout in layouts for leaf in layout.observations.images]
    dimensions = max(layout.actions.n_gaussian for layout in layouts)
    choices = max(len(layout.actions.segments) for layout in layouts)
    recipe: dict[str, Any] = {"batch_size": 256, "target_kl": 0.04}
    rollout = _ROLLOUT
    if dimensions:
        recipe |= _for_continuous(settings, dimensions, time_limit or math.inf)
        recipe |= _for_noise(settings, dimensions, all(one.actions.is_bounded for one in layouts))
        if not images and (millions := min(settings.total_timesteps // 1_000_000, 4)) > 1:
            # Late in a long run failures are rare, and a small rollout would seldom hold one.
            recipe["n_envs"], rollout = millions * DEFAULT_N_ENVS, millions * _ROLLOUT
    else:
        recipe |= _for_categories(settings, choices)
    if images:
        recipe |= _for_images(settings, all(map(is_grid, images)))
        recipe["ent_coef"] = (0.01, 0.0) if choices else recipe["ent_coef"]
    if n_envs:
        recipe.pop("n_envs", None)
    count = n_envs or (settings.n_envs if settings.was_given("n_envs") else recipe.get("n_envs"))
    recipe["n_steps"] = max(rollout // (count or DEFAULT_N_ENVS), _LEAST_STEPS)
    return {name: recipe[name] for name in left_open(settings) if name in recipe}


def _for_continuous(settings: Settings, dimensions: int, time_limit: float) -> dict[str, Any]:
    # An advantage shares its credit among the noise of each dimension at each step that it spans.
    span = _within(min(60 / dimensions, time_limit / 10), 10, 30)
    recipe: dict[str, Any] = {
        "learning_rate": (5e-4, 0.0),
        "gamma": round(1 - 1 / _within(10 * span, 100, 200), 4),
        "gae_lambda": round(1 - 1 / span, 3),
        # Entropy and KL are sums over the dimensions.
        "ent_coef": (round(0.02 / dimensions, 5), 0.0),
        "target_kl": round(_within(0.006 * dimensions, 0.04, 0.1), 2),
        "network.hidden_sizes": (128, 128),
        "update.average_reward": time_limit > _SHORT_EPISODE and not settings.was_given("gamma"),
    }
    if settings.total_timesteps < _SHORT_RUN:
        recipe |= {"batch_size": 128, "learning_rate": (1e-3, 0.0), "gamma": 0.99}
        recipe |= {"gae_lambda": min(recipe["gae_lambda"], 0.95), "update.average_reward": False}
    elif dimensions <= _FEW_DIMENSIONS:
        # Under a long horizon, tanh more often settles for the first safe behaviour that it finds.
        recipe["network.activation"] = "relu"
    elif dimensions >= _MANY_DIMENSIONS and time_limit > _SHORT_EPISODE:
        # A long run's critic is good enough to stand in for nearly all of those rewards.
        recipe["gae_lambda"] = round(1 - min(dimensions / 24, 0.5), 3)
        recipe |= {"n_epochs": 5, "ent_coef": 0.0, "target_kl": 0.2}
    return recipe


def _for_noise(settings: Settings, dimensions: int, is_bounded: bool) -> dict[str, Any]:
    """Its size is known only for the built-in Gaussian, in units of the bounds."""
    network = settings.network
    if network.distribution is not None or not network.rescale_actions:
        return {}
    recipe: dict[str, Any] = {
        "network.log_std_init": round(_within(-0.4 * math.log(dimensions), -0.78, -0.5), 2)
    }
    is_free = network.learn_std and not settings.was_given("network.log_std_init")
    if is_bounded and is_free and settings.total_timesteps >= _SHORT_RUN:
        # A policy can come to rely on its noise, and then fail when it acts deterministically.
        recipe["network.max_std"] = (1.0, 1.0, 0.3, 0.08)
    return recipe


def _for_categories(settings: Settings, choices: int) -> dict[str, Any]:
    """With less entropy, a policy can settle before it has ever met the reward."""
    # A long run finds it as early as a short one, and would only be held back afterwards.
    is_short = settings.total_timesteps < _SHORT_RUN
    bonus = (0.2, 0.05, 0.035, 0.018, 0) if is_short else (0.07, 0.01, 0.005, 0)
    return {
        "n_envs": 8,
        "learning_rate": (1e-3, 0.0),
        "gamma": 0.997,
        "gae_lambda": 0.9,
        "ent_coef": tuple(round(point / choices, 5) for point in bonus),
    }


def _for_images(settings: Settings, are_grids: bool) -> dict[str, Any]:
    network, is_short = settings.network, settings.total_timesteps < _SHORT_RUN
    recipe = {
        "n_envs": 16,
        "n_epochs": 4,
        "batch_size": 64 if is_short else 256,
        "learning_rate": (1e-3 if are_grids else 5e-4, 0.0),
        "gamma": 0.99,
        "gae_lambda": 0.9,
        "update.recompute_advantages": False,
        "update.average_reward": False,
        # A network of the user's own may expect the image itself.
        "network.share_encoder": network.actor is None and network.critic is None,
    }
    if is_short and are_grids:
        # With a sparse reward, anything cheaper than the defaults found it less surely.
        recipe |= {"n_envs": DEFAULT_N_ENVS, "n_epochs": 10, "learning_rate": (3e-4, 0.0)}
        recipe |= {"gae_lambda": 0.95, "network.share_encoder": False}
    return recipe


def _within(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


def stored_values(hyper_parameters: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    places = {name: name.partition(".") for name in names}
    return {
        name: hyper_parameters[head][tail] if tail else hyper_parameters[head]
        for name, (head, _, tail) in places.items()
    }


def describe(settings: Settings, names: Sequence[str]) -> str:
    """The line that a run starts with. `names` are the settings that were left to the preset."""
    plain = Settings()
    values = {name: attrgetter(name)(settings) for name in names}
    chosen = [
        f"{name} {list(value) if isinstance(value, tuple) else value}"
        for name, value in values.items()
        if value != attrgetter(name)(plain)
    ]
    if not chosen:
        return "The preset chose nothing: its settings were all given, or stored in a checkpoint."
    return f"The preset chose {', '.join(chosen)}."
