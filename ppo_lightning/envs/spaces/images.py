"""Decides which observation leaves are images, and which axis of each holds its channels."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from gymnasium.spaces import Box

from ppo_lightning.envs.spaces.leaves import SpaceLeaf
from ppo_lightning.errors import PPOError

# A picture is told from a table of numbers, or from a board, by sides of at least this.
_PICTURE_SIDE = 16
_PICTURE_CHANNELS = 4


def is_image(leaf: SpaceLeaf) -> bool:
    """Return whether a part of the observation space is treated as an image.

    An image is a grid of bytes or booleans with channels, a large plane of those, or a large grid
    with channels of other numbers within [0, 255].
    """
    space = leaf.space
    if not isinstance(space, Box) or not 2 <= len(leaf.shape) <= 4:
        return False
    side = sorted(leaf.shape)[-2]
    if space.dtype in (np.uint8, np.bool_):
        return side >= (_PICTURE_SIDE if len(leaf.shape) == 2 else 3)
    in_pixel_range = space.low.min() >= 0 and space.high.max() <= 255
    return len(leaf.shape) > 2 and side >= _PICTURE_SIDE and bool(in_pixel_range)


def is_camera(leaf: SpaceLeaf) -> bool:
    """Return whether a part of the observation has a picture's shape, but not a picture's bounds.

    Robot simulators declare their colour and depth cameras as unbounded floats.
    """
    space = leaf.space
    if not (isinstance(space, Box) and len(leaf.shape) in (3, 4) and space.dtype.kind == "f"):
        return False
    return _is_picture(leaf) and not is_image(leaf)


def with_channels(leaf: SpaceLeaf, channels: str | None) -> SpaceLeaf:
    """Return the image subspace `leaf`, marked as channels-first or channels-last.

    `channels` is the setting `network.channels`. If neither it nor the shape decides, the shorter
    end is taken for the channels, so that a module can be made to resume a checkpoint that records
    the order. `require_known_channels` keeps a new run from training on that guess.
    """
    if channels in ("first", "last") and not _is_planes(leaf):
        return replace(leaf, channels_first=channels == "first")
    by_shape = None if channels == "shorter" else _channels_first_by_shape(leaf)
    return replace(leaf, channels_first=is_shorter_first(leaf) if by_shape is None else by_shape)


def is_shorter_first(leaf: SpaceLeaf) -> bool:
    """Return whether the first of an image's last three axes is shorter than the last.

    This is the fallback guess at whether its channels come first.
    """
    first, _, last = (1, *leaf.shape)[-3:]
    return first < last


def require_known_channels(images: Sequence[SpaceLeaf], channels: str | None) -> None:
    """Raise if an image's channel axis is unknown, or `network.channels` would misread it."""
    for leaf in images:
        by_shape = _channels_first_by_shape(leaf)
        if channels is None and by_shape is None:
            raise PPOError(
                f"{leaf.name} is an image of shape {leaf.shape}, which does not tell its channels "
                'from its sides. Set network.channels to "first" or "last".'
            )
        # The setting was then given for another image, and this one would be misread with it.
        if len(images) > 1 and _is_picture(leaf) and by_shape != leaf.channels_first:
            raise PPOError(
                f"network.channels is {channels!r} for every image, but {leaf.name}, of shape "
                f"{leaf.shape}, has its channels at the other end. Transpose it with a wrapper."
            )


def channels_setting(channels_first: Mapping[SpaceLeaf, bool]) -> str | None:
    """Return the value of the setting `network.channels` that gives these images their orders.

    `channels_first` says for each image whether its channels come first. None means that the shapes
    alone give those orders.
    """
    images = channels_first.items()
    if all(_channels_first_by_shape(leaf) == is_first for leaf, is_first in images):
        return None
    for channels in ("first", "last"):
        if all(with_channels(leaf, channels).channels_first == first for leaf, first in images):
            return channels
    return "shorter"


def _is_planes(leaf: SpaceLeaf) -> bool:
    """Return whether an image is one plane or a frame stack of planes, with no channel axis."""
    return len(leaf.shape) <= 2 + leaf.is_frame_stack


def _is_picture(leaf: SpaceLeaf) -> bool:
    """Return whether an image has a few channels beside two long sides, as (210, 160, 3) does."""
    first, middle, last = (1, *leaf.shape)[-3:]
    return min(first, last) <= _PICTURE_CHANNELS and min(middle, max(first, last)) >= _PICTURE_SIDE


def _channels_first_by_shape(leaf: SpaceLeaf) -> bool | None:
    """Return whether an image's shape alone puts its channels first, or None if it cannot tell."""
    if _is_planes(leaf):
        return True
    first, middle, last = leaf.shape[-3:]
    if first != last and middle in (first, last):
        return middle == last
    return first < last if _is_picture(leaf) else None
