"""A network's parameters and Adam state as flat arrays, which PyTorch's own tensors then view."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from ppo_lightning.learning.engines.fused.layers.base import Weight, zeros
from ppo_lightning.learning.engines.fused.mlp import Mlp
from ppo_lightning.learning.engines.fused.update import Adam
from ppo_lightning.learning.engines.obstacles import holder_of, linears_of, tensors_of, trained_of
from ppo_lightning.policy.encoders import FlatEncoder
from ppo_lightning.policy.networks import Network


def _aligned(size: int) -> int:
    """Whole cache lines of float32, so that vector loads do not straddle two."""
    return math.ceil(size / 16) * 16


def _stored_shape(tensor: torch.Tensor) -> tuple[int, ...]:
    """A convolution's weights are stored with the channels last."""
    return tuple(tensor.permute(0, 2, 3, 1).shape if tensor.ndim == 4 else tensor.shape)


def as_tensor(stored: np.ndarray, like: torch.Tensor) -> torch.Tensor:
    """A view, in the shape of the parameter `like`."""
    view = torch.from_numpy(stored).view(_stored_shape(like))
    return view.permute(0, 3, 1, 2) if like.ndim == 4 else view


def tile_for(hidden_sizes: Sequence[int]) -> int:
    """Few samples keep a narrow layer in the nearest cache; many pay for reading a wide one."""
    return 64 if max(hidden_sizes, default=0) <= 256 else 512


class FlatNetwork:
    def __init__(self, network: Network, optimizers: Sequence[Optimizer]) -> None:
        self._network, self._optimizers = network, optimizers
        self._tensors, trained = tensors_of(network), trained_of(network)
        holder = holder_of(trained, optimizers)
        assert holder is not None
        self._optimizer, self._group = holder
        offsets = [0, *itertools.accumulate(_aligned(tensor.numel()) for tensor in self._tensors)]
        # Only the last tensor, log_std, can be fixed.
        n_trained = len(trained)
        self._trained = slice(offsets[n_trained])

        self.state = zeros(3, offsets[-1])
        self.parameters, self.gradients = self.state[0], zeros(offsets[-1])
        self.steps, self.trained = zeros(n_trained), trained
        self._starts = np.array(offsets[: n_trained + 1])
        for index, (tensor, offset) in enumerate(zip(self._tensors, offsets, strict=False)):
            self._adopt(tensor, index, slice(offset, offset + tensor.numel()))

        self._offsets = offsets
        self._adopted = self._whereabouts()

    def weights(self) -> dict[torch.Tensor, Weight]:
        """As the layers of a plan read them."""
        found = {}
        for tensor, offset in zip(self._tensors, self._offsets, strict=False):
            place, shape = slice(offset, offset + tensor.numel()), _stored_shape(tensor)
            found[tensor] = Weight(
                *(a[place].reshape(shape) for a in (self.parameters, self.gradients))
            )
        return found

    def as_mlp(self, tile: int) -> Mlp:
        network, offsets = self._network, self._offsets
        encoder, linears = network.encoder, linears_of(network)
        assert isinstance(encoder, FlatEncoder)
        widths = [len(encoder.dense_columns), *(layer.out_features for layer in linears)]
        return Mlp(
            self.parameters,
            self.gradients,
            np.array(
                [
                    [*offsets[2 * i : 2 * i + 2], *layer.weight.shape]
                    for i, layer in enumerate(linears)
                ]
            ),
            any(isinstance(layer, nn.ReLU) for layer in network.body.children()),
            tile,
            encoder.dense_columns.numpy(),
            encoder.index_columns.numpy(),
            encoder.index_offsets.numpy(),
            zeros(len(widths), max(widths) * tile),
            zeros(len(widths), max(widths) * tile),
            # Room for a layer's weights twice, and for its inputs transposed.
            zeros(2 * max(a * b for a, b in itertools.pairwise(widths)) + max(widths) * tile),
        )

    def _whereabouts(self) -> list[object]:
        """Whatever a user might replace: the tensors, their storage, and the optimiser's."""
        found: list[object] = [*self._network.front()]
        for tensor in tensors_of(self._network):
            found += id(tensor), tensor.data_ptr(), tensor.shape, tensor.requires_grad
            found += map(torch.Tensor.data_ptr, self._optimizer.state.get(tensor, {}).values())
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        return found + [(id(group), len(group["params"])) for group in groups]

    def views(self, network: Network, optimizers: Sequence[Optimizer]) -> bool:
        """Whether PyTorch's tensors are still views of these arrays."""
        self._optimizers = optimizers
        return network is self._network and self._whereabouts() == self._adopted

    def _adopt(self, tensor: torch.Tensor, index: int, place: slice) -> None:
        weights, *moments = (as_tensor(row[place], tensor) for row in self.state)
        tensor.data = weights.copy_(tensor.data)
        if index < len(self.steps):
            state = self._optimizer.state[tensor]
            views = {
                "step": torch.from_numpy(self.steps)[index],
                "exp_avg": moments[0],
                "exp_avg_sq": moments[1],
            }
            for name, view in views.items():
                state[name] = view.copy_(torch.as_tensor(state[name])) if name in state else view

    def adam(self) -> Adam:
        """With the optimiser's settings as they are now, for a loss that reaches every tensor."""
        group, trained = self._group, self._trained
        weights, first, second = (row[trained] for row in self.state)
        settings = map(float, (group["lr"], *group["betas"], group["eps"]))
        tensors = self._starts, self.steps, np.ones(len(self.steps), bool)
        return Adam(weights, self.gradients[trained], first, second, *tensors, *settings)

    def release(self) -> None:
        """Give each tensor storage of its own again, as serialisers expect."""
        for tensor in self._tensors:
            tensor.data = tensor.data.clone()
            state = self._optimizer.state.get(tensor, {})
            state.update({name: value.clone() for name, value in state.items()})
