"""The kernels for PPO's default loss and its derivatives, and for generalised advantages (GAE)."""

from typing import NamedTuple

import numpy as np

from ppo_lightning.algorithm.losses import (
    CLIP_FRACTION,
    ENTROPY_LOSS,
    KL,
    MEASURES,
    POLICY_LOSS,
    VALUE_LOSS,
)
from ppo_lightning.fused.kernels.heads import (
    HeadArrays,
    categorical_backward,
    gaussian_backward,
    log_prob,
    softmax,
)
from ppo_lightning.fused.kernels.jit import helper, kernel
from ppo_lightning.fused.kernels.scalars import ONE, ZERO

# Indices into a row of `measures`.
_POLICY_LOSS, _VALUE_LOSS, _ENTROPY_LOSS, _KL, _CLIP_FRACTION = map(
    MEASURES.index, (POLICY_LOSS, VALUE_LOSS, ENTROPY_LOSS, KL, CLIP_FRACTION)
)


class SampleArrays(NamedTuple):
    """The arrays of a rollout that the loss reads, with a row for each sample."""

    masks: np.ndarray
    actions: np.ndarray
    log_probs: np.ndarray
    advantages: np.ndarray
    returns: np.ndarray


class LossCoefficients(NamedTuple):
    """The hyperparameters of PPO's loss and gradient step, in the form that kernels take.

    A limit that is turned off is infinite. `standardize` says whether advantages are standardised
    within each minibatch.
    """

    clip_range: np.float32
    ent_coef: np.float32
    vf_coef: np.float32
    max_grad_norm: np.float32
    max_kl: np.float32
    standardize: bool


@kernel
def generalized_advantages(
    values: np.ndarray,
    scales: np.ndarray,
    successor: np.ndarray,
    rewards: np.ndarray,
    terminal: np.ndarray,
    last: np.ndarray,
    gamma: float,
    gae_lambda: float,
    advantages: np.ndarray,
) -> None:
    """Fill `advantages` with generalised advantage estimates (GAE).

    It computes the same as `algorithm.advantages.generalized_advantages`, but from the `values` of
    all the rollout's rows, where `successor` gives each sample's next row. `scales` is
    `Rollout.value_scales`, or has no rows.
    """
    advantage = 0.0
    for i in range(len(rewards) - 1, -1, -1):
        value, next_value = values[i], values[successor[i]]
        if len(scales):
            value, next_value = value * scales[i, 0], next_value * scales[i, 1]
        error = rewards[i] + (0.0 if terminal[i] else gamma * next_value) - value
        advantage = error + (0.0 if last[i] else gamma * gae_lambda * advantage)
        advantages[i] = advantage


@helper
def mean_and_spread(
    advantages: np.ndarray, rows: np.ndarray, hyperparameters: LossCoefficients
) -> tuple[np.float32, np.float32]:
    """Return the mean and the standard deviation that standardise a minibatch's advantages.

    They are 0 and 1 if standardising is off, or if there are fewer than two samples.
    """
    if not hyperparameters.standardize or len(rows) < 2:
        return ZERO, ONE
    mean, squares = 0.0, 0.0
    for row in rows:
        mean += advantages[row]
    mean /= len(rows)
    for row in rows:
        squares += (advantages[row] - mean) * (advantages[row] - mean)
    return np.float32(mean), np.float32(np.sqrt(squares / (len(rows) - 1)) + 1e-8)


@helper
def surrogate_backward(
    log_probs: np.ndarray,
    samples: SampleArrays,
    rows: np.ndarray,
    mean: np.float32,
    spread: np.float32,
    clip_range: np.float32,
    weight: np.float32,
    measures: np.ndarray,
) -> None:
    """Compute PPO's clipped policy loss, and overwrite `log_probs` with its derivatives for them.

    A derivative is -ratio * advantage * weight, or 0 where the clipped term is the smaller. The
    loss, the approximate KL divergence and the clip fraction are added to `measures`.
    """
    loss, kl, n_clipped = ZERO, ZERO, 0
    for sample in range(len(rows)):
        log_ratio = log_probs[sample] - samples.log_probs[rows[sample]]
        ratio = np.exp(log_ratio)
        advantage = (samples.advantages[rows[sample]] - mean) / spread
        gain = ratio * advantage
        clipped_gain = min(max(ratio, ONE - clip_range), ONE + clip_range) * advantage
        log_probs[sample] = ZERO if clipped_gain < gain else -gain * weight
        loss -= min(gain, clipped_gain)
        kl += max(ratio - ONE - log_ratio, ZERO)
        n_clipped += abs(ratio - ONE) > clip_range
    measures[_POLICY_LOSS] += loss * weight
    measures[_KL] += kl * weight
    measures[_CLIP_FRACTION] += n_clipped * weight


@helper
def loss_backward(
    head: HeadArrays,
    outputs: np.ndarray,
    d_outputs: np.ndarray,
    samples: SampleArrays,
    rows: np.ndarray,
    mean: np.float32,
    spread: np.float32,
    hyperparameters: LossCoefficients,
    weight: np.float32,
    measured: np.ndarray,
) -> None:
    """Compute PPO's default loss on `rows` of a minibatch, with its derivatives in `d_outputs`.

    Each row counts with `weight`, and the diagnostics are added to `measured`. In `outputs`, the
    value V follows the actor's outputs. The value loss has d(V - R)^2/dV = 2 (V - R).
    """
    log_probs, d_entropy, actions = head.scratch[2], head.scratch[3], samples.actions
    for sample in range(len(rows)):
        d_entropy[sample] = -hyperparameters.ent_coef * weight
    softmax(head, outputs, d_outputs, samples.masks, rows)
    log_prob(head, outputs, actions, rows, log_probs)
    surrogate_backward(
        log_probs, samples, rows, mean, spread, hyperparameters.clip_range, weight, measured
    )
    entropy = categorical_backward(head, outputs, d_outputs, actions, rows, log_probs, d_entropy)
    entropy += gaussian_backward(head, outputs, d_outputs, actions, rows, log_probs, d_entropy)
    measured[_ENTROPY_LOSS] -= entropy * weight
    value, squares = head.starts[-1] + len(head.log_std), ZERO
    for sample in range(len(rows)):
        error = outputs[value, sample] - samples.returns[rows[sample]]
        d_outputs[value, sample] = (error + error) * hyperparameters.vf_coef * weight
        squares += error * error
    measured[_VALUE_LOSS] += squares * weight
