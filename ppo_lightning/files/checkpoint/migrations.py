"""Bring a checkpoint of any release up to today's format."""

from dataclasses import fields
from operator import itemgetter
from typing import Any

import torch

from ppo_lightning.algorithm.moments import Moments, varies
from ppo_lightning.errors import PPOError
from ppo_lightning.settings.options import Settings

SECTION = "ppo_lightning"
STATISTICS = "observation_statistics._extra_state"


def _from_format_1(checkpoint: dict[str, Any]) -> None:
    """Its optimisers lack what was frozen. Only a module can say what that was: see `LeanAdam`."""
    stored, run = checkpoint["hyper_parameters"], checkpoint[SECTION]["run"]
    stored["preset"] = None
    stored["network"] |= dict.fromkeys(["distribution", "critic_hidden_sizes", "image_features"])
    stored["network"]["mask_as_input"] = stored["normalize"]["frozen"] = False
    stored["update"]["average_reward"] = False
    stored["env_options"]["ignore_keys"] = ()
    stored["evaluation"] |= {"kwargs": {}, "deterministic": True}
    stored["agents"] = {"groups": None, "critic": "own", "opponents": "latest", "pool_size": 10}
    run |= {"class_path": None, "changes": [], "held_rates": [], "pool": {}, "are_rivals": False}
    run["terminated_groups"] = []
    if wandb := checkpoint[SECTION].get("wandb"):
        # Only an offline run has no entity.
        wandb |= {"offline": wandb["entity"] is None, "last": None}


def _from_format_2(checkpoint: dict[str, Any]) -> None:
    checkpoint["hyper_parameters"]["network"]["max_std"] = None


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


_MIGRATIONS = [_from_format_1, _from_format_2, _from_format_3]
FORMAT_VERSION = len(_MIGRATIONS) + 1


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
        for migrate in _MIGRATIONS[version - 1 :]:
            migrate(checkpoint)
        itemgetter("state_dict", "hyper_parameters")(checkpoint)
        itemgetter("env", *(field.name for field in fields(Settings)))(
            checkpoint["hyper_parameters"]
        )
        itemgetter("spaces", "run", "precision")(checkpoint[SECTION])
    except KeyError as error:
        raise PPOError(f"{name} is incomplete: it has no {error}.") from error
    checkpoint[SECTION]["format_version"] = FORMAT_VERSION
