"""A number for each observation, by which a replay notices that it has taken another course.

A subprocess runs this too, so it imports no PyTorch.
"""

import functools
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from ppo_lightning.envs.spaces import Leaf
from ppo_lightning.envs.values import read_leaf


@functools.cache
def _multipliers(width: int) -> np.ndarray:
    return np.array([zlib.crc32(b"%d" % column) | 1 for column in range(width)], np.uint32)


def checksums(features: np.ndarray, images: Sequence[np.ndarray]) -> np.ndarray:
    """One for each row, and never 0, which stands for an observation that is not known."""
    bits = np.ascontiguousarray(features, np.float32).view(np.uint32)
    sums = (bits @ _multipliers(bits.shape[1])).astype(np.int64) + 1
    for image in images:
        sums += np.fromiter((zlib.crc32(row.tobytes()) for row in image), np.int64)
    return sums


def checksum_of(flat: Sequence[Leaf], images: Sequence[Leaf], observation: Any) -> int:
    """That of the row which holds `observation`, where the `flat` leaves make the features."""
    columns = [read_leaf(leaf, observation).ravel() - leaf.start for leaf in flat]
    pictures = [read_leaf(leaf, observation).astype(leaf.space.dtype)[None] for leaf in images]
    return int(checksums(np.concatenate([[], *columns])[None], pictures)[0])
