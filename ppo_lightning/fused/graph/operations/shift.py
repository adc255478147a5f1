"""The operation for adding a constant."""

import numpy as np

from ppo_lightning.fused.graph.operation import Activation
from ppo_lightning.fused.kernels.jit import AddressedKernel
from ppo_lightning.fused.kernels.pointers import copy
from ppo_lightning.fused.kernels.program import CONSTANTS, DX, DY, X, Y, flat, numbers


class Shift(Activation):
    """Computes y = x + offset, for a constant offset."""

    c = "for (int i = 0; i < $m; i++) $y[i] = $x[i] + $offset;"

    @AddressedKernel
    @staticmethod
    def forward(site: int, n: int) -> None:
        x, y, offset = flat(site, X, n), flat(site, Y, n), numbers(site, CONSTANTS)[0]
        for i in range(len(y)):
            y[i] = x[i] + offset

    @AddressedKernel
    @staticmethod
    def backward(site: int, n: int) -> None:
        copy(flat(site, DY, n), flat(site, DX, n))

    @staticmethod
    def numpy(x: np.ndarray, offset: float) -> np.ndarray:
        return x + offset
