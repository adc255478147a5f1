"""The operation for `nn.GELU`."""

import math

import numpy as np
from torch.nn import functional

from ppo_lightning.fused.graph.operation import Activation, GraphValue
from ppo_lightning.fused.kernels.jit import AddressedKernel, helper
from ppo_lightning.fused.kernels.program import (
    CONSTANTS,
    DX,
    DY,
    X,
    Y,
    flat,
    numbers,
)
from ppo_lightning.fused.kernels.scalars import HALF, ONE, ZERO, tanh

# P(x) = sigmoid(2 u), where u = x (a + b x^2 + c x^4 + ...). Exact to 6e-7 on [-6, 6], by a fit.
_EXACT = (
    0.797878593,
    0.0363586988,
    -5.77859914e-05,
    -4.61591158e-05,
    2.57030694e-06,
    -4.48213546e-08,
)
_BY_TANH = (math.sqrt(2 / math.pi), 0.044715 * math.sqrt(2 / math.pi), 0.0, 0.0, 0.0, 0.0)
_SATURATION = np.float32(6)
# Past this, tanh's own error is all that is left of the density.
_FLAT = np.float32(1 - 1e-6)


@helper
def _probability_and_density(
    x: np.float32, k: tuple[np.float32, ...]
) -> tuple[np.float32, np.float32]:
    """Return the normal distribution function P(x) and P'(x), approximated by polynomial `k`."""
    x = _SATURATION if x > _SATURATION else x
    x = -_SATURATION if x < -_SATURATION else x
    s = x * x
    t = tanh(x * (k[0] + s * (k[1] + s * (k[2] + s * (k[3] + s * (k[4] + s * k[5]))))))
    higher = np.float32(7) * k[3] + s * (np.float32(9) * k[4] + s * np.float32(11) * k[5])
    slope = k[0] + s * (np.float32(3) * k[1] + s * (np.float32(5) * k[2] + s * higher))
    return HALF + HALF * t, HALF * (ONE - t * t) * slope if abs(t) < _FLAT else ZERO


@helper
def _coefficients(site: int) -> tuple[np.float32, ...]:
    """Return the six coefficients of the polynomial in GELU's approximation."""
    k = numbers(site, CONSTANTS)
    return k[0], k[1], k[2], k[3], k[4], k[5]


class Gelu(Activation):
    """Computes y = x P(x), where P approximates the normal distribution function."""

    calls = (functional.gelu,)
    c = """
for (int i = 0; i < $m; i++) {
    float x = fminf(fmaxf($x[i], -6), 6), s = x * x;
    float u = x * ($a + s * ($b + s * ($c + s * ($d + s * ($e + s * $f)))));
    $y[i] = $x[i] * (0.5f + 0.5f * tanhf(u));
}"""

    def __init__(self, input: GraphValue, approximate: str = "none") -> None:
        coefficients = _BY_TANH if approximate == "tanh" else _EXACT
        super().__init__(input, **dict(zip("abcdef", coefficients, strict=True)))

    @AddressedKernel
    @staticmethod
    def forward(site: int, n: int) -> None:
        x, y, k = flat(site, X, n), flat(site, Y, n), _coefficients(site)
        for i in range(len(y)):
            y[i] = x[i] * _probability_and_density(x[i], k)[0]

    @AddressedKernel
    @staticmethod
    def backward(site: int, n: int) -> None:
        """Compute dx = dy (P(x) + x P'(x))."""
        x, dy, dx, k = flat(site, X, n), flat(site, DY, n), flat(site, DX, n), _coefficients(site)
        for i in range(len(dx)):
            probability, density = _probability_and_density(x[i], k)
            dx[i] = dy[i] * (probability + x[i] * density)

    @staticmethod
    def numpy(x: np.ndarray, **coefficients: float) -> np.ndarray:
        near = x.clip(-6, 6)
        u = near * np.polyval([*coefficients.values()][::-1], near * near)
        return x * (0.5 + 0.5 * np.tanh(u))
