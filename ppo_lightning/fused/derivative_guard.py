"""Notices a loss that asks autograd about the networks, which the fused engine runs without it."""

from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from ppo_lightning import torch_private


class DerivativeError(Exception):
    """Ends the call of a loss that has tripped a `DerivativeGuard`."""


class DerivativeGuard:
    """Gives the kernels' outputs to a loss as tensors, and lets only `backward` pass through them.

    Autograd takes each tensor to depend on all the `parameters`, so any other derivative that would
    go through the networks trips the guard, and is never taken to be zero.
    """

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self.was_tripped = False
        # The last gives the outputs a gradient even if every parameter is frozen.
        self._sources = *parameters, torch.zeros(0, requires_grad=True)
        self._found: dict[str, Tensor] | None = None

    def outputs(self, arrays: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
        """Return the named arrays as tensors that have gradients."""
        return dict(zip(arrays, _FromKernels.apply(self, arrays, *self._sources), strict=True))

    def intermediate(self, name: str, array: np.ndarray) -> Tensor:
        """Return a hidden value as a tensor on which the loss can take or hook no derivative."""
        # It may first be read where gradients are off.
        with torch.enable_grad():
            tensor = self.outputs({name: array})[name].as_subclass(_Intermediate)
        tensor.guard = self
        return tensor

    def backward(self, roots: tuple[Tensor, ...]) -> dict[str, Tensor]:
        """Run the backward pass, and return the derivative at each output that it reaches."""
        found: dict[str, Tensor] = {}
        self._found = found
        try:
            torch_private.backward(roots)
        finally:
            self._found = None
        return found

    def receive(self, derivatives: Mapping[str, Tensor]) -> None:
        """Record derivatives at the outputs, or trip if `backward` has not asked for them."""
        if self._found is None:
            self.trip()
        self._found |= derivatives

    def trip(self) -> NoReturn:
        """Note that the loss has taken a derivative of its own, and abort its call."""
        # The loss might catch the error.
        self.was_tripped = True
        raise DerivativeError


class _FromKernels(torch.autograd.Function):
    """Stands for the networks in autograd's graph, and hands its derivatives to the guard."""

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
    """A tensor whose derivative cannot be asked for, since autograd knows only a part of it."""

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
