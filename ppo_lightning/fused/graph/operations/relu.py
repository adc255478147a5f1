"""The operation for `nn.ReLU`."""

import numpy as np
import torch
from torch.nn import functional

from ppo_lightning.fused.graph.operation import Activation
from ppo_lightning.fused.kernels.jit import AddressedKernel
from ppo_lightning.fused.kernels.program import DY, Y, flat
from ppo_lightning.fused.kernels.scalars import ZERO


class Relu(Activation):
    """Computes y = max(x, 0), in place."""

    calls = (torch.relu, functional.relu, "relu")
    in_place = True
    c = "for (int i = 0; i < $m; i++) $y[i] = $x[i] < 0 ? 0 : $x[i];"

    @AddressedKernel
    @staticmethod
    def forward(site: int, n: int) -> None:
        y = flat(site, Y, n)
        for i in range(len(y)):
            # Without `abs`, this compiles to a masked store, which takes four times as long on AMD.
            y[i] = ZERO if y[i] < ZERO else abs(y[i])

    @AddressedKernel
    @staticmethod
    def backward(site: int, n: int) -> None:
        """Compute dx = dy where y > 0, and dx = 0 elsewhere."""
        y, d = flat(site, Y, n), flat(site, DY, n)
        for i in range(len(y)):
            d[i] = d[i] if y[i] > ZERO else ZERO

    @staticmethod
    def numpy(x: np.ndarray) -> np.ndarray:
        # Only on many numbers is `clip` the quicker.
        return np.maximum(x, 0) if x.size < 4096 else x.clip(0, np.inf)
