"""Array views, simple loops and allocation for the kernels, in forms that compile quickly."""

from typing import Any

import numba
import numpy as np
import torch
from numba.experimental import structref

from ppo_lightning.fused.kernels.jit import array_helper, helper, kernel
from ppo_lightning.fused.kernels.numba_private import address_of, pointer_at


@array_helper
def matrix(flat: np.ndarray, start: int, rows: int, columns: int) -> np.ndarray:
    """Return a [rows, columns] view of a flat array, from index `start` on.

    Unlike `reshape`, it has no checks or reference counts to compile and run.
    """
    return numba.carray(address_of(flat[start:]), (rows, columns))  # type: ignore[call-arg]


@array_helper
def vector(array: np.ndarray, start: int, size: int) -> np.ndarray:
    """Return an unchecked flat view of `size` numbers of any contiguous array, from `start` on."""
    whole = numba.carray(address_of(array), (array.size,))  # type: ignore[call-arg]
    return numba.carray(address_of(whole[start:]), (size,))


@helper
def copy(source: np.ndarray, target: np.ndarray) -> None:
    """Fill the vector `target` from the start of `source`, which may be longer."""
    for i in range(len(target)):
        target[i] = source[i]


@helper
def add(source: np.ndarray, target: np.ndarray) -> None:
    """Add the start of `source`, which may be longer, to the vector `target`."""
    for i in range(len(target)):
        target[i] += source[i]


@helper
def clear(array: np.ndarray) -> None:
    """Fill a vector with zeros."""
    for i in range(len(array)):
        array[i] = 0


@array_helper
def floats_at(address: int, size: int) -> np.ndarray:
    """Return a view of the `size` float32 numbers at a memory address."""
    return numba.carray(pointer_at(address, np.float32), (size,))  # type: ignore[call-arg]


@array_helper
def integers_at(address: int, size: int) -> np.ndarray:
    """Return a view of the `size` int64 numbers at a memory address."""
    return numba.carray(pointer_at(address, np.int64), (size,))  # type: ignore[call-arg]


@array_helper
def room(rows: int, columns: int) -> np.ndarray:
    """Allocate an uninitialised float32 matrix that starts on a cache line, within a kernel.

    With `np.empty` alone, vector loads would straddle two lines.
    """
    whole = np.empty(rows * columns + 16, np.float32)
    start = -np.intp(whole.ctypes.data) % 64 // 4
    return whole[start : start + rows * columns].reshape(rows, columns)


def zeros(size: int) -> np.ndarray:
    """Allocate a float32 vector of zeros that starts on a cache line, from Python."""
    # PyTorch's allocations start on a cache line, and NumPy's need not.
    return torch.zeros(size, dtype=torch.float32).numpy()


@structref.register
class _BoxType(numba.types.StructRef):
    """The Numba type of a `BoxedValue`, which passes a tuple of arrays as one pointer."""


class BoxedValue(structref.StructRefProxy):
    """A pointer to a tuple of arrays, which spares each kernel call from converting them all.

    The arrays pass from Python to Numba only once, in `box`.
    """

    contents: Any


structref.define_proxy(BoxedValue, _BoxType, ["contents"])


@kernel
def box(contents: Any) -> BoxedValue:
    """Put a tuple of arrays behind one pointer, so Numba need not convert them at each call."""
    return BoxedValue(contents)
