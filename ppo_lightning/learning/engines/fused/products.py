"""Matrix products.

Without AVX-512, OpenBLAS repacks both factors on every call, which takes nearly as long as
multiplying two small ones. There, small products are made in place, a block at a time.
"""

import numpy as np
from llvmlite import binding

from ppo_lightning.learning.engines.fused.jit import array_helper, helper
from ppo_lightning.learning.engines.fused.numba_private import BLOCK_COLUMNS, BLOCK_ROWS, fill_block
from ppo_lightning.learning.engines.fused.pointers import matrix

_FEATURES = binding.get_host_cpu_features()
_BLAS_REPACKS = bool(_FEATURES.get("avx2") and not _FEATURES.get("avx512f"))
# Past this, repacking pays.
_LONGEST_SIDE = 128


@array_helper
def multiply(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> None:
    """c = a b."""
    if _suits_blocks(a, b):
        multiply_in_blocks(a, b, c)
    else:
        np.dot(a, b, c)


@array_helper
def multiply_transposed(a: np.ndarray, b: np.ndarray, c: np.ndarray, spare: np.ndarray) -> None:
    """c = a b^T."""
    if _suits_blocks(a, b.T):
        transposed = matrix(spare, 0, b.shape[1], len(b))
        for i in range(len(transposed)):
            for j in range(len(b)):
                transposed[i, j] = b[j, i]
        multiply_in_blocks(a, transposed, c)
    else:
        np.dot(a, b.T, c)


@helper
def multiply_in_blocks(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> None:
    """c = a b, where b and c have contiguous rows, at least as wide as a block."""
    for column in range(0, c.shape[1], BLOCK_COLUMNS):
        for row in range(0, len(c), BLOCK_ROWS):
            # At the edges, a block repeats the last row and overlaps its neighbour's columns.
            last = len(c) - 1
            rows = row, min(row + 1, last), min(row + 2, last), min(row + 3, last)
            fill_block(a, b, c, rows, min(column, c.shape[1] - BLOCK_COLUMNS))  # type: ignore[call-arg]


@helper
def _suits_blocks(a: np.ndarray, b: np.ndarray) -> bool:
    small = max(len(a), len(b), b.shape[1]) <= _LONGEST_SIDE
    return _BLAS_REPACKS and small and b.shape[1] >= BLOCK_COLUMNS
