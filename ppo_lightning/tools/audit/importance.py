"""Measures which inputs drive a policy's action, by shuffling one input at a time."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from ppo_lightning.envs.spaces.arrays import as_tensor
from ppo_lightning.envs.spaces.leaves import SpaceLeaf
from ppo_lightning.envs.spaces.observations import Observations
from ppo_lightning.envs.values import to_numpy
from ppo_lightning.policy.modes import evaluating
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.action_rate import as_shares_of_range
from ppo_lightning.tools.audit.sampling import SampledSteps

# An image is shuffled in a grid of patches, and a long vector in runs of neighbouring numbers. A
# recurrent policy gets fewer of both, since it takes the steps one after another.
_PATCHES_PER_SIDE, _MOST_RUNS, _MOST_RECURRENT_RUNS = 8, 512, 64


def input_importance(
    policy: Policy, steps: SampledSteps, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Return, by observation key, how far the action moves when each number is shuffled.

    The number is replaced by its value at another of the `steps`, and all others stay. The result
    is the mean over the steps and over the action's parts. A continuous part counts its change as
    a share of its range, and a discrete part the probability that has moved to other choices. What
    the actor does not see gets 0.
    """
    layout, raw = policy.layout.observations, steps.observations
    others = rng.permutation(len(steps.ages))
    most_runs = _MOST_RECURRENT_RUNS if policy.actor.state_size else _MOST_RUNS
    importance = {leaf.key: np.zeros(leaf.shape) for leaf in layout.leaves}
    with evaluating(policy), torch.inference_mode():
        effect_of = _effect_meter(policy, steps)

        def effect_with(number: int, array: np.ndarray) -> float:
            arrays = [*raw.arrays[:number], array, *raw.arrays[number + 1 :]]
            return effect_of(raw.with_arrays(arrays))

        def shuffling(number: int, part: tuple[Any, ...]) -> float:
            array = raw.arrays[number].copy()
            array[:, *part] = array[:, *part][others]
            return 0.0 if (array == raw.arrays[number]).all() else effect_with(number, array)

        for leaf in filter(layout.public.__contains__, layout.columns):
            for run in _runs(leaf.size, most_runs):
                start = layout.columns[leaf].start
                columns = slice(start + run.start, start + run.stop)
                importance[leaf.key].reshape(-1)[run] = shuffling(0, (columns,))
        for number, leaf in enumerate(layout.images, 1):
            for patch in _patches(leaf) if leaf in layout.public else ():
                importance[leaf.key][patch] = shuffling(number, patch)
        for number, one in enumerate(layout.sets, 1 + len(layout.images)):
            effects = np.zeros(one.width)
            for run in _runs(one.width, most_runs) if one.leaf in layout.public else ():
                columns = slice(one.n_links + run.start, one.n_links + run.stop)
                effects[run] = effect_with(number, _shuffled(raw.arrays[number], columns, rng))
            if one.is_table:
                importance[one.leaf.key][:] = effects
                continue
            importance.pop(one.leaf.key, None)
            for part in one.parts:
                key = one.leaf.key + part.name.removeprefix(one.leaf.name)
                importance[key] = effects[one.columns[part]].reshape(part.shape)
    return importance


def _effect_meter(policy: Policy, steps: SampledSteps) -> Callable[[Observations], float]:
    """Return a function that gives the mean change of the action, for changed observations."""
    actions, device = policy.layout.actions, policy.device
    _, episodes = np.unique(steps.episodes, return_inverse=True)
    by_age = [np.flatnonzero(steps.ages == age) for age in range(steps.ages.max() + 1)]

    def outputs_for(raw: Observations) -> np.ndarray:
        """Return half of each category's probability, and then the continuous actions."""
        memory = torch.zeros(episodes.max() + 1, policy.actor.state_size, device=device)
        outputs = []
        for rows in by_age:
            own = as_tensor(episodes[rows], device)
            distribution, states = policy.act(
                policy.normalize(raw.take(rows)).to(device),
                as_tensor(steps.masks[rows], device) if steps.masks.shape[1] else None,
                memory[own] if policy.actor.state_size else None,
            )
            if states is not None:
                memory[own] = states
            chosen = actions.to_env_actions(to_numpy(distribution.mode()), actions.mapping)
            parts = [as_shares_of_range(actions, chosen)]
            if actions.segments:
                parts.insert(0, to_numpy(policy.head.probabilities(distribution)) / 2)
            outputs.append(np.hstack(parts))
        return np.concatenate(outputs)

    usual = outputs_for(steps.observations)
    return lambda raw: float(abs(outputs_for(raw) - usual).sum(1).mean() / actions.width)


def _runs(size: int, most: int) -> list[slice]:
    """Split `size` places into at most `most` runs of nearly equal length."""
    edges = np.linspace(0, size, min(size, most) + 1).astype(int).tolist()
    return [slice(*pair) for pair in itertools.pairwise(edges)]


def image_axes(leaf: SpaceLeaf) -> tuple[int, int]:
    """Return the axes of an image's height and its width."""
    last = len(leaf.shape) - (1 if leaf.channels_first else 2)
    return last - 1, last


def _patches(leaf: SpaceLeaf) -> Iterator[tuple[slice, ...]]:
    """Yield the index of each patch of an image, with all its channels and frames."""
    runs = (
        _runs(side, _PATCHES_PER_SIDE if axis in image_axes(leaf) else 1)
        for axis, side in enumerate(leaf.shape)
    )
    return itertools.product(*runs)


def _shuffled(sets: np.ndarray, columns: slice, rng: np.random.Generator) -> np.ndarray:
    """Return a batch of sets in which some columns are shuffled among all their elements."""
    elements, result = np.concatenate(list(sets)), np.empty(len(sets), object)
    elements[:, columns] = rng.permutation(elements[:, columns])
    for row, own in enumerate(np.split(elements, np.cumsum([*map(len, sets)])[:-1])):
        result[row] = own
    return result
