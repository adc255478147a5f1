"""The module's `loss`, as either engine calls it: its minibatches, and the means of its terms."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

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
    """What a minibatch leaves for the diagnostics: named numbers, and two for each sample."""

    scalars: dict[str, Tensor]
    log_ratio: Tensor
    entropy: Tensor


def split(epoch_data: EpochData) -> Iterator[Minibatch]:
    """The narrow fields are gathered once for the pass."""
    batch, targets, minibatches, coefficients, settings = epoch_data
    rollout, sizes = batch.rollout, np.diff(minibatches.bounds).tolist()
    order = as_tensor(minibatches.order, rollout.actions.device)
    values, advantages, returns = (tensor[order] for tensor in targets)
    if not settings.normalize.advantages:
        standardized = advantages.split(sizes)
    elif len(set(sizes)) == 1:
        standardized = standardize(advantages.view(len(sizes), -1)).unbind()
    else:
        standardized = tuple(map(standardize, advantages.split(sizes)))
    narrow = rollout.actions[order], returns, rollout.log_probs[order], values, order
    for advantage, actions, target, log_probs, value, rows in zip(
        standardized, *(tensor.split(sizes) for tensor in narrow), strict=True
    ):
        masks = None if rollout.masks is None else rollout.masks[rows]
        schedules = coefficients.clip_range, coefficients.ent_coef
        yield Minibatch(
            actions, advantage, target, log_probs, value, masks, rows, *schedules, rollout
        )


def joint_loss(
    objective: UserMethods, minibatch: Minibatch, outputs: Outputs, vf_coef: float
) -> tuple[Tensor, LossRecord]:
    """That of both networks, and what went into it."""
    terms = objective.loss(minibatch, outputs)
    require_scalars(terms)
    loss = functools.reduce(torch.add, terms.values())

    scalars = {"loss": loss, **diagnostics.own_terms(terms)}
    log_ratio = outputs.log_probs.detach() - minibatch.old_log_probs
    # The usual two are measured even if the user's loss leaves them out.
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
    return PPOError("loss() returned no term that has a gradient, so nothing can learn.")


def means(traces: Sequence[LossRecord], clip_range: float) -> dict[str, Tensor]:
    """Over a pass's minibatches, in a few operations for the whole pass."""
    log_ratio = torch.cat([trace.log_ratio for trace in traces])
    sizes = np.array([len(trace.log_ratio) for trace in traces])
    weights = as_tensor(np.repeat(1 / sizes, sizes).astype(np.float32), log_ratio.device)
    sums = {
        ENTROPY_LOSS: -(torch.cat([trace.entropy for trace in traces]) * weights).sum(),
        KL: (approximate_kl(log_ratio) * weights).sum(),
        CLIP_FRACTION: (is_clipped(log_ratio, clip_range) * weights).sum(),
    }
    for name in dict.fromkeys(name for trace in traces for name in trace.scalars):
        found = [trace.scalars[name] for trace in traces if name in trace.scalars]
        sums[name] = torch.stack(found).sum().to(log_ratio)
    return {name: total / len(traces) for name, total in sums.items()}
