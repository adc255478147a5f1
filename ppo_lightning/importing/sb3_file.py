"""A Stable-Baselines3 `.zip`, read without unpickling, and the settings that match it.

Its `data` is JSON. Beside each pickled object stand that object's attributes as text, and those
are all that is read.
"""

import io
import json
import os
import re
import warnings
import zipfile
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppo_lightning.errors import PPOError

_SAME_NAMES = (
    *("n_steps", "batch_size", "n_epochs", "gamma", "gae_lambda"),
    *("ent_coef", "vf_coef", "max_grad_norm", "target_kl"),
)
_MASKABLE = "sb3_contrib.common.maskable.policies"
_EXTRACTORS = ("FlattenExtractor", "NatureCNN", "CombinedExtractor")
_ACTIVATIONS = {"Tanh": "tanh", "ReLU": "relu"}
_NUMBER = r"([-+.\de]+)"


class SB3Model(NamedTuple):
    data: dict[str, Any]
    weights: dict[str, Tensor]

    @property
    def policy_kwargs(self) -> dict[str, Any]:
        return self.data.get("policy_kwargs") or {}

    @property
    def is_maskable(self) -> bool:
        return bool(self.data["policy_class"].get("__module__") == _MASKABLE)

    def layers(self, prefix: str) -> list[str]:
        """The names of the layers in one of its `nn.Sequential`s that have weights, in order."""
        found = (
            re.fullmatch(rf"{re.escape(prefix)}\.(\d+)\.weight", name) for name in self.weights
        )
        return [f"{prefix}.{n}" for n in sorted(int(match[1]) for match in found if match)]


def cannot_import(what: str) -> PPOError:
    return PPOError(f"The model cannot be imported, because {what}.")


def read_model(path: str | os.PathLike[str]) -> SB3Model:
    # Like Stable-Baselines3's `load`, it takes the name that `save` was given.
    if not os.path.isfile(path) and os.path.isfile(f"{os.fspath(path)}.zip"):  # noqa: PTH113
        path = f"{os.fspath(path)}.zip"
    try:
        with zipfile.ZipFile(path) as archive:
            data, weights = json.loads(archive.read("data")), io.BytesIO(archive.read("policy.pth"))
        model = SB3Model(data, dict(torch.load(weights, "cpu", weights_only=True)))
        home = str(data["policy_class"]["__module__"])
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise PPOError(f"Cannot read {path}: {error.strerror}.") from error
    except Exception as error:
        raise PPOError(
            f"{path} is truncated or damaged, or is not a model of Stable-Baselines3 ({error})."
        ) from error
    if "clip_range" not in data:
        kind = {"cg_max_steps": "TRPO", "gae_lambda": "A2C"}
        name = next((kind[key] for key in kind if key in data), home.split(".")[-2:][0].upper())
        raise PPOError(f"{path} holds a model of another algorithm ({name}), and not of PPO.")
    _require_carried_over(model, home)
    return model


def _require_carried_over(model: SB3Model, home: str) -> None:
    if "recurrent" in home:
        raise cannot_import("RecurrentPPO's LSTM replaces its input, and ours stands beside it")
    if home not in ("stable_baselines3.common.policies", _MASKABLE):
        raise cannot_import(f"it has a custom policy class, from {home}")
    if model.data.get("use_sde"):
        raise cannot_import("it explores by gSDE (use_sde), which is not offered here")
    extractor = _class_in(model, "features_extractor_class")
    if extractor and extractor not in [
        f"stable_baselines3.common.torch_layers.{n}" for n in _EXTRACTORS
    ]:
        raise cannot_import(f"it has a custom features extractor, {extractor}")


def _class_in(model: SB3Model, key: str) -> str:
    return str(model.policy_kwargs.get(key, "")).removeprefix("<class '").removesuffix("'>")


def policy_settings(model: SB3Model, statistics: Any) -> dict[str, Any]:
    """Those under which the same weights act in the same way, by their dotted names."""
    activation = _class_in(model, "activation_fn").removeprefix("torch.nn.modules.activation.")
    if activation and activation not in _ACTIVATIONS:
        raise cannot_import(
            f"its activation_fn is {activation}, and only Tanh and ReLU are offered"
        )
    actor, critic = (
        tuple(len(model.weights[f"{name}.weight"]) for name in model.layers(f"mlp_extractor.{net}"))
        for net in ("policy_net", "value_net")
    )
    widths = [len(w) for name, w in model.weights.items() if name.endswith(".linear.0.weight")]
    if statistics is None:
        _warn_if_normalized(model.data)
    elif not all(hasattr(statistics, name) for name in ("norm_obs", "norm_reward", "ret_rms")):
        raise PPOError(
            "statistics must be a VecNormalize that you have loaded, as by "
            f"VecNormalize.load(path, vec_env), not {statistics!r:.80}."
        )
    return {
        "network.hidden_sizes": actor,
        "network.critic_hidden_sizes": None if critic == actor else critic,
        "network.activation": _ACTIVATIONS[activation or "Tanh"],
        "network.image_features": widths[0] if widths else None,
        "network.share_encoder": bool(widths)
        and model.policy_kwargs.get("share_features_extractor", True),
        "network.mask_as_input": True,
        "network.rescale_actions": False,
        **dict.fromkeys(
            f"network.{part}" for part in ("memory", "encoder", "actor", "critic", "distribution")
        ),
        "normalize.observations": bool(statistics and statistics.norm_obs),
        "normalize.rewards": bool(statistics and statistics.norm_reward),
    }


def _warn_if_normalized(data: Mapping[str, Any]) -> None:
    if data.get("_last_original_obs"):
        warnings.warn(
            "The model was trained under VecNormalize, whose statistics are in a file of their "
            "own. Pass them as statistics=, or it may act quite differently.",
            stacklevel=5,
        )


def training_settings(model: SB3Model, given: Mapping[str, Any]) -> dict[str, Any]:
    """Those with which it was trained. What is `given` need not be found."""
    data = model.data
    found = {name: data[name] for name in _SAME_NAMES if not isinstance(data.get(name, {}), dict)}
    lost = [name for name in _SAME_NAMES if name not in found]
    for name in ("learning_rate", "clip_range"):
        if (schedule := _schedule(data[name])) is None:
            lost.append(name)
        else:
            found[name] = schedule
    lost += ["clip_range_vf"] * (data.get("clip_range_vf") is not None)
    lost += ["optimizer_class"] * (
        _class_in(model, "optimizer_class") not in ("", "torch.optim.adam.Adam")
    )
    lost += ["optimizer_kwargs"] * (
        model.policy_kwargs.get("optimizer_kwargs", {}) not in ({}, {"eps": 1e-5})
    )
    if lost := [name for name in lost if name not in given]:
        warnings.warn(
            f"The model's {', '.join(lost)} cannot be carried over. It acts the same, but further "
            "training takes this library's defaults for that.",
            stacklevel=4,
        )
    return found | {
        "normalize.advantages": data.get("normalize_advantage", True),
        "update.recompute_advantages": False,
        "env_options.action_masks": model.is_maskable,
    }


def _schedule(stored: Any) -> float | tuple[float, float] | None:
    """None for a function, which only unpickling could tell from another."""
    if not isinstance(stored, Mapping):
        return float(stored)
    text = str(stored.get("value_schedule"))
    if "end_fraction" in stored:
        text = "LinearSchedule(start={start}, end={end}, end_fraction={end_fraction})".format(
            **stored
        )
    if constant := re.fullmatch(rf"ConstantSchedule\(val={_NUMBER}\)", text):
        return float(constant[1])
    line = re.fullmatch(
        rf"LinearSchedule\(start={_NUMBER}, end={_NUMBER}, end_fraction=1(\.0)?\)", text
    )
    return (float(line[1]), float(line[2])) if line else None
