"""Reads a Stable-Baselines3 `.zip` without running its code, and derives the matching settings.

The archive's `data` is JSON. Beside each pickled object, it holds that object's attributes as text.
"""

import base64
import io
import json
import os
import re
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppo_lightning.checkpoint.pickled import read_pickle
from ppo_lightning.envs.spaces.leaves import EnvSpaces
from ppo_lightning.errors import PPOError
from ppo_lightning.sb3.schedules import read_schedule
from ppo_lightning.sb3.spaces import space_from

_SAME_NAMES = (
    *("n_steps", "batch_size", "n_epochs", "gamma", "gae_lambda"),
    *("ent_coef", "vf_coef", "max_grad_norm", "target_kl", "learning_rate", "clip_range"),
)
_MASKABLE = "sb3_contrib.common.maskable.policies"
_EXTRACTORS = ("FlattenExtractor", "NatureCNN", "CombinedExtractor")
_ACTIVATIONS = {"Tanh": "tanh", "ReLU": "relu", "ELU": "elu", "SiLU": "silu"}


class SB3Model(NamedTuple):
    """The content of a Stable-Baselines3 `.zip`: its saved attributes, weights and spaces."""

    path: Path
    data: dict[str, Any]
    weights: dict[str, Tensor]
    spaces: EnvSpaces

    @property
    def policy_kwargs(self) -> dict[str, Any]:
        return self.data.get("policy_kwargs") or {}

    @property
    def is_maskable(self) -> bool:
        return bool(self.data["policy_class"].get("__module__") == _MASKABLE)

    def layers(self, prefix: str) -> list[str]:
        """Return the names of the layers with weights in the `nn.Sequential` `prefix`, in order."""
        found = (
            re.fullmatch(rf"{re.escape(prefix)}\.(\d+)\.weight", name) for name in self.weights
        )
        return [f"{prefix}.{n}" for n in sorted(int(match[1]) for match in found if match)]

    def hidden_layers(self, network: str) -> list[str]:
        """Return the names of the hidden layers of `policy_net` or `value_net`, in order.

        Before Stable-Baselines3 1.8, both networks could start with shared layers, which are
        included.
        """
        return self.layers("mlp_extractor.shared_net") + self.layers(f"mlp_extractor.{network}")


def cannot_import(cause: str, way_out: str = "Train a new policy here instead") -> PPOError:
    """Return the error for a model that cannot be imported, with its cause and what to do."""
    return PPOError(f"The model cannot be imported, because {cause}. {way_out}.")


def read_model(path: str | os.PathLike[str]) -> SB3Model:
    """Read a PPO or MaskablePPO `.zip`. Other algorithms and unsupported policies are refused."""
    path = Path(path).expanduser()
    # Like Stable-Baselines3's `load`, accept the name that `save` was given, without `.zip`.
    if not path.is_file() and Path(f"{path}.zip").is_file():
        path = Path(f"{path}.zip")
    try:
        with zipfile.ZipFile(path) as archive:
            data, weights = json.loads(archive.read("data")), io.BytesIO(archive.read("policy.pth"))
        observation_space, action_space = (
            space_from(read_pickle(_pickle_of(data[f"{n}_space"])))
            for n in ("observation", "action")
        )
        tensors = dict(torch.load(weights, "cpu", weights_only=True))
        model = SB3Model(path, data, tensors, EnvSpaces(observation_space, action_space))
        policy_module = str(data["policy_class"]["__module__"])
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise PPOError(f"Cannot read {path}: {error.strerror}.") from error
    except Exception as error:
        raise PPOError(
            f"{path} is truncated or damaged, or is not a model of Stable-Baselines3 ({error})."
        ) from error
    if "clip_range" not in data:
        kind = {"cg_max_steps": "TRPO", "gae_lambda": "A2C"}
        name = next(
            (kind[key] for key in kind if key in data), policy_module.split(".")[-2:][0].upper()
        )
        raise PPOError(f"{path} holds a model of another algorithm ({name}), and not of PPO.")
    _require_supported_policy(model, policy_module)
    return model


def _pickle_of(stored: Mapping[str, str]) -> bytes:
    """Return the pickle bytes of an object that is stored in the model's JSON."""
    return base64.b64decode(stored[":serialized:"])


def _require_supported_policy(model: SB3Model, policy_module: str) -> None:
    """Raise for a recurrent or custom policy, gSDE, or a custom features extractor.

    `policy_module` is the name of the module that defines the policy's class.
    """
    if "recurrent" in policy_module:
        raise cannot_import(
            "RecurrentPPO's LSTM replaces its input, but here the two are concatenated"
        )
    if policy_module not in ("stable_baselines3.common.policies", _MASKABLE):
        raise cannot_import(f"it has a custom policy class, from {policy_module}")
    if model.data.get("use_sde"):
        raise cannot_import("it explores by gSDE (use_sde), which is not offered here")
    extractor = _class_in(model, "features_extractor_class")
    if extractor and extractor not in [
        f"stable_baselines3.common.torch_layers.{n}" for n in _EXTRACTORS
    ]:
        raise cannot_import(f"it has a custom features extractor, {extractor}")


def _class_in(model: SB3Model, key: str) -> str:
    """Return the dotted name of the class under `key` in `policy_kwargs`, or else ""."""
    return str(model.policy_kwargs.get(key, "")).removeprefix("<class '").removesuffix("'>")


def policy_settings(model: SB3Model) -> dict[str, Any]:
    """Return the network settings under which the model's weights act the same, by dotted name."""
    activation = _class_in(model, "activation_fn").removeprefix("torch.nn.modules.activation.")
    if activation and activation not in _ACTIVATIONS:
        raise cannot_import(
            f"its activation_fn is {activation}, and only Tanh, ReLU, ELU and SiLU are offered"
        )
    actor, critic = (
        tuple(len(model.weights[f"{name}.weight"]) for name in model.hidden_layers(net))
        for net in ("policy_net", "value_net")
    )
    widths = [len(w) for name, w in model.weights.items() if name.endswith(".linear.0.weight")]
    return {
        "network.hidden_sizes": actor,
        "network.critic_hidden_sizes": None if critic == actor else critic,
        "network.activation": _ACTIVATIONS[activation or "Tanh"],
        "network.image_features": widths[0] if widths else None,
        "network.share_encoder": bool(widths)
        and model.policy_kwargs.get("share_features_extractor", True),
        "network.mask_as_input": True,
        "network.critic_only_keys": (),
        "network.actor_keys": None,
        "network.cameras": False,
        "network.rescale_actions": False,
        **dict.fromkeys(
            f"network.{part}" for part in ("memory", "encoder", "actor", "critic", "distribution")
        ),
    }


def training_settings(model: SB3Model, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the hyperparameters that the model was trained with, by dotted name.

    It warns of those that cannot be read or have no equivalent, unless the user has `given` them.
    """
    data = model.data
    found, lost = {}, []
    for name in _SAME_NAMES:
        if name in data and not isinstance(data[name], Mapping):
            found[name] = data[name]
        elif name in data and (value := _unpickled_setting(data[name])) is not None:
            found[name] = value
        else:
            lost.append(name)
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
            "training takes this library's defaults for that. A setting can be given to from_sb3.",
            stacklevel=5,
        )
    return found | {
        "normalize.advantages": data.get("normalize_advantage", True),
        "update.recompute_advantages": False,
        "env_options.action_masks": model.is_maskable,
    }


def _unpickled_setting(stored: Mapping[str, str]) -> Any:
    """Return a pickled schedule or NumPy number as a setting's value, or None if it is unreadable.

    Acting needs neither, so a failure is not an error.
    """
    try:
        return read_schedule(_pickle_of(stored))
    except Exception:
        return None
