"""`nn.Conv2d`, on [samples, height, width, channels].

A sample's patches are rows of a matrix, and the weights are [outputs, height, width, channels], so
a convolution is one product that stays in the nearest caches.
"""

import numpy as np

from ppo_lightning.learning.engines.fused.jit import array_helper, helper, kernel
from ppo_lightning.learning.engines.fused.layers.base import (
    Layer,
    Scratch,
    Weight,
    finish,
    finish_backward,
)
from ppo_lightning.learning.engines.fused.pointers import add, clear, copy, matrix, vector


class Convolution(Layer):
    """If it `flattens`, its output is that of `nn.Flatten`, in which the channel comes first."""

    flattens = False

    def __init__(self, weights: Weight, bias: Weight, stride: int, padding: int) -> None:
        self._weights, self._bias, self._stride, self._padding = weights, bias, stride, padding
        self._outputs, self._derivatives = Scratch(), Scratch()

    def _geometry(self, x: np.ndarray) -> tuple[int, int, int, int]:
        _, side, _, _ = self._weights.value.shape
        height, width = ((n + 2 * self._padding - side) // self._stride + 1 for n in x.shape[1:3])
        return len(x), height, width, len(self._bias.value)

    def forward(self, x: np.ndarray) -> np.ndarray:
        self._x, self._y = x, self._outputs(*self._geometry(x))
        weights, bias = self._weights.value, self._bias.value
        manner = self._stride, self._padding, self.activation, self.flattens
        convolve(x, weights, bias, *manner, self._y)
        return self._y.reshape(len(x), -1) if self.flattens else self._y

    def backward(self, dy: np.ndarray) -> np.ndarray:
        x, (weights, d_weights), d_bias = self._x, self._weights, self._bias.gradient
        dx = self._derivatives(0 if self.is_first else len(x), *x.shape[1:])
        manner = self._stride, self._padding, self.activation, self.flattens
        convolve_backward(
            x, self._y, dy.reshape(self._y.shape), weights, *manner, d_weights, d_bias, dx
        )
        return dx


@helper
def _pad(x: np.ndarray, sample: int, padding: int, padded: np.ndarray) -> None:
    _, height, width, channels = x.shape
    for row in range(height):
        start = ((row + padding) * padded.shape[1] + padding) * channels
        line = vector(x, (sample * height + row) * width * channels, width * channels)
        copy(line, vector(padded, start, len(line)))


@array_helper
def _strips(padded: np.ndarray, y: np.ndarray, side: int, stride: int) -> np.ndarray:
    """Where in the padded image each row of each patch starts."""
    _, height, width, _ = y.shape
    starts = np.empty(height * width * side, np.int64)
    for strip in range(len(starts)):
        place, row = divmod(strip, side)
        top, left = place // width * stride, place % width * stride
        starts[strip] = ((top + row) * padded.shape[1] + left) * padded.shape[2]
    return starts


@helper
def _cut_patches(padded: np.ndarray, starts: np.ndarray, patches: np.ndarray) -> None:
    length = patches.size // len(starts)
    for strip in range(len(starts)):
        copy(vector(padded, starts[strip], length), vector(patches, strip * length, length))


@kernel
def convolve(
    x: np.ndarray,
    weights: np.ndarray,
    bias: np.ndarray,
    stride: int,
    padding: int,
    activation: int,
    flattens: bool,
    y: np.ndarray,
) -> None:
    """y = f(patches W^T + b)."""
    (n, height, width, channels), outputs, side = x.shape, len(weights), weights.shape[1]
    places, size = y.shape[1] * y.shape[2], side * side * channels
    padded = np.zeros((height + 2 * padding, width + 2 * padding, channels), np.float32)
    starts, patches = _strips(padded, y, side, stride), np.empty((places, size), np.float32)
    transposed = np.ascontiguousarray(weights.reshape(outputs, size).T)
    biases = np.empty(places * outputs, np.float32)
    for i in range(len(biases)):
        biases[i] = bias[i // places if flattens else i % outputs]
    for sample in range(n):
        _pad(x, sample, padding, padded)
        _cut_patches(padded, starts, patches)
        z = vector(y, sample * places * outputs, places * outputs)
        if flattens:
            np.dot(transposed.T, patches.T, matrix(z, 0, outputs, places))
        else:
            np.dot(patches, transposed, matrix(z, 0, places, outputs))
        add(biases, z)
        finish(z, activation)


@kernel
def convolve_backward(
    x: np.ndarray,
    y: np.ndarray,
    dy: np.ndarray,
    weights: np.ndarray,
    stride: int,
    padding: int,
    activation: int,
    flattens: bool,
    d_weights: np.ndarray,
    d_bias: np.ndarray,
    dx: np.ndarray,
) -> None:
    """With dz = dy f': dW = dz^T patches, db = sum dz, and dx adds up the patches of dz W."""
    (n, height, width, channels), outputs, side = x.shape, len(weights), weights.shape[1]
    places, size = y.shape[1] * y.shape[2], side * side * channels
    padded = np.zeros((height + 2 * padding, width + 2 * padding, channels), np.float32)
    starts, patches = _strips(padded, y, side, stride), np.empty((places, size), np.float32)
    d_padded, product = np.empty_like(padded), np.empty((outputs, size), np.float32)
    d_biases, total = np.zeros(places * outputs, np.float32), vector(d_weights, 0, d_weights.size)
    clear(total)
    for sample in range(n):
        flat = vector(dy, sample * places * outputs, places * outputs)
        finish_backward(flat, vector(y, sample * len(flat), len(flat)), activation)
        add(flat, d_biases)
        dz, dz_t = matrix(flat, 0, places, outputs), matrix(flat, 0, outputs, places)
        _pad(x, sample, padding, padded)
        _cut_patches(padded, starts, patches)
        if flattens:
            np.dot(dz_t, patches, product)
        else:
            np.dot(dz.T, patches, product)
        add(vector(product, 0, product.size), total)
        if not len(dx):
            continue
        if flattens:
            np.dot(dz_t.T, weights.reshape(outputs, size), patches)
        else:
            np.dot(dz, weights.reshape(outputs, size), patches)
        clear(vector(d_padded, 0, d_padded.size))
        length = side * channels
        for strip in range(len(starts)):
            add(vector(patches, strip * length, length), vector(d_padded, starts[strip], length))
        for row in range(height):
            start = ((row + padding) * padded.shape[1] + padding) * channels
            line = vector(dx, (sample * height + row) * width * channels, width * channels)
            copy(vector(d_padded, start, len(line)), line)
    clear(d_bias)
    for i in range(len(d_biases)):
        d_bias[i // places if flattens else i % outputs] += d_biases[i]
