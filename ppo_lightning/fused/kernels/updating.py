"""The kernels of the PPO update: a minibatch's forward, backward and step, and a whole epoch.

Samples with equal inputs may share a column of the program. `columns` gives each sample's column.
"""

from typing import NamedTuple

import numpy as np

from ppo_lightning.algorithm.losses import KL, MEASURES
from ppo_lightning.fused.kernels import program
from ppo_lightning.fused.kernels.adam import AdamArrays, clip_and_step
from ppo_lightning.fused.kernels.heads import (
    HeadArrays,
    categorical_backward,
    entropies,
    gaussian_backward,
    log_prob,
    softmax,
)
from ppo_lightning.fused.kernels.jit import array_helper, helper, kernel
from ppo_lightning.fused.kernels.losses import (
    LossCoefficients,
    SampleArrays,
    loss_backward,
    mean_and_spread,
)
from ppo_lightning.fused.kernels.pointers import BoxedValue, add, clear, copy, matrix, vector
from ppo_lightning.fused.kernels.scalars import ONE, ZERO

_KL = MEASURES.index(KL)


class UpdateWorkspace(NamedTuple):
    """All that the update's kernels read and write: networks, samples, coefficients and Adam state.

    `outputs` and `derivatives` have room for the program's outputs and their derivatives, with a
    column for each sample.
    """

    program: program.Program
    head: HeadArrays
    outputs: np.ndarray
    derivatives: np.ndarray
    samples: SampleArrays
    hyperparameters: LossCoefficients
    adam: AdamArrays


@array_helper
def _by_sample(work: UpdateWorkspace, n: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the buffers for the networks' outputs and their derivatives, as [outputs, n] views."""
    size = work.program.n_outputs
    return matrix(work.outputs, 0, size, n), matrix(work.derivatives, 0, size, n)


@helper
def _forward(
    work: UpdateWorkspace, inputs: np.ndarray, distinct: np.ndarray, columns: np.ndarray
) -> None:
    """Run the networks once for each distinct input, and give every sample its outputs.

    The inputs are `inputs[distinct]`, and `columns` says which of them each sample has. The results
    go to `work.outputs`.
    """
    found, outputs = (
        program.forward(work.program, inputs, distinct),
        _by_sample(work, len(columns))[0],
    )
    for j in range(len(outputs)):
        for sample in range(len(columns)):
            outputs[j, sample] = found[j, columns[sample]]


@helper
def _backward(work: UpdateWorkspace, n_distinct: int, columns: np.ndarray) -> None:
    """Backpropagate the samples' output derivatives through the networks.

    Samples with equal inputs ran once, in the column given by `columns`, so theirs are summed
    first.
    """
    derivatives, n = _by_sample(work, len(columns))[1], program.padded(work.program, n_distinct)
    d_output = matrix(work.program.d_output, 0, len(derivatives), n)
    clear(work.program.d_output[: d_output.size])
    for j in range(len(derivatives)):
        for sample in range(len(columns)):
            d_output[j, columns[sample]] += derivatives[j, sample]
    program.backward(work.program)


@kernel
def run_epoch(
    work: UpdateWorkspace,
    inputs: np.ndarray,
    order: np.ndarray,
    bounds: np.ndarray,
    columns: np.ndarray,
    measures: np.ndarray,
) -> tuple[int, bool]:
    """Run one epoch of PPO: take a gradient step on each minibatch, and fill its row of `measures`.

    Return the number of minibatches measured, and whether the last one exceeded the KL limit, which
    ends the epoch before its step. `columns` is 0, 1, 2 and so on.
    """
    samples, hyperparameters, tile = work.samples, work.hyperparameters, work.program.capacity
    for k in range(len(bounds) - 1):
        minibatch = order[bounds[k] : bounds[k + 1]]
        mean, spread = mean_and_spread(samples.advantages, minibatch, hyperparameters)
        weight = ONE / np.float32(len(minibatch))
        clear(work.adam.gradients)
        for start in range(0, len(minibatch), tile):
            rows = minibatch[start : start + tile]
            _forward(work, inputs, rows, columns[: len(rows)])
            outputs, derivatives = _by_sample(work, len(rows))
            loss_backward(
                work.head,
                outputs,
                derivatives,
                samples,
                rows,
                mean,
                spread,
                hyperparameters,
                weight,
                measures[k],
            )
            _backward(work, len(rows), columns[: len(rows)])
        if measures[k, _KL] > hyperparameters.max_kl:
            return k + 1, True
        clip_and_step(work.adam, hyperparameters.max_grad_norm, ZERO)
    return len(bounds) - 1, False


@kernel
def forward(
    boxed: BoxedValue,
    inputs: np.ndarray,
    distinct: np.ndarray,
    columns: np.ndarray,
    rows: np.ndarray,
    measured: np.ndarray,
    shown: np.ndarray,
) -> None:
    """Run the networks on `inputs[distinct]`, and compute the default loss and its derivatives.

    The diagnostics are added to `measured`. If `shown` has rows, they receive what a custom loss
    reads: each sample's log-probability, its entropy, and the program's outputs.
    """
    work = boxed.contents
    head, samples, (outputs, derivatives) = work.head, work.samples, _by_sample(work, len(rows))
    clear(work.adam.gradients)
    _forward(work, inputs, distinct, columns)
    if len(shown):
        copy(work.outputs, vector(shown, 2 * len(rows), outputs.size))
    weight, hyperparameters = ONE / np.float32(len(rows)), work.hyperparameters
    mean, spread = mean_and_spread(samples.advantages, rows, hyperparameters)
    loss_backward(
        head, outputs, derivatives, samples, rows, mean, spread, hyperparameters, weight, measured
    )
    if len(shown):
        copy(vector(shown, 2 * len(rows), outputs.size), work.outputs[: outputs.size])
        softmax(head, outputs, derivatives, samples.masks, rows)
        log_prob(head, outputs, samples.actions, rows, shown[0])
        entropies(head, outputs, derivatives, shown[1])


@kernel
def backward(
    boxed: BoxedValue, n_distinct: int, columns: np.ndarray, rows: np.ndarray, d_shown: np.ndarray
) -> None:
    """Compute the weights' gradients for the last `forward`, of the default loss or a custom one.

    For a custom loss, `d_shown` has its derivatives for each sample's log-probability, entropy and
    network outputs. Its last rows may be left out where they are 0. For the default loss, it is
    empty.
    """
    work = boxed.contents
    if len(d_shown):
        head, actions = work.head, work.samples.actions
        outputs, derivatives = _by_sample(work, len(rows))
        clear(head.log_std_gradient)
        clear(work.derivatives[head.starts[-1] * len(rows) : derivatives.size])
        categorical_backward(head, outputs, derivatives, actions, rows, d_shown[0], d_shown[1])
        gaussian_backward(head, outputs, derivatives, actions, rows, d_shown[0], d_shown[1])
        size = d_shown.size - 2 * len(rows)
        add(vector(d_shown, 2 * len(rows), size), work.derivatives[:size])
    _backward(work, n_distinct, columns)


@kernel
def step(boxed: BoxedValue, other_squares: float) -> float:
    """Clip the gradients and take an Adam step. Return the factor by which they were clipped.

    `other_squares` is the sum of squares of any further gradients, which the caller must then scale
    by the same factor.
    """
    work = boxed.contents
    return clip_and_step(work.adam, work.hyperparameters.max_grad_norm, np.float32(other_squares))
