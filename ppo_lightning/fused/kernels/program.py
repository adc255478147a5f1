"""A network as the kernels run it: a table with a row, or site, for each of its operations.

Values are [numbers, samples]. Then every loop runs along contiguous samples, whatever the width,
and weights keep PyTorch's layout.
"""

from typing import NamedTuple

import numpy as np

from ppo_lightning.fused.kernels.jit import array_helper, helper, kernel
from ppo_lightning.fused.kernels.numba_private import call_routine
from ppo_lightning.fused.kernels.pointers import floats_at, integers_at, matrix

# A site has the addresses of two routines, and then an address and a size in each of these slots.
# The size of a value is that of one sample. What is absent or not wanted has a size of 0.
# Numba would compile a helper again for each plain `int` that it is given.
# A domain is the samples, or a set's elements. It has two numbers: how many columns its values
# have at present, and for a set, the address of the `PackedSets` table that they are taken from.
FORWARD, BACKWARD = np.arange(2)
X, X2, Y, DX, DX2, DY = np.arange(2, 14, 2)
WEIGHT, BIAS, D_WEIGHT, D_BIAS, CONSTANTS, TABLE, SCRATCH = np.arange(14, 28, 2)
# Each of these holds a domain: that of the output, and that of `X`.
DOMAIN, X_DOMAIN, SITE_SIZE = np.arange(28, 34, 2)


class Program(NamedTuple):
    """It takes up to `capacity` samples at a time, and pads them to a `multiple`.

    A routine that a site does not need has the address 0.
    """

    sites: np.ndarray
    samples: np.ndarray
    input: np.ndarray
    output: np.ndarray
    d_output: np.ndarray
    n_outputs: int
    capacity: int
    multiple: int


@array_helper
def flat(site: int, slot: int, n: int) -> np.ndarray:
    """A value or its derivative, as one vector."""
    fields = integers_at(site, SITE_SIZE)
    return floats_at(fields[slot], fields[slot + 1] * n)


@array_helper
def values(site: int, slot: int, n: int) -> np.ndarray:
    """The same as [numbers, samples]."""
    return matrix(flat(site, slot, n), 0, integers_at(site, SITE_SIZE)[slot + 1], n)


@array_helper
def numbers(site: int, slot: int) -> np.ndarray:
    """A parameter, its gradient, the constants or the scratch."""
    return flat(site, slot, 1)


@array_helper
def table(site: int) -> np.ndarray:
    fields = integers_at(site, SITE_SIZE)
    return integers_at(fields[TABLE], fields[TABLE + 1])


@array_helper
def domain(site: int, slot: int) -> np.ndarray:
    return integers_at(integers_at(site, SITE_SIZE)[slot], 2)


@helper
def padded(program: Program, n: int) -> int:
    return (n + program.multiple - 1) // program.multiple * program.multiple


@array_helper
def _call(program: Program, index: int, direction: int) -> None:
    routine, site = program.sites[index, direction], np.intp(program.sites[index].ctypes.data)
    if routine != 0:
        call_routine(routine, site, domain(site, DOMAIN)[0])  # type: ignore[call-arg]


@array_helper
def forward(program: Program, inputs: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The output for `inputs[rows]`. It has the padding's columns too."""
    n = program.samples[0] = padded(program, len(rows))
    x = matrix(program.input, 0, inputs.shape[1], n)
    # A cache line of samples at a time, or a long input would evict each line before it is full.
    for start in range(0, n, 16):
        for j in range(len(x)):
            for sample in range(start, min(start + 16, n)):
                x[j, sample] = inputs[rows[min(sample, len(rows) - 1)], j]
    for index in range(len(program.sites)):
        _call(program, index, FORWARD)
    return matrix(program.output, 0, program.n_outputs, n)


@helper
def backward(program: Program) -> None:
    """From `d_output`, for the columns of the last `forward`: add to each weight's gradient."""
    for index in range(len(program.sites) - 1, -1, -1):
        _call(program, index, BACKWARD)


@kernel
def evaluate(program: Program, inputs: np.ndarray, rows: np.ndarray, result: np.ndarray) -> None:
    """Fill `result` with the first number of the output for each of the `rows`."""
    for start in range(0, len(rows), program.capacity):
        tile = rows[start : start + program.capacity]
        output = forward(program, inputs, tile)
        for sample in range(len(tile)):
            result[start + sample] = output[0, sample]
