"""`preset="auto"`: one recipe for every task, which fills in what the user has left out.

docs/tuning.md lists the values, and what they have been measured on.
"""

import math
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

from ppo_lightning.config import DEFAULT_N_ENVS, Settings
from ppo_lightning.envs.layout import Layout
from ppo_lightning.policy.images import is_grid

# Whatever this preset or an earlier one may choose. A resume takes these from its checkpoint.
CHOOSABLE = (
    *("n_envs", "n_steps", "batch_size", "n_epochs", "learning_rate", "gamma", "gae_lambda"),
    *("clip_range", "ent_coef", "vf_coef", "max_grad_norm", "target_kl"),
    *("network.hidden_sizes", "network.activation", "network.log_std_init"),
    *("network.share_encoder", "update.recompute_advantages"),
)
_ROLLOUT, _LEAST_STEPS = 2048, 32


def left_open(settings: Settings) -> list[str]:
    return [name for name in CHOOSABLE if settings.preset and not settings.was_given(name)]


def choose(settings: Settings, layouts: Sequence[Layout], n_envs: int | None) -> dict[str, Any]:
    """By their dotted names. `n_envs` is that of an instance, which has its own number."""
    actions = [layout.actions for layout in layouts]
    images = [leaf for layout in layouts for leaf in layout.observations.images]
    dimensions = max(one.n_gaussian for one in actions)
    recipe: dict[str, Any] = {"batch_size": 256, "target_kl": 0.04}
    if dimensions:
        recipe |= {
            "learning_rate": (5e-4, 0.0),
            "gamma": 0.995,
            "gae_lambda": 0.9,
            "network.hidden_sizes": (128, 128),
        }
        if settings.network.distribution is None and settings.network.rescale_actions:
            # The noise on all the dimensions together has a length of about 1.
            recipe["network.log_std_init"] = round(max(-0.5 * math.log(dimensions), -1.0), 2) + 0.0
    else:
        recipe |= {"n_envs": 8, "learning_rate": (1e-3, 0.0), "gamma": 0.997, "gae_lambda": 0.98}
    if any(one.segments for one in actions):
        recipe["ent_coef"] = (0.01, 0.0)
    if images:
        rate = 1e-3 if all(map(is_grid, images)) else 5e-4
        recipe |= {"n_envs": 16, "n_epochs": 4, "learning_rate": (rate, 0.0), "gamma": 0.99}
        recipe |= {"gae_lambda": 0.9, "update.recompute_advantages": False}
        # A network of the user's own may expect the image itself.
        recipe["network.share_encoder"] = (settings.network.actor, settings.network.critic) == (
            None,
            None,
        )
    if n_envs:
        recipe.pop("n_envs", None)
    count = n_envs or (settings.n_envs if settings.was_given("n_envs") else recipe.get("n_envs"))
    recipe["n_steps"] = max(_ROLLOUT // (count or DEFAULT_N_ENVS), _LEAST_STEPS)
    return {name: recipe[name] for name in left_open(settings) if name in recipe}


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
