"""Which encoder reads which leaves, and how a user's own network gets them."""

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
    """A set as a dict of padded tensors. docs/sets.md lists its keys."""

    def __init__(self, layout: ObservationLayout, leaf: SpaceLeaf) -> None:
        super().__init__()
        self._numbers = [k for k, one in enumerate(layout.sets) if one.leaf is leaf]
        sets = [layout.sets[number] for number in self._numbers]
        self.readers = nn.ModuleList(FlatEncoder(one, one.parts) for one in sets)
        # Apart from the elements, whose width a user's layers are made for.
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
    """The observation as a user's network gets it: float tensors, nested as the space is."""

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
    """The features of `custom`, beside the default ones of `leaves`. None if there is neither."""
    own: list[Any] = []
    if flat := [leaf for leaf in leaves if leaf in layout.columns]:
        own.append(FlatEncoder(layout, flat))
    features = settings.network.image_features
    own += [ImageEncoder(layout, leaf, features) for leaf in leaves if leaf in layout.images]
    if numbers := [layout.set_of[leaf] for leaf in leaves if leaf in layout.set_of]:
        width = sum(part.width for part in own)
        own = [SetEncoder(layout, numbers, _joined(own), width, settings.sets)]
    if custom is not None:
        own.insert(0, nn.Sequential(ObservationNester(layout, layout.public), custom, nn.Flatten()))
    return _joined(own)


def _joined(parts: Sequence[nn.Module]) -> nn.Module | None:
    return ConcatenatedEncoders(parts) if len(parts) > 1 else next(iter(parts), None)
