"""Adam and gradient clipping with less Python around them.

On a small network, PyTorch's general versions spend several times as long on sorting tensors by
device and dtype as on the arithmetic. A policy's parameters share both.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks


class LeanAdam(torch.optim.Adam):
    """`Adam(fused=True)`, with the same state. Whatever is unusual is left to that."""

    def step(self, closure: Any = None) -> Any:
        loss = closure() if closure else None
        group, *other_groups = self.param_groups
        parameters = group["params"]
        gradients = [parameter.grad for parameter in parameters]
        if (
            other_groups
            or group["amsgrad"]
            or len(self.state) < len(parameters)
            or not parameters
            or any(gradient is None for gradient in gradients)
            or hasattr(self, "grad_scale")
        ):
            # Unwrapped, or the step hooks would run twice.
            with torch.no_grad():
                inspect.unwrap(torch.optim.Adam.step)(self)
            return loss
        states = [self.state[parameter] for parameter in parameters]
        steps = [state["step"] for state in states]
        torch._foreach_add_(steps, [torch.ones_like(steps[0])] * len(steps))
        with torch.no_grad():
            torch._fused_adam_(
                parameters,
                gradients,
                [state["exp_avg"] for state in states],
                [state["exp_avg_sq"] for state in states],
                [],
                steps,
                lr=group["lr"],
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                amsgrad=False,
                maximize=group["maximize"],
            )
        return loss


def step_of(optimizer: Any) -> Callable[[], Any]:
    """`optimizer.step`, without PyTorch's wrapper for hooks while there are none."""
    if type(optimizer) is not LeanAdam or "step" in vars(optimizer):
        return optimizer.step
    bare = inspect.unwrap(LeanAdam.step)
    hooks = [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
    hooks += [_global_optimizer_pre_hooks, _global_optimizer_post_hooks]
    return lambda: optimizer.step() if any(hooks) else bare(optimizer)


def clip_gradients(parameters: Sequence[Tensor], max_norm: float) -> None:
    """As `torch.nn.utils.clip_grad_norm_`: g *= min(1, max_norm / (|g| + 1e-6))."""
    gradients = [gradient for parameter in parameters if (gradient := parameter.grad) is not None]
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
    if not norm.is_cpu:
        torch._foreach_mul_(gradients, (max_norm / (norm + 1e-6)).clamp(max=1))
    # On the CPU, reading a number waits for nothing.
    elif (scale := max_norm / (norm.item() + 1e-6)) < 1:
        torch._foreach_mul_(gradients, torch.scalar_tensor(scale, dtype=norm.dtype))
