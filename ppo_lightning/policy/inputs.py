"""Chooses the encoders for an observation, and formats observations for the user's own networks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ppo_lightning.envs.spaces.columns import is_categorical
from ppo_lightning.envs.spaces.leaves import SpaceLeaf, assemble
from ppo_lightning.envs.spaces.observations import ObservationLayout, Observations
from ppo_lightning.policy.encoders import ConcatenatedEncoders, FlatEncoder, ImageEncoder
from ppo_lightning.policy.images import PixelScaling
from ppo_lightning.policy.sets import SetEncoder, padded
from ppo_lightning.settings.options import Settings


class PaddedSet(nn.Module):
    """Presents a set or graph observation to the user's network, as a dict of padded tensors.

    docs/sets.md lists the dict's keys.
    """

    def __init__(self, layout: ObservationLayout, leaf: SpaceLeaf) -> None:
        super().__init__()
        self._numbers = [k for k, set_layout in enumerate(layout.sets) if set_layout.leaf is leaf]
        sets = [layout.sets[number] for number in self._numbers]
        self.readers = nn.ModuleList(
            FlatEncoder(set_layout, set_layout.parts) for set_layout in sets
        )
        # Positions get their own key, so that elements keep the width that a user's layers expect.
        self.positions = FlatEncoder(sets[0], [sets[0].position]) if sets[0].is_ordered else None

    def forward(self, inputs: Observations) -> dict[str, torch.Tensor]:
        found, rows = {}, inputs.features.shape[0]
        names = ("elements", "present"), ("edges", "edges_present")
        for number, read, (name, flags) in zip(self._numbers, self.readers, names, strict=False):
            features, owners, links = inputs.sets[number]
            found[name], found[flags] = padded(read(Observations(features)), owners, rows)
            if self.positions is not None:
                found["positions"], _ = padded(self.positions(Observations(features)), owners, rows)
        if "edges" in found:
            places = inputs.sets[self._numbers[0]].links[0]
            found["edge_links"] = padded(places[torch.stack(links, 1)], owners, rows)[0]
        return found


class ObservationNester(nn.Module):
    """Rebuilds observations for the user's network, as float tensors nested like the space."""

    def __init__(self, layout: ObservationLayout, leaves: Sequence[SpaceLeaf]) -> None:
        super().__init__()
        self._layout, self._leaves = layout, list(leaves)
        self.readers = nn.ModuleList(
            FlatEncoder(layout, [leaf])
            if leaf in layout.columns
            else PixelScaling(leaf)
            if leaf in layout.images
            else PaddedSet(layout, leaf)
            for leaf in leaves
        )

    def forward(self, inputs: Observations) -> Any:
        if self._layout.vector_shape:
            (reader,) = self.readers
            # A copy, since the user's network may change it in place.
            return reader(inputs).clone()
        values = {}
        for leaf, reader in zip(self._leaves, self.readers, strict=True):
            if leaf in self._layout.images:
                values[leaf.name] = reader(inputs.images[self._layout.images.index(leaf)])
            else:
                value = reader(inputs) if leaf in self._layout.set_of else reader(inputs).clone()
                is_flat = is_categorical(leaf) or not leaf.shape or leaf in self._layout.set_of
                values[leaf.name] = value if is_flat else value.reshape(-1, *leaf.shape)
        return assemble(
            self._layout.space, iter([values.get(leaf.name) for leaf in self._layout.leaves])
        )


def encoder_for(
    layout: ObservationLayout,
    settings: Settings,
    leaves: Sequence[SpaceLeaf],
    custom: nn.Module | None = None,
) -> nn.Module | None:
    """Build the feature extractor for the given parts (`leaves`) of an observation.

    The features of the user's `custom` encoder, if any, come first, and then those of the default
    encoders for `leaves`. Returns None if there are no leaves and no `custom`.
    """
    encoders: list[Any] = []
    if flat := [leaf for leaf in leaves if leaf in layout.columns]:
        encoders.append(FlatEncoder(layout, flat))
    images = [leaf for leaf in leaves if leaf in layout.images]
    encoders += [ImageEncoder(layout, leaf, settings.network) for leaf in images]
    if set_indices := [layout.set_of[leaf] for leaf in leaves if leaf in layout.set_of]:
        width = sum(part.width for part in encoders)
        encoders = [SetEncoder(layout, set_indices, _joined(encoders), width, settings.sets)]
    if custom is not None:
        encoders.insert(
            0, nn.Sequential(ObservationNester(layout, layout.public), custom, nn.Flatten())
        )
    return _joined(encoders)


def _joined(parts: Sequence[nn.Module]) -> nn.Module | None:
    """Return one encoder that concatenates the features of `parts`, or None if there are none."""
    return ConcatenatedEncoders(parts) if len(parts) > 1 else next(iter(parts), None)
