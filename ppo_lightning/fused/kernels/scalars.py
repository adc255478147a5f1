"""Float32 constants, and tanh and sigmoid in forms that vectorise, unlike the C library's."""

import numpy as np

from ppo_lightning.fused.kernels.jit import helper

ZERO, HALF, ONE = np.float32(0), np.float32(0.5), np.float32(1)
# tanh(x) = x P(x^2) / Q(x^2) within 4e-7 on [-8, 8]: a minimax fit, constant term first.
_P = tuple(np.array([1, 0.134437402, 0.00357069492, 2.18796495e-05, 1.52091041e-08], np.float32))
_Q = tuple(np.array([1, 0.467770681, 0.0261610148, 3.40980948e-04, 8.51384782e-07], np.float32))
_SATURATION = np.float32(8)


@helper
def tanh(x: np.float32) -> np.float32:
    """Return tanh(x) by a rational approximation. The clamping lets a NaN through."""
    x = _SATURATION if x > _SATURATION else x
    x = -_SATURATION if x < -_SATURATION else x
    s = x * x
    numerator = _P[0] + s * (_P[1] + s * (_P[2] + s * (_P[3] + s * _P[4])))
    return x * numerator / (_Q[0] + s * (_Q[1] + s * (_Q[2] + s * (_Q[3] + s * _Q[4]))))


@helper
def sigmoid(x: np.float32) -> np.float32:
    """Return 1 / (1 + exp(-x)), computed from `tanh`."""
    return HALF + HALF * tanh(HALF * x)
