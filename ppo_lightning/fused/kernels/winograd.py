"""Computes a 3x3 convolution with a stride and a padding of 1, in half as many multiplications.

This is Winograd's F(5, 3), down the image. A band of 7 rows of x, and the 3 rows of W, are each
mixed (linearly transformed) into 7 planes. Each plane is convolved across the image, and the
results are mixed into 5 rows:

    y = A^T [(B^T x) * (G W)]

A site's table has the input's shape, the output's channels and the weights' last three strides.
"""

import numpy as np

from ppo_lightning.fused.kernels import program as slots
from ppo_lightning.fused.kernels.jit import AddressedKernel, array_helper, helper
from ppo_lightning.fused.kernels.pointers import clear, matrix, room
from ppo_lightning.fused.kernels.products import (
    BLOCK_COLUMNS,
    ScatteredMatrix,
    add_product,
    add_row_sums,
    transpose,
)
from ppo_lightning.fused.kernels.program import flat, numbers, table
from ppo_lightning.fused.kernels.scalars import ZERO

BAND, PLANES = 5, 7
# How many samples are processed at once, so that their planes stay in the cache together.
_CHUNK = BLOCK_COLUMNS


def mixers() -> np.ndarray:
    """Return the transform matrices A, B^T and G of Winograd's fast convolution, as one vector.

    They are built from evenly spread angles, which give the least rounding error.
    """
    angles = np.pi * np.arange(PLANES)[:, None] / PLANES
    a, whole, g = (
        np.sin(angles) ** powers * np.cos(angles) ** powers[::-1]
        for powers in map(np.arange, (BAND, PLANES, 3))
    )
    return np.concatenate([a, np.linalg.inv(whole).T, g], axis=None)


@AddressedKernel
def forward(site: int, n: int) -> None:
    """Compute a 3x3 convolution by Winograd's algorithm, a few image rows at a time.

    It is y = A^T [(B^T x) * (G W)] + bias, where A, B and G are fixed transform matrices.
    """
    channels, height, width, outputs = table(site)[:4]
    x, y, bias = flat(site, slots.X, n), flat(site, slots.Y, n), numbers(site, slots.BIAS)
    a, b = _mixers(site)
    u, indices, down = _mixed_weights(site), np.arange(_CHUNK), np.arange(PLANES) * (width * n)
    (v, of_v), (z, of_z) = _planes(width * channels), _planes(outputs)
    for out in range(outputs):
        y[out * height * width * n :][: height * width * n] = bias[out] if len(bias) else ZERO
    for start in range(0, n, _CHUNK):
        m = min(_CHUNK, n - start)
        for top in range(0, height, BAND):
            _mix_band(site, b, x[start:], top, n, v, down, of_v, indices[:m])
            rows = min(BAND, height - top)
            for column in range(width):
                clear(z)
                for p in range(PLANES):
                    weights, patch = _across(site, u[p], v[of_v[p] :], column, m)
                    add_product(weights.T, patch, matrix(z, of_z[p], outputs, m))
                for out in range(outputs):
                    target = y[((out * height + top) * width + column) * n + start :]
                    _mix(a[:, :rows].T, z[out * m :], of_z, target, down, indices[:m])


@AddressedKernel
def backward(site: int, n: int) -> None:
    """Compute a Winograd convolution's derivatives for its input, its weights and its bias.

    A, B and G are the algorithm's transform matrices. With dz = A dy, the derivatives are d(G W) +=
    (B^T x) dz^T, and dx += B (G W)^T dz.
    """
    channels, height, width, outputs = table(site)[:4]
    x, dx, dy = flat(site, slots.X, n), flat(site, slots.DX, n), flat(site, slots.DY, n)
    a, b = _mixers(site)
    u, indices, down = _mixed_weights(site), np.arange(_CHUNK), np.arange(PLANES) * (width * n)
    (v, of_v), (dv, _) = _planes(width * channels), _planes(width * channels)
    (dz, of_z), du, transposed = _planes(outputs), room(*u.shape), room(_CHUNK, outputs)
    learns = len(numbers(site, slots.D_WEIGHT))
    add_row_sums(matrix(dy, 0, outputs, height * width * n), numbers(site, slots.D_BIAS))
    du[:] = ZERO
    clear(dx)
    for start in range(0, n, _CHUNK):
        m = min(_CHUNK, n - start)
        for top in range(0, height, BAND):
            if learns:
                _mix_band(site, b, x[start:], top, n, v, down, of_v, indices[:m])
            if len(dx):
                clear(dv)
            rows = min(BAND, height - top)
            for column in range(width):
                clear(dz)
                for out in range(outputs):
                    source = dy[((out * height + top) * width + column) * n + start :]
                    _mix(a[:, :rows], source, down, dz[out * m :], of_z, indices[:m])
                for p in range(PLANES):
                    own = matrix(dz, of_z[p], outputs, m)
                    if learns:
                        d_weights, patch = _across(site, du[p], v[of_v[p] :], column, m)
                        transpose(own, transposed[:m])
                        add_product(patch, transposed[:m], d_weights)
                    if len(dx):
                        weights, d_patch = _across(site, u[p], dv[of_v[p] :], column, m)
                        add_product(weights, own, d_patch)
            first, inside = _inside(b, top, height)
            for k in range(width * channels if len(dx) else 0):
                target = dx[((k % channels * height + first) * width + k // channels) * n + start :]
                _mix(inside.T, dv[k * m :], of_v, target, down, indices[:m])
    if learns:
        _exchange(site, numbers(site, slots.D_WEIGHT), du, False)


@array_helper
def _planes(rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Allocate room for a few samples' Winograd transform, and return it with each part's offset.

    The transform has `PLANES` components, of `rows` rows each.
    """
    return room(1, PLANES * rows * _CHUNK)[0], np.arange(PLANES) * (rows * _CHUNK)


@array_helper
def _mixers(site: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a Winograd convolution layer's output transform A and input transform B^T."""
    constants = numbers(site, slots.CONSTANTS)
    return matrix(constants, 0, PLANES, BAND), matrix(constants, PLANES * BAND, PLANES, PLANES)


@array_helper
def _mixed_weights(site: int) -> np.ndarray:
    """Return a convolution's weights in Winograd's transform, G W, with a row per component."""
    u = room(PLANES, len(numbers(site, slots.WEIGHT)) // 3)
    u[:] = ZERO
    _exchange(site, numbers(site, slots.WEIGHT), u, True)
    return u


@array_helper
def _exchange(site: int, weights: np.ndarray, u: np.ndarray, into_planes: bool) -> None:
    """Apply Winograd's transform G to a convolution's weights, or its transpose to go back.

    With `into_planes` it computes u += G W, and otherwise W += G^T u. Each component of u is laid
    out as [3 columns, channels, outputs].
    """
    channels, _, _, outputs, of_channel, of_row, of_column = table(site)
    g = matrix(numbers(site, slots.CONSTANTS), PLANES * (BAND + PLANES), PLANES, 3)
    own, planes = room(1, outputs)[0], u.reshape(PLANES, 3 * channels, outputs)
    for term in range(3 * channels):
        for row in range(3):
            start = term % channels * of_channel + term // channels * of_column + row * of_row
            for out in range(outputs):
                own[out] = weights[start + out * 9 * channels]
            for p in range(PLANES):
                source, target = (own, planes[p, term]) if into_planes else (planes[p, term], own)
                factor = g[p, row]
                for out in range(outputs):
                    target[out] += factor * source[out]
            for out in range(0 if into_planes else outputs):
                weights[start + out * 9 * channels] = own[out]


@array_helper
def _inside(b: np.ndarray, top: int, height: int) -> tuple[int, np.ndarray]:
    """Clip the strip of image rows that a Winograd convolution reads, to leave out the padding.

    The strip is for the output rows from `top` on. Return its first row in the image, and the
    columns of the input transform B^T for its rows that are not padding.
    """
    first = max(top - 1, 0)
    return first, b[:, first - top + 1 : height - top + 1]


@array_helper
def _mix_band(
    site: int,
    b: np.ndarray,
    x: np.ndarray,
    top: int,
    n: int,
    v: np.ndarray,
    down: np.ndarray,
    of_v: np.ndarray,
    samples: np.ndarray,
) -> None:
    """Apply Winograd's input transform, v = B^T x, to one strip of an image's rows.

    Each component of v is laid out as [width, channels, samples].
    """
    channels, height, width = table(site)[:3]
    first, inside = _inside(b, top, height)
    clear(v)
    for k in range(width * channels):
        source = x[((k % channels * height + first) * width + k // channels) * n :]
        _mix(inside, source, down, v[k * len(samples) :], of_v, samples)


@helper
def _mix(
    mixer: np.ndarray,
    source: np.ndarray,
    source_rows: np.ndarray,
    target: np.ndarray,
    target_rows: np.ndarray,
    samples: np.ndarray,
) -> None:
    """Add the small matrix `mixer` times rows of `source` to rows of `target`.

    This is the transform with which Winograd's method makes a 3x3 convolution cheaper.
    Both arrays are flat, and their rows are given as offsets.
    """
    add_product(
        mixer,
        ScatteredMatrix(source, source_rows[: mixer.shape[1]], samples),
        ScatteredMatrix(target, target_rows[: len(mixer)], samples),
    )


@array_helper
def _across(
    site: int, u: np.ndarray, v: np.ndarray, column: int, m: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the two factors that give one image column's output in a Winograd convolution.

    They are the rows of the transformed weights `u`, and of the transformed input `v`, that the
    filter covers at `column`, within one component of the transform.
    """
    channels, _, width, outputs = table(site)[:4]
    first = max(column - 1, 0)
    terms = (min(column + 2, width) - first) * channels
    weights = matrix(u, (first - column + 1) * channels * outputs, terms, outputs)
    return weights, matrix(v, first * channels * m, terms, m)
