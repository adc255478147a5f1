"""Float32 constants, and tanh, sigmoid and exp in forms that vectorise, unlike the C library's."""

import numpy as np

from ppo_lightning.fused.kernels.jit import helper

ZERO, HALF, ONE = np.float32(0), np.float32(0.5), np.float32(1)
# tanh(x) = x P(x^2) / Q(x^2) within 4e-7 on [-8, 8]: a minimax fit, constant term first.
_P = tuple(np.array([1, 0.134437402, 0.00357069492, 2.18796495e-05, 1.52091041e-08], np.float32))
_Q = tuple(np.array([1, 0.467770681, 0.0261610148, 3.40980948e-04, 8.51384782e-07], np.float32))
_SATURATION = np.float32(8)
# The Taylor series of exp(r), within 2e-7 for |r| <= ln(2) / 2.
_E = tuple(1 / np.array([1, 1, 2, 6, 24, 120, 720], np.float32))
_LN_2, _LONGEST_DECAY = np.float32(np.log(2)), np.float32(40)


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


@helper
def decay(x: np.float32) -> np.float32:
    """Return exp(-x) for x >= 0, as 2^-k exp(r) with a whole k and a small r.

    It stops falling at exp(-40), since subnormal numbers are slow. A NaN gets through.
    """
    x = _LONGEST_DECAY if x > _LONGEST_DECAY else x
    # Adding 2^23 rounds to a whole number, which is then in the lowest bits.
    k = np.int32(np.float32(x / _LN_2 + np.float32(2**23)).view(np.int32) & 255)
    r = np.float32(k) * _LN_2 - x
    series = _E[0] + r * (_E[1] + r * (_E[2] + r * (_E[3] + r * (_E[4] + r * (_E[5] + r * _E[6])))))
    return series * np.int32((127 - k) << 23).view(np.float32)
