"""Bring a checkpoint of any release up to today's format.

A setting or an entry of `SavedRun` that a file lacks gets its default, so a new one needs no new
format. A format, with its migration here, is for a change in what stored values mean.
"""

from collections.abc import Mapping
from dataclasses import asdict
from operator import itemgetter
from typing import Any

import torch
from gymnasium.spaces import Sequence
from torch.optim import Optimizer

from ppo_lightning.algorithm.moments import Moments, varies
from ppo_lightning.envs.images import channels_setting, is_image, is_shorter_first
from ppo_lightning.envs.observations import observed_leaves
from ppo_lightning.envs.spaces import leaves_of, rebuild
from ppo_lightning.errors import PPOError
from ppo_lightning.rollout.state import SavedRun
from ppo_lightning.settings.options import GROUPS, Settings

SECTION = "ppo_lightning"
STATISTICS = "observation_statistics._extra_state"


def _from_format_1(checkpoint: dict[str, Any]) -> None:
    """Its optimisers also lack what was frozen, which only `add_frozen_parameters` can mend."""
    checkpoint["hyper_parameters"]["preset"] = None
    if wandb := checkpoint[SECTION].get("wandb"):
        # Only an offline run has no entity.
        wandb |= {"offline": wandb["entity"] is None, "last": None}


def add_frozen_parameters(optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    """For format 1, as a hook before loading: only the optimiser can say what was frozen."""
    (stored, *others), parameters = state_dict["param_groups"], optimizer.param_groups[0]["params"]
    trained = [place for place, parameter in enumerate(parameters) if parameter.requires_grad]
    if others or not len(stored["params"]) == len(trained) < len(parameters):
        return state_dict
    return {
        "state": {trained[index]: state for index, state in state_dict["state"].items()},
        "param_groups": [stored | {"params": list(range(len(parameters)))}],
    }


def _from_format_3(checkpoint: dict[str, Any]) -> None:
    """Its policies added 1e-8 to each variance. With that stored, they act as they did."""
    if (options := checkpoint["hyper_parameters"]["env_options"])["replay_limit"] == 10_000:
        options["replay_limit"] = None
    for bookmark in checkpoint[SECTION]["run"]["bookmarks"]:
        # A checksum of 0 stands for an observation that is not known.
        for episodes in bookmark.get("matches", [bookmark]):
            if "commands" in episodes:
                episodes["checksums"] = torch.zeros(len(episodes["commands"]))
    pool = [one for member in checkpoint[SECTION]["run"]["pool"].values() for one in member]
    # `WeightAveraging` keeps the weights that are being trained under a key of its own.
    for weights in checkpoint["state_dict"], checkpoint.get("current_model_state", {}), *pool:
        for name in [name for name in weights if name.endswith(STATISTICS)]:
            weights[name] = weights[name].clone()
            mean, variance = weights[name].numpy()[1:].reshape(2, len(weights[name]) // 2)
            variance += 1e-8 * varies(Moments(0, mean, variance), is_float64=True)


def _from_format_4(checkpoint: dict[str, Any]) -> None:
    """Name the settings under which its policy reads observations as it was trained to.

    It took an image's shorter end for the channels, and every Sequence for a set.
    """
    stored, spaces = checkpoint["hyper_parameters"], checkpoint[SECTION]["spaces"]
    is_game, frames = isinstance(spaces, Mapping), stored["env_options"]["frame_stack"]
    agents = spaces["agents"].values() if is_game else [spaces]
    leaves = [leaf for own, _ in agents for leaf in observed_leaves(rebuild(own), (), frames)]
    state = (
        leaves_of(rebuild(spaces["state"]), "observation") if is_game and spaces["state"] else []
    )
    images = {leaf: is_shorter_first(leaf) for leaf in leaves + state if is_image(leaf)}
    stored["network"]["channels"] = channels_setting(images)
    wish = stored["sets"]["choose_from"]
    chosen = wish.values() if isinstance(wish, Mapping) else [wish]
    unchosen = [leaf for leaf in leaves if leaf.key not in chosen] + state
    if any(isinstance(leaf.space, Sequence) for leaf in unchosen):
        stored["sets"]["ordered"] = ()
    _drop_rules_of_format_4(checkpoint)


def _drop_rules_of_format_4(checkpoint: dict[str, Any]) -> None:
    """It lowered gamma for good in short episodes, and counted exploration noise as a cost."""
    stored, run = checkpoint["hyper_parameters"], checkpoint[SECTION]["run"]
    if stored["update"]["fit_horizon"]:
        stored["update"]["fit_horizon"] = False
        run["dropped_rules"].append("lowered gamma and gae_lambda in short episodes")
    for controller in run["controllers"].values():
        del controller["gap"], controller["error"]
    if run["controllers"]:
        run["dropped_rules"].append("counted the cost of exploration noise against a constraint")
    # Nothing recorded whether every info held them.
    run["sparse_costs"] = sorted(run["controllers"])
    # The first returns were those that ended first, and so the shortest.
    run["first_returns"] = []
    # Ten episodes judged its best policy, which is too few to show that a constraint is kept.
    for saver in checkpoint.get("callbacks", {}).values() if run["controllers"] else ():
        if isinstance(saver, dict) and {"best_score", "excess"} <= saver.keys():
            saver["excess"] += 1


# Format 2 only lacks a setting.
_MIGRATIONS = {1: _from_format_1, 3: _from_format_3, 4: _from_format_4}
FORMAT_VERSION = 5


def _add_defaults(checkpoint: dict[str, Any], name: str) -> None:
    stored, run = checkpoint["hyper_parameters"], checkpoint[SECTION]["run"]
    settings = asdict(Settings(preset=None))
    parts = [(stored.setdefault(group, {}), settings[group]) for group in GROUPS]
    for part, defaults in [*parts, (run, vars(SavedRun(run["seed"])))]:
        if unknown := part.keys() - defaults.keys():
            raise PPOError(
                f"{name} holds {min(unknown)}, from a newer ppo-lightning. Upgrade ppo-lightning."
            )
        part |= defaults | part
    stored |= settings | stored


def upgrade(checkpoint: Any, name: str = "The file") -> None:
    """In place."""
    section = checkpoint.get(SECTION) if isinstance(checkpoint, dict) else None
    version = section.get("format_version") if isinstance(section, dict) else None
    if not isinstance(version, int) or version < 1:
        raise PPOError(f"{name} is not a checkpoint of ppo-lightning.")
    if version > FORMAT_VERSION:
        raise PPOError(
            f"{name} has checkpoint format {version}, from a newer ppo-lightning; this one reads "
            f"up to format {FORMAT_VERSION}. Upgrade ppo-lightning."
        )
    try:
        if version <= 4:
            checkpoint[SECTION]["run"].pop("horizons", None)
        _add_defaults(checkpoint, name)
        for source, migrate in _MIGRATIONS.items():
            if version <= source:
                migrate(checkpoint)
        itemgetter("state_dict")(checkpoint)
        itemgetter("env")(checkpoint["hyper_parameters"])
        itemgetter("spaces", "run", "precision")(checkpoint[SECTION])
    except KeyError as error:
        raise PPOError(f"{name} is incomplete: it has no {error}.") from error
    checkpoint[SECTION]["format_version"] = FORMAT_VERSION
