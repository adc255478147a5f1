"""Finds an environment's action masks, and converts each to one flag for each logit."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Tuple

from ppo_lightning.envs.spaces.actions import ActionLayout
from ppo_lightning.envs.spaces.arrays import Array, like
from ppo_lightning.envs.spaces.layout import SpaceLayout
from ppo_lightning.envs.spaces.leaves import leaves_of
from ppo_lightning.envs.spaces.observations import Observations
from ppo_lightning.envs.values import MASK_KEY, MASK_METHOD, to_numpy
from ppo_lightning.errors import PPOError

# A function that returns the action mask for an observation and its info.
MaskReader = Callable[[Any, Mapping[str, Any]], Any]
LATE_MASK = f"info has {MASK_KEY!r}, which the info of reset must hold too"


def find_masks(
    layout: SpaceLayout, find_method: Callable[[], Any], reset_info: Mapping[str, Any]
) -> MaskReader | None:
    """Return a function that reads the environment's action mask, or None if it has none.

    A key of the observation is preferred, then the environment's method, and then the info.
    """
    if not layout.finds_masks:
        return None
    if layout.observations.mask_leaf:
        return lambda observation, info: layout.mask_in(observation)
    if (method := find_method()) is not None:
        if not callable(method):
            raise PPOError(f"{MASK_METHOD} must be a method that returns the mask")
        return lambda observation, info: method()
    if MASK_KEY in reset_info:
        return _mask_in_info
    return None


def _mask_in_info(observation: Any, info: Mapping[str, Any]) -> Any:
    """Return the action mask in `info`, or raise if it is missing."""
    if MASK_KEY not in info:
        raise PPOError(f"info lacks {MASK_KEY!r}, which every info must hold if the first does")
    return info[MASK_KEY]


def _as_flags(mask: Array) -> Array:
    """Return an action mask as booleans, or raise if it holds anything but 0 and 1.

    Lists of legal indices and additive masks would otherwise be misread.
    """
    flags = mask != 0
    if mask.dtype != flags.dtype and (others := mask[flags != mask]).shape[0]:
        raise PPOError(
            f"the action mask holds {others[:1].tolist()[0]!r:.40}, but a mask holds only 0 and 1: "
            "a flag for each action, 1 where it is allowed. For the indices of the legal actions, "
            "give np.isin(np.arange(n), indices). For an additive mask, give mask == 0"
        )
    return flags


def write_allowed(
    layout: SpaceLayout, target: Array, mask: Any, observations: Observations, row: int
) -> None:
    """Write one step's action mask into `target`, from the environment's `mask` if it has one.

    An action that picks an element of a variable-size observation is also limited to the elements
    that are present.
    """
    pointers, actions = layout.pointers, layout.actions
    if mask is None:
        target[...] = True
    elif pointers and len(actions.segments) == 1 and np.ndim(mask) == 1 and len(mask) < len(target):
        # A short mask may have flags only for the elements that are present.
        indices = observations.sets[pointers[0].number][row][:, 0]
        if len(indices) and len(mask) <= indices[-1]:
            raise PPOError(f"the action mask has {len(mask)} flags for {len(indices)} elements")
        target[: len(mask)], target[len(mask) :] = _as_flags(to_numpy(mask)), False
    else:
        write_mask(target, mask, actions)
    if pointers:
        layout.forbid_absent(target, observations, row)


def write_mask(target: Array, mask: Any, actions: ActionLayout) -> None:
    """Copy an action mask, flat or nested like the action space, into `target` as flat flags.

    `target` is [logits] or [batch, logits].
    """
    if type(mask) is type(target) and mask.shape == target.shape:
        target[...] = mask
        # Comparing bytes accepts a valid mask in a fraction of the time of `_as_flags`.
        if mask.dtype != target.dtype and not (
            type(mask) is np.ndarray and mask.tobytes() == target.astype(mask.dtype).tobytes()
        ):
            _as_flags(mask)
        return
    batch = tuple(target.shape[:-1])
    try:
        parts = [
            like(part, target).reshape(*batch, -1) for part in _parts(mask, actions.space, batch)
        ]
    except (TypeError, ValueError, RuntimeError, IndexError):
        raise PPOError(f"the action mask {mask!r:.80} is no array of flags") from None
    parts = [_as_flags(part) for part in parts]
    flags = sum(part.shape[-1] for part in parts)
    if flags != actions.n_logits:
        raise PPOError(
            f"the action mask has {flags} flags, but {actions.space} needs {actions.n_logits}, "
            "one for each category"
        )
    filled = 0
    for part in parts:
        target[..., filled : filled + part.shape[-1]] = part
        filled += part.shape[-1]


def _parts(mask: Any, space: Any, batch: tuple[int, ...]) -> Iterator[Any]:
    """Yield the flat pieces of a nested action mask, in the action space's order.

    A missing piece allows all its actions.
    """
    if isinstance(space, Box):
        return
    if mask is None:
        for leaf in leaves_of(space, "action"):
            if not isinstance(leaf.space, Box):
                yield np.ones((*batch, leaf.categories.sum()), bool)
    elif isinstance(mask, Mapping) and isinstance(space, Dict):
        for key, child in space.items():
            yield from _parts(mask.get(key), child, batch)
    elif _is_nested(mask, batch):
        children = space.spaces if isinstance(space, Tuple) else [space] * len(mask)
        for part, child in zip(mask, children, strict=True):
            yield from _parts(part, child, batch)
    else:
        yield mask


def _is_nested(mask: Any, batch: tuple[int, ...]) -> bool:
    """Return whether `mask` is a sequence of several masks, rather than flags or rows of flags."""
    # In a batch, a list holds the rows.
    return isinstance(mask, tuple if batch else (tuple, list)) and not np.isscalar(mask[0])


def find_empty_mask(masks: Array, actions: ActionLayout) -> tuple[int, str] | None:
    """Find the first action mask in a batch that forbids every option of some discrete action.

    Return its row and an error message, or None if there is no such mask.
    """
    starts = np.cumsum([0, *actions.segments[:-1]])
    empty = np.argwhere(~np.logical_or.reduceat(to_numpy(masks), starts, axis=1))
    if not len(empty):
        return None
    row, segment = empty[0]
    leaf = next(leaf for leaf in actions.categorical if segment < actions.columns[leaf].stop)
    return int(row), f"the action mask is all false for {leaf.name}, so nothing can be chosen"
