"""All that the fused engine would bypass, and so leaves to the torch engine."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ppo_lightning import torch_private
from ppo_lightning.learning.adam import LeanAdam
from ppo_lightning.learning.host import Host
from ppo_lightning.policy.distributions import ActionHead
from ppo_lightning.policy.encoders import FlatEncoder, ImageEncoder, Joined
from ppo_lightning.policy.images import Convolutions, Pixels, is_grid
from ppo_lightning.policy.memory import Recurrent
from ppo_lightning.policy.networks import ACTIVATIONS, Network
from ppo_lightning.policy.normalization import ObservationNormalizer
from ppo_lightning.policy.policy import Policy
from ppo_lightning.settings.options import Settings

_UNUSUAL_ADAM = ("weight_decay", "amsgrad", "maximize", "capturable", "differentiable")
_KNOWN_IN_FRONT = (
    *(FlatEncoder, ImageEncoder, Joined, Pixels, Convolutions, Recurrent, nn.Sequential),
    *(nn.Conv2d, nn.GroupNorm, nn.ReLU, nn.Tanh, nn.Flatten, nn.Linear, nn.LSTM, nn.GRU),
)
_LOSSES = ("loss", "policy_loss", "value_loss")
# The kernels convolve on one thread. On more than this many, PyTorch is likely to be the faster.
_CONVOLUTION_THREADS = 4


def has_own_loss(host: Host) -> bool:
    return any(map(host.overrides, _LOSSES))


def is_plain_mlp(policy: Policy, settings: Settings) -> bool:
    """One kernel can then act for a whole rollout, and another make a whole pass."""
    has_more = policy.layout.observations.images or policy.state_size
    return not (has_more or settings.network.share_encoder)


def obstacles(policy: Policy, settings: Settings, host: Host, processes: int) -> Iterator[str]:
    """Each as the end of a sentence that begins with "because"."""
    if policy.device.type != "cpu":
        yield f"the device is {policy.device.type}"
    yield from host.obstacles()
    yield from _in_settings(policy, settings)
    if processes > 1:
        # The first would update for all, which pays only while an update is short.
        for method in filter(host.overrides, _LOSSES):
            yield f"{type(host.model).__name__} overrides {method} in a run of several processes"
        if not is_plain_mlp(policy, settings):
            yield "several processes train more than a plain MLP"
    if torch.is_anomaly_enabled():
        yield "detect_anomaly is on"
    yield from in_networks(policy, settings)
    yield from _in_optimizers(policy, host)


def _in_settings(policy: Policy, settings: Settings) -> Iterator[str]:
    network = settings.network
    images = policy.layout.observations.images
    if not all(map(is_grid, images)):
        yield "the observation holds a large image"
    if images and settings.engine == "auto" and torch.get_num_threads() > _CONVOLUTION_THREADS:
        yield f"PyTorch can convolve on {torch.get_num_threads()} threads"
    if not isinstance(network.memory, str | None):
        yield "network.memory is a custom network"
    if network.distribution is not None:
        yield "network.distribution is set"
    if settings.update.compile:
        yield "update.compile is set"
    for role in ("encoder", "actor", "critic"):
        if getattr(network, role) is not None:
            yield f"network.{role} is a custom network"


def in_networks(policy: Policy, settings: Settings) -> Iterator[str]:
    activation = ACTIVATIONS[settings.network.activation]
    networks = {"actor": policy.actor, "critic": policy.critic}
    if not (
        (type(policy), type(policy.head)) == (Policy, ActionHead)
        and type(policy.observation_statistics) is ObservationNormalizer
        and _is_stock(policy.actor, activation, policy.head.width)
        and _is_stock(policy.critic, activation, 1)
        and policy.actor.log_std.shape == (policy.layout.actions.n_gaussian,)
    ):
        yield "the actor or the critic has been altered"
    parts = [policy, policy.head, policy.observation_statistics]
    for network in networks.values():
        parts += [network, *network.front(), network.body, *network.body.children()]
    if any(map(torch_private.has_own_forward, parts)):
        yield "the actor or the critic has been altered"
    for layer in policy.actor.front() + policy.critic.front():
        if type(layer) not in _KNOWN_IN_FRONT:
            yield f"the kernels do not know {type(layer).__name__}"
    if hooks := torch_private.kind_of_hooks(parts):
        yield f"the policy has {hooks}"
    tensors = {role: tensors_of(network) for role, network in networks.items()}
    if len({*tensors["actor"], *tensors["critic"]}) < sum(map(len, tensors.values())):
        yield "a layer is used in two places"
    for role, own in tensors.items():
        for tensor in own:
            if torch_private.has_gradient_hooks(tensor):
                yield f"a parameter of the {role} has a gradient hook"
            if not tensor.requires_grad and tensor is not policy.actor.log_std:
                yield f"a parameter of the {role} is frozen"
            if tensor.dtype != torch.float32:
                yield f"the {role} is in {tensor.dtype}"


def suits_kernels_around(policy: Policy, settings: Settings, processes: int) -> bool:
    """Whether kernels would repay their compiling, around networks that they cannot run."""
    network = settings.network
    return (
        network.has_own_parts
        and (settings.engine, processes, policy.device.type) == ("auto", 1, "cpu")
        and not (
            policy.layout.observations.images or network.distribution or settings.update.compile
        )
    )


def around_networks(policy: Policy, host: Host) -> Iterator[str]:
    """What those kernels would bypass."""
    yield from host.obstacles()
    parts, log_std = [policy, policy.head, policy.observation_statistics], policy.actor.log_std
    if (
        [*map(type, parts)] != [Policy, ActionHead, ObservationNormalizer]
        or any(map(torch_private.has_own_forward, parts))
        or torch_private.kind_of_hooks(parts)
        or "act" in vars(policy)
        or (log_std.shape, log_std.dtype) != ((policy.layout.actions.n_gaussian,), torch.float32)
    ):
        yield "the policy has been altered"


def _is_stock(network: Network, activation: type, outputs: int) -> bool:
    is_stock = type(network) is Network and network.has_its_first_front()
    if not (is_stock and type(network.body) is nn.Sequential):
        return False
    layers: list[Any] = list(network.body)
    if [*map(type, layers)] != [nn.Linear, activation] * (len(layers) // 2) + [nn.Linear]:
        return False
    # The kernels check no bounds, so each layer must take what the one before gives.
    widths = [network.body_inputs, *(len(layer.weight) for layer in layers[:-1:2]), outputs]
    return all(
        layer.weight.shape == (width, inputs) and getattr(layer.bias, "shape", ()) == (width,)
        for layer, (inputs, width) in zip(layers[::2], itertools.pairwise(widths), strict=True)
    )


def linears_of(network: Network) -> list[nn.Linear]:
    assert isinstance(network.body, nn.Sequential)
    return [layer for layer in network.body if isinstance(layer, nn.Linear)]


def tensors_of(network: Network) -> list[Tensor]:
    """What the kernels read of a stock network: each layer's weight and bias, then any `log_std`.

    The default loss gives no gradient to whatever else the user has put there.
    """
    tensors: list[Tensor] = [p for part in network.front() for p in part.parameters(recurse=False)]
    tensors += [tensor for layer in linears_of(network) for tensor in (layer.weight, layer.bias)]
    return [*tensors, network.log_std] if hasattr(network, "log_std") else tensors


def trained_of(network: Network) -> list[Tensor]:
    return [tensor for tensor in tensors_of(network) if tensor.requires_grad and tensor.numel()]


def holder_of(
    tensors: Sequence[Tensor], optimizers: Sequence[Optimizer]
) -> tuple[Optimizer, dict[str, Any]] | None:
    """The one parameter group that holds all of `tensors`, if no other holds any."""
    wanted = set(tensors)
    holders = [
        (optimizer, group)
        for optimizer in optimizers
        for group in optimizer.param_groups
        if not wanted.isdisjoint(group["params"])
    ]
    return holders[0] if len(holders) == 1 and wanted.issubset(holders[0][1]["params"]) else None


def _in_optimizers(policy: Policy, host: Host) -> Iterator[str]:
    for optimizer in host.optimizers:
        if torch_private.has_step_hooks(optimizer) or torch_private.has_own_step(optimizer):
            yield "an optimiser has a step hook"
    for role, network in {"actor": policy.actor, "critic": policy.critic}.items():
        holder = holder_of(trained_of(network), host.optimizers)
        if (
            holder is None
            or type(holder[0]) not in (LeanAdam, torch.optim.Adam)
            or any(holder[1].get(option) for option in _UNUSUAL_ADAM)
        ):
            cause = f"{type(host.model).__name__} overrides configure_optimizers, and "
            yield cause * host.overrides("configure_optimizers") + (
                f"the {role} is not in one group of a plain Adam"
            )
