"""The objective and its diagnostics. Inputs are [batch]; r = pi(a|s) / pi_old(a|s)."""

import math

from torch import Tensor
from torch.nn.functional import mse_loss

# What a pass measures, each as a mean over its minibatches. The first three are the default loss's
# terms, without their coefficients.
MEASURES = ("policy_gradient_loss", "value_loss", "entropy_loss", "approx_kl", "clip_fraction")
POLICY_LOSS, VALUE_LOSS, ENTROPY_LOSS, KL, CLIP_FRACTION = MEASURES


def clipped_surrogate_loss(log_ratio: Tensor, advantage: Tensor, clip_range: float) -> Tensor:
    """-mean(min(r A, clip(r, 1 - eps, 1 + eps) A)): moving r further than eps earns nothing.

    Each sample's loss is -r A, and for either sign at least -A - eps |A|. That form has the
    cheapest backward.
    """
    cost = -advantage
    losses = log_ratio.exp() * cost
    if clip_range != math.inf:
        losses = losses.clamp(min=cost.sub(cost.abs(), alpha=clip_range))
    return losses.mean()


def squared_error_loss(value: Tensor, target: Tensor) -> Tensor:
    """mean((V(s) - R)^2)."""
    return mse_loss(value, target)


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """r - 1 - log r, whose mean estimates KL(pi_old || pi) without bias, and is never negative."""
    return log_ratio.expm1() - log_ratio


def is_clipped(log_ratio: Tensor, clip_range: float) -> Tensor:
    """1 where |r - 1| > eps, and otherwise 0."""
    return (log_ratio.expm1().abs() > clip_range).to(log_ratio.dtype)
