"""Lays a graph of operations out in memory, as a `Program` that the kernels can run."""

import functools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ppo_lightning.envs.spaces.sets import FEW_ELEMENTS, SMALLER_SETS, PackedSets
from ppo_lightning.fused.graph.operation import GraphValue, Operation, in_order
from ppo_lightning.fused.graph.operations.concatenation import Concatenation
from ppo_lightning.fused.graph.operations.gather import MULTIPLE, Gather
from ppo_lightning.fused.kernels import program as slots
from ppo_lightning.fused.kernels.jit import AddressedKernel
from ppo_lightning.fused.kernels.pointers import add, copy, zeros
from ppo_lightning.fused.kernels.program import DX, DY, Program, X, Y, flat
from ppo_lightning.settings.memory_limit import require_memory


@AddressedKernel
def _copy_in(site: int, n: int) -> None:
    """Copy a layer's input to its output array, so that it can work in place on the copy."""
    copy(flat(site, X, n), flat(site, Y, n))


@AddressedKernel
def _add_back(site: int, n: int) -> None:
    """Add one layer's share of a derivative to the total, for a value that feeds several layers."""
    add(flat(site, DY, n), flat(site, DX, n))


# A value's array, and the size of one sample.
Slot = tuple[np.ndarray, int]


class OperationSite(NamedTuple):
    """One layer of a compiled network: its forward and backward functions, and their arrays.

    `arrays` maps each role, such as `X` (the input) or `WEIGHT`, to its array and its size.
    """

    forward: AddressedKernel | None
    backward: AddressedKernel | None
    arrays: Mapping[Any, Slot]


class ProgramBuilder:
    """Allocates the arrays for a traced network, and builds the `Program` that compiled code runs.

    The `program` computes the `outputs`, flattened and concatenated. It holds raw addresses, so it
    is valid only while this builder is alive.

    It has room for `capacity` samples, which together have up to `elements[k]` elements of set k.
    Its backward pass adds to the `gradients` of the parameters that have an entry there.
    """

    def __init__(
        self,
        input: Operation,
        outputs: Sequence[GraphValue],
        capacity: int,
        elements: Sequence[int],
        gradients: Mapping[Tensor, np.ndarray],
    ) -> None:
        last = Concatenation.read(
            [GraphValue(one.source, (one.size,)) for one in outputs], 1
        ).source
        operations = in_order([input.output, last.output], lambda one: one.kernel_inputs())
        multiple = math.lcm(*(operation.multiple for operation in operations))
        capacity, self.elements = -(-capacity // multiple) * multiple, elements
        self._sets = {one.number: one for one in operations if isinstance(one, Gather)}
        self._capacities: dict[Operation | None, int] = {None: capacity}
        self._capacities |= {one: elements[k] + MULTIPLE for k, one in self._sets.items()}
        if self._sets and max(elements) > FEW_ELEMENTS:
            # Zeros take no memory until they are used, and then it is too late to refuse.
            own = [one for one in operations if not one.in_place]
            numbers = sum(one.size * self._capacities[one.domain] for one in own)
            scratch = sum(one.scratch(self._capacities[one.domain]) for one in own)
            cause = f"A batch of sets with room for {max(elements):,} elements"
            needed = 4 * (numbers * (1 + bool(gradients)) + scratch)
            require_memory(needed, cause, advice=SMALLER_SETS)
        self._domains = {domain: np.zeros(2, np.int64) for domain in self._capacities}
        self._gradients = gradients
        self._readers = Counter(x.source for one in operations for x in one.kernel_inputs() if x)
        self._placed = Counter[Operation]()
        self._values = {input: self._allocate(input)}
        # Only the operations that a gradient flows through have an entry.
        self._derivatives: dict[Operation, Slot] = {}
        self._sites: list[OperationSite] = []
        for operation in operations[1:]:
            self._place(operation)
        ends = (
            self._values[input],
            self._values[last],
            self._derivatives.get(last, self._allocate(last)),
        )
        self._fields = self._domains[None], *(end[0] for end in ends), last.size, capacity, multiple

    def __getstate__(self) -> dict[str, Any]:
        """Pickle only the kernels and the arrays, from which another process builds a `program`."""
        return {"_sites": self._sites, "_fields": self._fields}

    @functools.cached_property
    def program(self) -> Program:
        """The compiled network: a table of its code and array addresses in this process."""
        table = np.zeros((len(self._sites), slots.SITE_SIZE), np.int64)
        for row, (forward, backward, arrays) in zip(table, self._sites, strict=True):
            row[:2] = [routine.address if routine else 0 for routine in (forward, backward)]
            for slot, (array, size) in arrays.items():
                row[slot : slot + 2] = array.ctypes.data, size
        return Program(table, *self._fields)  # type: ignore[arg-type]

    def read_from(self, sets: Sequence[PackedSets]) -> None:
        """Make the compiled network read the set observations `sets`, until the next call."""
        self._tables = [np.ascontiguousarray(one.table, np.float32) for one in sets]
        for number, gather in self._sets.items():
            self._domains[gather][1] = self._tables[number].ctypes.data

    def _allocate(self, operation: Operation) -> Slot:
        """Allocate a zeroed array for an operation's output, or for that output's derivative."""
        return zeros(operation.size * self._capacities[operation.domain]), operation.size

    def _add_site(
        self,
        at: Operation,
        forward: AddressedKernel | None,
        backward: AddressedKernel | None,
        arrays: Mapping[Any, Any],
    ) -> None:
        """Append a layer to the compiled network, over the same samples or set elements as `at`.

        An entry of `arrays` is a pair (array, size of one sample), None, or a bare array such as a
        weight, whose size is then its own.
        """
        sized = {slots.DOMAIN: self._domains[at.domain], **arrays}
        sized = {k: (v, v.size) if isinstance(v, np.ndarray) else v for k, v in sized.items()}
        self._sites.append(OperationSite(forward, backward, {k: v for k, v in sized.items() if v}))

    def _place(self, operation: Operation) -> None:
        """Allocate an operation's output and derivative, and append its step to the program."""
        sources = [x and x.source for x in operation.kernel_inputs()]
        gradients = [
            None if p is None else self._gradients.get(p)
            for p in (operation.weight, operation.bias)
        ]
        learns = any(one is not None for one in gradients) or any(
            map(self._derivatives.__contains__, sources)
        )
        arrays: dict[Any, Any] = {}
        for slot, d_slot, source in zip((X, slots.X2), (DX, slots.DX2), sources, strict=False):
            if source is not None:
                arrays[slot], arrays[d_slot] = self._values[source], self._derivative_for(source)
        if not operation.in_place:
            arrays[Y], arrays[DY] = (
                self._allocate(operation),
                self._allocate(operation) if learns else None,
            )
        else:
            arrays[Y], arrays[DY] = arrays[X], arrays[DX]
            # Its source's output may be needed again, by another reader or by its own backward.
            if sources[0] and (self._readers[sources[0]] > 1 or sources[0].in_place):
                arrays[Y] = self._allocate(operation)
                self._add_site(operation, _copy_in, None, {X: arrays[X], Y: arrays[Y]})
        self._values[operation] = arrays[Y]
        if learns:
            self._derivatives[operation] = arrays[DY]
        fixed = {
            slots.WEIGHT: _numbers(operation.weight),
            slots.BIAS: _numbers(operation.bias),
            slots.D_WEIGHT: gradients[0],
            slots.D_BIAS: gradients[1],
            slots.CONSTANTS: np.array([*operation.constants.values()], np.float32),
            slots.TABLE: np.array(operation.table(), np.int64),
            slots.SCRATCH: zeros(operation.scratch(self._capacities[operation.domain])),
            slots.X_DOMAIN: self._domains[operation.inputs[0].source.domain],
        }
        backward = operation.backward if learns else None
        self._add_site(operation, operation.forward, backward, arrays | fixed)

    def _derivative_for(self, source: Operation) -> Slot | None:
        """Return the array where the next layer that reads `source` writes its derivative for it.

        A backward kernel overwrites its array, so readers cannot share one. The last reader runs
        backward first and writes the total, and the others' parts are then added to it. The result
        is None if no gradient flows through `source`.
        """
        self._placed[source] += 1
        total = self._derivatives.get(source)
        if total is None or self._placed[source] == self._readers[source]:
            return total
        self._add_site(source, None, _add_back, {DY: (own := self._allocate(source)), DX: total})
        return own


def _numbers(parameter: Tensor | None) -> np.ndarray | None:
    """Return a flat NumPy view of a parameter in its memory order, or None for no parameter."""
    return None if parameter is None else parameter.detach().numpy().ravel("K")
