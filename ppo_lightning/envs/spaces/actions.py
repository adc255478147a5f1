"""Converts between an action space's values and the policy's flat rows of actions."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete

from ppo_lightning.envs.spaces.arrays import Array, cast
from ppo_lightning.envs.spaces.leaves import MAX_CATEGORIES, SpaceLeaf, assemble, leaves_of
from ppo_lightning.envs.values import read_leaf
from ppo_lightning.errors import PPOError

# Environments write "no bound" as the largest number of their dtype as often as they write inf.
UNBOUNDED = 1e15
# A range from this size up to `UNBOUNDED` is as likely to mean "no bound" as to be a real one.
_DOUBTFUL_RANGE = 199_998
# The limit on the number of discrete choices times the categories of the largest choice.
_MAX_TABLE = 2**22


class ActionLayout:
    """Lays out an action space as a flat row: category indices, and then Gaussian samples.

    `segments` holds the number of categories of each discrete choice. An *env action* is the same
    row in the environment's units and within its bounds. An array of env actions is float64, and a
    tensor has `dtype`, because some devices and runtimes have no float64.
    """

    def __init__(self, space: Space, rescale: bool) -> None:
        self.space = space
        self.leaves = leaves_of(space, "action")
        self.categorical = [leaf for leaf in self.leaves if not isinstance(leaf.space, Box)]
        boxes = [leaf for leaf in self.leaves if isinstance(leaf.space, Box)]
        self.segments = [int(count) for leaf in self.categorical for count in leaf.categories]
        self.n_logits = sum(self.segments)
        if (table := len(self.segments) * max(self.segments, default=0)) > _MAX_TABLE:
            raise PPOError(
                f"env: the action space {space!s:.80} needs a table of {table:,} categories; the "
                f"limit is {_MAX_TABLE:,}. Split a large choice into a MultiDiscrete of small ones."
            )
        self.n_gaussian = sum(leaf.size for leaf in boxes)
        self.width = len(self.segments) + self.n_gaussian
        if not self.width:
            raise PPOError(f"env: the action space {space} holds nothing to choose.")

        self._is_vector = (
            isinstance(space, Box) and len(space.shape) == 1 and np.dtype(space.dtype).kind == "f"
        )
        self.columns: dict[SpaceLeaf, slice] = {}
        # Rows: the scale and the offset of each column, and then its bounds.
        self.mapping = np.zeros((4, self.width))
        filled = 0
        for leaf in self.categorical + boxes:
            self.columns[leaf] = slice(filled, filled + leaf.size)
            self.mapping[:, self.columns[leaf]] = _mapping(leaf, rescale)
            filled += leaf.size
        self.dtype = np.dtype(
            np.float32 if all(map(self._fits_float32, self.leaves)) else np.float64
        )

    @property
    def bounds(self) -> np.ndarray:
        """The policy's lowest and highest actions that are not clipped, [2, width]."""
        scale, offset = self.mapping[:2]
        # An unbounded side becomes infinite.
        with np.errstate(over="ignore"):
            return ((self.mapping[2:] - offset) / np.where(scale, scale, 1)).astype(np.float32)

    @property
    def gaussian_bounds(self) -> np.ndarray:
        """The lowest and highest policy output that is not clipped, for each continuous action."""
        return self.bounds[:, len(self.segments) :]

    @property
    def is_bounded(self) -> bool:
        return bool((abs(self.mapping[2:]) < UNBOUNDED).all())

    def clipped_numbers(self, actions: np.ndarray) -> np.ndarray:
        """Return the continuous columns of the policy's `actions`, clipped to their bounds."""
        return actions[:, len(self.segments) :].clip(*self.gaussian_bounds)

    def refuse_huge_ranges(self) -> None:
        """Raise if a rescaled action's range is so large that it may stand for "no bound".

        Exploration noise on that scale would never find the useful actions.
        """
        for leaf, columns in self.columns.items():
            half = self.mapping[0, columns].max(initial=0)
            if 2 * half >= _DOUBTFUL_RANGE:
                raise PPOError(
                    f"{leaf.name} has a range of {2 * half:g}, which may stand for no bound. If "
                    "useful actions are of about 1, set network.rescale_actions to false, or give "
                    "the Box infinite bounds. If they fill the range, set it to true."
                )

    def _fits_float32(self, leaf: SpaceLeaf) -> bool:
        """Return whether float32 can exactly hold every value of one part of the action space."""
        if leaf.space.dtype.kind == "f":
            return leaf.space.dtype.itemsize <= 4
        return bool(abs(self.mapping[2:, self.columns[leaf]]).max(initial=0) <= MAX_CATEGORIES)

    def to_env_actions(self, actions: Array, mapping: Array) -> Array:
        """Scale, shift and clip the policy's `actions` into the environment's units and bounds.

        `mapping` holds each column's scale, offset and bounds: `self.mapping`, as the same kind of
        array as `actions`.
        """
        scaled = actions * mapping[0] + mapping[1]
        if type(scaled) is np.ndarray:
            # On one row, `clip` takes twice as long.
            return np.minimum(np.maximum(scaled, mapping[2]), mapping[3])
        return scaled.clip(mapping[2], mapping[3])

    def decode(self, env_actions: Array) -> Any:
        """Convert a flat row of actions in the environment's units to what `env.step` takes.

        A batch of rows gives a batch. The result is a new value of the action space.
        """
        if type(env_actions) is np.ndarray:
            # The two commonest spaces. A `Discrete`'s numbers are whole as they stand.
            if self._is_vector:
                return env_actions.astype(self.space.dtype, order="C")
            if isinstance(self.space, Discrete):
                is_one = env_actions.ndim == 1
                return (
                    int(env_actions[0]) if is_one else env_actions[..., 0].astype(self.space.dtype)
                )
        values = []
        for leaf in self.leaves:
            value = env_actions[..., self.columns[leaf]]
            if leaf.space.dtype.kind != "f":
                value = value.round()
            value = cast(value, leaf.space.dtype).reshape(
                tuple(env_actions.shape[:-1]) + leaf.shape
            )
            # A plain integer can index a list and be the key of a dict.
            is_integer = isinstance(leaf.space, Discrete) and not value.ndim
            values.append(int(value) if is_integer else value)
        return assemble(self.space, iter(values))

    def encode(self, batch: Any, rows: int) -> np.ndarray:
        """Convert a `batch` of the action space's values to policy actions, [rows, width]."""
        scale, offset = self.mapping[:2]
        actions = (self.env_actions_of(batch, rows) - offset) / np.where(scale, scale, 1)
        return actions.astype(np.float32)

    def env_actions_of(self, batch: Any, rows: int) -> np.ndarray:
        """Check a `batch` of actions as `env.step` takes them, and flatten each into a row.

        The rows stay in the environment's units. This is the inverse of `decode`.
        """
        env_actions = np.zeros((rows, self.width))
        for leaf, columns in self.columns.items():
            value = read_leaf(leaf, batch)
            if value.size != rows * leaf.size:
                raise PPOError(
                    f"{leaf.name} has shape {value.shape}, but {rows} observation(s) need "
                    f"{(rows, *leaf.shape)}."
                )
            env_actions[:, columns] = given = value.reshape(rows, leaf.size)
            usable = np.isfinite(given)
            if leaf in self.categorical:
                usable &= given == given.round().clip(*self.mapping[2:, columns])
            if not usable.all():
                row = f" in row {np.argwhere(~usable)[0, 0]}" * (rows > 1)
                raise PPOError(
                    f"{leaf.name} holds {given[~usable][0]:g}{row}, outside {leaf.space}."
                )
        return env_actions

    def are_allowed(self, actions: np.ndarray, masks: np.ndarray) -> np.ndarray:
        """Return, for each row of the policy's actions, whether its mask allows all its choices."""
        logits = actions[:, : len(self.segments)].astype(int) + np.cumsum([0, *self.segments])[:-1]
        return np.asarray(np.take_along_axis(masks, logits, 1).all(1))

    def row_decoder(self, env_actions: np.ndarray) -> Callable[[int], Any]:
        """Return a function that converts a given row of `env_actions` to what `env.step` takes.

        It takes the row's number, and has shortcuts for the two commonest spaces.
        """
        dtype = self.space.dtype
        if isinstance(self.space, Discrete):
            return lambda row: int(env_actions.item(row))
        if self._is_vector:
            return lambda row: env_actions[row].astype(dtype)
        return lambda row: self.decode(env_actions[row])


def _mapping(leaf: SpaceLeaf, rescale: bool) -> np.ndarray:
    """Return the scale, offset and bounds that turn policy outputs into actions of one subspace.

    The result is [4, size]: scale, offset, lower bound and upper bound.
    """
    if not isinstance(leaf.space, Box):
        return np.stack(
            [np.ones(leaf.size), leaf.start, leaf.start, leaf.start + leaf.categories - 1]
        )
    bounds = np.stack([leaf.space.low.ravel(), leaf.space.high.ravel()]).astype(np.float64)
    low, high = bounds.clip(-UNBOUNDED, UNBOUNDED)
    scale, offset = np.ones(leaf.size), np.zeros(leaf.size)
    if rescale:
        bounded = (low > -UNBOUNDED) & (high < UNBOUNDED)
        scale = np.where(bounded, (high - low) / 2, scale)
        offset = np.where(bounded, (high + low) / 2, offset.clip(low, high))
    largest = np.finfo(leaf.space.dtype).max if leaf.space.dtype.kind == "f" else UNBOUNDED
    return np.stack([scale, offset, *bounds.clip(-float(largest), float(largest))])
