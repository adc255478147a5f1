"""The operation for `nn.Tanh`."""

import numpy as np
import torch

from ppo_lightning.fused.graph.operation import Activation
from ppo_lightning.fused.kernels.jit import AddressedKernel
from ppo_lightning.fused.kernels.program import DY, Y, flat
from ppo_lightning.fused.kernels.scalars import ONE, tanh


class Tanh(Activation):
    """Computes y = tanh(x), in place."""

    calls = (torch.tanh, "tanh")
    in_place = True
    c = "for (int i = 0; i < $m; i++) $y[i] = tanhf($x[i]);"

    @AddressedKernel
    @staticmethod
    def forward(site: int, n: int) -> None:
        y = flat(site, Y, n)
        for i in range(len(y)):
            y[i] = tanh(y[i])

    @AddressedKernel
    @staticmethod
    def backward(site: int, n: int) -> None:
        """Compute dx = dy (1 - y^2)."""
        y, d = flat(site, Y, n), flat(site, DY, n)
        for i in range(len(y)):
            d[i] *= ONE - y[i] * y[i]

    @staticmethod
    def numpy(x: np.ndarray) -> np.ndarray:
        return np.tanh(x)
