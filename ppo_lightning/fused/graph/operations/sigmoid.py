"""The operation for `nn.Sigmoid`."""

import numpy as np
import torch

from ppo_lightning.fused.graph.operation import Activation
from ppo_lightning.fused.kernels.jit import AddressedKernel
from ppo_lightning.fused.kernels.program import DY, Y, flat
from ppo_lightning.fused.kernels.scalars import ONE, sigmoid


class Sigmoid(Activation):
    """Computes y = 1 / (1 + exp(-x)), in place."""

    calls = (torch.sigmoid, "sigmoid")
    in_place = True
    c = "for (int i = 0; i < $m; i++) $y[i] = 0.5f + 0.5f * tanhf(0.5f * $x[i]);"

    @AddressedKernel
    @staticmethod
    def forward(site: int, n: int) -> None:
        y = flat(site, Y, n)
        for i in range(len(y)):
            y[i] = sigmoid(y[i])

    @AddressedKernel
    @staticmethod
    def backward(site: int, n: int) -> None:
        """Compute dx = dy y (1 - y)."""
        y, d = flat(site, Y, n), flat(site, DY, n)
        for i in range(len(y)):
            d[i] *= y[i] * (ONE - y[i])

    @staticmethod
    def numpy(x: np.ndarray) -> np.ndarray:
        return 0.5 + 0.5 * np.tanh(0.5 * x)
