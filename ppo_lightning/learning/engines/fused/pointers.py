"""Ways to pass arrays around that compile quickly."""

from typing import Any

import numba
import numpy as np
from numba.experimental import structref

from ppo_lightning.learning.engines.fused.jit import array_helper, helper, kernel
from ppo_lightning.learning.engines.fused.numba_private import address_of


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
def repeated(values: np.ndarray, size: int) -> np.ndarray:
    """A channel's value for each of an image's `size` numbers, so that loops are long."""
    result = np.empty(size, np.float32)
    for start in range(0, size, len(values)):
        copy(values, vector(result, start, len(values)))
    return result


@structref.register
class _BoxType(numba.types.StructRef):
    pass


class Box(structref.StructRefProxy):
    """A pointer to `contents`. A generator with many arrays of its own compiles for seconds."""

    contents: Any


structref.define_proxy(Box, _BoxType, ["contents"])


@kernel
def box(contents: Any) -> Box:
    return Box(contents)
