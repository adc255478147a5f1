"""Which engine serves a run. The fused one is taken only if it bypasses nothing of the user's."""

from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import Callback
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn

from ppo_lightning.engines.adam import LeanAdam
from ppo_lightning.engines.autograd import TorchEngine
from ppo_lightning.engines.base import Engine
from ppo_lightning.errors import PPOError
from ppo_lightning.policy.encoders import FlatEncoder
from ppo_lightning.policy.networks import ACTIVATIONS, Network
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.processes import Processes

_STEP_HOOKS = ("on_before_backward", "on_after_backward", "on_before_optimizer_step")
_MODULE_METHODS = (
    "policy_loss",
    "value_loss",
    "configure_optimizers",
    "backward",
    "manual_backward",
)
_TORCH_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
# Below this many weights, an accelerator spends longer on launching kernels than in them.
_SMALL_MLP_WEIGHTS = 500_000


def choose_engine(module: Any, base: type, processes: Processes) -> Engine:
    """`base` is `PPOModule`, against which `module`'s methods count as overridden."""
    wanted = module.settings.engine
    obstacle = next(_obstacles(module, base), None)
    if wanted == "fused" and obstacle:
        raise PPOError(
            f"engine 'fused' cannot serve this run, because {obstacle}. Use 'auto' or 'torch'."
        )
    if wanted == "auto":
        rank_zero_info(_explain(module.policy, obstacle))
    if wanted == "torch" or obstacle:
        # Lightning's optimiser wrappers cost a tenth of a small update, and serve only its hooks.
        return TorchEngine(module, processes, wrap_optimizers=any(_lightning_hooks(module, base)))
    # Imported here, so that the other runs pay neither the time nor the memory for Numba.
    from ppo_lightning.engines.fused.engine import FusedEngine

    if processes.count > 1:
        # No buffer of a stock policy differs between processes, so spare the collectives.
        module.trainer.strategy.model.broadcast_buffers = False
    return FusedEngine(module.policy, module.settings, processes, module.trainer.optimizers)


def is_small_mlp(policy: Policy) -> bool:
    weights = sum(parameter.numel() for parameter in policy.parameters())
    return weights < _SMALL_MLP_WEIGHTS and not policy.layout.observations.images


def _explain(policy: Policy, obstacle: str | None) -> str:
    if obstacle is None:
        return "Engine: fused, because the policy is an MLP on the CPU in float32."
    advice = policy.device.type != "cpu" and is_small_mlp(policy)
    return f"Engine: torch, because {obstacle}." + advice * (
        ' A policy this small usually trains faster with accelerator="cpu".'
    )


def _obstacles(module: Any, base: type) -> Iterator[str]:
    policy, network = module.policy, module.settings.network
    if policy.device.type != "cpu":
        yield f"the device is {policy.device.type}"
    yield from _lightning_hooks(module, base)
    if policy.layout.observations.images:
        yield "the observation holds an image"
    if network.memory:
        yield "network.memory is set"
    if network.share_encoder:
        yield "network.share_encoder is set"
    if module.settings.update.compile:
        yield "update.compile is set"
    for role in ("encoder", "actor", "critic"):
        if getattr(network, role) is not None:
            yield f"network.{role} is a custom network"
    if torch.is_anomaly_enabled():
        yield "detect_anomaly is on"
    if not all(
        _is_stock(net, ACTIVATIONS[network.activation]) for net in (policy.actor, policy.critic)
    ):
        yield "the actor or the critic has been altered"
    yield from _torch_hooks(module)


def _lightning_hooks(module: Any, base: type) -> Iterator[str]:
    """Whatever takes part in the backward pass or the optimiser step."""
    trainer = module.trainer
    if type(trainer.precision_plugin) is not Precision or module.dtype != torch.float32:
        yield f"the precision is {trainer.precision} ({type(trainer.precision_plugin).__name__})"
    if type(trainer.strategy) not in (SingleDeviceStrategy, DDPStrategy):
        yield f"the strategy is {type(trainer.strategy).__name__}"
    for name in _MODULE_METHODS + _STEP_HOOKS:
        if getattr(getattr(module, name), "__func__", None) is not getattr(base, name):
            yield f"{type(module).__name__} overrides {name}"
    for callback in trainer.callbacks:
        for name in _STEP_HOOKS:
            if name in vars(callback) or is_overridden(name, callback, Callback):
                yield f"the callback {type(callback).__name__} has the hook {name}"


def _is_stock(network: Network, activation: type) -> bool:
    layers = list(network.body.children())
    expected = [nn.Linear, activation] * (len(layers) // 2) + [nn.Linear]
    return (
        type(network) is Network
        and type(network.body) is nn.Sequential
        and type(network.encoder) is FlatEncoder
        and [type(layer) for layer in layers] == expected
        and all(layer.bias is not None for layer in layers[::2])
        and not any(
            "forward" in vars(part) or part._compiled_call_impl for part in network.modules()
        )
    )


def _torch_hooks(module: Any) -> Iterator[str]:
    """Hooks, such as those of `wandb.watch`, and parameters that are frozen or added."""
    for hooks in _TORCH_HOOKS:
        if getattr(nn.modules.module, f"_global_{hooks}") or any(
            getattr(part, f"_{hooks}") for part in module.policy.modules()
        ):
            yield f"the policy has {hooks.replace('_', ' ')}"
    for name, parameter in module.policy.named_parameters():
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            yield f"{name} has a gradient hook"
        if not parameter.requires_grad and name != "actor.log_std":
            yield f"{name} is frozen"
    for optimizer in module.trainer.optimizers:
        if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
            yield "an optimiser has a step hook"
        groups = optimizer.param_groups
        if (
            type(optimizer) is not LeanAdam
            or len(groups) > 1
            or any(groups[0][option] for option in ("weight_decay", "amsgrad", "maximize"))
        ):
            yield "an optimiser is not plain Adam"
