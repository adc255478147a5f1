"""The operations for elementwise addition, subtraction and negation."""

import operator
from typing import Any

import numpy as np
import torch

from ppo_lightning.fused.graph.operation import GraphValue, Operation, require
from ppo_lightning.fused.graph.operations.product import Product
from ppo_lightning.fused.graph.operations.shift import Shift
from ppo_lightning.fused.kernels.jit import AddressedKernel
from ppo_lightning.fused.kernels.pointers import copy
from ppo_lightning.fused.kernels.program import DX, DX2, DY, X2, X, Y, flat


class Sum(Operation):
    """Adds two values of the same shape, elementwise."""

    calls = (operator.add, torch.add, "add")
    c = "for (int i = 0; i < $m; i++) $y[i] = $x[i] + $x2[i];"

    def __init__(self, input: GraphValue, other: GraphValue) -> None:
        require(input.shape == other.shape)
        super().__init__((input, other), input.shape)

    @classmethod
    def read(cls, input: Any, other: Any) -> GraphValue:
        """Return the sum of two values, or of a value and a constant."""
        for x, offset in (input, other), (other, input):
            if isinstance(x, GraphValue) and isinstance(offset, int | float):
                return Shift(x, offset=float(offset)).output
        return cls(input, other).output

    @AddressedKernel
    @staticmethod
    def forward(site: int, n: int) -> None:
        first, second, y = flat(site, X, n), flat(site, X2, n), flat(site, Y, n)
        for i in range(len(y)):
            y[i] = first[i] + second[i]

    @AddressedKernel
    @staticmethod
    def backward(site: int, n: int) -> None:
        """Give each input a copy of dy."""
        copy(flat(site, DY, n), flat(site, DX, n))
        copy(flat(site, DY, n), flat(site, DX2, n))

    @staticmethod
    def numpy(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return first + second


class Difference(Operation):
    """Translates a - b into a + (-b), where either may be a constant."""

    calls = (operator.sub, torch.sub, "sub")

    @classmethod
    def read(cls, input: Any, other: Any) -> GraphValue:
        return Sum.read(input, -other if isinstance(other, int | float) else Negation.read(other))


class Negation(Operation):
    """Translates -x into multiplication by -1."""

    calls = (operator.neg, torch.neg, "neg")

    @classmethod
    def read(cls, input: GraphValue) -> GraphValue:
        return Product.read(input, -1)
