"""Notices a loss that asks autograd about the networks, which the fused engine runs without it."""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from ppo_lightning import torch_private

# A loss gets plain tensors once it has been called this often without running autograd itself.
TRUSTED_AFTER = 256


class DerivativeError(Exception):
    """Aborts a custom loss that takes derivatives through networks that ran outside autograd."""


class DerivativeGuard:
    """Detects a custom loss that takes its own derivatives, as a gradient penalty does.

    The networks run in compiled kernels, outside autograd. This class gives their outputs to the
    loss as tensors that autograd takes to depend on all the `parameters`. Any derivative through
    them, other than by this class's `backward`, aborts the loss and is never taken to be zero.

    That costs a small update a tenth of its time, so a loss that has never run autograd is then
    trusted with plain leaves. Autograd numbers its backward passes, so if such a loss does run one,
    `backward` sees the gap. The loss is then called again, and is not trusted any more.
    """

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self.was_tripped = False
        # The last gives the outputs a gradient even if every parameter is frozen.
        self._sources = *parameters, torch.zeros(0, requires_grad=True)
        self._found: dict[str, Tensor] | None = None
        self._quiet_calls: float = 0
        self._leaves: dict[str, Tensor] = {}
        # Each of our backward passes also reaches this tensor, whose hook notes the pass's number.
        self._clock, self._numbers = torch.zeros((), requires_grad=True), list[int]()
        self._clock.register_hook(functools.partial(_note_number, self._numbers))

    def begin_epoch(self) -> None:
        """Forget the last backward pass, since other code may have run autograd between epochs."""
        self._numbers.clear()

    def outputs(self, arrays: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
        """Wrap the networks' named output arrays as tensors that a loss can differentiate."""
        if self._quiet_calls < TRUSTED_AFTER or not self._numbers:
            self._leaves = {}
            return self._guarded(arrays)
        self._leaves = {name: torch.from_numpy(x).requires_grad_() for name, x in arrays.items()}
        return self._leaves

    def _guarded(self, arrays: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
        return dict(zip(arrays, _FromKernels.apply(self, arrays, *self._sources), strict=True))

    def distrust(self) -> bool:
        """Guard the loss's tensors from now on, and return whether its latest ones were not."""
        self._quiet_calls = -math.inf
        return bool(self._leaves)

    def intermediate(self, name: str, array: np.ndarray) -> Tensor:
        """Wrap an inner value of the networks, such as a hidden layer, as a tensor for a loss.

        Taking or hooking a derivative on it aborts the loss, since autograd knows only part of it.
        """
        # It may first be read where gradients are off.
        with torch.enable_grad():
            tensor = self._guarded({name: array})[name].as_subclass(_Intermediate)
        tensor.guard = self
        return tensor

    def backward(self, roots: tuple[Tensor, ...]) -> dict[str, Tensor] | None:
        """Backpropagate the loss terms `roots`, and return the derivative at each network output.

        The result has only the outputs that the terms depend on, by name. It is None if a trusted
        loss has run autograd itself, since that could not follow the networks.
        """
        found: dict[str, Tensor] = {}
        self._found = found
        try:
            torch_private.backward((*roots, self._clock))
        finally:
            self._found = None
        self._quiet_calls += 1
        has_gap = len(self._numbers) > 1 and self._numbers[-1] != self._numbers[-2] + 1
        if has_gap and self.distrust():
            return None
        return found | {name: d for name, x in self._leaves.items() if (d := x.grad) is not None}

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


def _note_number(numbers: list[int], _: Tensor) -> None:
    numbers.append(torch_private.backward_pass_number())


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
