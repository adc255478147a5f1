"""Copy a Stable-Baselines3 model's weights and statistics into a policy."""

import math
import warnings
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, MultiBinary
from torch import Tensor, nn

from ppo_lightning.algorithm.moments import Moments
from ppo_lightning.envs.observations import ObservationLayout, is_categorical
from ppo_lightning.envs.spaces import Leaf
from ppo_lightning.errors import PPOError
from ppo_lightning.importing.sb3_file import SB3Model, cannot_import
from ppo_lightning.importing.sb3_spaces import is_as_stored, place_of_key, require_same_spaces
from ppo_lightning.policy.encoders import ImageEncoder
from ppo_lightning.policy.networks import Network
from ppo_lightning.policy.normalization import OBSERVATION_LIMIT
from ppo_lightning.policy.policy import Policy

Layer = tuple[Tensor, Tensor]
# The leaves in the model's order, each with where our numbers of it stand among the model's.
Places = dict[Leaf, Any]


@torch.no_grad()
def copy_model(model: SB3Model, statistics: Any, policy: Policy, frame_stack: int) -> None:
    if policy.layout.root:
        raise cannot_import("env has several agents")
    unread = dict(model.weights)
    require_same_spaces(model, policy.layout.spaces)
    places = _places(model, policy.layout.observations, frame_stack)
    value_unit = _copy_statistics(statistics, policy, places) if statistics is not None else 1.0
    for network, extractor, body, head in [
        (policy.actor, "pi_features_extractor", "policy_net", "action_net"),
        (policy.critic, "vf_features_extractor", "value_net", "value_net"),
    ]:
        names = [*model.layers(f"mlp_extractor.{body}"), head]
        layers = [_take(unread, name) for name in names]
        if network is policy.critic:
            layers[-1] = layers[-1][0] * value_unit, layers[-1][1] * value_unit
        elif isinstance(policy.layout.actions.space, MultiBinary) and not model.is_maskable:
            # One logit for each flag becomes two, of which the first is 0.
            weight, bias = (torch.stack([0 * t, t], 1).flatten(0, 1) for t in layers[-1])
            layers[-1] = weight, bias
        _copy_cnns(model, unread, extractor, network, policy.layout.observations)
        layers[0] = _in_our_order(layers[0][0], policy, places), layers[0][1]
        _copy_layers(layers, network.body, "network")
    if len(log_std := policy.actor.log_std):
        log_std.copy_(unread.pop("log_std"))
    # A shared extractor is stored under each of its three names.
    if unknown := [
        name for name in unread if not name.partition(".")[0].endswith("features_extractor")
    ]:
        raise cannot_import(f"it holds weights that have no place here, such as {unknown[0]}")
    policy.trained_with_masks.fill_(model.is_maskable)


def _places(model: SB3Model, layout: ObservationLayout, frame_stack: int) -> Places:
    leaves = sorted(layout.inputs, key=lambda leaf: place_of_key(model, leaf))
    places: Places = dict.fromkeys(leaves, slice(None))
    if frame_stack == 1 or all(is_as_stored(model, leaf) for leaf in leaves):
        return places
    warnings.warn(
        "VecFrameStack fills the stack with zeros at an episode's start, and frame_stack with the "
        f"first observation, so the first {frame_stack - 1} action(s) of an episode may differ.",
        stacklevel=4,
    )
    for leaf in leaves:
        if isinstance(leaf.space, Box) and leaf in layout.columns and len(leaf.shape) > 2:
            # It joins frames along their last axis, and we along a new first one.
            frames, *rows, last = leaf.shape
            theirs = np.arange(leaf.size).reshape(*rows, frames, last)
            places[leaf] = np.moveaxis(theirs, -2, 0).ravel()
    return places


def _take(unread: dict[str, Tensor], name: str) -> Layer:
    try:
        return unread.pop(f"{name}.weight"), unread.pop(f"{name}.bias")
    except KeyError:
        raise cannot_import(f"it has no {name}") from None


def _copy_layers(layers: list[Layer], target: nn.Module, what: str) -> None:
    ours = [layer for layer in target.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    theirs, needed = [[*w.shape] for w, _ in layers], [[*layer.weight.shape] for layer in ours]
    if theirs != needed:
        raise PPOError(
            f"The model's {what} has weights of the shapes {theirs}, but the spaces of env need "
            f"{needed}. Give the environment that it was trained in, with the same wrappers."
        )
    for layer, (weight, bias) in zip(ours, layers, strict=True):
        layer.load_state_dict({"weight": weight, "bias": bias})


def _copy_cnns(
    model: SB3Model,
    unread: dict[str, Tensor],
    extractor: str,
    network: Network,
    layout: ObservationLayout,
) -> None:
    for encoder in network.front():
        if not isinstance(encoder, ImageEncoder):
            continue
        leaf = layout.images[encoder.index]
        prefix = f"{extractor}.extractors.{leaf.path[0]}" if leaf.path else extractor
        if not (convolutions := model.layers(f"{prefix}.cnn")):
            raise cannot_import(
                f"it has no CNN for {leaf.name}, which is an image here. Flatten that, as with "
                "gymnasium.wrappers.FlattenObservation in env_options.wrappers"
            )
        layers = [_take(unread, name) for name in (*convolutions, f"{prefix}.linear.0")]
        divisor = 255 if model.policy_kwargs.get("normalize_images", True) else 1
        layers[0] = layers[0][0] * (float(leaf.space.high.max()) / divisor), layers[0][1]
        _copy_layers(layers, encoder, "CNN")


def _in_our_order(weight: Tensor, policy: Policy, places: Places) -> Tensor:
    """Its features follow the keys. Ours are the numbers, then the one-hots, then the images."""
    layout = policy.layout.observations
    cnns = {
        layout.images[e.index]: e.width for e in policy.actor.front() if isinstance(e, ImageEncoder)
    }

    def width(leaf: Leaf) -> int:
        return cnns.get(leaf) or (int(leaf.categories.sum()) if is_categorical(leaf) else leaf.size)

    widths = [width(leaf) for leaf in places]
    if sum(widths) != weight.shape[1]:
        raise PPOError(
            f"The model takes {weight.shape[1]} features, but the observation space of env, "
            f"{layout.space}, gives {sum(widths)}. Give the environment that it was trained in, "
            "with the same wrappers and env_options.frame_stack."
        )
    columns = dict(zip(places, weight.split(widths, 1), strict=True))
    order = sorted(layout.inputs, key=lambda leaf: (leaf in cnns, is_categorical(leaf)))
    return torch.cat([columns[leaf][:, places[leaf]] for leaf in order], 1)


def _copy_statistics(statistics: Any, policy: Policy, places: Places) -> float:
    """Gives what its values must be multiplied by, to be in our unit of reward."""
    if statistics.norm_obs:
        policy.observation_statistics.assign(_observation_moments(statistics, policy, places))
    if not statistics.norm_reward:
        return 1.0
    returns = statistics.ret_rms
    moments = Moments(float(returns.count), np.ravel(returns.mean), np.ravel(returns.var))
    policy.return_statistics.assign(moments)
    return math.sqrt(returns.var + statistics.epsilon) / policy.reward_scale()


def _observation_moments(statistics: Any, policy: Policy, places: Places) -> Moments:
    layout, kept = policy.layout.observations, statistics.obs_rms
    if statistics.clip_obs != OBSERVATION_LIMIT:
        raise cannot_import(f"its clip_obs is {statistics.clip_obs}, and here it is always 10")
    count, mean, variance = 0.0, np.zeros(layout.width), np.ones(layout.width)
    for leaf in layout.inputs:
        own = kept.get(leaf.path[0]) if isinstance(kept, dict) and leaf.path else kept
        is_ours = isinstance(leaf.space, Box) and leaf in layout.columns
        if is_ours != (own is not None):
            raise cannot_import(
                f"its statistics {'leave out' if is_ours else 'cover'} {leaf.name}, and here every "
                "Box that is no image is standardised, and nothing else"
            )
        if own is None:
            continue
        if np.size(getattr(own, "mean", ())) != leaf.size:
            raise PPOError(f"statistics are not those of {leaf.name}, which is {leaf.space}.")
        count, columns = float(own.count), layout.columns[leaf]
        mean[columns] = own.mean.ravel()[places[leaf]]
        # Ours adds 1e-8 in place of its epsilon.
        variance[columns] = own.var.ravel()[places[leaf]] + (statistics.epsilon - 1e-8)
    return Moments(count, mean, variance)
