"""Builds the minibatches for the module's `loss`, calls it, and averages its terms.

Both engines use these functions.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppo_lightning.algorithm.advantages import standardize
from ppo_lightning.algorithm.losses import (
    CLIP_FRACTION,
    ENTROPY_LOSS,
    KL,
    POLICY_LOSS,
    VALUE_LOSS,
    approximate_kl,
    clipped_surrogate_loss,
    is_clipped,
    squared_error_loss,
)
from ppo_lightning.envs.spaces.arrays import as_tensor
from ppo_lightning.errors import PPOError
from ppo_lightning.policy.outputs import Outputs
from ppo_lightning.update import diagnostics
from ppo_lightning.update.epochs import EpochData
from ppo_lightning.update.objective import Minibatch, UserMethods, require_scalars


class LossRecord(NamedTuple):
    """What one minibatch adds to the metrics: its loss terms, log-ratios and entropies."""

    scalars: dict[str, Tensor]
    log_ratio: Tensor
    entropy: Tensor


def split(epoch_data: EpochData, as_tensors: bool = False) -> Iterator[Minibatch]:
    """Yield the minibatches of one epoch, with their advantages standardised if that is on.

    The small per-sample fields are shuffled once for the whole epoch, and then sliced. With
    `as_tensors`, the scheduled coefficients are given as tensors.
    """
    batch, targets, minibatches, coefficients, settings = epoch_data
    rollout, sizes = batch.rollout, np.diff(minibatches.bounds).tolist()
    order = as_tensor(minibatches.order, rollout.actions.device)
    values, advantages, returns = (tensor[order] for tensor in targets)
    if settings.normalize.advantages is not True:
        standardized = advantages.split(sizes)
    elif len(set(sizes)) == 1:
        standardized = standardize(advantages.view(len(sizes), -1)).unbind()
    else:
        standardized = tuple(map(standardize, advantages.split(sizes)))
    schedules: Any = coefficients.clip_range, coefficients.ent_coef
    if as_tensors:
        schedules = [one if math.isinf(one) else values.new_full((), one) for one in schedules]
    clip_range, ent_coef = schedules
    small_fields = rollout.actions[order], returns, rollout.log_probs[order], values, order
    for advantage, actions, target, log_probs, value, rows in zip(
        standardized, *(tensor.split(sizes) for tensor in small_fields), strict=True
    ):
        masks = None if rollout.masks is None else rollout.masks[rows]
        yield Minibatch(
            actions, advantage, target, log_probs, value, masks, rows, clip_range, ent_coef, rollout
        )


def joint_loss(
    objective: UserMethods, minibatch: Minibatch, outputs: Outputs, vf_coef: float
) -> tuple[Tensor, LossRecord]:
    """Call the module's `loss`, and return the sum of its terms with a record for the metrics."""
    terms = objective.loss(minibatch, outputs)
    require_scalars(terms)
    loss = functools.reduce(torch.add, terms.values())

    scalars = {"loss": loss, **diagnostics.custom_terms(terms)}
    log_ratio = outputs.log_probs.detach() - minibatch.old_log_probs
    # The policy and value losses are logged even if the user's loss leaves them out.
    if POLICY_LOSS in terms:
        scalars[POLICY_LOSS] = terms[POLICY_LOSS]
    else:
        scalars[POLICY_LOSS] = clipped_surrogate_loss(
            log_ratio, minibatch.advantages, minibatch.clip_range
        )
    if VALUE_LOSS in terms and vf_coef:
        scalars[VALUE_LOSS] = terms[VALUE_LOSS].detach() / vf_coef
    else:
        values = outputs.values
        scalars[VALUE_LOSS] = squared_error_loss(values, minibatch.targets.to(values))
    scalars = {name: scalar.detach() for name, scalar in scalars.items()}
    return loss, LossRecord(scalars, log_ratio, outputs.entropy.detach())


def no_gradient() -> PPOError:
    """Return the error for a loss that has no gradient."""
    return PPOError("loss() returned no term that has a gradient, so nothing can learn.")


def means(
    records: Sequence[LossRecord], clip_range: float, counted: Tensor | None = None
) -> dict[str, Tensor]:
    """Return each metric's mean over an epoch's minibatches, in a few batched operations.

    `counted` holds 1 for each minibatch that counts, and 0 for those after an early stop.
    """
    log_ratio = torch.cat([record.log_ratio for record in records])
    sizes, device = np.array([len(record.log_ratio) for record in records]), log_ratio.device
    weights = as_tensor(np.repeat(1 / sizes, sizes).astype(np.float32), device)
    if counted is not None:
        weights = weights * counted[as_tensor(np.repeat(np.arange(len(sizes)), sizes), device)]
    sums = {
        ENTROPY_LOSS: -(torch.cat([record.entropy for record in records]) * weights).sum(),
        KL: (approximate_kl(log_ratio) * weights).sum(),
        CLIP_FRACTION: (is_clipped(log_ratio, clip_range) * weights).sum(),
    }
    for name in dict.fromkeys(name for record in records for name in record.scalars):
        having = [k for k, record in enumerate(records) if name in record.scalars]
        found = torch.stack([records[k].scalars[name] for k in having]).flatten()
        if counted is not None:
            found = found * counted[as_tensor(np.array(having), device)]
        sums[name] = found.sum().to(log_ratio)
    count = len(records) if counted is None else counted.sum()
    return {name: total / count for name, total in sums.items()}
