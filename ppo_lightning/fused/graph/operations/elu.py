"""The operation for `nn.ELU`."""

import numpy as np
from torch.nn import functional

from ppo_lightning.fused.graph.operation import Activation, GraphValue
from ppo_lightning.fused.kernels.jit import AddressedKernel, helper
from ppo_lightning.fused.kernels.program import CONSTANTS, DX, DY, X, Y, flat, numbers
from ppo_lightning.fused.kernels.scalars import HALF, ONE, ZERO, tanh


@helper
def _expm1(x: np.float32) -> np.float32:
    """Return exp(x) - 1 for x <= 0, as 2 t / (1 - t), where t = tanh(x / 2)."""
    t = tanh(HALF * x)
    return (t + t) / (ONE - t)


class Elu(Activation):
    """Computes y = x above 0, and y = alpha (exp(x) - 1) below."""

    calls = (functional.elu,)
    c = "for (int i = 0; i < $m; i++) $y[i] = $x[i] > 0 ? $x[i] : $alpha * expm1f($x[i]);"

    def __init__(self, input: GraphValue, alpha: float = 1.0) -> None:
        super().__init__(input, alpha=float(alpha))

    @AddressedKernel
    @staticmethod
    def forward(site: int, n: int) -> None:
        alpha = numbers(site, CONSTANTS)[0]
        x, y = flat(site, X, n), flat(site, Y, n)
        for i in range(len(y)):
            y[i] = x[i] if x[i] > ZERO else alpha * _expm1(x[i])

    @AddressedKernel
    @staticmethod
    def backward(site: int, n: int) -> None:
        """Compute dx = dy above 0, and dx = dy alpha exp(x) below."""
        alpha = numbers(site, CONSTANTS)[0]
        x, dy, dx = flat(site, X, n), flat(site, DY, n), flat(site, DX, n)
        for i in range(len(dx)):
            dx[i] = dy[i] if x[i] > ZERO else dy[i] * alpha * (_expm1(x[i]) + ONE)

    @staticmethod
    def numpy(x: np.ndarray, alpha: float) -> np.ndarray:
        return np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))
