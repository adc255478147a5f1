"""A 3x3 `nn.Conv2d` with a stride and a padding of 1, in half as many multiplications.

This is Winograd's F(5, 3), down the image. A band of 7 rows of input gives 5 rows of output. The
band and the weights' 3 rows are each mixed into 7 planes, a plane of one is convolved across the
image with the same plane of the other, and the 7 results are mixed into the 5 rows:

    z = A^T [(B^T x) * (G W)]

It takes 7 convolutions of one row, where the direct way takes 15.
"""

import numpy as np
from torch import nn

from ppo_lightning.learning.engines.fused.jit import array_helper, helper, kernel
from ppo_lightning.learning.engines.fused.layers.base import Weight
from ppo_lightning.learning.engines.fused.layers.convolution import (
    Convolution,
    crop,
    pad,
    patches_of,
    read_derivative,
    write_output,
)
from ppo_lightning.learning.engines.fused.pointers import clear, matrix, repeated, vector
from ppo_lightning.learning.engines.fused.products import (
    BLOCK_COLUMNS,
    RUN,
    Scattered,
    add_product,
    multiply_in_blocks,
    transpose,
)

_SIDE, _BAND_OUTPUTS = 3, 5
_PLANES = _BAND_OUTPUTS + _SIDE - 1


def _evaluation(terms: int) -> np.ndarray:
    """From a polynomial's coefficients to its values. Evenly spread angles round the least."""
    angles, powers = np.pi * np.arange(_PLANES)[:, None] / _PLANES, np.arange(terms)
    return np.sin(angles) ** powers * np.cos(angles) ** powers[::-1]


class Winograd(Convolution):
    @staticmethod
    def suits(module: nn.Conv2d) -> bool:
        """Each row that is mixed must fill a block, even in an image one pixel wide."""
        geometry = module.kernel_size, module.stride, module.padding
        is_wide = module.in_channels % RUN == 0 and module.out_channels >= BLOCK_COLUMNS
        return geometry == ((_SIDE, _SIDE), (1, 1), (1, 1)) and is_wide

    def __init__(self, weights: Weight, bias: Weight) -> None:
        super().__init__(weights, bias, stride=1, padding=1)
        exact = _evaluation(_BAND_OUTPUTS), np.linalg.inv(_evaluation(_PLANES)), _evaluation(_SIDE)
        self._mixers = tuple(np.ascontiguousarray(one, np.float32) for one in exact)

    def _convolve(self) -> None:
        manner = self._mixers, self.activation, self.flattens
        convolve_bands(self._x, self._weights.value, self._bias.value, *manner, self._y)

    def _convolve_backward(self, dy: np.ndarray, d_biases: np.ndarray, dx: np.ndarray) -> None:
        (weights, d_weights), manner = self._weights, (self._mixers, self.activation, self.flattens)
        convolve_bands_backward(self._x, self._y, dy, weights, *manner, d_weights, d_biases, dx)


@array_helper
def _mixed(g: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """G W, as [planes, a patch's numbers, outputs]."""
    outputs, size = len(weights), weights.size // len(weights)
    flat = np.empty(weights.size, np.float32)
    transpose(weights.reshape(outputs, size), matrix(flat, 0, size, outputs))
    mixed = np.empty((_PLANES, size // _SIDE, outputs), np.float32)
    _mix(g, flat.reshape(_SIDE, -1, outputs), mixed, (_SIDE, _PLANES))
    return mixed


@array_helper
def _room(x: np.ndarray) -> tuple[int, np.ndarray, np.ndarray, Scattered]:
    """The number of bands, the padded image, its planes, and the first plane's patches.

    The rows of the planes are those of each band in turn.
    """
    _, height, width, channels = x.shape
    bands = -(-height // _BAND_OUTPUTS)
    padded = np.zeros((bands * _BAND_OUTPUTS + 2, width + 2, channels), np.float32)
    planes = np.empty((bands * _PLANES, width + 2, channels), np.float32)
    return bands, padded, planes, patches_of(planes, (bands, width), (1, _SIDE), (_PLANES, 1))


@array_helper
def _rows(image: np.ndarray, first: int, count: int) -> np.ndarray:
    line = image.size // len(image)
    return matrix(vector(image, first * line, count * line), 0, count, line)


@helper
def _mix(mixer: np.ndarray, source: np.ndarray, target: np.ndarray, steps: tuple[int, int]) -> None:
    """For each band, which starts `steps` rows after the last in the `source` and the `target`."""
    outputs, inputs = mixer.shape
    for band in range(len(target) // steps[1]):
        given = _rows(source, band * steps[0], inputs)
        multiply_in_blocks(mixer, given, given[0, :0], _rows(target, band * steps[1], outputs))


@array_helper
def _of_plane(first: Scattered, planes: np.ndarray, plane: int) -> Scattered:
    start = plane * planes.shape[1] * planes.shape[2]
    return Scattered(vector(planes, start, planes.size - start), first.rows, first.columns)


@kernel
def convolve_bands(
    x: np.ndarray,
    weights: np.ndarray,
    bias: np.ndarray,
    mixers: tuple[np.ndarray, ...],
    activation: int,
    flattens: bool,
    y: np.ndarray,
) -> None:
    """The `mixers` are A, B and G."""
    a, b, g = mixers
    mixed = _mixed(g, weights)
    bands, padded, planes, patches = _room(x)
    biases, width = repeated(bias, y.size // len(y)), x.shape[2]
    sums = np.empty((len(planes), width, len(bias)), np.float32)
    places = patches_of(sums, (bands, width), (1, 1), (_PLANES, 1))
    z = np.empty((bands * _BAND_OUTPUTS, width, len(bias)), np.float32)
    for sample in range(len(x)):
        pad(x, sample, 1, padded)
        _mix(b.T, padded, planes, (_BAND_OUTPUTS, _PLANES))
        clear(places.numbers)
        for p in range(_PLANES):
            own, result = _of_plane(patches, planes, p), _of_plane(places, sums, p)
            add_product(own, mixed[p], result)
        _mix(a.T, sums, z, (_PLANES, _BAND_OUTPUTS))
        write_output(vector(z, 0, z.size), biases, activation, flattens, y, sample)


@kernel
def convolve_bands_backward(
    x: np.ndarray,
    y: np.ndarray,
    dy: np.ndarray,
    weights: np.ndarray,
    mixers: tuple[np.ndarray, ...],
    activation: int,
    flattens: bool,
    d_weights: np.ndarray,
    d_biases: np.ndarray,
    dx: np.ndarray,
) -> None:
    """Each product of `convolve_bands`, transposed."""
    a, b, g = mixers
    mixed = _mixed(g, weights)
    d_mixed = np.zeros_like(mixed)
    by_output = np.empty((_PLANES, len(weights), mixed.shape[1]), np.float32)
    for p in range(_PLANES):
        transpose(mixed[p], by_output[p])
    bands, padded, planes, patches = _room(x)
    width, outputs = y.shape[2:]
    d_padded, d_planes = np.empty_like(padded), np.empty_like(planes)
    d_sums = np.empty((len(planes), width, outputs), np.float32)
    places = patches_of(d_sums, (bands, width), (1, 1), (_PLANES, 1))
    dz = np.zeros((bands * _BAND_OUTPUTS, width, outputs), np.float32)
    for sample in range(len(x)):
        read_derivative(dy, y, sample, activation, flattens, vector(dz, 0, dz.size), d_biases)
        _mix(a, dz, d_sums, (_BAND_OUTPUTS, _PLANES))
        pad(x, sample, 1, padded)
        _mix(b.T, padded, planes, (_BAND_OUTPUTS, _PLANES))
        clear(vector(d_planes, 0, d_planes.size))
        for p in range(_PLANES):
            numbers, rows, columns = _of_plane(patches, planes, p)
            d_own = _of_plane(places, d_sums, p)
            add_product(Scattered(numbers, columns, rows), d_own, d_mixed[p])
            add_product(d_own, by_output[p], _of_plane(patches, d_planes, p))
        if len(dx):
            clear(vector(d_padded, 0, d_padded.size))
            for band in range(bands):
                target = _rows(d_padded, band * _BAND_OUTPUTS, _PLANES)
                add_product(b, _rows(d_planes, band * _PLANES, _PLANES), target)
            crop(d_padded, 1, dx, sample)
    total = np.empty((_SIDE, mixed.shape[1], outputs), np.float32)
    _mix(g.T, d_mixed, total, (_PLANES, _SIDE))
    transpose(total.reshape(-1, outputs), d_weights.reshape(outputs, -1))
