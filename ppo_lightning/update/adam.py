"""Adam and gradient clipping, with less overhead than PyTorch's own.

On a small network, PyTorch's general versions spend several times as long on sorting tensors by
device and dtype as on the arithmetic. A policy's parameters share both.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ppo_lightning import torch_private


class LeanAdam(torch.optim.Adam):
    """`Adam(fused=True)` with a quicker `step`. Its state and its results are the same."""

    def step(self, closure: Any = None) -> Any:
        """Take one Adam step, and leave any unusual case to PyTorch's own method."""
        loss = closure() if closure else None
        group, *other_groups = self.param_groups
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        states = [self.state[parameter] for parameter in parameters]
        if other_groups or group["amsgrad"] or not all(states) or hasattr(self, "grad_scale"):
            # Unwrapped, or the step hooks would run twice.
            with torch.no_grad():
                inspect.unwrap(torch.optim.Adam.step)(self)
        elif parameters:
            gradients = [parameter.grad for parameter in parameters]
            torch_private.fused_adam_step(
                parameters, gradients, states, group, getattr(self, "found_inf", None)
            )
        return loss


def step_of(optimizer: Any) -> Callable[[], Any]:
    """Return `optimizer.step`, without PyTorch's wrapper for hooks while there are none."""
    if type(optimizer) is not LeanAdam or torch_private.has_own_step(optimizer):
        return optimizer.step
    bare = inspect.unwrap(LeanAdam.step)
    return lambda: optimizer.step() if torch_private.has_step_hooks(optimizer) else bare(optimizer)


def clip_gradients(parameters: Sequence[Tensor], max_norm: float) -> None:
    """Scale the gradients in place, so that their joint norm is at most `max_norm`.

    As in `torch.nn.utils.clip_grad_norm_`, g *= min(1, max_norm / (|g| + 1e-6)).
    """
    gradients = [gradient for parameter in parameters if (gradient := parameter.grad) is not None]
    if not gradients:
        return
    norm = torch.linalg.vector_norm(torch.stack(list(torch_private.norms(gradients))))
    if not norm.is_cpu:
        torch_private.scale_in_place(gradients, (max_norm / (norm + 1e-6)).clamp(max=1))
    # On the CPU, `item()` has no device to wait for.
    elif (scale := max_norm / (norm.item() + 1e-6)) < 1:
        torch_private.scale_in_place(gradients, torch.scalar_tensor(scale, dtype=norm.dtype))
