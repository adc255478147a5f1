"""The operation for `nn.LeakyReLU`."""

import numpy as np
from torch.nn import functional

from ppo_lightning.fused.graph.operation import Activation, GraphValue
from ppo_lightning.fused.kernels.jit import AddressedKernel
from ppo_lightning.fused.kernels.program import CONSTANTS, DX, DY, X, Y, flat, numbers
from ppo_lightning.fused.kernels.scalars import ZERO


class LeakyRelu(Activation):
    """Computes y = x above 0, and y = slope x below."""

    calls = (functional.leaky_relu,)
    c = "for (int i = 0; i < $m; i++) $y[i] = $x[i] > 0 ? $x[i] : $slope * $x[i];"

    def __init__(self, input: GraphValue, negative_slope: float = 0.01) -> None:
        super().__init__(input, slope=float(negative_slope))

    @AddressedKernel
    @staticmethod
    def forward(site: int, n: int) -> None:
        slope = numbers(site, CONSTANTS)[0]
        x, y = flat(site, X, n), flat(site, Y, n)
        for i in range(len(y)):
            y[i] = x[i] if x[i] > ZERO else slope * x[i]

    @AddressedKernel
    @staticmethod
    def backward(site: int, n: int) -> None:
        """Compute dx = dy above 0, and dx = slope dy below."""
        slope = numbers(site, CONSTANTS)[0]
        x, dy, dx = flat(site, X, n), flat(site, DY, n), flat(site, DX, n)
        for i in range(len(dx)):
            dx[i] = dy[i] if x[i] > ZERO else slope * dy[i]

    @staticmethod
    def numpy(x: np.ndarray, slope: float) -> np.ndarray:
        return np.where(x > 0, x, slope * x)
