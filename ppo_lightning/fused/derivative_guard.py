"""Notices a loss that asks autograd about the networks, which the fused engine runs without it."""

from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from ppo_lightning import torch_private


class DerivativeError(Exception):
    """Aborts a custom loss that takes derivatives through networks that ran outside autograd."""


class DerivativeGuard:
    """Detects a custom loss that takes its own derivatives, as a gradient penalty does.

    The networks run in compiled kernels, outside autograd. This class gives their outputs to the
    loss as tensors that autograd takes to depend on all the `parameters`. Any derivative through
    them, other than by this class's `backward`, aborts the loss and is never taken to be zero.
    """

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self.was_tripped = False
        # The last gives the outputs a gradient even if every parameter is frozen.
        self._sources = *parameters, torch.zeros(0, requires_grad=True)
        self._found: dict[str, Tensor] | None = None

    def outputs(self, arrays: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
        """Wrap the networks' named output arrays as tensors that a loss can differentiate."""
        return dict(zip(arrays, _FromKernels.apply(self, arrays, *self._sources), strict=True))

    def intermediate(self, name: str, array: np.ndarray) -> Tensor:
        """Wrap an inner value of the networks, such as a hidden layer, as a tensor for a loss.

        Taking or hooking a derivative on it aborts the loss, since autograd knows only part of it.
        """
        # It may first be read where gradients are off.
        with torch.enable_grad():
            tensor = self.outputs({name: array})[name].as_subclass(_Intermediate)
        tensor.guard = self
        return tensor

    def backward(self, roots: tuple[Tensor, ...]) -> dict[str, Tensor]:
        """Backpropagate the loss terms `roots`, and return the derivative at each network output.

        The result has only the outputs that the terms depend on, by name.
        """
        found: dict[str, Tensor] = {}
        self._found = found
        try:
            torch_private.backward(roots)
        finally:
            self._found = None
        return found

    def receive(self, derivatives: Mapping[str, Tensor]) -> None:
        """Record the loss's derivatives for the networks' outputs, as autograd delivers them.

        If they arrive outside this class's `backward`, a custom loss is taking derivatives through
        the networks. The kernels cannot supply those, so the loss is redone in PyTorch.
        """
        if self._found is None:
            self.trip()
        self._found |= derivatives

    def trip(self) -> NoReturn:
        """Abort a custom loss that takes its own derivative, and note that it needs autograd."""
        # The loss might catch the error.
        self.was_tripped = True
        raise DerivativeError


class _FromKernels(torch.autograd.Function):
    """Stands in autograd's graph for networks that ran in compiled kernels, outside autograd.

    Its backward pass only hands the derivatives for their outputs to a `DerivativeGuard`.
    """

    @staticmethod
    def forward(
        ctx: Any, guard: DerivativeGuard, arrays: Mapping[str, np.ndarray], *sources: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.guard, ctx.names = guard, list(arrays)
        return tuple(map(torch.from_numpy, arrays.values()))

    @staticmethod
    def backward(ctx: Any, *derivatives: Tensor | None) -> tuple[None, ...]:
        named = zip(ctx.names, derivatives, strict=True)
        ctx.guard.receive({name: one for name, one in named if one is not None})
        return (None,) * len(ctx.needs_input_grad)


class _Intermediate(Tensor):
    """An inner value of the networks that aborts a custom loss which asks for its derivative.

    The networks ran outside autograd, which therefore knows only a part of that derivative.
    """

    guard: DerivativeGuard

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _USES_OF_DERIVATIVES:
            given = torch_private.tree_leaves((args, kwargs))
            next(one for one in given if isinstance(one, cls)).guard.trip()
        # As for a parameter, the result is a plain tensor.
        return nn.Parameter.__torch_function__(func, types, args, kwargs or {})


_USES_OF_DERIVATIVES = (
    *(torch.autograd.grad, torch.autograd.backward, Tensor.backward),
    *(Tensor.register_hook, Tensor.retain_grad),
)
