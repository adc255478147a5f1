"""Places the leaves of a space side by side, as the columns of a row of numbers."""

from collections.abc import Sequence

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from ppo_lightning.envs.spaces.arrays import Array, like
from ppo_lightning.envs.spaces.leaves import SpaceLeaf
from ppo_lightning.envs.values import to_numpy


def is_categorical(leaf: SpaceLeaf) -> bool:
    return isinstance(leaf.space, Discrete | MultiDiscrete)


class ColumnLayout:
    """Assigns columns of a flat row to each part of a nested space, and knows their valid values.

    A categorical element takes one column, which holds its index from 0.
    """

    def __init__(self, leaves: Sequence[SpaceLeaf]) -> None:
        self.columns: dict[SpaceLeaf, slice] = {}
        self.width = 0
        for leaf in leaves:
            self.columns[leaf] = slice(self.width, self.width + leaf.size)
            self.width += leaf.size
        self.starts = {leaf: leaf.start for leaf in self.columns if leaf.start.any()}
        # Every usable feature lies within these bounds, and NaN lies within none.
        self.high = np.full(self.width, np.finfo(np.float32).max, np.float32)
        self.low = -self.high
        # Flags for the columns of any Box, of an integer Box, and of a Box that float32 rounds.
        self.continuous, self.integers, self.precise = np.zeros((3, self.width), bool)
        for leaf, columns in self.columns.items():
            if isinstance(leaf.space, Box):
                self.continuous[columns] = True
                self.integers[columns] = leaf.space.dtype.kind != "f"
                self.precise[columns] = not np.can_cast(leaf.space.dtype, np.float32)
            if is_categorical(leaf):
                self.low[columns], self.high[columns] = 0, leaf.categories - 1
        self._has_categories = not self.continuous.all()

    def are_usable(self, features: Array) -> Array:
        """Return whether each observation value is finite and, if categorical, within its range."""
        return (features >= like(self.low, features)) & (features <= like(self.high, features))

    def with_valid_categories(self, features: Array) -> Array:
        """Return `features` with each category clipped into its range, so it can be looked up."""
        if self.continuous.all():
            return features
        return features.clip(like(self.low, features), like(self.high, features))

    def find_unusable(self, features: Array) -> tuple[int, str] | None:
        """Find the first row of features with a NaN, an infinity or an invalid category.

        Return its index and what is wrong with it, or None.
        """
        usable = self.are_usable(features)
        if self._has_categories:
            usable &= like(self.continuous, features) | (features == features.round())
        if usable.all():
            return None
        row, column = np.argwhere(~to_numpy(usable))[0]
        leaf, columns = next(item for item in self.columns.items() if column < item[1].stop)
        value = float(features[row, column]) + leaf.start[column - columns.start]
        outside = f", outside {leaf.space}" if np.isfinite(value) else ""
        return int(row), f"{leaf.name} holds {value:g}{outside}"
