"""Leaves that hold any number of elements: a Sequence, a Graph, or a table padded with zeros.

As the environment gave it, a set is an array with a row for each element: its links, and then its
features. An element's link is its place, and an edge's two links are the places of its nodes. A
batch of sets is an array of objects, so that it takes the memory of the elements that are there.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Graph

from ppo_lightning.envs.arrays import Array, as_tensor
from ppo_lightning.envs.columns import Columns
from ppo_lightning.envs.spaces import Leaf, leaves_of
from ppo_lightning.envs.values import read_leaf, require_shape, to_numpy
from ppo_lightning.errors import PPOError


class SetLayout(Columns):
    """The elements of a `leaf`, or with `are_edges` the edges between those."""

    def __init__(self, leaf: Leaf, limit: int, are_edges: bool = False) -> None:
        self.leaf, self.are_edges, self._limit, space = leaf, are_edges, limit, leaf.space
        self.n_links, self.is_table = 1 + are_edges, isinstance(space, Box)
        self.name, self.element = leaf.name, element_space(space, are_edges)
        if isinstance(space, Graph):
            self.name += ".edges" if are_edges else ".nodes"
        super().__init__([] if self.element is None else leaves_of(self.element, self.name))
        self._is_stacked = getattr(space, "stack", True)
        self.empty = np.zeros((0, self.n_links + self.width))

    def _part_of(self, observation: Any) -> Any:
        try:
            return self.leaf.pick(observation)
        except (LookupError, TypeError) as error:
            raise PPOError(f"{self.leaf.name} is missing ({error!r})") from None

    def batch_in(self, observation: Any) -> tuple[int, ...]:
        """The shape of the batch, which is () for one observation. A batch is a list of sets."""
        value = self._part_of(observation)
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
        value = self._part_of(observation)
        if not batch:
            target[rows] = self.read(value)
            return
        if _length(self.name, value) != batch[0]:
            raise PPOError(f"{self.name} must hold a set for each of {batch[0]} observations")
        for row, one in zip(range(len(target))[rows], value, strict=True):
            target[row] = self.read(one)

    def read(self, value: Any) -> np.ndarray:
        """A checked copy of one set."""
        links: Any = None
        if isinstance(self.leaf.space, Graph):
            value, links = self._of_graph(value)
        count = _length(self.name, value) if links is None else len(links)
        if count > self._limit:
            raise PPOError(
                f"{self.name} has {count:,} elements, past sets.max_elements, {self._limit:,}"
            )
        if not count:
            return self.empty
        rows = np.empty((count, self.n_links + self.width))
        rows[:, : self.n_links] = np.arange(count)[:, None] if links is None else links
        features = rows[:, self.n_links :]
        for leaf, columns in self.columns.items():
            if self._is_stacked:
                require_shape(leaf, found := read_leaf(leaf, value), (count,))
            else:
                for part in (found := [read_leaf(leaf, element) for element in value]):
                    require_shape(leaf, part)
            features[:, columns] = np.reshape(found, (count, -1)) - self.starts.get(leaf, 0)
        if fault := self.find_unusable(features):
            raise PPOError(f"{fault[1]} in element {fault[0]}")
        return rows[features.any(1)] if self.is_table else rows

    def _of_graph(self, graph: Any) -> tuple[Any, np.ndarray | None]:
        if not (isinstance(graph, tuple) and len(graph) == 3):
            raise PPOError(f"{self.leaf.name} must be a GraphInstance, not {graph!r:.80}")
        nodes, edges, links = graph
        if not self.are_edges:
            return nodes, None
        links, count = to_numpy([] if links is None else links), _length(self.name, nodes)
        if not links.size:
            return edges, np.zeros((0, 2))
        if links.shape[1:] != (2,):
            raise PPOError(f"{self.leaf.name}.edge_links has shape {links.shape}, not (edges, 2)")
        if (absent := links != links.round().clip(0, count - 1)).any() or not count:
            raise PPOError(
                f"{self.leaf.name} has an edge to node {links.flat[absent.argmax()]}, and only "
                f"{count} node(s)"
            )
        return edges, links

    def allocate(self, rows: int) -> np.ndarray:
        sets = np.empty(rows, object)
        sets.fill(self.empty)
        return sets


def element_space(space: Any, of_edges: bool = False) -> Any:
    if isinstance(space, Graph):
        return space.edge_space if of_edges else space.node_space
    if isinstance(space, Box):
        return Box(-np.inf, np.inf, space.shape[1:], np.promote_types(space.dtype, "f"))
    element: Space = space.feature_space
    return element


def _length(name: str, value: Any) -> int:
    """Stacked elements of a Dict space are a dict of arrays."""
    while isinstance(value, Mapping) and value:
        value = next(iter(value.values()))
    try:
        return len(value)
    except TypeError:
        raise PPOError(f"{name} must hold a set of elements, not {value!r:.80}") from None


@dataclass(frozen=True)
class Packed:
    """A batch of sets as the networks get it: each has `counts` rows of `table`, from `starts`."""

    table: Array
    starts: Array
    counts: Array

    @classmethod
    def of(cls, sets: np.ndarray, layout: SetLayout) -> "Packed":
        counts = np.fromiter(map(len, sets), np.int64, len(sets))
        return cls(np.concatenate([layout.empty, *sets]), counts.cumsum() - counts, counts)

    def __getitem__(self, rows: Any) -> "Packed":
        return Packed(self.table, self.starts[rows], self.counts[rows])

    def to(self, device: torch.device | None) -> "Packed":
        return Packed(*(as_tensor(array, device) for array in vars(self).values()))
