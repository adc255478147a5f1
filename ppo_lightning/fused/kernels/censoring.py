"""The mathematics of a Gaussian action that is censored (clipped) at its limits, in one dimension.

`heads.py` uses it where `Gaussians.limits` is set. A limit lies u standard deviations beyond the
mean, and takes the probability p = Phi(-u).
"""

import math

import numpy as np

from ppo_lightning.fused.kernels.jit import helper
from ppo_lightning.fused.kernels.scalars import HALF, ONE, ZERO
from ppo_lightning.policy import distributions

HALF_LOG_2PI = np.float32(distributions.HALF_LOG_2PI)
_ROOT_HALF, _TINY = np.float32(math.sqrt(0.5)), np.float32(1e-37)
# Further away than this, a limit changes the entropy by less than float32 rounds it.
_FAR = np.float32(6)


@helper
def tail(u: np.float32) -> np.float32:
    """Return Phi(-u), the probability that a standard normal exceeds u. It is never quite 0."""
    return HALF * np.float32(math.erfc(u * _ROOT_HALF)) + _TINY


@helper
def density(u: np.float32) -> np.float32:
    """Return phi(u), the density of the standard normal distribution."""
    return np.exp(-HALF * u * u - HALF_LOG_2PI)


@helper
def reached(action: np.float32, low: np.float32, high: np.float32) -> tuple[np.float32, np.float32]:
    """Return which bound a continuous action has hit (1 high, -1 low, 0 neither), and its value."""
    if action >= high:
        return ONE, high
    return (-ONE if action <= low else ZERO), low


@helper
def entropy_change(u: np.float32, log_std: np.float32) -> tuple[np.float32, np.float32, np.float32]:
    """Return the change h in a Gaussian's entropy H from clipping at a bound, dh/du and dh/dH.

    The bound lies u standard deviations beyond the mean, p is the probability of passing it, and
    phi is the normal density.

        h = -p (H + log p) - u phi(u) / 2

    The derivatives are dh/du = phi(u) (H + log p + (1 + u^2) / 2), and dh/dH = -p.
    """
    if u > _FAR:
        return ZERO, ZERO, ZERO
    p, phi = tail(u), density(u)
    both = log_std + HALF + HALF_LOG_2PI + np.log(p)
    return -p * both - HALF * u * phi, phi * (both + HALF + HALF * u * u), -p
