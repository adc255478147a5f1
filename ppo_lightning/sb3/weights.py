"""Copies a Stable-Baselines3 model's weights and normalisation statistics into a policy."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, MultiBinary
from torch import Tensor, nn

from ppo_lightning.algorithm.moments import Moments
from ppo_lightning.envs.spaces.columns import is_categorical
from ppo_lightning.envs.spaces.leaves import SpaceLeaf, leaves_of
from ppo_lightning.envs.spaces.observations import ObservationLayout
from ppo_lightning.errors import PPOError
from ppo_lightning.policy.encoders import ImageEncoder
from ppo_lightning.policy.images import PixelScaling
from ppo_lightning.policy.networks import Network
from ppo_lightning.policy.policy import Policy
from ppo_lightning.sb3.model_file import SB3Model, cannot_import
from ppo_lightning.sb3.spaces import IndexMaps, is_sb3_image, match_spaces
from ppo_lightning.sb3.vec_normalize import VecNormalizeStatistics, read_statistics

Layer = tuple[Tensor, Tensor]


@torch.no_grad()
def copy_model(model: SB3Model, statistics: Any, policy: Policy) -> None:
    """Copy the model's weights and `VecNormalize` statistics into `policy`, so that it acts alike.

    Raise if the spaces or the architectures do not match.
    """
    if policy.layout.root:
        raise cannot_import("env has several agents", "Give the environment of one")
    unread, layout = set(model.weights), policy.layout.observations
    places = match_spaces(model.spaces, layout.inputs, policy.layout.spaces.action)
    value_unit = _copy_statistics(read_statistics(statistics, model), policy, places)
    _require_same_images(model, layout, places)
    for network, extractor, body, head in [
        (policy.actor, "pi_features_extractor", "policy_net", "action_net"),
        (policy.critic, "vf_features_extractor", "value_net", "value_net"),
    ]:
        layers = [_take(model, unread, name) for name in (*model.hidden_layers(body), head)]
        if network is policy.critic:
            layers[-1] = layers[-1][0] * value_unit, layers[-1][1] * value_unit
        elif isinstance(policy.layout.actions.space, MultiBinary) and not model.is_maskable:
            # One logit for each flag becomes two, of which the first is 0.
            weight, bias = (torch.stack([0 * t, t], 1).flatten(0, 1) for t in layers[-1])
            layers[-1] = weight, bias
        _copy_cnns(model, unread, extractor, network, layout)
        layers[0] = _in_our_order(layers[0][0], policy, places), layers[0][1]
        _copy_layers(layers, network.body, "network")
    if len(log_std := policy.actor.log_std):
        log_std.copy_(model.weights["log_std"])
        unread.remove("log_std")
    # A shared extractor is stored under each of its three names.
    if unknown := [
        name for name in sorted(unread) if not name.partition(".")[0].endswith("features_extractor")
    ]:
        raise cannot_import(f"it holds weights that have no place here, such as {unknown[0]}")
    policy.trained_with_masks.fill_(model.is_maskable)


def _cnn_of(model: SB3Model, extractor: str, leaf: SpaceLeaf) -> list[str]:
    """Return the layer names of the SB3 model's CNN for one observation sub-space, if it has one.

    Before Stable-Baselines3 1.7, only the shared features extractor was stored.
    """
    for name in (extractor, "features_extractor"):
        prefix = f"{name}.extractors.{leaf.path[0]}" if leaf.path else name
        if convolutions := model.layers(f"{prefix}.cnn"):
            return [*convolutions, f"{prefix}.linear.0"]
    return []


def _require_same_images(model: SB3Model, layout: ObservationLayout, places: IndexMaps) -> None:
    """Raise unless the SB3 model and our policy use a CNN for the same parts of the observation.

    They must also agree on which axis of each image holds the channels.
    """
    for stored, leaf in zip(leaves_of(model.spaces.observation, ""), places, strict=True):
        has_cnn = bool(_cnn_of(model, "pi_features_extractor", leaf))
        if is_sb3_image(stored.space) and not has_cnn:
            raise cannot_import("it flattens an image into an MLP, and here an image gets a CNN")
        if leaf in layout.images and not has_cnn:
            raise cannot_import(
                f"it has no CNN for {leaf.name}, which is an image here",
                "Flatten that, as with gymnasium.wrappers.FlattenObservation in "
                "env_options.wrappers",
            )
        if has_cnn and leaf not in layout.images:
            raise cannot_import(
                f"it has a CNN for {leaf.name}, and here only an image within [0, 255] gets one, "
                f"which {leaf.space} is not"
            )
        if has_cnn and not np.array_equal(PixelScaling(leaf).places(), places[leaf]):
            channels, height, width = stored.shape
            raise cannot_import(
                f"it takes another axis of {leaf.name}, {leaf.shape}, for the channels than is "
                "taken here",
                "Leave network.channels out, or with a wrapper give frames of the shape "
                f"{(channels, 1, height, width)}",
            )


def _take(model: SB3Model, unread: set[str], name: str) -> Layer:
    """Return the weight and the bias of the SB3 model's layer `name`.

    Their names are removed from `unread`, the set of parameters that are not yet imported.
    """
    weight, bias = f"{name}.weight", f"{name}.bias"
    if weight not in model.weights or bias not in model.weights:
        raise cannot_import(f"it has no {name}")
    unread -= {weight, bias}
    return model.weights[weight], model.weights[bias]


def _copy_layers(layers: list[Layer], target: nn.Module, what: str) -> None:
    """Load `layers` into the linear and convolutional layers of `target`, checking shapes."""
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
    unread: set[str],
    extractor: str,
    network: Network,
    layout: ObservationLayout,
) -> None:
    """Copy the model's CNNs into a network's image encoders, adjusting for the scale of pixels."""
    for encoder in network.modules():
        if not isinstance(encoder, ImageEncoder):
            continue
        leaf = layout.images[encoder.index]
        layers = [_take(model, unread, name) for name in _cnn_of(model, extractor, leaf)]
        divisor = 255 if model.policy_kwargs.get("normalize_images", True) else 1
        layers[0] = layers[0][0] * (float(leaf.space.high.max()) / divisor), layers[0][1]
        _copy_layers(layers, encoder, "CNN")


def _in_our_order(weight: Tensor, policy: Policy, places: IndexMaps) -> Tensor:
    """Reorder the input columns of the model's first layer to match our policy's features.

    The model's features follow the observation's keys. Ours are the continuous values, then the
    one-hots, then the images.
    """
    layout = policy.layout.observations
    cnns = {
        layout.images[e.index]: e.width
        for e in policy.actor.modules()
        if isinstance(e, ImageEncoder)
    }

    def width(leaf: SpaceLeaf) -> int:
        return cnns.get(leaf) or (int(leaf.categories.sum()) if is_categorical(leaf) else leaf.size)

    columns = dict(zip(places, weight.split([width(leaf) for leaf in places], 1), strict=True))
    for leaf in layout.columns:
        if not is_categorical(leaf):
            columns[leaf] = columns[leaf][:, places[leaf].ravel().argsort()]
    order = sorted(layout.inputs, key=lambda leaf: (leaf in cnns, is_categorical(leaf)))
    return torch.cat([columns[leaf] for leaf in order], 1)


def _copy_statistics(
    statistics: VecNormalizeStatistics, policy: Policy, places: IndexMaps
) -> float:
    """Copy the observation and return statistics into the policy.

    Return the factor that converts the model's value estimates to the policy's reward scale.
    """
    if statistics.observations:
        layout = policy.layout.observations
        policy.observation_statistics.assign(_observation_moments(statistics, layout, places))
    if statistics.returns is None:
        return 1.0
    policy.return_statistics.assign(statistics.returns)
    return math.sqrt(statistics.returns.variance[0] + statistics.epsilon) / policy.reward_scale()


def _observation_moments(
    statistics: VecNormalizeStatistics, layout: ObservationLayout, places: IndexMaps
) -> Moments:
    """Return the `VecNormalize` observation statistics, reordered to match our policy's inputs."""
    count, mean, variance = 0.0, np.zeros(layout.width), np.ones(layout.width)
    for leaf in layout.inputs:
        own = statistics.observations.get(leaf.path)
        is_ours = isinstance(leaf.space, Box) and leaf in layout.columns
        if is_ours != (own is not None):
            raise cannot_import(
                f"its statistics {'leave out' if is_ours else 'cover'} {leaf.name}, and here every "
                "Box that is no image is standardised, and nothing else"
            )
        if own is None:
            continue
        if own.mean.shape == (places[leaf].shape or (1,)):
            indices = places[leaf]
        elif own.mean.shape == leaf.shape[1:]:
            # They were taken before the frames were stacked, and serve each of them.
            indices = np.arange(leaf.size).reshape(leaf.shape)
        else:
            raise PPOError(
                f"statistics have the shape {own.mean.shape}, so they are not those of "
                f"{leaf.name}, which is {leaf.space}. Give those that were saved with the model."
            )
        count, columns = own.samples, layout.columns[leaf].start + np.atleast_1d(indices)
        mean[columns] = own.mean
        variance[columns] = own.variance + statistics.epsilon
    return Moments(count, mean, variance)
