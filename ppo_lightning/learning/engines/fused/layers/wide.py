"""The `nn.Linear` that follows a CNN, whose thousands of inputs BLAS would repack on every call.

Unlike BLAS, it works on one thread.
"""

import numpy as np

from ppo_lightning.learning.engines.fused.jit import kernel
from ppo_lightning.learning.engines.fused.layers.base import finish, finish_backward
from ppo_lightning.learning.engines.fused.layers.dense import Dense
from ppo_lightning.learning.engines.fused.pointers import add, clear, matrix, vector
from ppo_lightning.learning.engines.fused.products import RUN, Scattered, add_product, transpose

# This many samples' share of a block stays in the cache while each unit reads it.
_SAMPLES_AT_A_TIME = 256


class Wide(Dense):
    """Its inputs are a multiple of `RUN`."""

    def forward(self, x: np.ndarray) -> np.ndarray:
        assert x.shape[1] % RUN == 0
        if len(x) <= RUN // 2:
            return super().forward(x)
        self._x, self._y = x, self._outputs(len(x), len(self._bias.value))
        wide_forward(x, self._weights.value, self._bias.value, self.activation, self._y)
        return self._y

    def backward(self, dy: np.ndarray) -> np.ndarray:
        (weights, d_weights), d_bias = self._weights, self._bias.gradient
        dx = self._derivatives(*self._x.shape)
        wide_backward(self._x, self._y, dy, weights, self.activation, d_weights, d_bias, dx)
        return dx


@kernel
def wide_forward(
    x: np.ndarray, weights: np.ndarray, bias: np.ndarray, activation: int, y: np.ndarray
) -> None:
    """y^T = f(W x^T + b), for `RUN` samples at a time."""
    outputs, inputs = weights.shape
    columns, sums = np.zeros((inputs, RUN), np.float32), np.empty((outputs, RUN), np.float32)
    for start in range(0, len(x), RUN):
        count = min(RUN, len(x) - start)
        transpose(matrix(vector(x, start * inputs, count * inputs), 0, count, inputs), columns)
        clear(vector(sums, 0, sums.size))
        add_product(weights, columns, sums)
        for sample in range(count):
            for unit in range(outputs):
                y[start + sample, unit] = sums[unit, sample] + bias[unit]
    finish(vector(y, 0, y.size), activation)


@kernel
def wide_backward(
    x: np.ndarray,
    y: np.ndarray,
    dy: np.ndarray,
    weights: np.ndarray,
    activation: int,
    d_weights: np.ndarray,
    d_bias: np.ndarray,
    dx: np.ndarray,
) -> None:
    """As `dense_backward`. It skips the units whose dz is 0 throughout, as a ReLU leaves many."""
    (outputs, inputs), dz = weights.shape, vector(dy, 0, dy.size)
    finish_backward(dz, vector(y, 0, y.size), activation)
    clear(d_bias)
    counts = np.zeros(outputs, np.int64)
    for sample in range(len(dy)):
        add(vector(dy, sample * outputs, outputs), d_bias)
        for unit in range(outputs):
            counts[unit] += dy[sample, unit] != 0
    units, across = np.nonzero(counts)[0], np.arange(inputs)
    own = Scattered(vector(weights, 0, weights.size), units * inputs, across)
    d_own = Scattered(vector(d_weights, 0, weights.size), own.rows, across)
    clear(d_own.numbers)
    for start in range(0, len(x), _SAMPLES_AT_A_TIME):
        stop = min(start + _SAMPLES_AT_A_TIME, len(x))
        samples = np.arange(start, stop) * outputs
        add_product(Scattered(dz, units, samples), x[start:stop], d_own)
        clear(vector(dx, start * inputs, len(samples) * inputs))
        add_product(Scattered(dz, samples, units), own, dx[start:stop])
