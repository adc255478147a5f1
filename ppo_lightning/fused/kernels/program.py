"""Runs a network forward and backward in the kernels, from a table of its operations.

Each row of the table is called a site. It has the addresses of one operation's kernels, and a slot
for each array that they use. `graph/assembly.py` builds the table.

Values are laid out as [features, samples]. Then every loop runs along contiguous samples, whatever
the width, and weights keep PyTorch's layout.
"""

from typing import NamedTuple

import numpy as np

from ppo_lightning.fused.kernels.jit import array_helper, helper, threaded_kernel
from ppo_lightning.fused.kernels.numba_private import call_routine
from ppo_lightning.fused.kernels.pointers import floats_at, integers_at, matrix

# A site has the addresses of two kernels, and then an address and a size in each of these slots.
# The size of a value is that of one sample. What is absent or not wanted has a size of 0.
# The slots are NumPy integers, since Numba would compile a helper again for each plain `int`.
# X and X2 are the inputs and Y is the output. A leading D marks the loss's derivative for one.
FORWARD, BACKWARD = np.arange(2)
X, X2, Y, DX, DX2, DY = np.arange(2, 14, 2)
WEIGHT, BIAS, D_WEIGHT, D_BIAS, CONSTANTS, TABLE, SCRATCH = np.arange(14, 28, 2)
# A domain is what a value's columns stand for: the samples, or a set's elements. It has two
# numbers: the current count of columns, and for a set, the address of its `PackedSets` table.
# `DOMAIN` holds the output's domain, and `X_DOMAIN` that of `X`.
DOMAIN, X_DOMAIN, SITE_SIZE = np.arange(28, 34, 2)


class Program(NamedTuple):
    """A network in the form that kernels run: a table of operations, and its input and output.

    Attributes:
        sites: A row for each operation, in order. A kernel that it does not need has the address 0.
        samples: The samples' domain, whose first number is the current number of columns.
        input: The flat buffer for the input.
        output: The flat buffer for the output.
        d_output: The flat buffer for the loss's derivatives for the output.
        n_outputs: The size of one sample's output.
        capacity: The most samples that the program takes at a time.
        multiple: The number of samples is padded to a multiple of this.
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
    """Return one of a layer's inputs, outputs or their derivatives, flat, for `n` samples.

    `site` is the address of the layer's record of arrays, and `slot`, such as `X`, picks one.
    """
    fields = integers_at(site, SITE_SIZE)
    return floats_at(fields[slot], fields[slot + 1] * n)


@array_helper
def values(site: int, slot: int, n: int) -> np.ndarray:
    """Return one of a layer's inputs, outputs or their derivatives as a [features, n] matrix.

    `site` is the address of the layer's record of arrays, and `slot`, such as `X`, picks one.
    """
    return matrix(flat(site, slot, n), 0, integers_at(site, SITE_SIZE)[slot + 1], n)


@array_helper
def numbers(site: int, slot: int) -> np.ndarray:
    """Return a layer's parameter, gradient, constants or scratch space as a flat vector.

    `site` is the address of the layer's record of arrays, and `slot`, such as `BIAS`, picks one.
    """
    return flat(site, slot, 1)


@array_helper
def table(site: int) -> np.ndarray:
    """Return a layer's fixed integers, such as indices or sizes, as `Operation.table` gave them.

    `site` is the address of the layer's record of arrays.
    """
    fields = integers_at(site, SITE_SIZE)
    return integers_at(fields[TABLE], fields[TABLE + 1])


@array_helper
def domain(site: int, slot: int) -> np.ndarray:
    """Return how many samples or set elements a layer runs over, and where any elements are stored.

    `site` is the address of the layer's record of arrays. `slot` is `DOMAIN` to ask about its
    output, or `X_DOMAIN` about its input.
    """
    return integers_at(integers_at(site, SITE_SIZE)[slot], 2)


@helper
def padded(program: Program, n: int) -> int:
    """Round a batch size `n` up to the multiple that the compiled network's layers need."""
    return (n + program.multiple - 1) // program.multiple * program.multiple


@array_helper
def _call(program: Program, index: int, direction: int) -> None:
    """Run the forward or the backward function of the network's layer `index`, if it has one."""
    routine, site = program.sites[index, direction], np.intp(program.sites[index].ctypes.data)
    if routine != 0:
        call_routine(routine, site, domain(site, DOMAIN)[0])  # type: ignore[call-arg]


@array_helper
def forward(program: Program, inputs: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Run a compiled network on `inputs[rows]`, and return a [outputs, padded samples] matrix."""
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
    """Backpropagate `d_output` through the last `forward`, and add to each weight's gradient."""
    for index in range(len(program.sites) - 1, -1, -1):
        _call(program, index, BACKWARD)


@helper
def move_gradients(program: Program, offset: int) -> None:
    """Make `backward` add the weights' gradients `offset` bytes further on, in another buffer."""
    for index in range(len(program.sites)):
        program.sites[index, D_WEIGHT] += offset
        program.sites[index, D_BIAS] += offset


@threaded_kernel
def evaluate(program: Program, inputs: np.ndarray, rows: np.ndarray, result: np.ndarray) -> None:
    """Run a compiled network on `inputs[rows]`, and write each row's first output into `result`."""
    for start in range(0, len(rows), program.capacity):
        tile = rows[start : start + program.capacity]
        output = forward(program, inputs, tile)
        for sample in range(len(tile)):
            result[start + sample] = output[0, sample]
