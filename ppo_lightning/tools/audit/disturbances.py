"""Delays a policy's actions, and adds noise to what it observes.

Gymnasium's wrappers would serve only single environments, and neither a batched simulator nor
several agents. So both are applied where a policy meets the rollout buffer.
"""

import numpy as np

from ppo_lightning.envs.spaces.layout import SpaceLayout
from ppo_lightning.envs.spaces.observations import Observations
from ppo_lightning.envs.spaces.sets import SetLayout
from ppo_lightning.envs.stepping.buffer import RolloutBuffer
from ppo_lightning.rollout.behaviours import BehaviourPolicy
from ppo_lightning.tools.audit.hooks import on_host, overwrite, with_hooks


def delayed(behaviour: BehaviourPolicy, layout: SpaceLayout, delay: int) -> BehaviourPolicy:
    """Return `behaviour` with each action reaching the environment `delay` steps late.

    Until the first arrives, a continuous action is 0 or its nearest bound. A discrete action has no
    such neutral value, so the first choice applies at once. If a mask forbids a late choice by the
    time that it arrives, the present choice is taken instead.
    """
    actions = layout.actions
    _, offset, low, high = actions.mapping
    is_discrete = np.arange(actions.width) < len(actions.segments)

    def hold_back(steps: RolloutBuffer, rows: np.ndarray, memory: np.ndarray) -> np.ndarray:
        # The memory is a flag for an episode that has begun, and then the queue, oldest first.
        chosen = on_host(steps.env_actions, rows)
        at_rest = np.tile(np.where(is_discrete, chosen, 0), delay)
        queue = np.hstack([np.where(memory[:, :1], memory[:, 1:], at_rest), chosen])
        due = queue[:, : actions.width].clip(low, high)
        if steps.masked:
            is_forbidden = ~actions.are_allowed(due - offset, on_host(steps.masks, rows))
            due = np.where(is_forbidden[:, None] & is_discrete, chosen, due)
        overwrite(steps.env_actions, rows, due)
        return np.hstack([np.ones((len(rows), 1)), queue[:, actions.width :]])

    return with_hooks(behaviour, after=hold_back, memory_size=1 + delay * actions.width)


class SensorNoise:
    """Gaussian noise on each real number and each pixel that an actor observes.

    Its standard deviation is `level` times that of the same number in the observations `seen`.
    Categories, integers, action masks and the order of a set's elements stay exact.
    """

    def __init__(self, layout: SpaceLayout, seen: Observations, level: float) -> None:
        self._layout = own = layout.observations
        sensed = [leaf for leaf in own.public if leaf is not own.mask_leaf]
        is_sensed = np.zeros(own.width, bool)
        for leaf, columns in own.columns.items():
            is_sensed[columns] = leaf in sensed
        self._features = (
            level * _spread(seen.features) * (is_sensed & own.continuous & ~own.integers)
        )
        self._images = [
            level * _spread(images) * (leaf in sensed and leaf.space.dtype != bool)
            for leaf, images in zip(own.images, seen.images, strict=True)
        ]
        self._sets = [
            level * _spread_of_elements(one, sets) * (one.leaf in sensed)
            for one, sets in zip(own.sets, seen.sets, strict=True)
        ]

    def added_to(self, behaviour: BehaviourPolicy, rng: np.random.Generator) -> BehaviourPolicy:
        """Return `behaviour` acting on noisy observations. The environment's state is unchanged."""

        def noisy(values: np.ndarray, scale: np.ndarray) -> np.ndarray:
            return values + scale * rng.standard_normal(values.shape, np.float32)

        def disturb(steps: RolloutBuffer, rows: np.ndarray) -> None:
            features, images, sets = steps.observations
            overwrite(features, rows, noisy(on_host(features, rows), self._features))
            for leaf, image, scale in zip(self._layout.images, images, self._images, strict=True):
                pixels = noisy(on_host(image, rows), scale).clip(leaf.space.low, leaf.space.high)
                overwrite(image, rows, pixels if leaf.space.dtype.kind == "f" else pixels.round())
            for one, scale in zip(sets, self._sets, strict=True):
                for row in rows:
                    one[row] = noisy(one[row], scale)

        return with_hooks(behaviour, before=disturb)


def _spread(values: np.ndarray) -> np.ndarray:
    """Return the standard deviation over the rows, which is exactly 0 where they are all equal."""
    if not len(values):
        return np.zeros(values.shape[1:])
    return np.asarray(values.std(0) * (values != values[0]).any(0))


def _spread_of_elements(layout: SetLayout, sets: np.ndarray) -> np.ndarray:
    """Return the standard deviation of each real number in a set's rows, and 0 for the others."""
    is_real = layout.continuous & ~layout.integers
    if layout.is_ordered:
        is_real[layout.columns[layout.position]] = False
    if layout.is_table and layout.leaf.space.dtype.kind != "f":
        is_real[:] = False
    return _spread(np.concatenate([layout.empty, *sets])) * np.r_[[0] * layout.n_links, is_real]
