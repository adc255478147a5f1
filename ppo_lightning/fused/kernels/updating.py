"""The kernels of the PPO update: a minibatch's forward, backward and step, and a whole epoch.

Samples with equal inputs may share a column of the program. `columns` gives each sample's column.
"""

from typing import NamedTuple

import numpy as np

from ppo_lightning.algorithm.losses import KL, MEASURES
from ppo_lightning.fused.kernels import program
from ppo_lightning.fused.kernels.adam import (
    AdamArrays,
    clip_and_step,
    clipping_factor,
    count_step,
    step_between,
    sum_of_squares,
)
from ppo_lightning.fused.kernels.barrier import wait_for_all
from ppo_lightning.fused.kernels.heads import (
    HeadArrays,
    categorical_backward,
    entropies,
    gaussian_backward,
    log_prob,
    softmax,
)
from ppo_lightning.fused.kernels.jit import array_helper, helper, kernel, threaded_kernel
from ppo_lightning.fused.kernels.losses import (
    LossCoefficients,
    SampleArrays,
    loss_backward,
    mean_and_spread,
)
from ppo_lightning.fused.kernels.pointers import (
    BoxedValue,
    add,
    clear,
    copy,
    floats_at,
    matrix,
    vector,
)
from ppo_lightning.fused.kernels.scalars import ONE, ZERO

_KL, _CACHE_LINE = MEASURES.index(KL), np.intp(16)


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


class EpochWorkspace(NamedTuple):
    """What the threads that run one epoch share.

    Each minibatch is split into parts, whose gradients are computed apart and added up in order. A
    thread takes whole parts, so the sums are the same for any number of threads.

    Attributes:
        inputs: The networks' input for each sample.
        order: The samples, shuffled.
        bounds: Where each minibatch starts in `order`, and where the last one ends.
        columns: The numbers 0, 1, 2 and so on.
        gradients: The address of each part's gradients. The first are Adam's, and get the total.
        squares: For each part, the sum of squares of its share of the total.
        measures: [minibatches, parts, measures], the diagnostics.
        barrier: Has a row for each thread.
    """

    inputs: np.ndarray
    order: np.ndarray
    bounds: np.ndarray
    columns: np.ndarray
    gradients: np.ndarray
    squares: np.ndarray
    measures: np.ndarray
    barrier: np.ndarray


@threaded_kernel
def run_epoch(boxed: BoxedValue, thread: int) -> tuple[int, bool]:
    """Run one thread's share of an epoch of PPO, which takes a gradient step on each minibatch.

    `boxed` holds the thread's own `UpdateWorkspace`, and the `EpochWorkspace`. Return the number of
    minibatches measured, and whether the last one exceeded the KL limit, which ends the epoch
    before its step.
    """
    work, epoch = boxed.contents
    adam, limits, n_parts = work.adam, work.hyperparameters, len(epoch.gradients)
    own = range(thread, n_parts, len(epoch.barrier))
    for k in range(len(epoch.bounds) - 1):
        for part in own:
            _backpropagate_part(work, epoch, k, part)
        wait_for_all(epoch.barrier, thread)
        kl = 0.0
        for part in range(n_parts):
            kl += epoch.measures[k, part, _KL]
        if kl > limits.max_kl:
            return k + 1, True
        if thread == 0:
            count_step(adam)
        for part in own:
            start, stop = _share(len(adam.gradients), _CACHE_LINE, part, n_parts)
            for other in range(1, n_parts):
                theirs = floats_at(epoch.gradients[other] + 4 * start, stop - start)
                add(theirs, adam.gradients[start:stop])
            epoch.squares[part] = sum_of_squares(adam.gradients[start:stop])
        wait_for_all(epoch.barrier, thread)
        squares = ZERO
        for part in range(n_parts):
            squares += epoch.squares[part]
        for part in own:
            start, stop = _share(len(adam.gradients), _CACHE_LINE, part, n_parts)
            step_between(adam, start, stop, clipping_factor(squares, limits.max_grad_norm))
        wait_for_all(epoch.barrier, thread)
    return len(epoch.bounds) - 1, False


@helper
def _share(size: int, unit: int, part: int, n_parts: int) -> tuple[int, int]:
    """Return the start and stop of one of `n_parts` even shares of `size`, in whole units."""
    units = (size + unit - 1) // unit
    return units * part // n_parts * unit, min(units * (part + 1) // n_parts * unit, size)


@helper
def _backpropagate_part(work: UpdateWorkspace, epoch: EpochWorkspace, k: int, part: int) -> None:
    """Compute the default loss on one part of minibatch `k`, and its gradients in their buffer."""
    samples, hyperparameters, tile = work.samples, work.hyperparameters, work.program.capacity
    minibatch, measured = (
        epoch.order[epoch.bounds[k] : epoch.bounds[k + 1]],
        epoch.measures[k, part],
    )
    mean, spread = mean_and_spread(samples.advantages, minibatch, hyperparameters)
    weight, offset = ONE / np.float32(len(minibatch)), epoch.gradients[part] - epoch.gradients[0]
    clear(floats_at(epoch.gradients[part], len(work.adam.gradients)))
    program.move_gradients(work.program, offset)
    starts, log_std, d_log_std, limits, scratch = work.head
    d_log_std = floats_at(np.intp(d_log_std.ctypes.data) + offset, len(d_log_std))
    head = HeadArrays(starts, log_std, d_log_std, limits, scratch)
    first, stop = _share(len(minibatch), tile, part, len(epoch.gradients))
    for start in range(first, stop, tile):
        rows = minibatch[start : start + tile]
        _forward(work, epoch.inputs, rows, epoch.columns[: len(rows)])
        outputs, derivatives = _by_sample(work, len(rows))
        loss_backward(
            head,
            outputs,
            derivatives,
            samples,
            rows,
            mean,
            spread,
            hyperparameters,
            weight,
            measured,
        )
        _backward(work, len(rows), epoch.columns[: len(rows)])
    program.move_gradients(work.program, -offset)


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
