"""Lay a graph out in memory, as a program that the kernels can run."""

import functools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ppo_lightning.graph.operation import Operation, Value, in_order
from ppo_lightning.graph.operations.concatenation import Concatenation
from ppo_lightning.kernels import program as slots
from ppo_lightning.kernels.jit import Routine
from ppo_lightning.kernels.pointers import add, copy, zeros
from ppo_lightning.kernels.program import DX, DY, Program, X, Y, flat


@Routine
def _copy_in(site: int, n: int) -> None:
    copy(flat(site, X, n), flat(site, Y, n))


@Routine
def _add_back(site: int, n: int) -> None:
    add(flat(site, DY, n), flat(site, DX, n))


class Site(NamedTuple):
    forward: Routine | None
    backward: Routine | None
    arrays: Mapping[int, np.ndarray | None]


class Assembly:
    """`program` gives the `outputs`, flat and one after another. It is valid while this lives.

    Its backward pass adds to the `gradients` of the parameters that have one there.
    """

    def __init__(
        self,
        input: Operation,
        outputs: Sequence[Value],
        capacity: int,
        gradients: Mapping[Tensor, np.ndarray],
    ) -> None:
        last = Concatenation.read([Value(one.source, (one.size,)) for one in outputs], 1).source
        operations = in_order([input.output, last.output], lambda one: one.kernel_inputs())
        multiple = math.lcm(*(operation.multiple for operation in operations))
        self._capacity, self._gradients = -(-capacity // multiple) * multiple, gradients
        self._readers = Counter(x.source for one in operations for x in one.kernel_inputs() if x)
        self._placed = Counter[Operation]()
        self._values = {input: self._room(input.size)}
        # Only for what a gradient flows through.
        self._derivatives: dict[Operation, np.ndarray] = {}
        self._sites: list[Site] = []
        for operation in operations[1:]:
            self._place(operation)
        d_output = self._derivatives.get(last, self._room(last.size))
        ends = self._values[input], self._values[last], d_output
        self._fields = *ends, last.size, self._capacity, multiple

    def __getstate__(self) -> dict[str, Any]:
        """The routines and the arrays, from which another process makes its own `program`."""
        return {name: vars(self)[name] for name in ("_sites", "_fields", "_capacity")}

    @functools.cached_property
    def program(self) -> Program:
        table = np.zeros((len(self._sites), slots.SITE_SIZE), np.int64)
        for row, (forward, backward, arrays) in zip(table, self._sites, strict=True):
            row[:2] = [routine.address if routine else 0 for routine in (forward, backward)]
            for slot, array in arrays.items():
                if array is not None:
                    size = array.size // (self._capacity if slot <= DY else 1)
                    row[slot : slot + 2] = array.ctypes.data, size
        return Program(table, *self._fields)

    def _room(self, size: int) -> np.ndarray:
        return zeros(size * self._capacity)

    def _place(self, operation: Operation) -> None:
        sources = [x and x.source for x in operation.kernel_inputs()]
        gradients = [
            None if p is None else self._gradients.get(p)
            for p in (operation.weight, operation.bias)
        ]
        learns = any(one is not None for one in gradients) or any(
            map(self._derivatives.__contains__, sources)
        )
        arrays: dict[int, np.ndarray | None] = {}
        for slot, d_slot, source in zip((X, slots.X2), (DX, slots.DX2), sources, strict=False):
            if source is not None:
                arrays[slot], arrays[d_slot] = self._values[source], self._derivative_for(source)
        if not operation.in_place:
            arrays[Y], arrays[DY] = (
                self._room(operation.size),
                self._room(operation.size) if learns else None,
            )
        else:
            arrays[Y], arrays[DY] = arrays[X], arrays[DX]
            # Its source's output may be needed again, by another reader or by its own backward.
            if sources[0] and (self._readers[sources[0]] > 1 or sources[0].in_place):
                arrays[Y] = self._room(operation.size)
                self._sites.append(Site(_copy_in, None, {X: arrays[X], Y: arrays[Y]}))
        self._values[operation] = arrays[Y]  # type: ignore[assignment]
        if learns:
            self._derivatives[operation] = arrays[DY]  # type: ignore[assignment]
        fixed = {
            slots.WEIGHT: _numbers(operation.weight),
            slots.BIAS: _numbers(operation.bias),
            slots.D_WEIGHT: gradients[0],
            slots.D_BIAS: gradients[1],
            slots.CONSTANTS: np.array([*operation.constants.values()], np.float32),
            slots.TABLE: np.array(operation.table(), np.int64),
            slots.SCRATCH: zeros(operation.scratch(self._capacity)),
        }
        backward = operation.backward if learns else None
        self._sites.append(Site(operation.forward, backward, arrays | fixed))

    def _derivative_for(self, source: Operation) -> np.ndarray | None:
        """Where one more reader of `source` leaves its part of the derivative.

        Each overwrites its own. The last reader goes backward first, and the others' are added.
        """
        self._placed[source] += 1
        if (total := self._derivatives.get(source)) is None or self._placed[
            source
        ] == self._readers[source]:
            return total
        self._sites.append(Site(None, _add_back, {DY: (own := self._room(source.size)), DX: total}))
        return own


def _numbers(parameter: Tensor | None) -> np.ndarray | None:
    return None if parameter is None else parameter.detach().numpy().ravel("K")
