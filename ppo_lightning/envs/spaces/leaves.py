"""Flattens a nested space into a list of leaves, and converts spaces to and from plain data."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, Graph, MultiBinary, MultiDiscrete, Tuple
from gymnasium.spaces import Sequence as SequenceSpace

from ppo_lightning.errors import PPOError

# Categories are stored as float32, which counts exactly up to here.
MAX_CATEGORIES = 2**24

_ADVICE = {
    "observation": "Drop it with gymnasium.wrappers.FilterObservation, or turn it into a "
    "fixed-size array with gymnasium.wrappers.TransformObservation (see env_options.wrappers).",
    "action": "Offer a supported space with gymnasium.wrappers.TransformAction "
    "(see env_options.wrappers).",
}


class EnvSpaces(NamedTuple):
    """The observation space and the action space of one environment or agent."""

    observation: Space
    action: Space


class MultiAgentSpaces(NamedTuple):
    """A multi-agent environment's spaces: each agent's by name, and a central critic's `state`."""

    agents: dict[str, EnvSpaces]
    state: Space | None
    takes_turns: bool


@dataclass(frozen=True, eq=False)
class SpaceLeaf:
    """An innermost part of a space, neither a Dict nor a Tuple, and the `path` to it."""

    name: str
    path: tuple[Any, ...]
    space: Any
    # These two apply to an observation's leaves, and are set when those are laid out.
    is_frame_stack: bool = False
    channels_first: bool = True

    @property
    def key(self) -> str:
        """The dotted name by which settings refer to this part of a nested space, as in `a.b`.

        A space that is not nested goes by its own name, such as "observation".
        """
        return self.name.partition(".")[2] or self.name

    def is_under(self, key: str) -> bool:
        """Return whether this part of a nested space is at the dotted `key`, or inside it."""
        return f"{self.key}.".startswith(f"{key}.")

    @property
    def varies_in_size(self) -> bool:
        return isinstance(self.space, SequenceSpace | Graph)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the leaf's space, or (0,) for a Sequence or Graph, which varies in size."""
        return (0,) if self.space.shape is None else tuple(self.space.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def categories(self) -> np.ndarray:
        """The number of values that each element can take. A Box has no such number."""
        if isinstance(self.space, MultiBinary):
            return np.full(self.size, 2)
        counts = self.space.n if isinstance(self.space, Discrete) else self.space.nvec
        return np.ravel(counts).astype(np.int64)

    @property
    def start(self) -> np.ndarray:
        """The first category of each element of a discrete space, or zeros for other spaces."""
        start = getattr(self.space, "start", np.zeros(self.size))
        return np.ravel(start).astype(np.int64)

    def pick(self, value: Any) -> Any:
        """Return the part of a nested observation or action that belongs to this subspace."""
        for key in self.path:
            value = value[key]
        return value


def _children(space: Space) -> list[tuple[Any, Space]] | None:
    """Return the (key, subspace) pairs of a Dict or Tuple, or None for any other space."""
    if isinstance(space, Dict):
        return list(space.spaces.items())
    return list(enumerate(space.spaces)) if isinstance(space, Tuple) else None


def leaves_of(space: Space, root: str, path: tuple[Any, ...] = ()) -> list[SpaceLeaf]:
    """Return the innermost subspaces of nested Dict and Tuple spaces, in the space's own order.

    Raise if one is not supported. `root` starts each one's name, and is usually "observation" or
    "action".
    """
    if (children := _children(space)) is not None:
        return [leaf for key, child in children for leaf in leaves_of(child, root, (*path, key))]
    leaf = SpaceLeaf(".".join(map(str, (root, *path))), path, space)
    if leaf.varies_in_size and root == "observation":
        return [leaf]
    if not isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary):
        can_go = root == "observation" and path and all(isinstance(part, str) for part in path)
        raise PPOError(
            f"env: {leaf.name} is a {type(space).__name__} space, which is not supported. Use Box, "
            "Discrete, MultiDiscrete, MultiBinary, or a Dict or Tuple of them. "
            + _ADVICE.get(root, "")
            + f' Or leave it out: set env_options.ignore_keys to ["{leaf.key}"].' * bool(can_go)
        )
    if not isinstance(space, Box) and leaf.categories.max(initial=0) > MAX_CATEGORIES:
        raise PPOError(
            f"env: {leaf.name} has more than {MAX_CATEGORIES:,} categories. Split it into a "
            "MultiDiscrete, or use a Box."
        )
    return [leaf]


def holds_sets(space: Space) -> bool:
    """Return whether a Sequence or a Graph is anywhere in the space."""
    children = _children(space) or ()
    return isinstance(space, SequenceSpace | Graph) or any(holds_sets(c) for _, c in children)


def without(space: Space, keys: Sequence[str]) -> Space:
    """Return the space with those dotted `keys` removed from its Dicts.

    The environment's observations may go on holding those keys.
    """
    for key in keys:
        if (pruned := _without(space, key)) is None:
            raise PPOError(f"env_options.ignore_keys names {key!r}, which is no key of {space}.")
        space = pruned
    return space


def _without(space: Space, key: str) -> Space | None:
    """Return the space with one dotted `key` removed, or None if it has no such key."""
    children = dict(space.spaces) if isinstance(space, Dict) else {}
    for name, child in children.items():
        if name == key:
            return Dict([item for item in children.items() if item[0] != key])
        inner = key.removeprefix(f"{name}.")
        if inner != key and (pruned := _without(child, inner)) is not None:
            return Dict(list((children | {name: pruned}).items()))
    return None


def assemble(space: Space, values: Iterator[Any]) -> Any:
    """Build a nested value of `space` from one value for each innermost subspace, omitting None."""
    if (children := _children(space)) is None:
        return next(values)
    parts = {key: assemble(child, values) for key, child in children}
    kept = {key: part for key, part in parts.items() if part is not None}
    if parts and not kept:
        return None
    # A Tuple keeps its gaps, so that positions stay the space's own.
    return kept if isinstance(space, Dict) else tuple(parts.values())


def describe(space: Any) -> dict[str, Any]:
    """Return a space as plain data for a checkpoint, from which `rebuild` makes it again."""
    if (children := _children(space)) is not None:
        kind = "Dict" if isinstance(space, Dict) else "Tuple"
        return {"kind": kind, "spaces": [[key, describe(child)] for key, child in children]}
    if isinstance(space, SequenceSpace):
        return {"kind": "Sequence", "of": describe(space.feature_space), "stack": space.stack}
    if isinstance(space, Graph):
        edges = None if space.edge_space is None else describe(space.edge_space)
        return {"kind": "Graph", "nodes": describe(space.node_space), "edges": edges}
    shape = [int(side) for side in space.shape]
    if isinstance(space, MultiBinary):
        return {"kind": "MultiBinary", "shape": shape}
    if isinstance(space, Box):
        low, high = (
            bound.flat[0].item() if len(np.unique(bound)) == 1 else bound.tolist()
            for bound in (space.low, space.high)
        )
        return {"kind": "Box", "low": low, "high": high, "shape": shape, "dtype": str(space.dtype)}
    kind, n = (
        ("Discrete", space.n) if isinstance(space, Discrete) else ("MultiDiscrete", space.nvec)
    )
    return {"kind": kind, "n": n.tolist(), "start": space.start.tolist(), "dtype": str(space.dtype)}


def rebuild(described: dict[str, Any]) -> Space:
    """Make a space from the plain data that `describe` returned."""
    match described:
        case {"kind": "Dict", "spaces": children}:
            return Dict([(key, rebuild(child)) for key, child in children])
        case {"kind": "Tuple", "spaces": children}:
            return Tuple([rebuild(child) for _, child in children])
        case {"kind": "Sequence", "of": element, "stack": stack}:
            return SequenceSpace(rebuild(element), stack=stack)
        case {"kind": "Graph", "nodes": nodes, "edges": edges}:
            return Graph(rebuild(nodes), edges and rebuild(edges))
        case {"kind": "MultiBinary", "shape": shape}:
            return MultiBinary(shape[0] if len(shape) == 1 else shape)
        case {"kind": "Box", "low": low, "high": high, "shape": shape, "dtype": dtype}:
            return Box(np.full(shape, low, dtype), np.full(shape, high, dtype), dtype=dtype)
        case {"kind": "Discrete", "n": n, "start": start, "dtype": dtype}:
            # In Gymnasium 1.1, it takes no dtype, and has this one.
            return Discrete(n, start=start, **({} if dtype == "int64" else {"dtype": dtype}))
        case {"kind": "MultiDiscrete", "n": n, "start": start, "dtype": dtype}:
            return MultiDiscrete(n, start=start, dtype=dtype)
    raise PPOError(f"The checkpoint describes an unknown space: {described!r}.")
