"""Wraps every private PyTorch name that the library uses, so that an upgrade affects one file."""

import functools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ppo_lightning.errors import unknown_version

__all__ = ["tree_leaves", "tree_map", "tree_map_only"]
_PRIVATE_NAMES = (
    *(
        "_foreach_norm",
        "_foreach_mul_",
        "_foreach_add_",
        "_fused_adam_",
        "_C._current_graph_task_id",
        "_C._is_any_autocast_enabled",
        "autograd.Variable._execution_engine",
    ),
    *(f"nn.modules.module._global_{kind}_hooks" for kind in ("forward", "backward")),
    *(f"nn.modules.module._global_{kind}_pre_hooks" for kind in ("forward", "backward")),
)
# `torch.optim` hides the name of this module.
_OPTIMIZERS: Any = sys.modules[Optimizer.__module__]


def require_known_names() -> None:
    """Check that the installed PyTorch has the private names that we use, and raise if not."""
    try:
        attrgetter(*_PRIVATE_NAMES)(torch)
        attrgetter("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks")(_OPTIMIZERS)
        kind_of_hooks([module := nn.Module()])
        has_own_forward(module)
        saved_buffers(module)
        has_gradient_hooks(torch.zeros(0))
    except AttributeError as error:
        raise unknown_version("PyTorch", torch.__version__, "2.7 to 2.13", error.name) from error


class FollowsDevice(nn.Module):
    """A base for modules whose tensors follow `.to(device)`, but never change their dtype."""

    def move_to(self, device: torch.device) -> None:
        """Move the module's tensors to `device`."""
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.move_to(fn(torch.zeros(0, device=self.device)).device)
        return self


def kind_of_hooks(modules: Iterable[nn.Module]) -> str | None:
    """Return "forward hooks" or "backward hooks" if any would run for `modules`, or else None."""
    shared = nn.modules.module
    forward = shared._global_forward_hooks or shared._global_forward_pre_hooks
    backward = shared._global_backward_hooks or shared._global_backward_pre_hooks
    for module in modules:
        if forward or module._forward_hooks or module._forward_pre_hooks:
            return "forward hooks"
        if backward or module._backward_hooks or module._backward_pre_hooks:
            return "backward hooks"
    return None


def global_module_hooks() -> list[dict[int, Any]]:
    """Return the dicts that hold the hooks which run around every module's `forward`."""
    return [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]


def is_autocasting() -> bool:
    """Return whether `torch.autocast` is on for any device. The public check takes longer."""
    return torch._C._is_any_autocast_enabled()


def has_own_forward(module: nn.Module) -> bool:
    """Return whether `forward` was replaced on this instance, or the module compiled in place."""
    return "forward" in vars(module) or module._compiled_call_impl is not None


def saved_buffers(module: nn.Module) -> list[Tensor]:
    """Return the buffers that `module` saves in its `state_dict`, without its children's."""
    unsaved = module._non_persistent_buffers_set
    return [buffer for name, buffer in module.named_buffers(recurse=False) if name not in unsaved]


def has_gradient_hooks(parameter: Tensor) -> bool:
    """Return whether a hook runs when the parameter's gradient is computed or accumulated."""
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def has_step_hooks(optimizer: Optimizer) -> bool:
    """Return whether a hook, its own or a global one, runs around the optimiser's `step`."""
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _OPTIMIZERS._global_optimizer_pre_hooks
        or _OPTIMIZERS._global_optimizer_post_hooks
    )


def has_own_step(optimizer: Optimizer) -> bool:
    """Return whether the optimiser's `step` was replaced on the instance.

    The wrapper with which a learning-rate scheduler records that `step` has run does not count.
    """
    step = vars(optimizer).get("step")
    is_scheduler_wrapper = hasattr(step, "_wrapped_by_lr_sched") and not hasattr(
        getattr(step, "__wrapped__", None), "_wrapped_by_lr_sched"
    )
    return step is not None and not is_scheduler_wrapper


def mark_as_stepped(optimizer: Any) -> None:
    """Record that the optimiser has stepped, so that its learning-rate scheduler does not warn.

    An engine may update the weights without calling `optimizer.step`.
    """
    optimizer._opt_called = True


def backward(ends: Sequence[Tensor], derivatives: Sequence[Tensor] = ()) -> None:
    """Backpropagate from the tensors `ends`, as `torch.autograd.backward` does.

    This skips PyTorch's checks of the arguments, which take as long as a small loss does.
    """
    seeds = derivatives or [_ones(end.shape, end.dtype, end.device) for end in ends]
    torch.autograd.Variable._execution_engine.run_backward(
        tuple(ends), tuple(seeds), False, False, (), allow_unreachable=True, accumulate_grad=True
    )


@functools.cache
def _ones(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.ones(shape, dtype=dtype, device=device)


def backward_pass_number() -> int:
    """Return the number of the backward pass in progress. Autograd numbers all passes in a row."""
    return torch._C._current_graph_task_id()


def norms(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return the L2 norm of each tensor, in one call."""
    return torch._foreach_norm(list(tensors))


def scale_in_place(tensors: Sequence[Tensor], factor: Tensor) -> None:
    """Multiply each tensor by `factor` in place, in one call."""
    torch._foreach_mul_(list(tensors), factor)


def fused_adam_step(
    parameters: list[Tensor],
    gradients: list[Tensor],
    states: Sequence[Mapping[str, Tensor]],
    group: Mapping[str, Any],
    is_skipped: Tensor | None,
) -> None:
    """Take one step of PyTorch's fused Adam, on parameters that share a device and a dtype.

    If `is_skipped` holds 1, nothing changes. That flag is never read on the host.
    """
    steps = [state["step"] for state in states]
    increment = torch.ones_like(steps[0]) if is_skipped is None else 1 - is_skipped
    torch._foreach_add_(steps, [increment] * len(steps))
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
            found_inf=is_skipped,
        )
