"""Turns the rows of a rollout buffer back into the environment's observations and actions."""

from collections.abc import Sequence

import numpy as np

from ppo_lightning.envs.spaces.layout import SpaceLayout
from ppo_lightning.envs.spaces.leaves import SpaceLeaf
from ppo_lightning.envs.stepping.buffer import RolloutBuffer
from ppo_lightning.envs.values import to_numpy

# Arrays with a row for each step, under the names that `demonstrations` reads.
Trajectories = dict[str, np.ndarray]


def fits_in_arrays(layout: SpaceLayout) -> bool:
    """Return whether every part of the observation has a fixed shape."""
    return not any(leaf.varies_in_size for leaf in layout.observations.leaves)


def observed_arrays(steps: RolloutBuffer, rows: slice) -> dict[SpaceLeaf, np.ndarray]:
    """Return each part of the observations at `rows`, in the shape and the dtype of its space.

    The arrays are new. A stack of action masks is left out, since a buffer keeps only the newest.
    """
    layout, (features, images, sets) = steps.layout.observations, steps.observations.take(rows)
    features = to_numpy(features)
    arrays = {leaf: features[:, columns] + leaf.start for leaf, columns in layout.columns.items()}
    arrays |= zip(layout.images, map(to_numpy, images), strict=True)
    for leaf, number in layout.set_of.items():
        # A table is stored without its rows of zeros, and each other row starts with its index.
        arrays[leaf] = np.zeros((len(features), *leaf.shape))
        for table, elements in zip(arrays[leaf], sets[number], strict=True):
            table[elements[:, 0].astype(int)] = elements[:, 1:]
    if (mask := layout.mask_leaf) and mask not in arrays and mask.size == steps.masks.shape[1]:
        arrays[mask] = to_numpy(steps.masks[rows])
    return {
        leaf: values.reshape(len(features), *leaf.shape).astype(leaf.space.dtype)
        for leaf, values in arrays.items()
    }


def recorded_steps(steps: RolloutBuffer) -> Trajectories:
    """Return the steps that a buffer holds, in the order of its rows, whether valid or not."""
    rows, layout = slice(steps.length * steps.n_envs), steps.layout.actions
    actions = layout.decode(to_numpy(steps.env_actions[rows]))
    parts = {
        "observations": observed_arrays(steps, rows),
        "actions": {leaf: leaf.pick(actions) for leaf in layout.leaves},
    }
    recorded = {
        ".".join(map(str, (root, *leaf.path))): values
        for root, arrays in parts.items()
        for leaf, values in arrays.items()
    }
    if steps.masked:
        recorded["action_masks"] = to_numpy(steps.masks[rows])
    return recorded | {
        "rewards": steps.rewards[rows],
        "episode_starts": steps.first[rows],
        "terminated": steps.terminated[rows],
        "truncated": steps.truncated[rows],
    }


def joined(episodes: Sequence[Trajectories]) -> Trajectories:
    """Return the steps of several episodes, one episode after another."""
    return {name: np.concatenate([one[name] for one in episodes]) for name in episodes[0]}
