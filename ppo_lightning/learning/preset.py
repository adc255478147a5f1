"""`preset="auto"`: one recipe for every task, which fills in what the user has left out.

docs/preset.md gives the reason for each value.
"""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

from ppo_lightning.config import Settings
from ppo_lightning.envs.layout import Layout

# Whatever this preset or an earlier one may choose. A resume takes these from its checkpoint.
CHOOSABLE = (
    *("n_envs", "n_steps", "batch_size", "n_epochs", "learning_rate", "gamma", "gae_lambda"),
    *("clip_range", "ent_coef", "vf_coef", "max_grad_norm", "target_kl"),
    *("network.hidden_sizes", "network.activation", "network.log_std_init"),
    *("network.share_encoder", "update.recompute_advantages"),
)


def left_open(settings: Settings) -> list[str]:
    return [name for name in CHOOSABLE if settings.preset and not settings.was_given(name)]


def choose(settings: Settings, layouts: Sequence[Layout], n_envs: int | None) -> dict[str, Any]:
    """By their dotted names. `n_envs` is that of an instance, which has its own number."""
    recipe: dict[str, Any] = {"batch_size": 256, "learning_rate": (5e-4, 0.0)}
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
