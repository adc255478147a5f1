"""tanh and ReLU, forward and backward."""

import numpy as np

from ppo_lightning.learning.engines.fused.jit import helper

ZERO, ONE = np.float32(0), np.float32(1)
# tanh(x) = x P(x^2) / Q(x^2) within 4e-7 on [-8, 8]: a minimax fit, constant term first.
_P = tuple(np.array([1, 0.134437402, 0.00357069492, 2.18796495e-05, 1.52091041e-08], np.float32))
_Q = tuple(np.array([1, 0.467770681, 0.0261610148, 3.40980948e-04, 8.51384782e-07], np.float32))
_SATURATION = np.float32(8)


@helper
def tanh(x: np.float32) -> np.float32:
    """Unlike the C library's, this vectorises. The comparisons let a NaN through."""
    x = _SATURATION if x > _SATURATION else x
    x = -_SATURATION if x < -_SATURATION else x
    s = x * x
    numerator = _P[0] + s * (_P[1] + s * (_P[2] + s * (_P[3] + s * _P[4])))
    return x * numerator / (_Q[0] + s * (_Q[1] + s * (_Q[2] + s * (_Q[3] + s * _Q[4]))))


@helper
def activate(z: np.ndarray, size: int, relu: bool) -> None:
    """h = f(z), in place."""
    if relu:
        for i in range(size):
            z[i] = ZERO if z[i] < ZERO else z[i]
    else:
        for i in range(size):
            z[i] = tanh(z[i])


@helper
def activate_backward(dh: np.ndarray, h: np.ndarray, size: int, relu: bool) -> None:
    """dz = dh f'(z), in place: f' is [h > 0] for ReLU, and 1 - h^2 for tanh."""
    if relu:
        for i in range(size):
            dh[i] = dh[i] if h[i] > ZERO else ZERO
    else:
        for i in range(size):
            dh[i] *= ONE - h[i] * h[i]
