"""What lies between a plan's forward and backward pass, and after them, for one minibatch.

Each kernel takes its `Work` in a `Box`, so that it crosses from Python only once for a pass.
"""

from typing import NamedTuple

import numpy as np

from ppo_lightning.learning.engines.fused.activations import ONE, ZERO
from ppo_lightning.learning.engines.fused.heads import (
    Head,
    categorical_backward,
    entropies,
    gaussian_backward,
    log_prob,
    softmax,
)
from ppo_lightning.learning.engines.fused.jit import array_helper, helper, kernel
from ppo_lightning.learning.engines.fused.pointers import Box, clear, copy, matrix, vector
from ppo_lightning.learning.engines.fused.products import transpose
from ppo_lightning.learning.engines.fused.update import (
    Adam,
    Objective,
    Samples,
    adam_step,
    clipping_scale,
    loss_backward,
    mean_and_spread,
)


class Work(NamedTuple):
    """`outputs` and `derivatives` have room for a minibatch, as the heads lay it out."""

    head: Head
    samples: Samples
    objective: Objective
    actor: Adam
    critic: Adam
    outputs: np.ndarray
    derivatives: np.ndarray


@array_helper
def _for_the_heads(work: Work, like: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    n, width = like.shape
    return matrix(work.outputs, 0, width, n), matrix(work.derivatives, 0, width, n)


@helper
def _default_loss(
    work: Work, rows: np.ndarray, outputs: np.ndarray, values: np.ndarray, measured: np.ndarray
) -> None:
    n = len(rows)
    mean, spread = ZERO, ONE
    if work.objective.standardize and n > 1:
        mean, spread = mean_and_spread(work.samples.advantages, rows)
    own, derivatives = _for_the_heads(work, outputs)
    transpose(outputs, own)
    clear(work.head.log_std_gradient)
    line = matrix(vector(values, 0, n), 0, 1, n)
    loss_backward(
        work.head,
        own,
        derivatives,
        line,
        line,
        work.samples,
        rows,
        mean,
        spread,
        work.objective,
        ONE / np.float32(n),
        measured,
    )


@kernel
def default_loss_backward(
    boxed: Box, rows: np.ndarray, outputs: np.ndarray, values: np.ndarray, measured: np.ndarray
) -> None:
    """Replace the `outputs` and the `values` by the default loss's derivatives for them."""
    _default_loss(boxed.contents, rows, outputs, values, measured)
    transpose(_for_the_heads(boxed.contents, outputs)[1], outputs)


@kernel
def head_forward(
    boxed: Box,
    rows: np.ndarray,
    outputs: np.ndarray,
    values: np.ndarray,
    results: np.ndarray,
    measured: np.ndarray,
) -> None:
    """The rows of `results` get log p, the entropy and the value. `measured` is as by default."""
    work, n = boxed.contents, len(rows)
    own, probs = _for_the_heads(work, outputs)
    copy(vector(values, 0, n), results[2])
    _default_loss(work, rows, outputs, values, measured)
    transpose(outputs, own)
    softmax(work.head, own, probs, work.samples.masks, rows)
    log_prob(work.head, own, work.samples.actions, rows, results[0])
    entropies(work.head, own, probs, results[1])


@kernel
def head_backward(
    boxed: Box, rows: np.ndarray, d_log_prob: np.ndarray, d_entropy: np.ndarray, result: np.ndarray
) -> None:
    """The derivatives for the outputs of the last `head_forward`, and log std's gradient."""
    work = boxed.contents
    (own, derivatives), head, actions = (
        _for_the_heads(work, result),
        work.head,
        work.samples.actions,
    )
    clear(head.log_std_gradient)
    categorical_backward(head, own, derivatives, actions, rows, d_log_prob, d_entropy)
    gaussian_backward(head, own, derivatives, actions, rows, d_log_prob, d_entropy)
    transpose(derivatives, result)


@kernel
def descend(boxed: Box, other_squares: float) -> float:
    """Clip, and step. Gives the factor by which any further gradients are to be clipped too."""
    work = boxed.contents
    limit = work.objective.max_grad_norm
    scale = clipping_scale(work.actor, work.critic, limit, np.float32(other_squares))
    for adam in work.actor, work.critic:
        adam_step(adam, scale)
    return scale
