"""Encoders that turn normalised observations into the feature vectors that a network takes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from ppo_lightning.envs.spaces.columns import ColumnLayout, is_categorical
from ppo_lightning.envs.spaces.leaves import SpaceLeaf
from ppo_lightning.envs.spaces.observations import ObservationLayout, Observations
from ppo_lightning.policy.images import cnn
from ppo_lightning.policy.initialization import initialize
from ppo_lightning.settings.options import NetworkOptions


class FlatEncoder(nn.Module):
    """Encodes chosen parts (leaves) of an observation as one vector, without learned weights.

    The vector holds their numeric columns, and then a one-hot encoding of each categorical column.
    """

    dense_columns: Tensor
    index_columns: Tensor
    index_offsets: Tensor
    one: Tensor

    def __init__(self, layout: ColumnLayout, leaves: Sequence[SpaceLeaf]) -> None:
        super().__init__()
        self.leaves = list(leaves)
        dense: list[int] = []
        index: list[int] = []
        categories: list[int] = []
        for leaf in leaves:
            (index if is_categorical(leaf) else dense).extend(
                range(layout.width)[layout.columns[leaf]]
            )
            categories.extend(leaf.categories if is_categorical(leaf) else ())
        self._n_hot = int(sum(categories))
        self.width = len(dense) + self._n_hot
        self._takes_all = len(dense) == layout.width
        offsets = np.cumsum([0, *categories])[:-1].tolist()
        for name, values in {
            "dense_columns": dense,
            "index_columns": index,
            "index_offsets": offsets,
        }.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.long), persistent=False)
        # Tracks the module's dtype, which the float32 features are cast to.
        self.register_buffer("one", torch.ones(()), persistent=False)

    def forward(self, inputs: Observations) -> Tensor:
        features, dtype = inputs.features, self.one.dtype
        if self._takes_all:
            return features if features.dtype is dtype else features.to(dtype)
        dense = features.index_select(1, self.dense_columns).to(dtype)
        if not self._n_hot:
            return dense
        hot = features.index_select(1, self.index_columns).long() + self.index_offsets
        one_hot = dense.new_zeros(features.shape[0], self._n_hot).scatter(1, hot, 1.0)
        return torch.cat([dense, one_hot], 1) if len(self.dense_columns) else one_hot


class ImageEncoder(nn.Module):
    """Encodes one image of the observation with the default CNN, into `width` features."""

    def __init__(self, layout: ObservationLayout, leaf: SpaceLeaf, network: NetworkOptions) -> None:
        super().__init__()
        self.leaf, self.index = leaf, layout.images.index(leaf)
        self.cnn, self.width = cnn(leaf, network)
        initialize(self.cnn)
        self.cnn.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, inputs: Observations) -> Tensor:
        return self.cnn(inputs.images[self.index])


class ConcatenatedEncoders(nn.ModuleList):
    """Runs several encoders on the same observations, and concatenates their features."""

    def forward(self, inputs: Observations) -> Tensor:
        return torch.cat([part(inputs) for part in self], 1)
