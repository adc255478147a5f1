"""Matches a Stable-Baselines3 model's spaces to the environment's, element by element."""

from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

from ppo_lightning.checkpoint.pickled import PickledObject
from ppo_lightning.envs.spaces.images import is_image
from ppo_lightning.envs.spaces.leaves import EnvSpaces, SpaceLeaf, leaves_of
from ppo_lightning.errors import PPOError

# For each leaf, in the model's order: an array of the model's shape that holds our flat indices.
IndexMaps = dict[SpaceLeaf, np.ndarray]
_SAME_ENV = "Give the environment that it was trained in, with the same wrappers and frame_stack."


def space_from(stored: Any) -> Space:
    """Rebuild a Gymnasium space from its pickled attributes.

    Any `start` is dropped, because Stable-Baselines3 ignores it.
    """
    match stored:
        case PickledObject(spaces=dict(children)):
            return Dict([(key, space_from(child)) for key, child in children.items()])
        case PickledObject(low=low, high=high):
            return Box(np.asarray(low), np.asarray(high), dtype=np.asarray(low).dtype.type)
        case PickledObject(nvec=nvec):
            return MultiDiscrete(nvec)
        case PickledObject(class_name="MultiBinary", n=n):
            return MultiBinary(n)
    return Discrete(stored.n)


def is_sb3_image(space: Any) -> bool:
    """Return whether Stable-Baselines3 treats a space as an image, by a stricter rule than ours."""
    is_bytes = isinstance(space, Box) and space.dtype == np.uint8 and len(space.shape) == 3
    return bool(is_bytes and (space.low == 0).all() and (space.high == 255).all())


def match_spaces(theirs: EnvSpaces, leaves: list[SpaceLeaf], actions: Space) -> IndexMaps:
    """Check that an SB3 model's spaces fit the environment's, and map its observation indices.

    For each observation sub-space in `leaves`, the result gives the flat index in the environment's
    array of each element that the model reads. Raise if the observations or the `actions` would
    mean something else to the model.
    """
    ((stored, action),) = _pairs(theirs.action, leaves_of(actions, "action"), "action")
    if isinstance(action.space, Box):
        _require_same_bounds(stored, action)
    elif action.size != stored.size:
        raise _mismatch(stored, action, "shape")
    return {
        leaf: _places(stored, leaf)
        for stored, leaf in _pairs(theirs.observation, leaves, "observation")
    }


def channels_first_in(theirs: Space, leaves: list[SpaceLeaf]) -> dict[SpaceLeaf, bool]:
    """Return, for each observed image in `leaves`, whether the SB3 model reads channels first."""
    stored = {leaf.path: leaf for leaf in leaves_of(theirs, "observation") if len(leaf.shape) == 3}
    found = {}
    for leaf in filter(is_image, leaves):
        if own := stored.get(leaf.path):
            # Its CNN gets [channels, height, width], so only then do the numbers keep their order.
            keeps_order = (np.diff(_places(own, leaf).ravel()) > 0).all()
            found[leaf] = bool(keeps_order) and own.shape[1:] == leaf.shape[-2:]
    return found


def _pairs(space: Space, leaves: list[SpaceLeaf], root: str) -> list[tuple[SpaceLeaf, SpaceLeaf]]:
    """Pair each sub-space of an SB3 model's `space` with the environment's under the same keys.

    Raise if their keys, types or numbers of categories differ, or if the environment's categories
    do not start at 0.
    """
    theirs, ours = leaves_of(space, root), {leaf.path: leaf for leaf in leaves}
    if {stored.path for stored in theirs} != set(ours):
        raise PPOError(
            f"The model has {', '.join(leaf.name for leaf in theirs)}, but env has "
            f"{', '.join(leaf.name for leaf in leaves)}. {_SAME_ENV}"
        )
    pairs = [(stored, ours[stored.path]) for stored in theirs]
    for stored, leaf in pairs:
        if not isinstance(leaf.space, type(stored.space)):
            raise PPOError(
                f"The model's {leaf.name} space is a {type(stored.space).__name__}, but that of "
                f"env is {leaf.space}. {_SAME_ENV}"
            )
        if leaf.start.any():
            raise PPOError(
                f"The {leaf.name} space of env is {leaf.space}, but Stable-Baselines3 ignores "
                "start, and counts from 0. Give env a space that starts at 0, as with "
                f"gymnasium.wrappers.Transform{root.title()}."
            )
        is_counted = isinstance(leaf.space, Discrete | MultiDiscrete)
        if is_counted and not np.array_equal(stored.categories, leaf.categories):
            raise _mismatch(stored, leaf, "n" if isinstance(leaf.space, Discrete) else "nvec")
    return pairs


def _require_same_bounds(stored: SpaceLeaf, action: SpaceLeaf) -> None:
    """Raise unless the environment's Box of actions holds floats, and matches the model's Box."""
    if stored.shape != action.shape:
        raise _mismatch(stored, action, "shape")
    for bound in ("low", "high"):
        if not np.allclose(getattr(stored.space, bound), getattr(action.space, bound)):
            raise _mismatch(stored, action, bound)
    if action.space.dtype.kind != "f":
        raise PPOError(
            f"The action space of env is {action.space}, whose actions are rounded here, but not "
            "by Stable-Baselines3. Give env a Box of floats."
        )


def _places(stored: SpaceLeaf, leaf: SpaceLeaf) -> np.ndarray:
    """Map each element of an SB3 model's observation to its flat index in the environment's.

    `stored` is the model's sub-space, whose shape the result has, and `leaf` is the environment's.
    It accounts for frame stacking, transposed images and flattening.
    """
    ours = np.arange(leaf.size).reshape(leaf.shape)
    # VecFrameStack joins frames along their last or first axis, and we along a new one.
    joined = [np.concatenate(list(ours), axis) for axis in (-1, 0)] if ours.ndim > 1 else []
    for places in (ours, *joined):
        if is_sb3_image(stored.space) and places.ndim == 3 and np.argmin(places.shape):
            # As VecTransposeImage does.
            places = places.transpose(2, 0, 1)
        if places.shape == stored.shape:
            return places
    is_flattened = ours.ndim == 1 and leaf.size == stored.size
    if is_flattened or ours.squeeze().shape == tuple(side for side in stored.shape if side != 1):
        return ours.reshape(stored.shape)
    raise _mismatch(stored, leaf, "shape")


def _mismatch(stored: SpaceLeaf, leaf: SpaceLeaf, field: str) -> PPOError:
    """Return the error for a space whose `field` differs between the model and the environment."""
    return PPOError(
        f"The model's {leaf.name} space has the {field} {getattr(stored.space, field)}, but that "
        f"of env is {leaf.space}. {_SAME_ENV}"
    )
