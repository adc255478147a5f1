"""Labels that say what a policy's inputs and outputs mean, so that two policies can be matched."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppo_lightning.envs.spaces.layout import AGENT
from ppo_lightning.envs.spaces.leaves import SpaceLeaf
from ppo_lightning.policy.policy import Policy

Labels = list[Any]


@dataclass
class LabelledPolicy:
    """A policy with labels for its inputs and outputs, by which weight transfer matches them.

    Attributes:
        is_stacked: Whether the first axis of the environment's observation is a stack of frames.
        agents: The names of the agents in its group. Without them, agents are matched by index.
    """

    policy: Policy
    is_stacked: bool = False
    agents: Sequence[str] = ()

    def has_frames(self, leaf: SpaceLeaf) -> bool:
        """Return whether a part (leaf) of a space is an observation stacked on its first axis.

        That axis then holds the frames of frame stacking.
        """
        layout = self.policy.layout
        is_own = leaf.path[: len(layout.root)] == layout.root
        return (
            self.is_stacked and is_own and bool(leaf.shape) and leaf in layout.observations.leaves
        )

    def numbers(self, *leaves: SpaceLeaf) -> Labels:
        """Return an identifier for each scalar in the given parts (leaves) of a space.

        A warm start matches two policies' inputs and outputs by these. Each is (leaf name, (frame
        age, *index)), where the newest or only frame has age 0.
        """
        return [
            (leaf.name, (leaf.shape[0] - 1 - place[0], *place[1:]) if stacked else (0, *place))
            for leaf in leaves
            for stacked in [self.has_frames(leaf)]
            for place in np.ndindex(leaf.shape)
        ]

    def values(self, leaf: SpaceLeaf) -> list[Sequence[Any]]:
        """Return the values that each entry of a discrete part (leaf) of a space can take."""
        if self.agents and leaf.name == f"observation.{AGENT}":
            return [self.agents]
        return [range(a, a + n) for a, n in zip(leaf.start, leaf.categories, strict=True)]

    def categories(self, *leaves: SpaceLeaf) -> Labels:
        """Return an identifier for each one-hot entry or logit of the discrete parts of a space.

        A warm start matches two policies' weights by these. Each is the scalar's identifier from
        `numbers`, followed by the category's value.
        """
        return [
            (*label, value)
            for leaf in leaves
            for label, values in zip(self.numbers(leaf), self.values(leaf), strict=True)
            for value in values
        ]


def matched(old: Iterable[Any], new: Iterable[Any]) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices in `old`, and those in `new`, of the identifiers that both lists have.

    A warm start copies weights from the first positions to the second.
    """
    place_of = {label: place for place, label in enumerate(old)}
    pairs = [(place_of[label], place) for place, label in enumerate(new) if label in place_of]
    sources, targets = np.array(pairs, np.int64).reshape(-1, 2).T
    return sources, targets
