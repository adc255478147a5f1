"""The kernel that acts."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ppo_lightning.learning.engines.fused.heads import Head, log_prob, sample_actions, softmax
from ppo_lightning.learning.engines.fused.jit import helper, kernel
from ppo_lightning.learning.engines.fused.layers import Mlp, forward, output_derivatives, outputs_of
from ppo_lightning.learning.engines.fused.pointers import Box


class Work(NamedTuple):
    """`inputs` is scratch with a row for each environment. `places` counts from 0 to the rows."""

    actor: Mlp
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


@kernel
def act(boxed: Box) -> Iterator[int]:
    """As `rollout.acting.act`. A generator, so that its `Work` crosses from Python only once."""
    n_envs = len(boxed.contents.idle)
    for t in range(len(boxed.contents.actions) // n_envs):
        work = boxed.contents
        actor, head, actions, places = work.actor, work.head, work.actions, work.places
        usable = not work.idle.all() and normalize(
            work.features, t * n_envs, work.bounds, work.transform, work.inputs
        )
        for env in range(0, n_envs if usable else 0, actor.tile):
            start, n = t * n_envs + env, min(actor.tile, n_envs - env)
            rows, log_probs = places[start : start + n], work.log_probs[start : start + n]
            forward(actor, work.inputs, places[env : env + n])
            outputs, probs = outputs_of(actor, n), output_derivatives(actor, n)
            softmax(head, outputs, probs, work.masks, rows)
            sample_actions(head, outputs, probs, work.noise, actions, rows)
            log_prob(head, outputs, actions, rows, log_probs)
            to_commands(actions, work.mapping, work.commands, rows)
            for value in log_probs:
                # An empty mask, too, gives a log-probability that is not finite.
                usable &= np.isfinite(value)
        if not usable:
            return
        yield t
