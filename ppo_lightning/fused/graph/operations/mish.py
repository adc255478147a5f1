"""The operation for `nn.Mish`."""

import numpy as np
from torch.nn import functional

from ppo_lightning.fused.graph.operation import Activation
from ppo_lightning.fused.kernels.jit import AddressedKernel, helper
from ppo_lightning.fused.kernels.program import DX, DY, X, Y, flat
from ppo_lightning.fused.kernels.scalars import ONE, sigmoid


@helper
def _gate(s: np.float32) -> np.float32:
    """Return tanh(softplus(x)) from s = sigmoid(x), as (1 - q) / (1 + q), where q = (1 - s)^2."""
    q = (ONE - s) * (ONE - s)
    return (ONE - q) / (ONE + q)


class Mish(Activation):
    """Computes y = x tanh(softplus(x))."""

    calls = (functional.mish,)
    c = "for (int i = 0; i < $m; i++) $y[i] = $x[i] * tanhf(log1pf(expf(fminf($x[i], 20))));"

    @AddressedKernel
    @staticmethod
    def forward(site: int, n: int) -> None:
        x, y = flat(site, X, n), flat(site, Y, n)
        for i in range(len(y)):
            y[i] = x[i] * _gate(sigmoid(x[i]))

    @AddressedKernel
    @staticmethod
    def backward(site: int, n: int) -> None:
        """Compute dx = dy (t + x s (1 - t^2)), where t = tanh(softplus(x)) and s = sigmoid(x)."""
        x, dy, dx = flat(site, X, n), flat(site, DY, n), flat(site, DX, n)
        for i in range(len(dx)):
            s = sigmoid(x[i])
            t = _gate(s)
            dx[i] = dy[i] * (t + x[i] * s * (ONE - t * t))

    @staticmethod
    def numpy(x: np.ndarray) -> np.ndarray:
        return x * np.tanh(np.logaddexp(x, 0))
