"""`nn.GroupNorm` of one group, on [samples, height, width, channels]."""

import numpy as np

from ppo_lightning.learning.engines.fused.activations import ZERO
from ppo_lightning.learning.engines.fused.jit import kernel
from ppo_lightning.learning.engines.fused.layers.base import (
    Layer,
    Scratch,
    Weight,
    finish,
    finish_backward,
)
from ppo_lightning.learning.engines.fused.pointers import repeated, vector


class Normalization(Layer):
    def __init__(self, gain: Weight, bias: Weight, epsilon: float) -> None:
        self._gain, self._bias, self._epsilon = gain, bias, epsilon
        self._outputs, self._precisions = Scratch(), Scratch()

    def forward(self, x: np.ndarray) -> np.ndarray:
        """It overwrites `x`, which the layer before must not need again."""
        self._z = z = x.reshape(len(x), -1)
        self._y, self._precision = self._outputs(*z.shape), self._precisions(len(z))
        gain, bias = self._gain.value, self._bias.value
        normalize_forward(z, gain, bias, self._epsilon, self.activation, self._precision, self._y)
        return self._y.reshape(x.shape)

    def backward(self, dy: np.ndarray) -> np.ndarray:
        z, sums = self._z, np.zeros((2, self._z.shape[1]), np.float32)
        gain = self._gain.value
        normalize_backward(
            z, self._y, dy.reshape(z.shape), gain, self._precision, self.activation, *sums
        )
        self._gain.gradient[:], self._bias.gradient[:] = sums.reshape(2, -1, dy.shape[-1]).sum(1)
        return dy


@kernel
def normalize_forward(
    x: np.ndarray,
    gain: np.ndarray,
    bias: np.ndarray,
    epsilon: float,
    activation: int,
    precision: np.ndarray,
    y: np.ndarray,
) -> None:
    """y = f(z gain + bias), where z = (x - mean) / std over a sample. `x` becomes z."""
    size = x.shape[1]
    gain, bias = repeated(gain, size), repeated(bias, size)
    for row in range(len(x)):
        z, out = vector(x, row * size, size), vector(y, row * size, size)
        mean, variance = ZERO, ZERO
        for i in range(size):
            mean += z[i]
        mean /= np.float32(size)
        for i in range(size):
            variance += (z[i] - mean) * (z[i] - mean)
        precision[row] = scale = np.float32(1 / np.sqrt(variance / size + epsilon))
        for i in range(size):
            z[i] = (z[i] - mean) * scale
            out[i] = z[i] * gain[i] + bias[i]
        finish(out, activation)


@kernel
def normalize_backward(
    normalized: np.ndarray,
    y: np.ndarray,
    dy: np.ndarray,
    gain: np.ndarray,
    precision: np.ndarray,
    activation: int,
    d_gain: np.ndarray,
    d_bias: np.ndarray,
) -> None:
    """With dz = dy f' gain: dx = (dz - mean(dz) - z mean(dz z)) / std. `dy` becomes dx."""
    size = y.shape[1]
    gain = repeated(gain, size)
    for row in range(len(y)):
        z, d = vector(normalized, row * size, size), vector(dy, row * size, size)
        finish_backward(d, vector(y, row * size, size), activation)
        for i in range(size):
            d_gain[i] += d[i] * z[i]
            d_bias[i] += d[i]
        mean, slope, scale = ZERO, ZERO, precision[row]
        for i in range(size):
            mean += d[i] * gain[i]
            slope += d[i] * gain[i] * z[i]
        mean, slope = mean / np.float32(size), slope / np.float32(size)
        for i in range(size):
            d[i] = (d[i] * gain[i] - mean - z[i] * slope) * scale
