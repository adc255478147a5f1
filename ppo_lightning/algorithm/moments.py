"""Means and variances that can be pooled, over rollouts and over processes."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# A spread below this share of a number's size, or of 1, is a simulator's round-off in float64.
ROUND_OFF = 1e-13


class Moments(NamedTuple):
    """The count, mean and variance of a set of rows. The last two are float64, one per column."""

    samples: float
    mean: np.ndarray
    variance: np.ndarray


def moments_of(rows: Tensor) -> Moments:
    """Return the mean and the variance of each column of `rows`, in float64."""
    # MPS has no float64.
    rows = rows.cpu() if rows.is_mps else rows
    # Subtract the first row, so that a constant has no variance and an offset costs no digits.
    first = rows[0].double()
    gaps = rows - first
    mean = gaps.mean(0)
    both = torch.stack([first + mean, gaps.sub_(mean).square_().mean(0)]).numpy(force=True)
    return Moments(len(rows), *both)


def varies(moments: Moments, is_float64: np.ndarray | bool) -> np.ndarray:
    """Return whether each column varies by more than round-off error."""
    size = abs(moments.mean)
    in_float32 = np.where(is_float64, 0, np.minimum(size * 2**-22, 1e-5))
    return moments.variance > np.maximum(ROUND_OFF * np.maximum(size, 1), in_float32) ** 2


def pool(a: Moments, b: Moments) -> Moments:
    """Return the moments of two sets together: the variance within them plus that between them."""
    samples = a.samples + b.samples
    share = b.samples / samples
    gap = b.mean - a.mean
    within = (1 - share) * a.variance + share * b.variance
    return Moments(samples, a.mean + share * gap, within + share * (1 - share) * gap**2)


def return_scale(returns: Moments) -> float:
    """Return the divisor of the rewards: the standard deviation of the discounted return.

    Returns that never vary have none, so a tenth of their size is the floor. Below 1e-150, their
    squares vanish, and they count as no reward.
    """
    scale = float(max(np.sqrt(returns.variance[0]), 0.1 * abs(returns.mean[0])))
    return scale if scale > 1e-150 else 1.0
