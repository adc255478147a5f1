"""The operations for elementwise multiplication, and for division by a constant."""

import operator
from typing import Any

import numpy as np
import torch

from ppo_lightning.fused.graph.operation import GraphValue, Operation, require
from ppo_lightning.fused.graph.operations.select import Select
from ppo_lightning.fused.kernels.jit import AddressedKernel, helper
from ppo_lightning.fused.kernels.program import DX, DX2, DY, X2, X, Y, flat


class Product(Operation):
    """Multiplies two values of the same shape, elementwise."""

    calls = (operator.mul, torch.mul, "mul")
    c = "for (int i = 0; i < $m; i++) $y[i] = $x[i] * $x2[i];"

    def __init__(self, input: GraphValue, other: GraphValue) -> None:
        require(input.shape == other.shape)
        super().__init__((input, other), input.shape)

    @classmethod
    def read(cls, input: Any, other: Any) -> GraphValue:
        """Return the product of two values, or of a value and a constant."""
        for x, factor in (input, other), (other, input):
            if isinstance(x, GraphValue) and isinstance(factor, int | float):
                return Select(x, np.arange(x.size).reshape(x.shape), float(factor)).output
        return cls(input, other).output

    @AddressedKernel
    @staticmethod
    def forward(site: int, n: int) -> None:
        _multiply(flat(site, X, n), flat(site, X2, n), flat(site, Y, n))

    @AddressedKernel
    @staticmethod
    def backward(site: int, n: int) -> None:
        """Give each input dy times the other input."""
        _multiply(flat(site, DY, n), flat(site, X2, n), flat(site, DX, n))
        _multiply(flat(site, DY, n), flat(site, X, n), flat(site, DX2, n))

    @staticmethod
    def numpy(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return first * second


class Quotient(Operation):
    """Translates division by a constant into multiplication by its reciprocal."""

    calls = (operator.truediv, torch.div, "div")

    @classmethod
    def read(cls, input: GraphValue, other: float) -> GraphValue:
        require(isinstance(other, int | float) and other)
        return Product.read(input, 1 / other)


@helper
def _multiply(first: np.ndarray, second: np.ndarray, result: np.ndarray) -> None:
    """Write the elementwise product of two vectors into `result`."""
    for i in range(len(result)):
        result[i] = first[i] * second[i]
