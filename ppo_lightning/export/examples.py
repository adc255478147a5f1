"""Generates synthetic inputs for checking an export, from the policy's observation statistics."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Graph, GraphInstance

from ppo_lightning.algorithm.moments import Moments
from ppo_lightning.envs.spaces.columns import ColumnLayout
from ppo_lightning.envs.spaces.layout import AGENT, OWN
from ppo_lightning.envs.spaces.leaves import SpaceLeaf, assemble
from ppo_lightning.envs.spaces.sets import SetLayout
from ppo_lightning.policy.agents import AgentPolicy
from ppo_lightning.torch_private import tree_map_only


class Example(NamedTuple):
    """One synthetic input to a policy, in the form that each export format takes.

    Attributes:
        observation: The observation, as `predict` takes it.
        stacked: The observation with each set as arrays, as an .onnx or .pt2 file takes it.
        numbers: The arrays that the actor reads, in the order of their space, for a .c file.
        mask: A flag for each category, or None if the policy takes no mask.
        passes_mask: Whether the mask is an input of its own, and no part of the observation.
        categories: The indices of the action categories that exist. A set may have fewer elements
            than its action has categories.
        state: The recurrent layer's hidden state, if there is one.
    """

    observation: Any
    stacked: Any
    numbers: list[np.ndarray]
    mask: np.ndarray | None
    passes_mask: bool
    categories: np.ndarray
    state: np.ndarray | None = None


class ExampleMaker:
    """Generates a reproducible sequence of inputs like those that a policy saw in training.

    With a `nudge`, the same examples are made with their numbers perturbed by that fraction.
    """

    def __init__(self, agent_policy: AgentPolicy, nudge: float = 0) -> None:
        self._agent_policy, self._nudge, self._rng = agent_policy, nudge, np.random.default_rng(0)

    def make(self, set_size: int) -> Example:
        """Return the next synthetic policy input, with which an exported file is checked.

        Each variable-length part of the observation has up to `set_size` elements.
        """
        policy, layout = self._agent_policy.policy, self._agent_policy.policy.layout.observations
        sizes = dict.fromkeys(layout.set_of.values(), set_size)
        for pointer in policy.layout.pointers:
            sizes[pointer.number] = min(sizes[pointer.number], int(pointer.leaf.space.n))
        mask, categories = self._mask(sizes)
        values: list[tuple[Any, Any]] = []
        numbers = []
        for leaf in layout.leaves:
            if leaf is layout.mask_leaf:
                flags = mask.astype(leaf.space.dtype or bool)
                # Stacked frames all get the same mask.
                whole = flags if policy.layout.pointers else np.resize(flags, leaf.shape)
                values.append((whole, flags[categories] if policy.layout.pointers else whole))
            elif leaf not in layout.public:
                values.append((None, None))
            elif leaf in layout.set_of:
                values.append(self._set(number := layout.set_of[leaf], sizes[number]))
            else:
                value = self._draw(leaf, (), layout, policy.observation_statistics.moments)
                values.append((value, value))
            if leaf in layout.public and (
                self._agent_policy.place is None or leaf.path != (AGENT,)
            ):
                numbers.append(values[-1][0])
        observation, stacked = (assemble(layout.space, iter(v)) for v in zip(*values, strict=True))
        if self._agent_policy.place is not None:
            observation, stacked = observation[OWN], stacked[OWN]
        passes_mask = bool(policy.trained_with_masks) and not layout.mask_leaf
        given = mask if passes_mask or layout.mask_leaf else None
        return Example(observation, stacked, numbers, given, passes_mask, categories)

    def _mask(self, set_sizes: dict[int, int]) -> tuple[np.ndarray, np.ndarray]:
        """Return a random action mask, and the indices of the categories that exist.

        The mask allows at least one category of each categorical action.
        """
        layout = self._agent_policy.policy.layout
        counts = {one.logits.start: set_sizes[one.number] for one in layout.pointers}
        mask, exists = np.zeros((2, layout.actions.n_logits), bool)
        start = 0
        for size in layout.actions.segments:
            own = slice(start, start + (count := counts.get(start, size)))
            exists[own], mask[own] = True, self._rng.random(count) < 0.7
            mask[start + self._rng.integers(count)] = True
            start += size
        return mask, np.flatnonzero(exists)

    def _set(self, number: int, size: int) -> tuple[Any, Any]:
        """Return a random variable-length observation (a set or graph) in two forms.

        The first is as `predict` takes it, and the second as an .onnx or .pt2 file does.
        """
        layouts = self._agent_policy.policy.layout.observations.sets
        space, elements = layouts[number].leaf.space, self._elements(number, size)
        if isinstance(space, Graph):
            edges = self._elements(number + 1, size + 1) if layouts[number + 1].columns else None
            links = self._rng.integers(size, size=(size + 1, 2))
            stacked = {"nodes": elements} | ({} if edges is None else {"edges": edges})
            return GraphInstance(elements, edges, links), stacked | {"edge_links": links}
        if getattr(space, "stack", True):
            return elements, elements
        return tuple(_unstacked(elements, size)), elements

    def _elements(self, number: int, size: int) -> Any:
        """Return `size` random elements of one variable-length observation, stacked as arrays.

        `number` is its index among the observation's sets, such as sequences and graph nodes.
        """
        policy = self._agent_policy.policy
        layout: SetLayout = policy.layout.observations.sets[number]
        moments = policy.all_statistics[1 + number].moments
        leaves = (self._draw(leaf, (size,), layout, moments) for leaf in layout.parts)
        return assemble(layout.element, leaves)

    def _draw(
        self, leaf: SpaceLeaf, batch: tuple[int, ...], layout: ColumnLayout, moments: Moments
    ) -> Any:
        """Return a random value of one observation sub-space, for checking an exported file.

        It follows the running mean and variance from training, where there are any.
        """
        space, size = leaf.space, (*batch, leaf.size)
        if not isinstance(space, Box):
            value = leaf.start + self._rng.integers(leaf.categories, size=size)
            return value.reshape((*batch, *leaf.shape)).astype(space.dtype)
        low, high = (bound.ravel().astype(float) for bound in (space.low, space.high))
        if leaf in layout.columns:
            mean, variance = (one[layout.columns[leaf]] for one in moments[1:])
            spread = abs(variance) ** 0.5
            numbers = (mean + spread * self._rng.normal(size=size)).clip(low, high)
            numbers += np.minimum(self._nudge * abs(numbers), 0.02 * spread)
        else:
            # An image has no statistics.
            numbers = self._rng.uniform(low.clip(-255, None), high.clip(None, 255), size)
        numbers = numbers if space.dtype.kind == "f" else numbers.round()
        return numbers.reshape((*batch, *leaf.shape)).astype(space.dtype)


def _unstacked(elements: Any, size: int) -> Iterator[Any]:
    """Yield one by one the elements of a variable-length observation that is stacked as arrays."""
    for row in range(size):
        yield tree_map_only(np.ndarray, lambda array, row=row: array[row], elements)  # type: ignore[misc]
