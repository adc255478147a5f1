"""Matrix products.

OpenBLAS repacks both factors on most calls, which takes nearly as long as multiplying two small
ones. So small products are made in place, a block at a time.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import binding

from ppo_lightning.learning.engines.fused.activations import ZERO
from ppo_lightning.learning.engines.fused.jit import array_helper, helper
from ppo_lightning.learning.engines.fused.numba_private import (
    LANES,
    block_product,
    shape_of,
    transpose_square,
)
from ppo_lightning.learning.engines.fused.pointers import matrix

_FEATURES = binding.get_host_cpu_features()
# Blocks have been timed against BLAS only with AVX2 and AVX-512.
_BLOCKS_PAY = bool(_FEATURES.get("avx2"))
# Past this, repacking pays.
_LONGEST_SIDE = 256
# A block's sums take eight registers, enough to keep the processor busy.
_ROWS, BLOCK_COLUMNS = 4, 32 if _FEATURES.get("avx512f") else 16
_fill_block = block_product(_ROWS, BLOCK_COLUMNS, adds=False)
# A tall block is as narrow as a grid's first convolution, and its sums take ten registers.
_TALL_ROWS, RUN = 10 if _FEATURES.get("avx512f") else 5, 16
_add_to_tall_block = block_product(_TALL_ROWS, RUN, adds=True)


class Scattered(NamedTuple):
    """A matrix that is never built: its number [i, j] is `numbers[rows[i] + columns[j]]`."""

    numbers: np.ndarray
    rows: np.ndarray
    columns: np.ndarray


@array_helper
def multiply(a: np.ndarray, b: np.ndarray, offsets: np.ndarray, c: np.ndarray) -> None:
    """c = a b, plus an offset for each row unless `offsets` is empty."""
    if _suits_blocks(len(a), len(b), b.shape[1]):
        multiply_in_blocks(a, b, offsets, c)
        return
    np.dot(a, b, c)
    for row in range(len(offsets)):
        offset = offsets[row]
        for column in range(c.shape[1]):
            c[row, column] += offset


@array_helper
def multiply_transposed(a: np.ndarray, b: np.ndarray, c: np.ndarray, spare: np.ndarray) -> None:
    """c = a b^T. `spare` has room for the larger factor, and for the product."""
    # The columns of a block are the costlier to waste, so a short b goes first: c^T = b a^T.
    swaps = len(b) % BLOCK_COLUMNS != 0 and len(b) < len(a)
    first, second = (b, a) if swaps else (a, b)
    if not _suits_blocks(len(first), b.shape[1], len(second)):
        np.dot(a, b.T, c)
        return
    transposed = matrix(spare, 0, b.shape[1], len(second))
    product = matrix(spare, transposed.size, len(b), len(a)) if swaps else c
    transpose(second, transposed)
    multiply_in_blocks(first, transposed, spare[:0], product)
    if swaps:
        transpose(product, c)


@helper
def multiply_in_blocks(a: np.ndarray, b: np.ndarray, offsets: np.ndarray, c: np.ndarray) -> None:
    """As `multiply`, where b and c have contiguous rows, at least as wide as a block."""
    for column in range(0, c.shape[1], BLOCK_COLUMNS):
        for row in range(0, len(c), _ROWS):
            # The last block overlaps its neighbour.
            _fill_block(a, b, offsets, c, row, min(column, c.shape[1] - BLOCK_COLUMNS))


@helper
def add_product(a: Any, b: Any, c: Any) -> None:
    """c += a b. Any may be `Scattered`, if the columns of b and c lie together `RUN` at a time."""
    shape: tuple[int, int] = shape_of(c)  # type: ignore[call-arg]
    for column in range(0, shape[1], RUN):
        for row in range(0, shape[0], _TALL_ROWS):
            _add_to_tall_block(a, b, None, c, row, column)


@helper
def multiply_by_dots(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> None:
    """c = a b^T, for long rows. Eight sums at a time keep the processor busy."""
    last = len(a) - 1
    for p in range(0, len(b), 2):
        q = min(p + 1, len(b) - 1)
        for h in range(0, len(a), 4):
            i, j, k = min(h + 1, last), min(h + 2, last), min(h + 3, last)
            hp = ip = jp = kp = hq = iq = jq = kq = ZERO
            for n in range(a.shape[1]):
                hp, hq = hp + a[h, n] * b[p, n], hq + a[h, n] * b[q, n]
                ip, iq = ip + a[i, n] * b[p, n], iq + a[i, n] * b[q, n]
                jp, jq = jp + a[j, n] * b[p, n], jq + a[j, n] * b[q, n]
                kp, kq = kp + a[k, n] * b[p, n], kq + a[k, n] * b[q, n]
            c[h, p], c[i, p], c[j, p], c[k, p] = hp, ip, jp, kp
            c[h, q], c[i, q], c[j, q], c[k, q] = hq, iq, jq, kq


@helper
def transpose(source: np.ndarray, target: np.ndarray) -> None:
    """Both have contiguous rows."""
    rows, columns = source.shape
    if min(rows, columns) < LANES:
        for row in range(rows):
            for column in range(columns):
                target[column, row] = source[row, column]
        return
    for row in range(0, rows, LANES):
        for column in range(0, columns, LANES):
            transpose_square(source, target, min(row, rows - LANES), min(column, columns - LANES))  # type: ignore[call-arg]


@helper
def _suits_blocks(rows: int, depth: int, columns: int) -> bool:
    return _BLOCKS_PAY and max(rows, depth, columns) <= _LONGEST_SIDE and columns >= BLOCK_COLUMNS
