"""The sum of two values of one shape."""

import operator
from typing import Any

import numpy as np
import torch

from ppo_lightning.graph.operation import Operation, Value, require
from ppo_lightning.kernels.jit import Routine
from ppo_lightning.kernels.pointers import copy
from ppo_lightning.kernels.program import (
    DX,
    DX2,
    DY,
    X2,
    X,
    Y,
    flat,
)


class Sum(Operation):
    calls = (operator.add, torch.add, "add")
    c = "for (int i = 0; i < $m; i++) $y[i] = $x[i] + $x2[i];"

    def __init__(self, input: Value, other: Value) -> None:
        require(input.shape == other.shape)
        super().__init__((input, other), input.shape)

    @classmethod
    def read(cls, input: Any, other: Value) -> Value:
        # Python's `sum` starts from 0.
        return other if type(input) is int and not input else cls(input, other).output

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
