"""Means and variances that can be pooled, over rollouts and over processes."""

from typing import NamedTuple

import numpy as np
from torch import Tensor


class Moments(NamedTuple):
    """`mean` and `variance` are float64, one for each column of `samples` rows."""

    samples: float
    mean: np.ndarray
    variance: np.ndarray


def moments_of(rows: Tensor) -> Moments:
    rows = rows.cpu().double()
    mean = rows.mean(0)
    return Moments(len(rows), mean.numpy(), (rows - mean).square_().mean(0).numpy())


def pool(a: Moments, b: Moments) -> Moments:
    """The moments of both sets together: the variance within them plus that between them."""
    samples = a.samples + b.samples
    share = b.samples / samples
    gap = b.mean - a.mean
    within = (1 - share) * a.variance + share * b.variance
    return Moments(samples, a.mean + share * gap, within + share * (1 - share) * gap**2)


def return_scale(returns: Moments) -> float:
    """What rewards are divided by: the standard deviation of the discounted return.

    Returns that never vary have none, so a tenth of their size is the floor.
    """
    return float(max(np.sqrt(returns.variance[0]), 0.1 * abs(returns.mean[0]))) or 1.0
