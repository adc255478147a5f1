"""The operation that one-hot encodes discrete observations."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ppo_lightning.fused.graph.operation import GraphValue, Operation
from ppo_lightning.fused.kernels.jit import AddressedKernel
from ppo_lightning.fused.kernels.pointers import clear
from ppo_lightning.fused.kernels.program import X, Y, flat, table, values
from ppo_lightning.fused.kernels.scalars import ONE


class OneHot(Operation):
    """Turns each index in a value into a one-hot vector, and puts the vectors side by side.

    `starts` has the offset of each vector, and then the end of the last. Indices have no
    derivative, so there is no `backward`.
    """

    c = """
for (int i = 0; i < $m; i++) $y[i] = 0;
for (int i = 0; i < $n; i++)
    if ($x[i] >= 0 && $x[i] < $starts[i + 1] - $starts[i]) $y[$starts[i] + (int)$x[i]] = 1;"""

    def __init__(self, indices: GraphValue, starts: np.ndarray) -> None:
        super().__init__((indices,), (int(starts[-1]),))
        self._starts = starts

    def table(self) -> Iterable[int]:
        return self._starts

    def arguments(self) -> dict[str, Any]:
        return {"starts": self._starts}

    @AddressedKernel
    @staticmethod
    def forward(site: int, n: int) -> None:
        indices, y, starts = values(site, X, n), values(site, Y, n), table(site)
        clear(flat(site, Y, n))
        for row in range(len(indices)):
            for sample in range(n):
                y[starts[row] + int(indices[row, sample]), sample] = ONE

    @staticmethod
    def numpy(indices: np.ndarray, starts: np.ndarray) -> np.ndarray:
        y = np.zeros((len(indices), starts[-1]), np.float32)
        np.put_along_axis(y, indices.astype(int) + starts[:-1], 1, 1)
        return y
