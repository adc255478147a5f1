"""The sum or the difference of two values of one shape, or of one and a constant."""

import operator
from typing import Any

import numpy as np
import torch

from ppo_lightning.graph.operation import Operation, Value, require
from ppo_lightning.graph.operations.product import Product
from ppo_lightning.graph.operations.shift import Shift
from ppo_lightning.kernels.jit import Routine
from ppo_lightning.kernels.pointers import copy
from ppo_lightning.kernels.program import DX, DX2, DY, X2, X, Y, flat


class Sum(Operation):
    calls = (operator.add, torch.add, "add")
    c = "for (int i = 0; i < $m; i++) $y[i] = $x[i] + $x2[i];"

    def __init__(self, input: Value, other: Value) -> None:
        require(input.shape == other.shape)
        super().__init__((input, other), input.shape)

    @classmethod
    def read(cls, input: Any, other: Any) -> Value:
        for x, offset in (input, other), (other, input):
            if isinstance(x, Value) and isinstance(offset, int | float):
                return Shift(x, offset=float(offset)).output
        return cls(input, other).output

    @Routine
    @staticmethod
    def forward(site: int, n: int) -> None:
        first, second, y = flat(site, X, n), flat(site, X2, n), flat(site, Y, n)
        for i in range(len(y)):
            y[i] = first[i] + second[i]

    @Routine
    @staticmethod
    def backward(site: int, n: int) -> None:
        """Each gets dy."""
        copy(flat(site, DY, n), flat(site, DX, n))
        copy(flat(site, DY, n), flat(site, DX2, n))

    @staticmethod
    def numpy(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return first + second


class Difference(Operation):
    calls = (operator.sub, torch.sub, "sub")

    @classmethod
    def read(cls, input: Any, other: Any) -> Value:
        return Sum.read(input, -other if isinstance(other, int | float) else Negation.read(other))


class Negation(Operation):
    calls = (operator.neg, torch.neg, "neg")

    @classmethod
    def read(cls, input: Value) -> Value:
        return Product.read(input, -1)
