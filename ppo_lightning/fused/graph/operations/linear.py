"""The operation for `nn.Linear`."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import functional

from ppo_lightning.fused.graph.operation import GraphValue, Operation, as_array, in_order, require
from ppo_lightning.fused.graph.operations.concatenation import Concatenation
from ppo_lightning.fused.graph.operations.one_hot import OneHot
from ppo_lightning.fused.kernels.jit import AddressedKernel, array_helper
from ppo_lightning.fused.kernels.pointers import add, copy, matrix
from ppo_lightning.fused.kernels.products import (
    add_by_panels,
    add_row_sums,
    multiply,
    multiply_transposed,
    suits_panels,
)
from ppo_lightning.fused.kernels.program import (
    BIAS,
    D_BIAS,
    D_WEIGHT,
    DX,
    DY,
    SCRATCH,
    WEIGHT,
    X2,
    X,
    Y,
    numbers,
    table,
    values,
)


class Linear(Operation):
    """Computes y = W x + b.

    If x ends in one-hot vectors, the kernels never build them, but add a column of W for each
    index.
    """

    calls = (functional.linear,)
    c = """
for (int j = 0; j < $m; j++) {
    float sum = 0;
    for (int i = 0; i < $n; i++) sum += $weight[(long)j * $n + i] * $x[i];
    $y[j] = sum + $bias[j];
}"""

    def __init__(self, input: GraphValue, weight: Tensor, bias: Tensor | None = None) -> None:
        require(weight.shape[1:] == input.shape and weight.is_contiguous())
        require(bias is None or bias.shape == weight.shape[:1])
        super().__init__((input,), (len(weight),), weight, bias)
        parts = input.source.inputs if isinstance(input.source, Concatenation) else (None, input)
        self._dense: GraphValue | None = input
        self._hot: OneHot | None = None
        last = parts[1] and parts[1].source
        if isinstance(last, OneHot) and not any(one.parameters for one in in_order([input])):
            self._dense, self._hot = parts[0], last

    def kernel_inputs(self) -> tuple[GraphValue | None, ...]:
        """Return the dense part of the input, and the indices of any one-hot vectors after it."""
        return self._dense, self._hot.inputs[0] if self._hot else None

    def table(self) -> Iterable[int]:
        """Return the offsets of any one-hot vectors that end the input, to look up weights."""
        return self._hot.table() if self._hot else ()

    def scratch(self, capacity: int) -> int:
        """Return the floats of working memory: the weights twice, and the larger of x and y."""
        inputs = self._dense.size if self._dense else 0
        return 2 * inputs * self.size + max(inputs, self.size) * capacity

    def arguments(self) -> dict[str, Any]:
        return {"weight": as_array(self.weight), "bias": as_array(self.bias, 0, self.size)}

    @AddressedKernel
    @staticmethod
    def forward(site: int, n: int) -> None:
        """Compute y = W x + b, with a column of W looked up for each one-hot index."""
        x, y, indices, starts = (
            values(site, X, n),
            values(site, Y, n),
            values(site, X2, n),
            table(site),
        )
        whole = dense = _rows(numbers(site, WEIGHT), len(y))
        if len(indices):
            dense = matrix(numbers(site, SCRATCH), 0, len(y), len(x))
            for out in range(len(y)):
                copy(whole[out], dense[out])
        multiply(dense, x, numbers(site, BIAS), y)
        for row in range(len(indices)):
            for sample in range(n):
                hot = len(x) + starts[row] + int(indices[row, sample])
                for out in range(len(y)):
                    y[out, sample] += whole[out, hot]

    @AddressedKernel
    @staticmethod
    def backward(site: int, n: int) -> None:
        """Compute dx = W^T dy, add dy x^T to dW, and add dy, summed over the samples, to db."""
        x, dy, dx = values(site, X, n), values(site, DY, n), values(site, DX, n)
        spare, gradient, d_bias = (
            numbers(site, SCRATCH),
            numbers(site, D_WEIGHT),
            numbers(site, D_BIAS),
        )
        add_row_sums(dy, d_bias)
        if len(dx):
            multiply(_rows(numbers(site, WEIGHT), len(dy)).T, dy, spare[:0], dx)
        if not len(gradient):
            return
        indices, starts, d_weights = values(site, X2, n), table(site), _rows(gradient, len(dy))
        if suits_panels(x) and not len(indices):
            add_by_panels(dy, x, gradient, spare)
            return
        product = matrix(spare, 0, len(dy), len(x))
        multiply_transposed(dy, x, product, spare[product.size :])
        if not len(indices):
            add(spare, gradient)
            return
        for out in range(len(dy)):
            add(product[out], d_weights[out, : len(x)])
        for row in range(len(indices)):
            for sample in range(n):
                hot = len(x) + starts[row] + int(indices[row, sample])
                for out in range(len(dy)):
                    d_weights[out, hot] += dy[out, sample]

    @staticmethod
    def numpy(x: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
        # With the samples along the last axis in memory, NumPy's loops are long, and so quicker.
        y = weight.dot(x.T).T
        y += bias[None]
        return y


@array_helper
def _rows(weights: np.ndarray, outputs: int) -> np.ndarray:
    """Return a view of flat weights as a matrix with a row for each output."""
    return matrix(weights, 0, outputs, len(weights) // outputs)
