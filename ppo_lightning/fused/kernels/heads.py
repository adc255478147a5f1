"""The action distribution in the kernels: sampling, log-probabilities, entropies and derivatives.

The functions work on the actor's outputs for one tile of samples, laid out as [outputs, samples].
"""

from typing import NamedTuple

import numpy as np

from ppo_lightning.fused.kernels.censoring import (
    HALF_LOG_2PI,
    density,
    entropy_change,
    reached,
    tail,
)
from ppo_lightning.fused.kernels.jit import helper
from ppo_lightning.fused.kernels.scalars import HALF, ONE, ZERO
from ppo_lightning.policy import distributions

FORBIDDEN = np.float32(distributions.FORBIDDEN)


class HeadArrays(NamedTuple):
    """The layout and the parameters of the action distribution, in the form that kernels take.

    Each discrete part of an action is a segment. Segment g has the logits from output `starts[g]`
    to `starts[g + 1]`, and the Gaussian means follow the last segment.
    """

    starts: np.ndarray
    log_std: np.ndarray
    log_std_gradient: np.ndarray
    # The lower and upper limit of each continuous dimension. Without censoring, it has no columns.
    limits: np.ndarray
    # Four numbers for each sample of a tile.
    scratch: np.ndarray


@helper
def softmax(
    head: HeadArrays, outputs: np.ndarray, probs: np.ndarray, masks: np.ndarray, rows: np.ndarray
) -> None:
    """Turn each discrete action's logits into log-probabilities in place, and write p to `probs`.

    An action that `masks` forbids gets p = 0. Without action masks, `masks` has no columns.
    """
    n, top, total = len(rows), head.scratch[0], head.scratch[1]
    for segment in range(len(head.starts) - 1):
        categories = range(head.starts[segment], head.starts[segment + 1])
        for sample in range(n):
            top[sample], total[sample] = FORBIDDEN, ZERO
        for k in categories:
            for sample in range(n if masks.shape[1] else 0):
                if not masks[rows[sample], k]:
                    outputs[k, sample] = FORBIDDEN
            for sample in range(n):
                top[sample] = max(top[sample], outputs[k, sample])
        for k in categories:
            for sample in range(n):
                allowed = outputs[k, sample] != FORBIDDEN
                probs[k, sample] = np.exp(outputs[k, sample] - top[sample]) if allowed else ZERO
                total[sample] += probs[k, sample]
        for sample in range(n):
            top[sample] += np.log(total[sample])
        for k in categories:
            for sample in range(n):
                outputs[k, sample] -= top[sample]
                probs[k, sample] /= total[sample]


@helper
def sample_actions(
    head: HeadArrays,
    outputs: np.ndarray,
    probs: np.ndarray,
    noise: np.ndarray,
    actions: np.ndarray,
    rows: np.ndarray,
) -> None:
    """Sample an action for each of `rows` into `actions`, from `noise` that was drawn beforehand.

    A discrete part is the first allowed category whose cumulative probability reaches its uniform
    noise, or the most likely one if that noise is 0, which is never drawn. A continuous part is
    mean + std * its normal noise.
    """
    segments = len(head.starts) - 1
    for sample in range(len(rows)):
        row = rows[sample]
        for segment in range(segments):
            remaining, to_beat = noise[row, segment], ZERO
            for k in range(head.starts[segment], head.starts[segment + 1]):
                if probs[k, sample] > to_beat:
                    actions[row, segment] = k - head.starts[segment]
                    if noise[row, segment] == ZERO:
                        to_beat = probs[k, sample]
                        continue
                    remaining -= probs[k, sample]
                    if remaining <= ZERO:
                        break
        for j in range(len(head.log_std)):
            spread = np.exp(head.log_std[j]) * noise[row, segments + j]
            actions[row, segments + j] = outputs[head.starts[-1] + j, sample] + spread


@helper
def log_prob(
    head: HeadArrays, outputs: np.ndarray, actions: np.ndarray, rows: np.ndarray, result: np.ndarray
) -> None:
    """Write each action's log-probability into `result`, given the actor's outputs after `softmax`.

        sum log p(category) - sum (z^2 / 2 + log std + log(2 pi) / 2), where z = (a - mean) / std

    An action that is clipped at a bound, u standard deviations beyond the mean, has the log of the
    tail probability, log Phi(-u), in place of its Gaussian term.
    """
    segments = len(head.starts) - 1
    for sample in range(len(rows)):
        result[sample] = ZERO
        for segment in range(segments):
            result[sample] += outputs[
                head.starts[segment] + int(actions[rows[sample], segment]), sample
            ]
    for j in range(len(head.log_std)):
        precision, constant = np.exp(-head.log_std[j]), head.log_std[j] + HALF_LOG_2PI
        for sample in range(len(rows)):
            z = (
                actions[rows[sample], segments + j] - outputs[head.starts[-1] + j, sample]
            ) * precision
            result[sample] -= HALF * z * z + constant
        for sample in range(len(rows) if head.limits.size else 0):
            action, mean = actions[rows[sample], segments + j], outputs[head.starts[-1] + j, sample]
            side, limit = reached(action, head.limits[0, j], head.limits[1, j])
            if side:
                z = (action - mean) * precision
                result[sample] += HALF * z * z + constant
                result[sample] += np.log(tail(side * (limit - mean) * precision))


@helper
def categorical_backward(
    head: HeadArrays,
    outputs: np.ndarray,
    d_outputs: np.ndarray,
    actions: np.ndarray,
    rows: np.ndarray,
    d_log_prob: np.ndarray,
    d_entropy: np.ndarray,
) -> np.float32:
    """Write the loss's derivatives for the logits, and return the entropy summed over the samples.

    `d_log_prob` and `d_entropy` are the loss's derivatives for each sample's log p(a) and entropy
    H. `d_outputs` arrives holding p. The chain rule uses:

        dlog p(a)/dlogit_k = [k = a] - p_k, and dH/dlogit_k = -p_k (log p_k + H)
    """
    n, entropy, total = len(rows), head.scratch[0], ZERO
    for segment in range(len(head.starts) - 1):
        start, stop = head.starts[segment], head.starts[segment + 1]
        for sample in range(n):
            entropy[sample] = ZERO
        for k in range(start, stop):
            for sample in range(n):
                entropy[sample] -= d_outputs[k, sample] * outputs[k, sample]
        for k in range(start, stop):
            for sample in range(n):
                log_p = outputs[k, sample] if d_outputs[k, sample] > ZERO else ZERO
                d_outputs[k, sample] *= -d_log_prob[sample] - d_entropy[sample] * (
                    log_p + entropy[sample]
                )
        for sample in range(n):
            d_outputs[start + int(actions[rows[sample], segment]), sample] += d_log_prob[sample]
            total += entropy[sample]
    return total


@helper
def _censored_backward(
    head: HeadArrays,
    outputs: np.ndarray,
    d_outputs: np.ndarray,
    actions: np.ndarray,
    rows: np.ndarray,
    d_log_prob: np.ndarray,
    d_entropy: np.ndarray,
) -> np.float32:
    """Correct a Gaussian policy's derivatives for the clipping of actions at their bounds.

    Return the change in summed entropy. A bound lies u standard deviations beyond the mean, on
    `side` 1 (high) or -1 (low). With the normal CDF Phi and density phi, the chain rule uses:

        dlog Phi(-u)/du = -phi(u) / Phi(-u), du/dmean = -side / std, and du/dlog std = -u
    """
    segments, entropy = len(head.starts) - 1, ZERO
    for j in range(head.limits.shape[1]):
        precision, row, d_log_std = np.exp(-head.log_std[j]), head.starts[-1] + j, ZERO
        low, high = head.limits[0, j], head.limits[1, j]
        for sample in range(len(rows)):
            action, mean = actions[rows[sample], segments + j], outputs[row, sample]
            side, limit = reached(action, low, high)
            if side:
                z, u = (action - mean) * precision, side * (limit - mean) * precision
                hazard = density(u) / tail(u)
                d_outputs[row, sample] = d_log_prob[sample] * hazard * side * precision
                d_log_std += d_log_prob[sample] * (hazard * u - (z * z - ONE))
            for side, limit in ((-ONE, low), (ONE, high)):
                u = side * (limit - mean) * precision
                change, by_u, by_log_std = entropy_change(u, head.log_std[j])
                d_outputs[row, sample] -= d_entropy[sample] * by_u * side * precision
                d_log_std += d_entropy[sample] * (by_log_std - by_u * u)
                entropy += change
        head.log_std_gradient[j] += d_log_std
    return entropy


@helper
def gaussian_backward(
    head: HeadArrays,
    outputs: np.ndarray,
    d_outputs: np.ndarray,
    actions: np.ndarray,
    rows: np.ndarray,
    d_log_prob: np.ndarray,
    d_entropy: np.ndarray,
) -> np.float32:
    """Write the loss's derivatives for the means, and add those for log std to its gradient.

    Return the entropy H, summed over the samples. The chain rule uses:

        dlog p/dmean = z / std, dlog p/dlog std = z^2 - 1, and dH/dlog std = 1
    """
    segments, entropy = len(head.starts) - 1, ZERO
    for j in range(len(head.log_std)):
        precision, mean, d_log_std = np.exp(-head.log_std[j]), head.starts[-1] + j, ZERO
        for sample in range(len(rows)):
            z = (actions[rows[sample], segments + j] - outputs[mean, sample]) * precision
            d_outputs[mean, sample] = d_log_prob[sample] * z * precision
            d_log_std += d_log_prob[sample] * (z * z - ONE) + d_entropy[sample]
        head.log_std_gradient[j] += d_log_std
        entropy += head.log_std[j] + HALF + HALF_LOG_2PI
    censored = _censored_backward(head, outputs, d_outputs, actions, rows, d_log_prob, d_entropy)
    return entropy * np.float32(len(rows)) + censored


@helper
def entropies(head: HeadArrays, outputs: np.ndarray, probs: np.ndarray, result: np.ndarray) -> None:
    """Write the entropy of each sample's action distribution into `result`, after `softmax`.

    It is -sum p log p + sum (log std + (1 + log(2 pi)) / 2), plus the change from any clipping of
    the Gaussian at the action bounds.
    """
    constant = ZERO
    for log_std in head.log_std:
        constant += log_std + HALF + HALF_LOG_2PI
    for sample in range(len(result)):
        result[sample] = constant
    for k in range(head.starts[-1]):
        for sample in range(len(result)):
            result[sample] -= probs[k, sample] * outputs[k, sample]
    for j in range(head.limits.shape[1]):
        for sample in range(len(result)):
            for side, limit in ((-ONE, head.limits[0, j]), (ONE, head.limits[1, j])):
                u = side * (limit - outputs[head.starts[-1] + j, sample]) * np.exp(-head.log_std[j])
                result[sample] += entropy_change(u, head.log_std[j])[0]
