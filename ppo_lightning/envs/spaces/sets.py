"""Stores observations with any number of elements: a Sequence, a Graph, or a zero-padded table.

Each of these is called a set. It is stored as an array with a row for each element: its links, and
then its features. An element's link is its index in the set, and an edge's two links are the
indices of its nodes. A batch of sets is an array of objects, so that only the elements that are
present take up RAM.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Graph

from ppo_lightning.envs.spaces.arrays import Array, as_tensor
from ppo_lightning.envs.spaces.columns import ColumnLayout
from ppo_lightning.envs.spaces.leaves import SpaceLeaf, holds_sets, leaves_of
from ppo_lightning.envs.values import read_leaf, require_shape, to_numpy
from ppo_lightning.errors import PPOError
from ppo_lightning.settings.memory_limit import require_memory
from ppo_lightning.settings.options import SetOptions

# Up to this many elements, checking the free RAM is not worth its time.
FEW_ELEMENTS = 2**16
# Storing a rollout's sets, joining them and standardising them takes this many copies at once.
_COPIES = 4
SMALLER_SETS = "Lower n_envs, n_steps, batch_size or sets.hidden_size, or give smaller sets."


class SetLayout(ColumnLayout):
    """Lays out a set (a Sequence, Graph or zero-padded table) as a row of numbers per element.

    With `are_edges`, the elements are a graph's edges rather than its nodes. `parts` are the
    innermost subspaces of an element. If the set `is_ordered`, their columns are followed by two
    for the element's position.
    """

    def __init__(
        self,
        leaf: SpaceLeaf,
        options: SetOptions,
        are_edges: bool = False,
        is_ordered: bool = False,
    ) -> None:
        self.leaf, self.options, self.are_edges, self.is_ordered = (
            leaf,
            options,
            are_edges,
            is_ordered,
        )
        space = leaf.space
        self.n_links, self.is_table = 1 + are_edges, isinstance(space, Box)
        self.name, self.element = leaf.name, element_space(space, are_edges)
        if isinstance(space, Graph):
            self.name += ".edges" if are_edges else ".nodes"
        if holds_sets(self.element):
            raise PPOError(
                f"The elements of {self.name} are {self.element}, but a set cannot hold sets. Pad "
                "the inner one to a Box, or join them into one set with a feature for the group."
            )
        self.parts = [] if self.element is None else leaves_of(self.element, self.name)
        # An edge's links index nodes, so for edges too, `counted` is a part of a node.
        own = leaves_of(space.node_space, self.name) if are_edges else self.parts
        if not any(part.size for part in own):
            raise PPOError(f"The elements of {self.name} hold no numbers: {self.element}.")
        self.counted = own[0]
        self.position = SpaceLeaf(f"{self.name}[position]", (), Box(0, 1, (2,)))
        super().__init__(self.parts + [self.position] * is_ordered)
        self._is_stacked, self._unchecked_elements = getattr(space, "stack", True), 0
        self.empty = np.zeros((0, self.n_links + self.width))

    def part_of(self, observation: Any) -> Any:
        """Return this variable-size part of a nested observation, or raise if it is missing."""
        try:
            return self.leaf.pick(observation)
        except (LookupError, TypeError) as error:
            raise PPOError(f"{self.leaf.name} is missing ({error!r})") from None

    def batch_in(self, observation: Any) -> tuple[int, ...]:
        """Return the batch shape of a user's variable-size input: (n,) for n, or () for one."""
        value = self.part_of(observation)
        if isinstance(value, Mapping) or hasattr(value, "nodes") or not _length(self.name, value):
            return ()
        if isinstance(self.leaf.space, Graph):
            return (len(value),)
        if isinstance(self.element, Dict):
            return (len(value),) * (self._is_stacked or not isinstance(value[0], Mapping))
        if self.element.shape is None:
            # A tuple of parts, where a batch can only be told by being a list.
            return (len(value),) * isinstance(value, list)
        is_set = np.ndim(value[0]) > len(self.element.shape)
        return (len(value),) * (is_set or np.shape(value[0]) == (0,))

    def write(
        self, target: np.ndarray, rows: Any, observation: Any, batch: tuple[int, ...]
    ) -> None:
        """Store an observation's variable-size part in a `target` row, or a batch's in several."""
        value = self.part_of(observation)
        if not batch:
            self._store(target, rows, value)
            return
        if isinstance(value, Mapping) or _length(self.name, value) != batch[0]:
            raise PPOError(f"{self.name} must hold a set for each of {batch[0]} observations")
        for row, one in zip(range(len(target))[rows], value, strict=True):
            self._store(target, row, one)

    def _store(self, target: np.ndarray, row: int, value: Any) -> None:
        """Store one variable-size observation in `target[row]`, and now and then check the RAM.

        Whether there is enough cannot be checked in advance, because the space does not say how
        large its values are.
        """
        target[row] = elements = self.read(value)
        self._unchecked_elements += len(elements)
        if self._unchecked_elements > FEW_ELEMENTS:
            self._unchecked_elements, count = 0, sum(map(len, target))
            needed = (_COPIES - 1) * count * self.empty.itemsize * self.empty.shape[1]
            detail = f" for its first {count:,} elements"
            require_memory(needed, f"A rollout of {self.name}", detail, SMALLER_SETS)

    def read(self, value: Any, checks_values: bool = True) -> np.ndarray:
        """Check a variable-size observation, and return a copy with a row for each element.

        Without `checks_values`, a NaN, an infinity or an invalid category is no error.
        """
        links: Any = None
        if isinstance(self.leaf.space, Graph):
            value, links = self._of_graph(value)
        count = self._count(value, self.parts) if links is None else len(links)
        if count > (limit := self.options.max_elements):
            raise PPOError(f"{self.name} has {count:,} elements, past sets.max_elements, {limit:,}")
        if not count:
            return self.empty
        rows = np.empty((count, self.n_links + self.width))
        rows[:, : self.n_links] = np.arange(count)[:, None] if links is None else links
        features = rows[:, self.n_links :]
        for leaf in self.parts:
            if self._is_stacked:
                require_shape(leaf, found := read_leaf(leaf, value), (count,))
            else:
                for part in (found := [read_leaf(leaf, element) for element in value]):
                    require_shape(leaf, part)
            found = np.reshape(found, (count, leaf.size))
            features[:, self.columns[leaf]] = found - self.starts.get(leaf, 0)
        if self.is_ordered:
            # The position from each end. The reciprocal makes an end stand out at any length.
            features[:, -2] = 1 / (1 + rows[:, 0])
            features[:, -1] = features[::-1, -2]
        if checks_values and self.width and (fault := self.find_unusable(features)):
            raise PPOError(f"{fault[1]} in element {fault[0]}")
        return rows[features.any(1)] if self.is_table else rows

    def _count(self, value: Any, parts: list[SpaceLeaf]) -> int:
        """Return the number of elements in a variable-size observation.

        If the elements are stacked, the observation holds one array for each subspace in `parts`.
        """
        if not (length := _length(self.name, value)) or not self._is_stacked:
            return length
        try:
            return max(_length(part.name, part.pick(value)) for part in parts)
        except (LookupError, TypeError) as error:
            raise PPOError(f"{self.name} lacks a part of its elements ({error!r})") from None

    def _of_graph(self, graph: Any) -> tuple[Any, np.ndarray | None]:
        """Return a graph observation's nodes and None, or its edges and their checked `edge_links`.

        The edges are returned if this layout is the one for edges.
        """
        if not (isinstance(graph, tuple) and len(graph) == 3):
            raise PPOError(f"{self.leaf.name} must be a GraphInstance, not {graph!r:.80}")
        nodes, edges, links = graph
        if not self.are_edges:
            return nodes, None
        links, count = to_numpy([] if links is None else links), self._count(nodes, [self.counted])
        if not links.size:
            if self.parts and edges is not None and self._count(edges, self.parts):
                raise PPOError(f"{self.leaf.name} has edges, and no edge_links for them")
            return edges, np.zeros((0, 2))
        if links.shape[1:] != (2,):
            raise PPOError(f"{self.leaf.name}.edge_links has shape {links.shape}, not (edges, 2)")
        absent = links != np.minimum(np.maximum(links.round(), 0), count - 1)
        if np.count_nonzero(absent) or not count:
            raise PPOError(
                f"{self.leaf.name} has an edge to node {links.flat[absent.argmax()]}, and only "
                f"{count} node(s)"
            )
        return edges, links

    def allocate(self, rows: int) -> np.ndarray:
        """Return storage for `rows` variable-size observations, each with no elements yet."""
        sets = np.empty(rows, object)
        sets.fill(self.empty)
        return sets


def element_space(space: Any, of_edges: bool = False) -> Any:
    """Return the space of one element of a variable-size observation.

    That is a Graph's node or edge, a padded table's row, or a Sequence's item.
    """
    if isinstance(space, Graph):
        return space.edge_space if of_edges else space.node_space
    if isinstance(space, Box):
        return Box(-np.inf, np.inf, space.shape[1:], np.promote_types(space.dtype, "f"))
    element: Space = space.feature_space
    return element


def _length(name: str, value: Any) -> int:
    """Return the length of a variable-size observation, or raise an error with its `name`."""
    try:
        return len(value)
    except TypeError:
        raise PPOError(f"{name} must hold a set of elements, not {value!r:.80}") from None


@dataclass(frozen=True)
class PackedSets:
    """A batch of variable-size observations (sets), packed into one `table` for the networks.

    The table has a row for each element. Set `i` has `counts[i]` rows, starting at row `starts[i]`.
    """

    table: Array
    starts: Array
    counts: Array

    @classmethod
    def of(cls, sets: np.ndarray, layout: SetLayout) -> "PackedSets":
        """Pack variable-size observations, each an array with a row per element, into one table."""
        counts = np.fromiter(map(len, sets), np.int64, len(sets))
        return cls(np.concatenate([layout.empty, *sets]), counts.cumsum() - counts, counts)

    def __getitem__(self, rows: Any) -> "PackedSets":
        return PackedSets(self.table, self.starts[rows], self.counts[rows])

    def to(self, device: torch.device | None) -> "PackedSets":
        """Return this batch of variable-size observations as tensors on `device`."""
        return PackedSets(*(as_tensor(array, device) for array in vars(self).values()))
