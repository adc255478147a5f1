"""Moves the preset's choices toward the recipe of robot learning, as the environments grow many.

Thousands of environments give a rollout so large that a few big minibatches learn more from it than
many small ones. Each number moves continuously, and each switch changes once.
"""

import math
from typing import Any

import numpy as np

from ppo_lightning.settings.options import Settings

# The move begins past the first number of environments, and is complete at the second.
_FEW_ENVS, _MANY_ENVS = 32, 1024
_N_STEPS, _N_EPOCHS, _LEAST_MINIBATCHES, _MOST_MINIBATCHES = 24, 5, 4, 32
# A short run has few rollouts, so it splits each more finely, to take this many gradient steps.
_LEAST_GRADIENT_STEPS = 4000


def share_of_the_way(value: float, start: float, end: float) -> float:
    """Return how far `value` lies from `start` to `end` on a logarithmic scale, from 0 to 1."""
    return float(np.clip(math.log(value / start) / math.log(end / start), 0, 1))


def uses_robot_recipe(n_envs: int) -> bool:
    """Return whether there are enough environments for robot learning's defaults: 182 or more."""
    return share_of_the_way(n_envs, _FEW_ENVS, _MANY_ENVS) >= 0.5


def for_many_envs(
    recipe: dict[str, Any], settings: Settings, n_envs: int, is_warm_start: bool
) -> dict[str, Any]:
    """Return the changes to the preset's `recipe` for `n_envs` environments. Few need none."""
    if not (share := share_of_the_way(n_envs, _FEW_ENVS, _MANY_ENVS)):
        return {}

    def toward(few: float, many: float) -> float:
        return float(few ** (1 - share) * many**share)

    def with_horizon(name: str, steps: float) -> float:
        return round(1 - 1 / toward(1 / (1 - recipe[name]), steps), 4)

    n_steps, n_epochs = (
        round(toward(recipe["n_steps"], _N_STEPS)),
        recipe.get("n_epochs", settings.n_epochs),
    )
    samples = n_envs * (settings.n_steps if settings.was_given("n_steps") else n_steps)
    needed = _LEAST_GRADIENT_STEPS * samples / (_N_EPOCHS * settings.total_timesteps)
    minibatches = toward(
        max(n_envs * recipe["n_steps"] / recipe["batch_size"], 1),
        np.clip(needed, _LEAST_MINIBATCHES, _MOST_MINIBATCHES),
    )
    novelty = (np.array(recipe["exploration.novelty"]) * (1 - share)).round(3)
    changes: dict[str, Any] = {
        "n_steps": n_steps,
        "batch_size": math.ceil(samples / round(minibatches)),
        "n_epochs": round(toward(n_epochs, min(n_epochs, _N_EPOCHS))),
        "gae_lambda": with_horizon("gae_lambda", 20),
        "exploration.novelty": tuple(novelty.tolist()) if novelty.any() else 0.0,
    }
    if share == 1:
        changes["update.recompute_advantages"] = False
    if "network.layer_norm" not in recipe:
        return changes
    # The rest is for continuous actions. Wide layers pay only if there are the steps to train them.
    width = 128 * 4 ** (share * share_of_the_way(settings.total_timesteps, 3e6, 1e8))
    sizes = [max(32 * round(width / 32 / part), 128) for part in (1, 2)] + [128] * (width > 256)
    changes |= {"gamma": with_horizon("gamma", 100), "network.hidden_sizes": tuple(sizes)}
    if uses_robot_recipe(n_envs):
        changes |= {"network.activation": "elu", "network.layer_norm": False}
    if is_warm_start:
        return changes
    rate = toward(recipe["learning_rate"][0], 2e-3 * math.sqrt(128 / width))
    changes |= {
        "learning_rate": (float(f"{rate:.2g}"), 0.0),
        "target_kl": round(toward(recipe["target_kl"], 0.04), 3),
        "update.fit_actor_rate": uses_robot_recipe(n_envs)
        and not settings.was_given("learning_rate"),
    }
    if "network.log_std_init" in recipe and not recipe["network.censor_actions"]:
        # Simulators scale their unbounded actions for a standard deviation of 1.
        changes["network.log_std_init"] = round(recipe["network.log_std_init"] * (1 - share), 2)
    return changes
