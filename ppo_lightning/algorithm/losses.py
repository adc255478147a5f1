"""The objective and its diagnostics. Inputs are [batch]; r = pi(a|s) / pi_old(a|s)."""

import math

import torch
from torch import Tensor

# What a pass measures, each as a mean over its minibatches. The first three are the default loss's
# terms, without their coefficients.
MEASURES = ("policy_gradient_loss", "value_loss", "entropy_loss", "approx_kl", "clip_fraction")
POLICY_LOSS, VALUE_LOSS, ENTROPY_LOSS, KL, CLIP_FRACTION = MEASURES


def clipped_surrogate_loss(log_ratio: Tensor, advantage: Tensor, clip_range: float) -> Tensor:
    """-mean(min(r A, clip(r, 1 - eps, 1 + eps) A)): moving r further than eps earns nothing.

    For either sign of A, that minimum is r A capped at A + eps |A|, which has the cheaper backward.
    """
    gain = log_ratio.exp() * advantage
    if clip_range != math.inf:
        gain = gain.clamp(max=advantage.add(advantage.abs(), alpha=clip_range))
    return gain.sum() / -gain.numel()


def squared_error_loss(value: Tensor, target: Tensor) -> Tensor:
    """mean((V(s) - R)^2)."""
    return torch.nn.functional.mse_loss(value, target)


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """r - 1 - log r, whose mean estimates KL(pi_old || pi) without bias, and is never negative."""
    return log_ratio.expm1() - log_ratio


def is_clipped(log_ratio: Tensor, clip_range: float) -> Tensor:
    """1 where |r - 1| > eps, and otherwise 0."""
    return (log_ratio.expm1().abs() > clip_range).to(log_ratio.dtype)
