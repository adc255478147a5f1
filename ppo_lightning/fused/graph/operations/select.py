"""The operation for indexing and slicing within a sample, and for scaling by a constant."""

import operator
from collections.abc import Iterable
from types import EllipsisType
from typing import Any

import numpy as np

from ppo_lightning.fused.graph.operation import GraphValue, Operation, require
from ppo_lightning.fused.kernels.jit import AddressedKernel
from ppo_lightning.fused.kernels.pointers import clear
from ppo_lightning.fused.kernels.program import (
    CONSTANTS,
    DX,
    DY,
    X,
    Y,
    flat,
    numbers,
    table,
    values,
)


class Select(Operation):
    """Picks some of each sample's numbers, in any order, and multiplies them by a constant.

    `places` are indices into a flattened sample, and the output has their shape.
    """

    calls = (operator.getitem,)
    c = "for (int i = 0; i < $m; i++) $y[i] = $x[$places[i]] * $scale;"

    def __init__(self, x: GraphValue, places: np.ndarray, scale: float = 1.0) -> None:
        super().__init__((x,), places.shape, scale=scale)
        self._places = places.ravel()

    @classmethod
    def of(cls, x: GraphValue, places: Any, scale: float = 1.0) -> GraphValue:
        """Return the numbers of `x` at `places`, times `scale`, with as few operations as possible.

        A selection from a selection becomes one operation, and one that would only copy is a view.
        """
        places = np.asarray(places, np.int64)
        if type(x.source) is cls:
            earlier = x.source.arguments()
            return cls.of(x.source.inputs[0], earlier["places"][places], earlier["scale"] * scale)
        if scale == 1 and np.array_equal(places.ravel(), np.arange(x.size)):
            return GraphValue(x.source, places.shape)
        return cls(x, places, scale).output

    @classmethod
    def read(cls, x: GraphValue, index: Any) -> GraphValue:
        """Return `x[index]`, for an index that keeps every sample, such as [:, :3] or [..., 0]."""
        require(
            type(index) is tuple and all(isinstance(i, int | slice | EllipsisType) for i in index)
        )
        require(index[0] == slice(None) or (index[0] is ... and len(index) <= len(x.shape) + 1))
        return cls.of(x, np.arange(x.size).reshape(1, *x.shape)[index][0])

    def table(self) -> Iterable[int]:
        return self._places

    def arguments(self) -> dict[str, Any]:
        return {"places": self._places, **self.constants}

    @AddressedKernel
    @staticmethod
    def forward(site: int, n: int) -> None:
        x, y, places = values(site, X, n), values(site, Y, n), table(site)
        scale = numbers(site, CONSTANTS)[0]
        for row in range(len(y)):
            source, target = x[places[row]], y[row]
            for i in range(n):
                target[i] = source[i] * scale

    @AddressedKernel
    @staticmethod
    def backward(site: int, n: int) -> None:
        """Add each number of dy, times the constant, to the place in dx that it was picked from."""
        dx, dy, places = values(site, DX, n), values(site, DY, n), table(site)
        scale = numbers(site, CONSTANTS)[0]
        clear(flat(site, DX, n))
        for row in range(len(dy)):
            source, target = dy[row], dx[places[row]]
            for i in range(n):
                target[i] += source[i] * scale

    @staticmethod
    def numpy(x: np.ndarray, places: np.ndarray, scale: float) -> np.ndarray:
        return x[:, places] * scale
