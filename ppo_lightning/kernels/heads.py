"""The action distribution and the losses, on the [outputs, samples] of one tile."""

from typing import NamedTuple

import numpy as np

from ppo_lightning.kernels.jit import helper
from ppo_lightning.kernels.scalars import HALF, ONE, ZERO
from ppo_lightning.policy import distributions

FORBIDDEN = np.float32(distributions.FORBIDDEN)
HALF_LOG_2PI = np.float32(distributions.HALF_LOG_2PI)


class Head(NamedTuple):
    """Segment g owns outputs `starts[g]` to `starts[g + 1]`; the means follow the last segment."""

    starts: np.ndarray
    log_std: np.ndarray
    log_std_gradient: np.ndarray
    # Four numbers for each sample of a tile.
    scratch: np.ndarray


@helper
def softmax(
    head: Head, outputs: np.ndarray, probs: np.ndarray, masks: np.ndarray, rows: np.ndarray
) -> None:
    """Turn each segment's logits into log p, in place, and write p. `masks` may have no columns."""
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
    head: Head,
    outputs: np.ndarray,
    probs: np.ndarray,
    noise: np.ndarray,
    actions: np.ndarray,
    rows: np.ndarray,
) -> None:
    """The first allowed category whose cumulative p reaches the uniform; mean + std x normal."""
    segments = len(head.starts) - 1
    for sample in range(len(rows)):
        row = rows[sample]
        for segment in range(segments):
            remaining = noise[row, segment]
            for k in range(head.starts[segment], head.starts[segment + 1]):
                if probs[k, sample] > ZERO:
                    actions[row, segment] = k - head.starts[segment]
                    remaining -= probs[k, sample]
                    if remaining <= ZERO:
                        break
        for j in range(len(head.log_std)):
            spread = np.exp(head.log_std[j]) * noise[row, segments + j]
            actions[row, segments + j] = outputs[head.starts[-1] + j, sample] + spread


@helper
def log_prob(
    head: Head, outputs: np.ndarray, actions: np.ndarray, rows: np.ndarray, result: np.ndarray
) -> None:
    """sum log p(category) - sum (z^2 / 2 + log std + log(2 pi) / 2), z = (a - mean) / std."""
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


@helper
def categorical_backward(
    head: Head,
    outputs: np.ndarray,
    d_outputs: np.ndarray,
    actions: np.ndarray,
    rows: np.ndarray,
    d_log_prob: np.ndarray,
    d_entropy: np.ndarray,
) -> np.float32:
    """dlog p(a)/dlogit_k = [k = a] - p_k, and dH/dlogit_k = -p_k (log p_k + H).

    `d_outputs` arrives holding p. Returns the entropy H, summed over the samples.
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
def gaussian_backward(
    head: Head,
    outputs: np.ndarray,
    d_outputs: np.ndarray,
    actions: np.ndarray,
    rows: np.ndarray,
    d_log_prob: np.ndarray,
    d_entropy: np.ndarray,
) -> np.float32:
    """dlog p/dmean = z / std, dlog p/dlog std = z^2 - 1, and dH/dlog std = 1.

    Returns the entropy H, summed over the samples.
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
    return entropy * np.float32(len(rows))


@helper
def entropies(head: Head, outputs: np.ndarray, probs: np.ndarray, result: np.ndarray) -> None:
    """-sum p log p + sum (log std + (1 + log(2 pi)) / 2), after `softmax`."""
    constant = ZERO
    for log_std in head.log_std:
        constant += log_std + HALF + HALF_LOG_2PI
    for sample in range(len(result)):
        result[sample] = constant
    for k in range(head.starts[-1]):
        for sample in range(len(result)):
            result[sample] -= probs[k, sample] * outputs[k, sample]
