"""Finds the reasons why a run cannot use the fused engine, such as a hook that it would bypass.

The networks' own code is not examined here, but when `graph/tracing.py` traces it.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from ppo_lightning import torch_private
from ppo_lightning.policy.images import is_grid
from ppo_lightning.policy.policy import Policy
from ppo_lightning.settings.options import Settings
from ppo_lightning.update.adam import LeanAdam
from ppo_lightning.update.adapter import TrainerAdapter
from ppo_lightning.update.optimizers import held_by

_ADAMS = LeanAdam, torch.optim.Adam, torch.optim.AdamW
_UNUSUAL_ADAM = ("amsgrad", "maximize", "capturable", "differentiable")
# The kernels convolve on one thread. With more threads than this, PyTorch is likely faster.
_CONVOLUTION_THREADS = 4


def has_own_loss(adapter: TrainerAdapter) -> bool:
    """Return whether the user's module overrides `loss`, `policy_loss` or `value_loss`."""
    return any(map(adapter.overrides, ("loss", "policy_loss", "value_loss")))


def runs_own_code(adapter: TrainerAdapter) -> bool:
    """Return whether the user overrides a loss or `advantages`, which run within a PPO update.

    Such code could change anything, such as the networks, in the middle of the update.
    """
    return has_own_loss(adapter) or adapter.overrides("advantages")


def obstacles(policy: Policy, settings: Settings, adapter: TrainerAdapter) -> Iterator[str]:
    """Yield each reason why the fused engine cannot be used, apart from the networks' own code.

    Each reason is worded to follow the word "because".
    """
    yield from _in_device(policy)
    yield from adapter.obstacles()
    yield from _in_policy(policy, settings)
    yield from _in_optimizers({p for p in policy.parameters() if p.requires_grad}, adapter)


def may_use_kernels(policy: Policy) -> bool:
    """Return whether work on a policy that involves no Trainer, such as cloning, may use kernels.

    The networks must still be traced.
    """
    found = itertools.chain(_in_device(policy), _in_policy(policy, policy.settings))
    return policy.settings.engine != "torch" and not any(found) and not obstacle_in_numba()


@functools.cache
def obstacle_in_numba() -> str | None:
    """Return why the installed Numba cannot compile the kernels, or None if it can."""
    try:
        from ppo_lightning.fused.kernels import numba_private

        numba_private.require_known_names()
    except (ImportError, AttributeError) as error:
        return f"the kernels need Numba 0.61 to 0.68, with a NumPy that it supports ({error})"
    return "NUMBA_DISABLE_JIT is set" if numba_private.compiling_is_off() else None


def _in_device(policy: Policy) -> Iterator[str]:
    """Yield the reason why the kernels cannot run on the policy's device, if there is one."""
    if policy.device.type != "cpu":
        yield f"the device is {policy.device.type}"


def _in_policy(policy: Policy, settings: Settings) -> Iterator[str]:
    """Yield each reason against the kernels that lies in the policy or in the settings."""
    images = policy.layout.observations.images
    if not all(map(is_grid, images)):
        yield "the observation holds a large image"
    if images and settings.engine == "auto" and torch.get_num_threads() > _CONVOLUTION_THREADS:
        yield f"PyTorch can convolve on {torch.get_num_threads()} threads"
    if settings.network.distribution is not None:
        yield "network.distribution is set"
    if settings.update.compile:
        yield "update.compile is set"
    if torch.is_anomaly_enabled():
        yield "detect_anomaly is on"
    if policy.actor.log_std.shape != (policy.layout.actions.n_gaussian,):
        yield "the policy has been altered"
    for parameter in policy.parameters():
        if torch_private.has_gradient_hooks(parameter):
            yield "a parameter has a gradient hook"
        if parameter.dtype != torch.float32:
            yield f"a parameter is in {parameter.dtype}"


def _in_optimizers(trained: Collection[Tensor], adapter: TrainerAdapter) -> Iterator[str]:
    """Yield each reason why the kernels' Adam cannot replace the optimisers of `trained`."""
    cause = f"{type(adapter.model).__name__} overrides configure_optimizers, and "
    cause *= adapter.overrides("configure_optimizers")
    for optimizer in adapter.optimizers:
        if torch_private.has_step_hooks(optimizer) or torch_private.has_own_step(optimizer):
            yield "an optimiser has a step hook"
        for group in optimizer.param_groups:
            is_plain = type(optimizer) in _ADAMS and not any(map(group.get, _UNUSUAL_ADAM))
            if not is_plain and any(parameter in trained for parameter in group["params"]):
                yield f"{cause}the networks' optimiser is no plain Adam or AdamW"
    if any(count > 1 for count in Counter(held_by(adapter.optimizers)).values()):
        yield f"{cause}a parameter is in two optimisers"
