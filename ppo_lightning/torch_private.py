"""Every use of PyTorch's private names."""

import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ppo_lightning.errors import unknown_version

__all__ = ["tree_leaves", "tree_map", "tree_map_only"]
_OF_TORCH = (
    *("_foreach_norm", "_foreach_mul_", "autograd.Variable._execution_engine"),
    *(f"nn.modules.module._global_{kind}_hooks" for kind in ("forward", "backward")),
    *(f"nn.modules.module._global_{kind}_pre_hooks" for kind in ("forward", "backward")),
)
# `torch.optim` hides the name of this module.
_OPTIMIZERS: Any = sys.modules[Optimizer.__module__]


def require_known_names() -> None:
    try:
        attrgetter(*_OF_TORCH)(torch)
        attrgetter("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks")(_OPTIMIZERS)
        kind_of_hooks([module := nn.Module()])
        has_own_forward(module)
        saved_buffers(module)
        has_gradient_hooks(torch.zeros(0))
    except AttributeError as error:
        raise unknown_version("PyTorch", torch.__version__, "2.7 to 2.13", error.name) from error


class FollowsDevice(nn.Module):
    """For tensors that go wherever the module goes, but whose precision must never change."""

    def move_to(self, device: torch.device) -> None:
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.move_to(fn(torch.zeros(0, device=self.device)).device)
        return self


def kind_of_hooks(modules: Iterable[nn.Module]) -> str | None:
    """The first kind of hook that would run for any of `modules`."""
    shared = nn.modules.module
    forward = shared._global_forward_hooks or shared._global_forward_pre_hooks
    backward = shared._global_backward_hooks or shared._global_backward_pre_hooks
    for module in modules:
        if forward or module._forward_hooks or module._forward_pre_hooks:
            return "forward hooks"
        if backward or module._backward_hooks or module._backward_pre_hooks:
            return "backward hooks"
    return None


def has_own_forward(module: nn.Module) -> bool:
    return "forward" in vars(module) or module._compiled_call_impl is not None


def saved_buffers(module: nn.Module) -> list[Tensor]:
    """Its own that are in its `state_dict`."""
    unsaved = module._non_persistent_buffers_set
    return [buffer for name, buffer in module.named_buffers(recurse=False) if name not in unsaved]


def has_gradient_hooks(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def has_step_hooks(optimizer: Optimizer) -> bool:
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _OPTIMIZERS._global_optimizer_pre_hooks
        or _OPTIMIZERS._global_optimizer_post_hooks
    )


def has_own_step(optimizer: Optimizer) -> bool:
    """Whether `step` was replaced, and by more than a scheduler's note that it has run."""
    step = vars(optimizer).get("step")
    is_note = hasattr(step, "_wrapped_by_lr_sched") and not hasattr(
        getattr(step, "__wrapped__", None), "_wrapped_by_lr_sched"
    )
    return step is not None and not is_note


def mark_as_stepped(optimizer: Any) -> None:
    """A scheduler warns if it has not seen `optimizer.step`, which the engines may go round."""
    optimizer._opt_called = True


def backward(ends: Sequence[Tensor], derivatives: Sequence[Tensor] = ()) -> None:
    """`torch.autograd.backward`, without its checks, which take as long as a small loss does."""
    seeds = derivatives or [_ones(end.shape, end.dtype, end.device) for end in ends]
    torch.autograd.Variable._execution_engine.run_backward(
        tuple(ends), tuple(seeds), False, False, (), allow_unreachable=True, accumulate_grad=True
    )


@functools.cache
def _ones(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.ones(shape, dtype=dtype, device=device)


def norms(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    return torch._foreach_norm(list(tensors))


def scale_in_place(tensors: Sequence[Tensor], factor: Tensor) -> None:
    torch._foreach_mul_(list(tensors), factor)
