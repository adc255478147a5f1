"""PPO's losses and diagnostics. Inputs are [batch], and r is the ratio pi(a|s) / pi_old(a|s)."""

import math

from torch import Tensor
from torch.nn.functional import mse_loss

# An epoch's metrics, each a mean over its minibatches. The first three are the default loss's
# terms, without their coefficients.
MEASURES = ("policy_gradient_loss", "value_loss", "entropy_loss", "approx_kl", "clip_fraction")
POLICY_LOSS, VALUE_LOSS, ENTROPY_LOSS, KL, CLIP_FRACTION = MEASURES


def clipped_surrogate_loss(
    log_ratio: Tensor, advantage: Tensor, clip_range: float | Tensor
) -> Tensor:
    """Return PPO's clipped surrogate loss, -mean(min(r A, clip(r, 1 - eps, 1 + eps) A)).

    Moving r further than eps from 1 earns nothing. Each sample's loss is computed as -r A, and for
    either sign at least -A - eps |A|. That form has the cheapest backward pass.
    """
    cost = -advantage
    losses = log_ratio.exp() * cost
    if isinstance(clip_range, Tensor):
        losses = losses.clamp(min=cost - clip_range * cost.abs())
    elif clip_range != math.inf:
        losses = losses.clamp(min=cost.sub(cost.abs(), alpha=clip_range))
    return losses.mean()


def squared_error_loss(value: Tensor, target: Tensor) -> Tensor:
    """Return the critic's mean squared error, mean((V(s) - R)^2)."""
    return mse_loss(value, target)


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """Return r - 1 - log r, which is never negative. Its mean is an unbiased KL(pi_old || pi)."""
    return log_ratio.expm1() - log_ratio


def is_clipped(log_ratio: Tensor, clip_range: float) -> Tensor:
    """Return 1 where the probability ratio is outside the clip range, |r - 1| > eps, or else 0."""
    return (log_ratio.expm1().abs() > clip_range).to(log_ratio.dtype)
