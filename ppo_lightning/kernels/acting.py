"""The kernel that acts."""

from typing import NamedTuple

import numpy as np

from ppo_lightning.kernels.heads import Head, log_prob, sample_actions, softmax
from ppo_lightning.kernels.jit import helper, kernel
from ppo_lightning.kernels.pointers import Box, matrix
from ppo_lightning.kernels.program import Program, forward
from ppo_lightning.kernels.scalars import ZERO


class Work(NamedTuple):
    """The program gives the actor's outputs, and then the next state.

    `inputs` is its own, with a row for each environment. `places` counts from 0 to the rows.
    """

    program: Program
    head: Head
    bounds: np.ndarray
    transform: np.ndarray
    mapping: np.ndarray
    features: np.ndarray
    masks: np.ndarray
    states: np.ndarray
    first: np.ndarray
    idle: np.ndarray
    noise: np.ndarray
    actions: np.ndarray
    commands: np.ndarray
    log_probs: np.ndarray
    inputs: np.ndarray
    probs: np.ndarray
    places: np.ndarray


@helper
def _read(work: Work, start: int) -> bool:
    """Fill `inputs` from row `start` on. False if a feature is out of `bounds`, as NaN is."""
    inputs, bounds, transform, usable = work.inputs, work.bounds, work.transform, True
    width = work.features.shape[1]
    for i in range(len(inputs)):
        for j in range(width):
            x = work.features[start + i, j]
            usable &= (x >= bounds[0, j]) & (x <= bounds[1, j])
            inputs[i, j] = min(
                max((x - transform[0, j]) * transform[1, j], transform[2, j]), transform[3, j]
            )
        for j in range(work.states.shape[1]):
            inputs[i, width + j] = ZERO if work.first[start + i] else work.states[start + i, j]
    return usable


@helper
def _choose(work: Work, outputs: np.ndarray, start: int, n: int) -> bool:
    """Sample for `n` rows from `start` on. False if any has no usable action.

    A command is clip(action x scale + offset, low, high).
    """
    head, actions, mapping, usable = work.head, work.actions, work.mapping, True
    rows, log_probs = work.places[start : start + n], work.log_probs[start : start + n]
    probs = matrix(work.probs, 0, head.starts[-1], n)
    softmax(head, outputs, probs, work.masks, rows)
    sample_actions(head, outputs, probs, work.noise, actions, rows)
    log_prob(head, outputs, actions, rows, log_probs)
    size = work.states.shape[1]
    for sample in range(n):
        row = start + sample
        # An empty mask, too, gives a log-probability that is not finite.
        usable &= np.isfinite(log_probs[sample])
        for j in range(actions.shape[1]):
            command = actions[row, j] * mapping[0, j] + mapping[1, j]
            work.commands[row, j] = min(max(command, mapping[2, j]), mapping[3, j])
        for j in range(size):
            work.states[row + len(work.idle), j] = outputs[len(outputs) - size + j, sample]
    return usable


@kernel
def act(boxed: Box, t: int) -> bool:
    """Write the commands of step `t`. False if there is nothing to act on, or no usable action."""
    work = boxed.contents
    n_envs, tile = len(work.idle), work.program.capacity
    usable = not work.idle.all() and _read(work, t * n_envs)
    for env in range(0, n_envs if usable else 0, tile):
        envs = work.places[env : min(env + tile, n_envs)]
        usable &= _choose(
            work, forward(work.program, work.inputs, envs), t * n_envs + env, len(envs)
        )
    return usable
