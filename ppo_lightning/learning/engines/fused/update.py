"""The kernels that estimate advantages and make a whole pass."""

from typing import Any, NamedTuple

import numpy as np

from ppo_lightning.learning.engines.fused.activations import ONE, ZERO
from ppo_lightning.learning.engines.fused.heads import (
    Head,
    categorical_backward,
    gaussian_backward,
    log_prob,
    softmax,
)
from ppo_lightning.learning.engines.fused.jit import helper, kernel
from ppo_lightning.learning.engines.fused.mlp import (
    Mlp,
    backward,
    forward,
    output_derivatives,
    outputs_of,
)
from ppo_lightning.learning.engines.fused.pointers import clear
from ppo_lightning.learning.measures import (
    CLIP_FRACTION,
    ENTROPY_LOSS,
    KL,
    MEASURES,
    POLICY_LOSS,
    VALUE_LOSS,
)

# Places in a row of `measures`.
_POLICY_LOSS, _VALUE_LOSS, _ENTROPY_LOSS, _KL, _CLIP_FRACTION = map(
    MEASURES.index, (POLICY_LOSS, VALUE_LOSS, ENTROPY_LOSS, KL, CLIP_FRACTION)
)
# A moment whose gradient stays 0 would decay into subnormal numbers, which are slow.
_NEGLIGIBLE = np.float32(1e-30)


class Samples(NamedTuple):
    features: np.ndarray
    masks: np.ndarray
    actions: np.ndarray
    log_probs: np.ndarray
    advantages: np.ndarray
    returns: np.ndarray


class Objective(NamedTuple):
    """A limit that is turned off is infinite."""

    clip_range: np.float32
    ent_coef: np.float32
    vf_coef: np.float32
    max_grad_norm: np.float32
    max_kl: np.float32
    standardize: bool


class Adam(NamedTuple):
    """One optimiser. Tensor i lies from `starts[i]` to the next, and has taken `steps[i]`.

    As in PyTorch, a tensor that the loss has not `reached` is left alone.
    """

    parameters: np.ndarray
    gradients: np.ndarray
    first_moments: np.ndarray
    second_moments: np.ndarray
    starts: np.ndarray
    steps: np.ndarray
    reached: np.ndarray
    learning_rate: float
    beta1: float
    beta2: float
    epsilon: float


@kernel
def estimate_advantages(
    critic: Mlp,
    features: np.ndarray,
    places: np.ndarray,
    successor: np.ndarray,
    rewards: np.ndarray,
    terminal: np.ndarray,
    last: np.ndarray,
    gamma: float,
    gae_lambda: float,
    values: np.ndarray,
    advantages: np.ndarray,
) -> None:
    """Fill `values` for every row, and `advantages` as `generalized_advantages` does."""
    for start in range(0, len(features), critic.tile):
        rows = places[start : start + critic.tile]
        forward(critic, features, rows)
        outputs = outputs_of(critic, len(rows))
        for sample in range(len(rows)):
            values[start + sample] = outputs[0, sample]
    advantage = 0.0
    for i in range(len(rewards) - 1, -1, -1):
        error = rewards[i] + (0.0 if terminal[i] else gamma * values[successor[i]]) - values[i]
        advantage = error + (0.0 if last[i] else gamma * gae_lambda * advantage)
        advantages[i] = advantage


@helper
def mean_and_spread(advantages: np.ndarray, rows: np.ndarray) -> tuple[np.float32, np.float32]:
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
    samples: Samples,
    rows: np.ndarray,
    mean: np.float32,
    spread: np.float32,
    clip_range: np.float32,
    weight: np.float32,
    measures: np.ndarray,
) -> None:
    """Replace log p by dLoss/dlog p: -r A, or 0 where the clipped term is the smaller."""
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
def value_backward(
    values: np.ndarray,
    d_values: np.ndarray,
    returns: np.ndarray,
    rows: np.ndarray,
    weight: np.float32,
) -> np.float32:
    """d(V - R)^2/dV = 2 (V - R). Returns the squared error, summed over the samples."""
    total = ZERO
    for sample in range(len(rows)):
        error = values[0, sample] - returns[rows[sample]]
        d_values[0, sample] = (error + error) * weight
        total += error * error
    return total


@helper
def sum_of_squares(gradients: np.ndarray) -> np.float32:
    total = ZERO
    for i in range(len(gradients)):
        total += gradients[i] * gradients[i]
    return total


@helper
def adam_step(adam: Adam, gradient_scale: np.float32) -> None:
    """Neighbours that have taken as many steps take this one together."""
    first, count = 0, len(adam.steps)
    for last in range(count):
        if not adam.reached[last]:
            first = last + 1
            continue
        step = adam.steps[last]
        adam.steps[last] += ONE
        if last + 1 == count or not adam.reached[last + 1] or adam.steps[last + 1] != step:
            _move(adam, adam.starts[first], adam.starts[last + 1], step + 1.0, gradient_scale)
            first = last + 1


@helper
def _move(adam: Adam, start: int, stop: int, step: float, gradient_scale: np.float32) -> None:
    """w -= rate m / (sqrt(v) + eps), where m and v are corrected running means of g and g^2."""
    rate = np.float32(adam.learning_rate / (1 - adam.beta1**step))
    correction = np.float32(1 / np.sqrt(1 - adam.beta2**step))
    gain1, gain2, epsilon = (
        np.float32(1 - adam.beta1),
        np.float32(1 - adam.beta2),
        np.float32(adam.epsilon),
    )
    parameters, gradients, first, second = (
        adam.parameters[start:stop],
        adam.gradients[start:stop],
        adam.first_moments[start:stop],
        adam.second_moments[start:stop],
    )
    for i in range(len(parameters)):
        gradient = gradients[i] * gradient_scale
        m = first[i] + gain1 * (gradient - first[i])
        v = second[i] + gain2 * (gradient * gradient - second[i])
        parameters[i] -= rate * m / (np.sqrt(v) * correction + epsilon)
        first[i] = ZERO if abs(m) < _NEGLIGIBLE else m
        second[i] = ZERO if v < _NEGLIGIBLE else v


@helper
def loss_backward(
    head: Head,
    outputs: np.ndarray,
    d_outputs: np.ndarray,
    values: np.ndarray,
    d_values: np.ndarray,
    samples: Samples,
    rows: np.ndarray,
    mean: np.float32,
    spread: np.float32,
    objective: Objective,
    weight: np.float32,
    measured: np.ndarray,
) -> None:
    """The default loss's derivatives for some `rows` of a minibatch, each with `weight`."""
    log_probs, d_entropy, actions = head.scratch[2], head.scratch[3], samples.actions
    for sample in range(len(rows)):
        d_entropy[sample] = -objective.ent_coef * weight
    softmax(head, outputs, d_outputs, samples.masks, rows)
    log_prob(head, outputs, actions, rows, log_probs)
    surrogate_backward(
        log_probs, samples, rows, mean, spread, objective.clip_range, weight, measured
    )
    entropy = categorical_backward(head, outputs, d_outputs, actions, rows, log_probs, d_entropy)
    entropy += gaussian_backward(head, outputs, d_outputs, actions, rows, log_probs, d_entropy)
    measured[_ENTROPY_LOSS] -= entropy * weight
    error = value_backward(values, d_values, samples.returns, rows, objective.vf_coef * weight)
    measured[_VALUE_LOSS] += error * weight


@helper
def clipping_scale(actor: Adam, critic: Adam, max_norm: np.float32, others: np.float32) -> Any:
    """min(1, max_norm / |g|). `others` is the sum of the squares of any further gradients."""
    norm = np.sqrt(sum_of_squares(actor.gradients) + sum_of_squares(critic.gradients) + others)
    return min(max_norm / (norm + np.float32(1e-6)), ONE)


@kernel
def run_pass(
    actor: Mlp,
    critic: Mlp,
    head: Head,
    actor_adam: Adam,
    critic_adam: Adam,
    samples: Samples,
    order: np.ndarray,
    bounds: np.ndarray,
    objective: Objective,
    measures: np.ndarray,
) -> tuple[int, bool]:
    """Step on each minibatch, and fill its row of `measures`.

    Returns the number of minibatches measured, and whether the last one passed the KL limit.
    """
    for k in range(len(bounds) - 1):
        minibatch = order[bounds[k] : bounds[k + 1]]
        weight, measured = ONE / np.float32(len(minibatch)), measures[k]
        mean, spread = ZERO, ONE
        if objective.standardize and len(minibatch) > 1:
            mean, spread = mean_and_spread(samples.advantages, minibatch)
        clear(actor.gradients)
        clear(critic.gradients)

        for start in range(0, len(minibatch), actor.tile):
            rows = minibatch[start : start + actor.tile]
            n = len(rows)
            for net in actor, critic:
                forward(net, samples.features, rows)
            loss_backward(
                head,
                outputs_of(actor, n),
                output_derivatives(actor, n),
                outputs_of(critic, n),
                output_derivatives(critic, n),
                samples,
                rows,
                mean,
                spread,
                objective,
                weight,
                measured,
            )
            for net in actor, critic:
                backward(net, samples.features, rows)

        if measured[_KL] > objective.max_kl:
            return k + 1, True
        scale = clipping_scale(actor_adam, critic_adam, objective.max_grad_norm, ZERO)
        adam_step(actor_adam, scale)
        adam_step(critic_adam, scale)
    return len(bounds) - 1, False
