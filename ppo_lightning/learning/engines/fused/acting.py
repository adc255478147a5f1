"""The kernels that act."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ppo_lightning.learning.engines.fused.heads import Head, log_prob, sample_actions, softmax
from ppo_lightning.learning.engines.fused.jit import helper, kernel
from ppo_lightning.learning.engines.fused.mlp import forward, output_derivatives, outputs_of
from ppo_lightning.learning.engines.fused.pointers import Box


class Work(NamedTuple):
    """`inputs` is scratch with a row for each environment. `places` counts from 0 to the rows.

    `actor` is None where a plan takes its place.
    """

    actor: Any
    head: Head
    bounds: np.ndarray
    transform: np.ndarray
    mapping: np.ndarray
    features: np.ndarray
    masks: np.ndarray
    idle: np.ndarray
    noise: np.ndarray
    actions: np.ndarray
    commands: np.ndarray
    log_probs: np.ndarray
    inputs: np.ndarray
    places: np.ndarray


@helper
def normalize(
    features: np.ndarray, start: int, bounds: np.ndarray, transform: np.ndarray, inputs: np.ndarray
) -> bool:
    """Fill `inputs` from row `start` on. False if a feature is out of `bounds`, as NaN is."""
    usable = True
    for i in range(len(inputs)):
        for j in range(inputs.shape[1]):
            x = features[start + i, j]
            usable &= (x >= bounds[0, j]) & (x <= bounds[1, j])
            inputs[i, j] = min(
                max((x - transform[0, j]) * transform[1, j], transform[2, j]), transform[3, j]
            )
    return usable


@helper
def to_commands(
    actions: np.ndarray, mapping: np.ndarray, commands: np.ndarray, rows: np.ndarray
) -> None:
    """clip(action x scale + offset, low, high)."""
    for row in rows:
        for j in range(actions.shape[1]):
            command = actions[row, j] * mapping[0, j] + mapping[1, j]
            commands[row, j] = min(max(command, mapping[2, j]), mapping[3, j])


@helper
def choose(work: Work, outputs: np.ndarray, probs: np.ndarray, start: int) -> bool:
    """Sample for the rows from `start` on. False if any has no usable action."""
    head, actions, stop = work.head, work.actions, start + outputs.shape[1]
    rows, log_probs = work.places[start:stop], work.log_probs[start:stop]
    softmax(head, outputs, probs, work.masks, rows)
    sample_actions(head, outputs, probs, work.noise, actions, rows)
    log_prob(head, outputs, actions, rows, log_probs)
    to_commands(actions, work.mapping, work.commands, rows)
    usable = True
    for value in log_probs:
        # An empty mask, too, gives a log-probability that is not finite.
        usable &= np.isfinite(value)
    return usable


@helper
def _read(work: Work, t: int) -> bool:
    start = t * len(work.idle)
    return not work.idle.all() and normalize(
        work.features, start, work.bounds, work.transform, work.inputs
    )


@helper
def _act_once(work: Work, t: int) -> bool:
    actor, n_envs, usable = work.actor, len(work.idle), _read(work, t)
    for env in range(0, n_envs if usable else 0, actor.tile):
        n = min(actor.tile, n_envs - env)
        forward(actor, work.inputs, work.places[env : env + n])
        outputs, probs = outputs_of(actor, n), output_derivatives(actor, n)
        usable &= choose(work, outputs, probs, t * n_envs + env)
    return usable


@kernel
def act(boxed: Box) -> Iterator[int]:
    """As `rollout.acting.act`. A generator, so that its `Work` crosses from Python only once."""
    for t in range(len(boxed.contents.actions) // len(boxed.contents.idle)):
        if not _act_once(boxed.contents, t):
            return
        yield t


@kernel
def read_inputs(boxed: Box, t: int) -> bool:
    """Fill `inputs` for a plan. False if there is nothing to act on."""
    return _read(boxed.contents, t)


@kernel
def choose_from(boxed: Box, outputs: np.ndarray, t: int) -> bool:
    """From a plan's outputs, which have a row for each environment."""
    own = np.ascontiguousarray(outputs.T)
    return choose(boxed.contents, own, np.empty_like(own), t * len(outputs))
