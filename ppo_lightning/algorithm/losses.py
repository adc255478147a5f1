"""The objective and its diagnostics. Inputs are [batch]; r = pi(a|s) / pi_old(a|s)."""

import math

import torch
from torch import Tensor


def clipped_surrogate_loss(log_ratio: Tensor, advantage: Tensor, clip_range: float) -> Tensor:
    """-mean(min(r A, clip(r, 1 - eps, 1 + eps) A)): moving r further than eps earns nothing.

    For either sign of A, that minimum is r A capped at A + eps |A|, which has the cheaper backward.
    """
    gain = log_ratio.exp() * advantage
    if clip_range != math.inf:
        gain = gain.clamp(max=advantage + clip_range * advantage.abs())
    return -gain.mean()


def squared_error_loss(value: Tensor, target: Tensor) -> Tensor:
    """mean((V(s) - R)^2)."""
    return torch.nn.functional.mse_loss(value, target)


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """mean(r - 1 - log r): an unbiased estimate of KL(pi_old || pi) that is never negative."""
    return (log_ratio.expm1() - log_ratio).mean()


def clip_fraction(log_ratio: Tensor, clip_range: float) -> Tensor:
    """The share of samples with |r - 1| > eps."""
    return (log_ratio.expm1().abs() > clip_range).to(log_ratio.dtype).mean()
