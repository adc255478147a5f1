"""Observations as one row of features, with images beside it in their own dtype."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from ppo_lightning.envs.arrays import Array, like, zeros
from ppo_lightning.envs.spaces import Leaf, leaves_of
from ppo_lightning.envs.values import read_leaf, require_shape, require_storable, to_numpy
from ppo_lightning.errors import PPOError

# A picture is told from a table of numbers by sides of at least this.
_PICTURE_SIDE = 16
# Environments often return float64 under a float32 space, and so few columns cost nothing.
_FEW_COLUMNS = 256


class Observations(NamedTuple):
    """`features` is [rows, columns]. Each image is [rows, ...] in the environment's own layout."""

    features: Array
    images: tuple[Array, ...]

    def take(self, rows: Any) -> "Observations":
        images = self.images and tuple(image[rows] for image in self.images)
        return Observations(self.features[rows], images)

    def put(self, rows: Any, source: "Observations") -> None:
        self.features[rows] = source.features
        for image, source_image in zip(self.images, source.images, strict=True):
            image[rows] = source_image

    @staticmethod
    def join(parts: Sequence["Observations"]) -> "Observations":
        cat: Any = torch.cat if isinstance(parts[0].features, torch.Tensor) else np.concatenate
        images = zip(*(part.images for part in parts), strict=True)
        return Observations(cat([part.features for part in parts]), tuple(map(cat, images)))

    def to(self, device: torch.device | None) -> "Observations":
        """As tensors. With None they stay where they are, and share memory with their source."""
        images = tuple(torch.as_tensor(image, device=device) for image in self.images)
        return Observations(torch.as_tensor(self.features, device=device), images)


def is_image(leaf: Leaf) -> bool:
    """Bytes in a grid with channels, or a picture of bytes or of floats within [0, 255]."""
    space = leaf.space
    if not isinstance(space, Box) or not 2 <= len(leaf.shape) <= 4:
        return False
    side = sorted(leaf.shape)[-2]
    if space.dtype in (np.uint8, np.bool_):
        return side >= (_PICTURE_SIDE if len(leaf.shape) == 2 else 3)
    in_pixel_range = space.low.min() >= 0 and space.high.max() <= 255
    return len(leaf.shape) > 2 and side >= _PICTURE_SIDE and bool(in_pixel_range)


def is_categorical(leaf: Leaf) -> bool:
    return isinstance(leaf.space, Discrete | MultiDiscrete)


class ObservationLayout:
    """Where each leaf is stored. A categorical element is one column holding its index from 0."""

    def __init__(
        self,
        space: Space,
        critic_only_keys: Sequence[str],
        mask_path: tuple[str, ...] | None,
        mask_as_input: bool,
    ) -> None:
        self.space = space
        self.leaves = leaves_of(space, "observation")
        masks = [leaf for leaf in self.leaves if leaf.path == mask_path]
        self.mask_leaf = masks[0] if masks else None
        # A mask is not also an input, unless that is asked for or there is no other.
        others = [leaf for leaf in self.leaves if leaf not in masks]
        root = mask_path[:-1] if mask_path else ()
        is_alone = not any(leaf.path[: len(root)] == root for leaf in others)
        self.inputs = self.leaves if is_alone or mask_as_input else others
        self.critic_only = self.named(critic_only_keys, "network.critic_only_keys")
        self.public = [leaf for leaf in self.inputs if leaf not in self.critic_only]
        if not sum(leaf.size for leaf in self.public):
            raise PPOError(
                f"The actor would observe nothing of {space}. Check the observation space and "
                "network.critic_only_keys."
            )
        self.images = [leaf for leaf in self.inputs if is_image(leaf)]
        self.columns: dict[Leaf, slice] = {}
        self.width = 0
        for leaf in self.inputs:
            if leaf not in self.images:
                self.columns[leaf] = slice(self.width, self.width + leaf.size)
                self.width += leaf.size
        self._starts = {leaf: leaf.start for leaf in self.columns if leaf.start.any()}
        # That of an observation which is a row of features as it stands.
        is_vector = isinstance(space, Box) and space.shape == (self.width,)
        self.vector_shape = (self.width,) if is_vector else None

        # Every usable feature lies within these bounds, and NaN lies within none.
        self.high = np.full(self.width, np.finfo(np.float32).max, np.float32)
        self.low = -self.high
        # The columns of every Box, of those of integers, and of those that float32 would round.
        self.continuous, self.integers, self.precise = np.zeros((3, self.width), bool)
        for leaf, columns in self.columns.items():
            if isinstance(leaf.space, Box):
                self.continuous[columns] = True
                self.integers[columns] = leaf.space.dtype.kind != "f"
                self.precise[columns] = not np.can_cast(leaf.space.dtype, np.float32)
            if is_categorical(leaf):
                self.low[columns], self.high[columns] = 0, leaf.categories - 1

    def named(self, keys: Sequence[str], setting: str) -> list[Leaf]:
        names = {leaf: leaf.key for leaf in self.inputs}
        matched: set[Leaf] = set()
        for key in keys:
            found = {leaf for leaf in self.inputs if leaf.is_under(key)}
            if not found:
                raise PPOError(
                    f"{setting} names {key!r}, but the observation has only: "
                    f"{', '.join(names.values())}."
                )
            matched |= found
        return [leaf for leaf in self.inputs if leaf in matched]

    def allocate(self, rows: int, device: torch.device | None = None) -> Observations:
        images = (zeros((rows, *leaf.shape), leaf.space.dtype, device) for leaf in self.images)
        is_exact = self.precise.any() or (device is None and self.width <= _FEW_COLUMNS)
        features = zeros((rows, self.width), np.float64 if is_exact else np.float32, device)
        return Observations(features, tuple(images))

    def write(
        self,
        target: Observations,
        rows: int | slice,
        observation: Any,
        batch: tuple[int, ...] = (),
        leaves: Sequence[Leaf] | None = None,
    ) -> None:
        """Copy one observation into a row, or `batch=(n,)` of them into a slice of rows."""
        if self.is_plain(observation, batch) and type(target.features) is np.ndarray:
            target.features[rows] = observation
            return
        for leaf in self.inputs if leaves is None else leaves:
            value = read_leaf(leaf, observation, lambda part: like(part, target.features))
            require_shape(leaf, value, batch)
            if leaf not in self.columns:
                require_storable(leaf, value)
                target.images[self.images.index(leaf)][rows] = value
                continue
            value = value.reshape(*batch, leaf.size)
            if leaf in self._starts:
                value = value - like(self._starts[leaf], value)
            target.features[rows, self.columns[leaf]] = value

    def is_plain(self, observation: Any, batch: tuple[int, ...]) -> bool:
        """Whether it is rows of features as it stands."""
        is_numbers = type(observation) is np.ndarray and observation.dtype.kind in "biuf"
        return is_numbers and bool(self.vector_shape) and observation.shape == (*batch, self.width)

    def are_usable(self, features: Array) -> Array:
        return (features >= like(self.low, features)) & (features <= like(self.high, features))

    def find_fault(self, observations: Observations) -> tuple[int, str] | None:
        """The first row that no network can use, and what is wrong with it."""
        features, faults = observations.features, []
        usable = self.are_usable(features)
        if not self.continuous.all():
            usable &= like(self.continuous, features) | (features == features.round())
        if not usable.all():
            row, column = np.argwhere(~to_numpy(usable))[0]
            leaf, columns = next(item for item in self.columns.items() if column < item[1].stop)
            value = float(features[row, column]) + leaf.start[column - columns.start]
            outside = f", outside {leaf.space}" if np.isfinite(value) else ""
            faults.append((int(row), f"{leaf.name} holds {value:g}{outside}"))
        for leaf, image in zip(self.images, observations.images, strict=True):
            if leaf.space.dtype.kind == "f":
                finite = torch.as_tensor(image).isfinite().flatten(1).all(1)
                if not finite.all():
                    faults.append((int(finite.int().argmin()), f"{leaf.name} holds NaN or inf"))
        return min(faults, default=None)
