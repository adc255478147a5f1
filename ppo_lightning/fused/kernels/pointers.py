"""Ways to pass arrays around that compile quickly."""

from typing import Any

import numba
import numpy as np
import torch
from numba.experimental import structref

from ppo_lightning.fused.kernels.jit import array_helper, helper, kernel
from ppo_lightning.fused.kernels.numba_private import address_of, pointer_at


@array_helper
def matrix(flat: np.ndarray, start: int, rows: int, columns: int) -> np.ndarray:
    """A view, as `reshape` gives, but with no checks or reference counts to compile and run."""
    return numba.carray(address_of(flat[start:]), (rows, columns))  # type: ignore[call-arg]


@array_helper
def vector(array: np.ndarray, start: int, size: int) -> np.ndarray:
    """The same for `size` numbers of a contiguous array of any shape, from number `start` on."""
    whole = numba.carray(address_of(array), (array.size,))  # type: ignore[call-arg]
    return numba.carray(address_of(whole[start:]), (size,))


@helper
def copy(source: np.ndarray, target: np.ndarray) -> None:
    for i in range(len(target)):
        target[i] = source[i]


@helper
def add(source: np.ndarray, target: np.ndarray) -> None:
    for i in range(len(target)):
        target[i] += source[i]


@helper
def clear(array: np.ndarray) -> None:
    for i in range(len(array)):
        array[i] = 0


@array_helper
def floats_at(address: int, size: int) -> np.ndarray:
    return numba.carray(pointer_at(address, np.float32), (size,))  # type: ignore[call-arg]


@array_helper
def integers_at(address: int, size: int) -> np.ndarray:
    return numba.carray(pointer_at(address, np.int64), (size,))  # type: ignore[call-arg]


@array_helper
def room(rows: int, columns: int) -> np.ndarray:
    """As `np.empty`, but from the start of a cache line, which vector loads would straddle."""
    whole = np.empty(rows * columns + 16, np.float32)
    start = -np.intp(whole.ctypes.data) % 64 // 4
    return whole[start : start + rows * columns].reshape(rows, columns)


def zeros(size: int) -> np.ndarray:
    # PyTorch's allocations start on a cache line, and NumPy's need not.
    return torch.zeros(size, dtype=torch.float32).numpy()


@structref.register
class _BoxType(numba.types.StructRef):
    pass


class BoxedValue(structref.StructRefProxy):
    """A pointer to `contents`, whose many arrays then cross from Python only once."""

    contents: Any


structref.define_proxy(BoxedValue, _BoxType, ["contents"])


@kernel
def box(contents: Any) -> BoxedValue:
    return BoxedValue(contents)
