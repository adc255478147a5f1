"""Gives the kernels access to the gradients and to the state of PyTorch's Adam optimisers."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from ppo_lightning.fused.kernels.adam import AdamArrays
from ppo_lightning.fused.kernels.pointers import zeros


class GradientBuffer:
    """Holds the gradients of all trained parameters in one flat array, which the kernels fill.

    Attributes:
        whole: The gradients, followed by the flags.
        flat: The part of `whole` that holds the gradients.
        reached: A flag for each parameter, which says whether the loss has reached it.
        of: Each parameter's own part of `flat`.
        discarded: Room, after `whole`, for a gradient of `n_discarded` numbers that is not wanted.
    """

    def __init__(self, parameters: Iterable[Tensor], n_discarded: int = 0) -> None:
        trained = [p for p in dict.fromkeys(parameters) if p.requires_grad and p.numel()]
        # Each gradient takes whole cache lines, so that vector loads do not straddle two.
        starts = [0, *itertools.accumulate(-(-p.numel() // 16) * 16 for p in trained)]
        self._copies = [zeros(starts[-1] + len(trained) + n_discarded)]
        self.whole, self.discarded = np.split(self._copies[0], [starts[-1] + len(trained)])
        self.flat, self.reached = np.split(self.whole, starts[-1:])
        self.of = {p: self.flat[at:][: p.numel()] for p, at in zip(trained, starts, strict=False)}

    def addresses(self, count: int) -> np.ndarray:
        """Return the addresses of this buffer and of others with its layout, `count` in all."""
        self._copies += (zeros(len(self._copies[0])) for _ in range(len(self._copies), count))
        return np.array([one.ctypes.data for one in self._copies[:count]], np.int64)

    def add(self, parameter: Tensor, gradient: Tensor) -> None:
        """Add a gradient from autograd to the parameter's part of the buffer."""
        self.view(parameter).add_(gradient)

    def view(self, parameter: Tensor) -> Tensor:
        """Return the parameter's part of the buffer, as a tensor of the parameter's shape."""
        return torch.from_numpy(self.of[parameter]).as_strided(parameter.shape, parameter.stride())


class AdamTable:
    """A table of where the weights and Adam's state lie, so that kernels can update them in place.

    `arrays` has views of all that a step changes: for each parameter, its weights, its two moments
    and its step count.
    """

    def __init__(self, gradients: GradientBuffer) -> None:
        self._gradients = gradients
        self._made_from: list[int] | None = None

    def follow(self, optimizers: Sequence[Optimizer]) -> None:
        """Record the weights' and Adam state's addresses anew, if the optimisers have changed.

        Call it after any code that may have replaced a group, a parameter or a state tensor.
        """
        if _contents(optimizers) == self._made_from:
            return
        gradients, self._groups, self.arrays = self._gradients, list[Any](), list[np.ndarray]()
        flags = {p: gradients.reached[place:] for place, p in enumerate(gradients.of)}
        rows = []
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                held = [p for p in group["params"] if p in flags]
                for p in held:
                    weights, *state = (t.detach().numpy() for t in (p, *_state_of(p, optimizer)))
                    self.arrays += weights, *state
                    arrays = weights, gradients.of[p], *state, flags[p]
                    rows.append([*(a.ctypes.data for a in arrays), p.numel(), len(self._groups)])
                self._groups += [group] * bool(held)
        self._tensors = np.array(rows, np.int64).reshape(-1, 8)
        self._made_from = _contents(optimizers)

    def adam(self) -> AdamArrays:
        """Return the weights' and Adam state's addresses for the compiled Adam step.

        They come with the gradients and the optimisers' current hyperparameters.
        """
        groups = np.array([_settings_of(group) for group in self._groups], float).reshape(-1, 6)
        return AdamArrays(self._gradients.flat, self._tensors, groups)


def _contents(optimizers: Sequence[Optimizer]) -> list[int]:
    """Return a fingerprint of the optimisers, which changes when a group or a tensor is replaced.

    It consists of addresses and group sizes. An `AdamTable` keeps the objects that it reads alive,
    so their addresses are not reused.
    """
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    held = [parameter for group in groups for parameter in group["params"]]
    states = [state for optimizer in optimizers for state in optimizer.state.values()]
    parts = [part for state in states for part in state.values() if isinstance(part, Tensor)]
    sizes = [len(group["params"]) for group in groups]
    return [*map(id, groups), *sizes, *map(Tensor.data_ptr, held + parts)]


def _state_of(parameter: Tensor, optimizer: Optimizer) -> list[Tensor]:
    """Return a parameter's two Adam moments and its step count, and create any that are missing.

    The moments get the same memory layout as the parameter.
    """
    state = optimizer.state[parameter]
    state["step"] = torch.as_tensor(state.get("step", 0), dtype=torch.float32)
    for name in "exp_avg", "exp_avg_sq":
        moment = state.get(name)
        if moment is None or (moment.shape, moment.stride()) != (
            parameter.shape,
            parameter.stride(),
        ):
            state[name] = torch.empty_like(parameter).copy_(torch.as_tensor(state.get(name, 0)))
    return [state["exp_avg"], state["exp_avg_sq"], state["step"]]


def _settings_of(group: dict[str, Any]) -> list[float]:
    """Return a parameter group's hyperparameters as a row of `AdamArrays.groups`."""
    decay, is_decoupled = float(group["weight_decay"]), group.get("decoupled_weight_decay", False)
    rate, epsilon = float(group["lr"]), group["eps"]
    return [
        rate,
        *map(float, group["betas"]),
        epsilon,
        decay * (not is_decoupled),
        decay * is_decoupled,
    ]
