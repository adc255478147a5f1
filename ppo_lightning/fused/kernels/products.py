"""Matrix products and transposes for the kernels.

OpenBLAS repacks both factors on most calls, which takes nearly as long as multiplying two small
ones. So small products are computed from the factors as they lie, a block at a time.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import binding

from ppo_lightning.fused.kernels.jit import array_helper, helper
from ppo_lightning.fused.kernels.numba_private import (
    LANES,
    block_product,
    shape_of,
    transpose_square,
)
from ppo_lightning.fused.kernels.pointers import clear, matrix, vector
from ppo_lightning.fused.kernels.scalars import ZERO

_FEATURES = binding.get_host_cpu_features()
# Blocks have been timed against BLAS only with AVX2 and AVX-512.
_BLOCKS_PAY = bool(_FEATURES.get("avx2"))
# For a side longer than this, BLAS's repacking pays.
_LONGEST_SIDE = 256
_SHALLOW, _FEW_ROWS = 32, 4
# A block's sums take eight or twelve registers, enough to keep the processor busy.
_ROWS, BLOCK_COLUMNS = (4, 32) if _FEATURES.get("avx512f") else (6, 16)
_fill_block = block_product(_ROWS, BLOCK_COLUMNS, adds=False)
# With so few rows that most of a block would be wasted, each row is computed in long strips.
_THIN, _STRIP = 2, 64
_fill_strip = block_product(1, _STRIP, adds=False)
# Blocks that add to c: one `RUN` columns wide, and with AVX-512's registers, one twice as wide.
RUN, _HAS_WIDE = 16, bool(_FEATURES.get("avx512f"))
_TALL_ROWS = 8 if _HAS_WIDE else 4
_add_to_narrow_block = block_product(_TALL_ROWS, RUN, adds=True)
_add_to_wide_block = block_product(_TALL_ROWS, RUN * (1 + _HAS_WIDE), adds=True)


class ScatteredMatrix(NamedTuple):
    """A matrix that is never built: its entry [i, j] is `numbers[rows[i] + columns[j]]`."""

    numbers: np.ndarray
    rows: np.ndarray
    columns: np.ndarray


@array_helper
def multiply(a: np.ndarray, b: np.ndarray, offsets: np.ndarray, c: np.ndarray) -> None:
    """Compute c = a b, plus an offset for each row unless `offsets` is empty."""
    if _suits_blocks(len(a), len(b), b.shape[1]):
        if len(a) <= _THIN and b.shape[1] >= _STRIP:
            _multiply_in_strips(a, b, offsets, c)
        else:
            multiply_in_blocks(a, b, offsets, c)
        return
    if b.shape[1] == 1 and a.size <= _LONGEST_SIDE**2:
        _dots(a, matrix(vector(b, 0, b.size), 0, 1, len(b)), c)
    elif b.shape[1] == RUN and _BLOCKS_PAY:
        clear(vector(c, 0, c.size))
        add_product(a, b, c)
    elif c.size:
        np.dot(a, b, c)
    for row in range(len(offsets)):
        offset = offsets[row]
        for column in range(c.shape[1]):
            c[row, column] += offset


@helper
def add_row_sums(a: np.ndarray, sums: np.ndarray) -> None:
    """Add the sum of each row of `a` to its entry of `sums`, which may be empty."""
    for row in range(len(sums)):
        total = ZERO
        for column in range(a.shape[1]):
            total += a[row, column]
        sums[row] += total


@array_helper
def multiply_transposed(a: np.ndarray, b: np.ndarray, c: np.ndarray, spare: np.ndarray) -> None:
    """Compute c = a b^T. `spare` must have room for the larger factor and for the product."""
    if min(len(a), len(b)) <= _FEW_ROWS:
        _dots(a, b, c)
        return
    # The columns of a block are the costlier to waste, so a short b goes first: c^T = b a^T.
    swaps = len(b) % BLOCK_COLUMNS != 0 and len(b) < len(a)
    first, second = (b, a) if swaps else (a, b)
    if len(second) > _LONGEST_SIDE or not _suits_blocks(len(first), b.shape[1], len(second)):
        np.dot(a, b.T, c)
        return
    transposed = matrix(spare, 0, b.shape[1], len(second))
    product = matrix(spare, transposed.size, len(b), len(a)) if swaps else c
    transpose(second, transposed)
    multiply_in_blocks(first, transposed, spare[:0], product)
    if swaps:
        transpose(product, c)


@helper
def suits_panels(b: np.ndarray) -> bool:
    """Return whether c += a b^T should be computed from a few rows of `b` at a time, not by BLAS.

    That method is `add_by_panels`. It has been timed against BLAS only with AVX2.
    """
    return _BLOCKS_PAY and not _HAS_WIDE and len(b) > 4 * _LONGEST_SIDE and len(b) % RUN == 0


@array_helper
def add_by_panels(a: np.ndarray, b: np.ndarray, c: np.ndarray, spare: np.ndarray) -> None:
    """Compute c += a b^T in one sweep over a flat c, by transposing a few rows of b at a time."""
    panel = matrix(spare, 0, b.shape[1], RUN)
    rows, columns = np.arange(0, len(c), len(b)), np.arange(RUN)
    for start in range(0, len(b), RUN):
        transpose(b[start : start + RUN], panel)
        add_product(a, panel, ScatteredMatrix(c[start:], rows, columns))


@helper
def _dots(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> None:
    """Compute c = a b^T by dot products, which is the fastest way if a factor has few rows."""
    if len(a) >= len(b):
        for j in range(len(b)):
            _apply(a, b[j], c[:, j])
    else:
        for i in range(len(a)):
            _apply(b, a[i], c[i])


@helper
def _apply(a: np.ndarray, x: np.ndarray, y: np.ndarray) -> None:
    """Compute the matrix-vector product y = a x.

    Four sums at once keep the processor busy, so the last row may be computed repeatedly.
    """
    last = len(a) - 1
    for i in range(0, len(a), 4):
        i1, i2, i3 = min(i + 1, last), min(i + 2, last), min(i + 3, last)
        y0 = y1 = y2 = y3 = ZERO
        for k in range(len(x)):
            y0 += a[i, k] * x[k]
            y1 += a[i1, k] * x[k]
            y2 += a[i2, k] * x[k]
            y3 += a[i3, k] * x[k]
        y[i], y[i1], y[i2], y[i3] = y0, y1, y2, y3


@helper
def multiply_in_blocks(a: np.ndarray, b: np.ndarray, offsets: np.ndarray, c: np.ndarray) -> None:
    """Compute c = a b, plus any offset for each row, a block at a time and without BLAS.

    The rows of b and c must be contiguous, and at least as wide as a block.
    """
    for column in range(0, c.shape[1], BLOCK_COLUMNS):
        for row in range(0, len(c), _ROWS):
            # The last block overlaps its neighbour.
            _fill_block(a, b, offsets, c, row, min(column, c.shape[1] - BLOCK_COLUMNS))


@helper
def _multiply_in_strips(a: np.ndarray, b: np.ndarray, offsets: np.ndarray, c: np.ndarray) -> None:
    """Compute what `multiply_in_blocks` does, a row at a time. c must be as wide as a strip."""
    for column in range(0, c.shape[1], _STRIP):
        for row in range(len(c)):
            _fill_strip(a, b, offsets, c, row, min(column, c.shape[1] - _STRIP))


@helper
def add_product(a: Any, b: Any, c: Any) -> None:
    """Compute c += a b, where each matrix is an array or a `ScatteredMatrix`.

    The rows of b and c must be contiguous, and their length a multiple of `RUN`.
    """
    shape: tuple[int, int] = shape_of(c)  # type: ignore[call-arg]
    wide = shape[1] // (2 * RUN) * (2 * RUN) if _HAS_WIDE else 0
    # A shallow b stays in the cache whole, and then c is best traversed row by row.
    span = max(wide, 1) if shape_of(b)[0] <= _SHALLOW else 2 * RUN
    for start in range(0, wide, span):
        for row in range(0, shape[0], _TALL_ROWS):
            for column in range(start, start + span, 2 * RUN):
                _add_to_wide_block(a, b, None, c, row, column)
    for column in range(wide, shape[1], RUN):
        for row in range(0, shape[0], _TALL_ROWS):
            _add_to_narrow_block(a, b, None, c, row, column)


@helper
def transpose(source: np.ndarray, target: np.ndarray) -> None:
    """Write the transpose of `source` into `target`. Both must have contiguous rows."""
    rows, columns = source.shape
    if min(rows, columns) < LANES:
        for row in range(rows):
            for column in range(columns):
                target[column, row] = source[row, column]
        return
    # Two squares fill the target's cache lines, which long rows would evict before the second half.
    for top in range(0, rows, 2 * LANES):
        for column in range(0, columns, LANES):
            left = min(column, columns - LANES)
            for row in range(top, min(top + 2 * LANES, rows), LANES):
                transpose_square(source, target, min(row, rows - LANES), left)  # type: ignore[call-arg]


@helper
def _suits_blocks(rows: int, depth: int, columns: int) -> bool:
    """Return whether a product of these sizes should use `multiply_in_blocks` instead of BLAS."""
    return _BLOCKS_PAY and max(rows, depth) <= _LONGEST_SIDE and columns >= BLOCK_COLUMNS
