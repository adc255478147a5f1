"""`nn.Conv2d`, on [samples, height, width, channels].

A sample's patches are rows of a matrix, and the weights are [outputs, height, width, channels], so
a convolution is one product. It reads each patch where it lies in the padded image.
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
from ppo_lightning.learning.engines.fused.pointers import add, clear, copy, matrix, repeated, vector
from ppo_lightning.learning.engines.fused.products import RUN, Scattered, add_product, transpose


class Convolution(Layer):
    """If it `flattens`, its output is that of `nn.Flatten`, in which the channel comes first.

    The channels of its output, and of its input unless it `is_first`, are a multiple of `RUN`.
    """

    flattens = False

    def __init__(self, weights: Weight, bias: Weight, stride: int, padding: int) -> None:
        assert len(bias.value) % RUN == 0
        self._weights, self._bias, self._stride, self._padding = weights, bias, stride, padding
        self._outputs, self._derivatives = Scratch(), Scratch()

    def _geometry(self, x: np.ndarray) -> tuple[int, int, int, int]:
        _, side, _, _ = self._weights.value.shape
        height, width = ((n + 2 * self._padding - side) // self._stride + 1 for n in x.shape[1:3])
        return len(x), height, width, len(self._bias.value)

    def forward(self, x: np.ndarray) -> np.ndarray:
        self._x, self._y = x, self._outputs(*self._geometry(x))
        self._convolve()
        return self._y.reshape(len(x), -1) if self.flattens else self._y

    def backward(self, dy: np.ndarray) -> np.ndarray:
        x = self._x
        assert self.is_first or x.shape[3] % RUN == 0
        dx = self._derivatives(0 if self.is_first else len(x), *x.shape[1:])
        d_biases = np.zeros(self._y.shape[1:], np.float32)
        self._convolve_backward(dy.reshape(self._y.shape), d_biases, dx)
        d_biases.sum((0, 1), out=self._bias.gradient)
        return dx

    def _convolve(self) -> None:
        manner = self._stride, self._padding, self.activation, self.flattens
        convolve(self._x, self._weights.value, self._bias.value, *manner, self._y)

    def _convolve_backward(self, dy: np.ndarray, d_biases: np.ndarray, dx: np.ndarray) -> None:
        weights, d_weights = self._weights
        manner = self._stride, self._padding, self.activation, self.flattens
        convolve_backward(self._x, self._y, dy, weights, *manner, d_weights, d_biases, dx)


@array_helper
def _line(images: np.ndarray, sample: int, row: int) -> np.ndarray:
    _, height, width, channels = images.shape
    return vector(images, (sample * height + row) * width * channels, width * channels)


@array_helper
def _inner_line(padded: np.ndarray, padding: int, row: int) -> np.ndarray:
    _, width, channels = padded.shape
    start = ((row + padding) * width + padding) * channels
    return vector(padded, start, (width - 2 * padding) * channels)


@helper
def pad(x: np.ndarray, sample: int, padding: int, padded: np.ndarray) -> None:
    for row in range(x.shape[1]):
        copy(_line(x, sample, row), _inner_line(padded, padding, row))


@helper
def crop(padded: np.ndarray, padding: int, x: np.ndarray, sample: int) -> None:
    for row in range(x.shape[1]):
        copy(_inner_line(padded, padding, row), _line(x, sample, row))


@array_helper
def patches_of(
    padded: np.ndarray, places: tuple[int, int], patch: tuple[int, int], strides: tuple[int, int]
) -> Scattered:
    """A row for each place. Each pair is a height and a width."""
    _, width, channels = padded.shape
    corners = np.empty(places[0] * places[1], np.int64)
    for place in range(len(corners)):
        top, left = divmod(place, places[1])
        corners[place] = (top * strides[0] * width + left * strides[1]) * channels
    within = np.empty(patch[0] * patch[1] * channels, np.int64)
    for k in range(len(within)):
        row, number = divmod(k, patch[1] * channels)
        within[k] = row * width * channels + number
    return Scattered(vector(padded, 0, padded.size), corners, within)


@helper
def write_output(
    z: np.ndarray, biases: np.ndarray, activation: int, flattens: bool, y: np.ndarray, sample: int
) -> None:
    """y = f(z + b), for a flat z that may be the longer."""
    size, outputs = len(biases), y.shape[3]
    own = vector(y, sample * size, size)
    add(biases, vector(z, 0, size))
    finish(vector(z, 0, size), activation)
    if flattens:
        transpose(matrix(z, 0, size // outputs, outputs), matrix(own, 0, outputs, size // outputs))
    else:
        copy(z, own)


@helper
def read_derivative(
    dy: np.ndarray,
    y: np.ndarray,
    sample: int,
    activation: int,
    flattens: bool,
    dz: np.ndarray,
    d_biases: np.ndarray,
) -> None:
    """The reverse: dz = dy f', and db += dz at each place."""
    size, outputs = d_biases.size, y.shape[3]
    own = vector(dy, sample * size, size)
    finish_backward(own, vector(y, sample * size, size), activation)
    if flattens:
        transpose(matrix(own, 0, outputs, size // outputs), matrix(dz, 0, size // outputs, outputs))
    else:
        copy(own, vector(dz, 0, size))
    add(dz, vector(d_biases, 0, size))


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
    (n, height, width, channels), outputs = x.shape, len(weights)
    padded = np.zeros((height + 2 * padding, width + 2 * padding, channels), np.float32)
    patches = patches_of(padded, y.shape[1:3], weights.shape[1:3], (stride, stride))
    places, size = len(patches.rows), len(patches.columns)
    transposed, biases = np.empty((size, outputs), np.float32), repeated(bias, places * outputs)
    transpose(weights.reshape(outputs, size), transposed)
    z = np.empty_like(biases)
    for sample in range(n):
        pad(x, sample, padding, padded)
        clear(z)
        add_product(patches, transposed, matrix(z, 0, places, outputs))
        write_output(z, biases, activation, flattens, y, sample)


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
    d_biases: np.ndarray,
    dx: np.ndarray,
) -> None:
    """dW = dz^T patches, and dx adds up the patches of dz W, if `dx` has rows."""
    (n, height, width, channels), outputs = x.shape, len(weights)
    padded = np.zeros((height + 2 * padding, width + 2 * padding, channels), np.float32)
    d_padded = np.empty_like(padded)
    numbers, rows, columns = patches_of(padded, y.shape[1:3], weights.shape[1:3], (stride, stride))
    d_patches = Scattered(vector(d_padded, 0, padded.size), rows, columns)
    flat, total = np.empty(d_biases.size, np.float32), np.zeros((len(columns), outputs), np.float32)
    dz = matrix(flat, 0, len(rows), outputs)
    for sample in range(n):
        read_derivative(dy, y, sample, activation, flattens, flat, d_biases)
        pad(x, sample, padding, padded)
        add_product(Scattered(numbers, columns, rows), dz, total)
        if len(dx):
            clear(d_patches.numbers)
            add_product(dz, weights.reshape(outputs, len(columns)), d_patches)
            crop(d_padded, padding, dx, sample)
    transpose(total, d_weights.reshape(outputs, len(columns)))
