"""Matrix products.

Without AVX-512, OpenBLAS repacks both factors on every call, which takes nearly as long as
multiplying two small ones. There, small products are made in place, a block at a time.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import intrinsic

from ppo_lightning.engines.fused.jit import helper
from ppo_lightning.engines.fused.pointers import matrix

_FEATURES = binding.get_host_cpu_features()
_BLAS_REPACKS = bool(_FEATURES.get("avx2") and not _FEATURES.get("avx512f"))
# A block's sums take half of AVX2's registers. Past the longest side, repacking pays.
_BLOCK_ROWS, _BLOCK_COLUMNS, _LONGEST_SIDE = 4, 16, 128


@helper
def multiply(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> None:
    """c = a b."""
    if _suits_blocks(a, b):
        multiply_in_blocks(a, b, c)
    else:
        np.dot(a, b, c)


@helper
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
    for column in range(0, c.shape[1], _BLOCK_COLUMNS):
        for row in range(0, len(c), _BLOCK_ROWS):
            # At the edges, a block repeats the last row and overlaps its neighbour's columns.
            last = len(c) - 1
            rows = row, min(row + 1, last), min(row + 2, last), min(row + 3, last)
            _fill_block(a, b, c, rows, min(column, c.shape[1] - _BLOCK_COLUMNS))  # type: ignore[call-arg]


@helper
def _suits_blocks(a: np.ndarray, b: np.ndarray) -> bool:
    small = max(len(a), len(b), b.shape[1]) <= _LONGEST_SIDE
    return _BLAS_REPACKS and small and b.shape[1] >= _BLOCK_COLUMNS


@intrinsic
def _fill_block(typing_context: Any, a: Any, b: Any, c: Any, rows: Any, column: Any) -> Any:
    """c[i, block] = sum over k of a[i, k] b[k, block], for each i of `rows`.

    It is written in LLVM's vectors, since Numba's loops would keep the sums in memory.
    """
    vector = ir.VectorType(ir.FloatType(), _BLOCK_COLUMNS)
    first_lane = ir.VectorType(ir.IntType(32), _BLOCK_COLUMNS)(None)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        left, right, result, row_tuple, start = arguments

        def pointer(kind: Any, array: Any, *index: Any) -> Any:
            fields = context.make_array(kind)(context, builder, array)
            return cgutils.get_item_pointer(context, builder, kind, fields, index)

        def block(kind: Any, array: Any, i: Any) -> Any:
            return builder.bitcast(pointer(kind, array, i, start), vector.as_pointer())

        indices = cgutils.unpack_tuple(builder, row_tuple)
        sums = [(i, cgutils.alloca_once_value(builder, vector(None))) for i in indices]
        depth = builder.extract_value(context.make_array(b)(context, builder, right).shape, 0)
        with cgutils.for_range(builder, depth) as k:
            b_k = builder.load(block(b, right, k.index), align=4)
            for i, total in sums:
                a_ik = builder.load(pointer(a, left, i, k.index))
                a_ik = builder.insert_element(vector(None), a_ik, ir.IntType(32)(0))
                a_ik = builder.shuffle_vector(a_ik, a_ik, first_lane)
                builder.store(builder.fadd(builder.load(total), builder.fmul(a_ik, b_k)), total)
        for i, total in sums:
            builder.store(builder.load(total), block(c, result, i), align=4)

    return numba.void(a, b, c, rows, column), generate
