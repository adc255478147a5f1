"""The operation for `torch.cat`."""

from collections.abc import Sequence

import numpy as np
import torch

from ppo_lightning.fused.graph.operation import GraphValue, Operation, require
from ppo_lightning.fused.kernels.jit import AddressedKernel
from ppo_lightning.fused.kernels.pointers import copy
from ppo_lightning.fused.kernels.program import DX, DX2, DY, X2, X, Y, flat


class Concatenation(Operation):
    """Joins two values along the first dimension of a sample, as `torch.cat(..., 1)` does."""

    calls = (torch.cat, torch.concat, torch.concatenate)
    c = "for (int i = 0; i < $m; i++) $y[i] = i < $n ? $x[i] : $x2[i - $n];"

    def __init__(self, first: GraphValue, second: GraphValue) -> None:
        require(first.shape and second.shape and first.shape[1:] == second.shape[1:])
        super().__init__((first, second), (first.shape[0] + second.shape[0], *first.shape[1:]))

    @classmethod
    def read(cls, tensors: Sequence[GraphValue], dim: int = 0) -> GraphValue:
        """Return any number of values joined along a sample's first dimension, pair by pair."""
        joined, *others = tensors
        require(isinstance(joined, GraphValue) and dim in (1, -len(joined.shape)) and dim)
        for other in others:
            joined = cls(joined, other).output
        return joined

    @AddressedKernel
    @staticmethod
    def forward(site: int, n: int) -> None:
        first, y = flat(site, X, n), flat(site, Y, n)
        copy(first, y[: len(first)])
        copy(flat(site, X2, n), y[len(first) :])

    @AddressedKernel
    @staticmethod
    def backward(site: int, n: int) -> None:
        """Give each input its part of dy."""
        dy = flat(site, DY, n)
        copy(dy, flat(site, DX, n))
        copy(dy[len(flat(site, X, n)) :], flat(site, DX2, n))

    @staticmethod
    def numpy(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.concatenate([first, second], 1)
