"""The kernel that samples actions during a rollout.

Each environment is a column of the batch. A tile is as many columns as the program takes at once.
"""

from typing import NamedTuple

import numpy as np

from ppo_lightning.fused.kernels.heads import HeadArrays, log_prob, sample_actions, softmax
from ppo_lightning.fused.kernels.jit import helper, kernel
from ppo_lightning.fused.kernels.pointers import BoxedValue, matrix
from ppo_lightning.fused.kernels.program import Program, forward
from ppo_lightning.fused.kernels.scalars import ZERO


class ActingTile(NamedTuple):
    """Scratch arrays for sampling actions, for as many environments as the actor takes at once."""

    probs: np.ndarray
    mask_rows: np.ndarray
    noise: np.ndarray
    actions: np.ndarray
    log_probs: np.ndarray


def tile_for(columns: int, logits: int, width: int) -> ActingTile:
    """Allocate scratch arrays to sample actions of `width` numbers in `columns` environments."""
    shapes = (logits * columns,), (columns, width), (columns, width), (columns,)
    probs, *rest = (np.zeros(shape, np.float32) for shape in shapes)
    return ActingTile(probs, np.zeros(columns, np.int64), *rest)


class ActingWorkspace(NamedTuple):
    """All that compiled action sampling reads and writes: the actor and the rollout's arrays.

    `program` is the compiled actor. It gives the actor's outputs, then the next hidden state.

    Each environment is a column of the batch, and the buffer's `n_envs` environments have those
    from `first_column` on. For each column, `rows` has the buffer's row to act on or else -1,
    `inputs` has the actor's input, and `places` has the column's own index.
    """

    program: Program
    head: HeadArrays
    bounds: np.ndarray
    transform: np.ndarray
    mapping: np.ndarray
    features: np.ndarray
    masks: np.ndarray
    states: np.ndarray
    first: np.ndarray
    actions: np.ndarray
    env_actions: np.ndarray
    log_probs: np.ndarray
    noise: np.ndarray
    first_column: int
    n_envs: int
    rows: np.ndarray
    inputs: np.ndarray
    tile: ActingTile
    places: np.ndarray


@helper
def _read(work: ActingWorkspace, start: int, n: int) -> tuple[bool, bool]:
    """Fill the actor's inputs with standardised observations and hidden states.

    It covers `n` environments from `start` on. Return whether any of them needs an action, and
    whether all observations are within `bounds`.
    """
    inputs, bounds, transform, tile = work.inputs, work.bounds, work.transform, work.tile
    width, is_wanted, usable = work.features.shape[1], False, True
    for sample in range(n):
        i, row = start + sample, work.rows[start + sample]
        tile.mask_rows[sample] = max(row, 0)
        if row < 0:
            continue
        is_wanted = True
        for j in range(width):
            x = work.features[row, j]
            usable &= (x >= bounds[0, j]) & (x <= bounds[1, j])
            inputs[i, j] = min(
                max((x - transform[0, j]) * transform[1, j], transform[2, j]), transform[3, j]
            )
        for j in range(work.states.shape[1]):
            inputs[i, width + j] = ZERO if work.first[row] else work.states[row, j]
        for j in range(work.noise.shape[1]):
            tile.noise[sample, j] = work.noise[row, j]
    return is_wanted, usable


@helper
def _choose(work: ActingWorkspace, outputs: np.ndarray, start: int, n: int) -> bool:
    """Sample actions for `n` environments from `start` on, and store them in the rollout's arrays.

    The environment gets clip(action * scale + offset, low, high). Return False if any action is
    unusable, because its log-probability is not finite.
    """
    head, tile, mapping, usable = work.head, work.tile, work.mapping, True
    probs = matrix(tile.probs, 0, head.starts[-1], n)
    softmax(head, outputs, probs, work.masks, tile.mask_rows[:n])
    sample_actions(head, outputs, probs, tile.noise, tile.actions, work.places[:n])
    log_prob(head, outputs, tile.actions, work.places[:n], tile.log_probs)
    size = work.states.shape[1]
    for sample in range(n):
        row = work.rows[start + sample]
        if row < 0:
            continue
        work.log_probs[row] = tile.log_probs[sample]
        # An empty mask, too, gives a log-probability that is not finite.
        usable &= np.isfinite(tile.log_probs[sample])
        for j in range(work.actions.shape[1]):
            work.actions[row, j] = tile.actions[sample, j]
            env_action = tile.actions[sample, j] * mapping[0, j] + mapping[1, j]
            work.env_actions[row, j] = min(max(env_action, mapping[2, j]), mapping[3, j])
        for j in range(size):
            work.states[row + work.n_envs, j] = outputs[len(outputs) - size + j, sample]
    return usable


@helper
def _act(work: ActingWorkspace, t: int, start: int) -> bool:
    """Read one batch of environments' observations, run the actor and sample actions, for `act`."""
    for env in range(work.n_envs if t >= 0 and not start else 0):
        work.rows[work.first_column + env] = t * work.n_envs + env
    columns = work.places[start : start + work.program.capacity]
    is_wanted, usable = _read(work, start, len(columns))
    if not (is_wanted and usable):
        return usable
    return _choose(work, forward(work.program, work.inputs, columns), start, len(columns))


@kernel
def act(boxed: BoxedValue, start: int, t: int) -> bool:
    """Run the actor on step `t` of the rollout buffer, and write the sampled actions into it.

    With `t` = -1, each environment acts on its own buffer row, given in the workspace's `rows`.
    Return False if an observation or an action is unusable.

    One call handles one batch of environments, from `start` on. With a loop over batches here, or
    with the body outside a helper, acting for one environment takes half as long again.
    """
    return _act(boxed.contents, t, start)
