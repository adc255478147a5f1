"""The operation for `nn.SiLU`."""

import numpy as np
from torch.nn import functional

from ppo_lightning.fused.graph.operation import Activation
from ppo_lightning.fused.kernels.jit import AddressedKernel
from ppo_lightning.fused.kernels.program import DX, DY, X, Y, flat
from ppo_lightning.fused.kernels.scalars import ONE, sigmoid


class Silu(Activation):
    """Computes y = x sigmoid(x)."""

    calls = (functional.silu,)
    c = "for (int i = 0; i < $m; i++) $y[i] = $x[i] * (0.5f + 0.5f * tanhf(0.5f * $x[i]));"

    @AddressedKernel
    @staticmethod
    def forward(site: int, n: int) -> None:
        x, y = flat(site, X, n), flat(site, Y, n)
        for i in range(len(y)):
            y[i] = x[i] * sigmoid(x[i])

    @AddressedKernel
    @staticmethod
    def backward(site: int, n: int) -> None:
        """Compute dx = dy s (1 + x (1 - s)), where s = sigmoid(x)."""
        x, dy, dx = flat(site, X, n), flat(site, DY, n), flat(site, DX, n)
        for i in range(len(dx)):
            s = sigmoid(x[i])
            dx[i] = dy[i] * s * (ONE + x[i] * (ONE - s))

    @staticmethod
    def numpy(x: np.ndarray) -> np.ndarray:
        return x * (0.5 + 0.5 * np.tanh(0.5 * x))
