"""`nn.Linear`."""

import numpy as np

from ppo_lightning.learning.engines.fused.jit import kernel
from ppo_lightning.learning.engines.fused.layers.base import (
    Layer,
    Scratch,
    Weight,
    finish,
    finish_backward,
)
from ppo_lightning.learning.engines.fused.pointers import add, clear, vector
from ppo_lightning.learning.engines.fused.products import multiply, multiply_by_dots

# The few samples of a step of acting do not repay BLAS's repacking of many weights.
_FEW_SAMPLES, _MANY_INPUTS = 32, 256


class Dense(Layer):
    def __init__(self, weights: Weight, bias: Weight) -> None:
        self._weights, self._bias = weights, bias
        self._outputs, self._derivatives = Scratch(), Scratch()

    def forward(self, x: np.ndarray) -> np.ndarray:
        self._x, self._y = x, self._outputs(len(x), len(self._bias.value))
        dense_forward(x, self._weights.value, self._bias.value, self.activation, self._y)
        return self._y

    def backward(self, dy: np.ndarray) -> np.ndarray:
        x, (weights, d_weights), d_bias = self._x, self._weights, self._bias.gradient
        dx = self._derivatives(0 if self.is_first else len(x), x.shape[1])
        dense_backward(x, self._y, dy, weights, self.activation, d_weights, d_bias, dx)
        return dx


@kernel
def dense_forward(
    x: np.ndarray, weights: np.ndarray, bias: np.ndarray, activation: int, y: np.ndarray
) -> None:
    """y = f(x W^T + b)."""
    if len(x) <= _FEW_SAMPLES and x.shape[1] >= _MANY_INPUTS:
        multiply_by_dots(x, weights, y)
    else:
        np.dot(x, weights.T, y)
    for row in range(len(y)):
        add(bias, vector(y, row * len(bias), len(bias)))
    finish(vector(y, 0, y.size), activation)


@kernel
def dense_backward(
    x: np.ndarray,
    y: np.ndarray,
    dy: np.ndarray,
    weights: np.ndarray,
    activation: int,
    d_weights: np.ndarray,
    d_bias: np.ndarray,
    dx: np.ndarray,
) -> None:
    """With dz = dy f': dW = dz^T x, db = the sum of dz's rows, and dx = dz W if `dx` has rows."""
    finish_backward(vector(dy, 0, dy.size), vector(y, 0, y.size), activation)
    multiply(dy.T, x, d_bias[:0], d_weights)
    clear(d_bias)
    for row in range(len(dy)):
        add(vector(dy, row * len(d_bias), len(d_bias)), d_bias)
    if len(dx):
        multiply(dy, weights, d_bias[:0], dx)
