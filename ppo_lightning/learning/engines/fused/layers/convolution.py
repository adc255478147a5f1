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
from ppo_lightning.learning.engines.fused.products import multiply, transpose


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
    biases = np.empty((places, outputs), np.float32)
    product = np.empty_like(biases)
    for place in range(places):
        copy(bias, biases[place])
    for sample in range(n):
        _pad(x, sample, padding, padded)
        _cut_patches(padded, starts, patches)
        z = vector(y, sample * places * outputs, places * outputs)
        result = product if flattens else matrix(z, 0, places, outputs)
        multiply(patches, transposed, bias[:0], result)
        add(vector(biases, 0, len(z)), vector(result, 0, len(z)))
        if flattens:
            transpose(result, matrix(z, 0, outputs, places))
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
    d_padded, product = np.empty_like(padded), np.empty((size, outputs), np.float32)
    d_biases, total = np.zeros(places * outputs, np.float32), np.zeros_like(product)
    by_place = np.empty((places, outputs), np.float32)
    for sample in range(n):
        flat = vector(dy, sample * places * outputs, places * outputs)
        finish_backward(flat, vector(y, sample * len(flat), len(flat)), activation)
        dz = by_place if flattens else matrix(flat, 0, places, outputs)
        if flattens:
            transpose(matrix(flat, 0, outputs, places), dz)
        add(vector(dz, 0, dz.size), d_biases)
        _pad(x, sample, padding, padded)
        _cut_patches(padded, starts, patches)
        multiply(patches.T, dz, d_bias[:0], product)
        add(vector(product, 0, product.size), vector(total, 0, total.size))
        if not len(dx):
            continue
        multiply(dz, weights.reshape(outputs, size), d_bias[:0], patches)
        clear(vector(d_padded, 0, d_padded.size))
        length = side * channels
        for strip in range(len(starts)):
            add(vector(patches, strip * length, length), vector(d_padded, starts[strip], length))
        for row in range(height):
            start = ((row + padding) * padded.shape[1] + padding) * channels
            line = vector(dx, (sample * height + row) * width * channels, width * channels)
            copy(vector(d_padded, start, len(line)), line)
    transpose(total, d_weights.reshape(outputs, size))
    clear(d_bias)
    for place in range(places):
        add(d_biases[place * outputs :], d_bias)
