"""The actor and the critic as lists of layers, read off their modules."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ppo_lightning.envs.observations import Observations
from ppo_lightning.learning.engines.fused.layers.base import RELU, TANH, Layer, Scratch, Weight
from ppo_lightning.learning.engines.fused.layers.convolution import Convolution
from ppo_lightning.learning.engines.fused.layers.dense import Dense
from ppo_lightning.learning.engines.fused.layers.normalization import Normalization
from ppo_lightning.learning.engines.fused.layers.recurrent import Recurrence
from ppo_lightning.learning.engines.fused.layers.wide import Wide
from ppo_lightning.learning.engines.fused.layers.winograd import Winograd
from ppo_lightning.policy.encoders import FlatEncoder, ImageEncoder, Joined
from ppo_lightning.policy.memory import Recurrent
from ppo_lightning.policy.networks import Network

Weights = Mapping[Tensor, Weight]
# Among so few images, finding the equal ones takes longer than it saves.
_TOO_FEW_TO_COMPARE = 16


def layers_of(modules: Iterable[nn.Module], weights: Weights) -> list[Layer]:
    """An activation becomes part of the layer before it."""
    layers: list[Layer] = []
    for module in modules:
        own = [weights[parameter] for parameter in module.parameters(recurse=False)]
        if isinstance(module, nn.Linear):
            follows_cnn = bool(layers) and isinstance(layers[-1], Convolution)
            # On several threads, BLAS is the faster.
            kind = Wide if follows_cnn and torch.get_num_threads() == 1 else Dense
            layers.append(kind(weights[module.weight], weights[module.bias]))
        elif isinstance(module, nn.Conv2d) and Winograd.suits(module):
            layers.append(Winograd(own[0], own[1]))
        elif isinstance(module, nn.Conv2d):
            layers.append(Convolution(own[0], own[1], module.stride[0], int(module.padding[0])))
        elif isinstance(module, nn.GroupNorm):
            layers.append(Normalization(own[0], own[1], module.eps))
        elif isinstance(module, nn.Flatten):
            assert isinstance(layers[-1], Convolution)
            layers[-1].flattens = True
        elif isinstance(module, nn.LSTM | nn.GRU):
            layers.append(Recurrence(Dense(own[0], own[2]), own[1], own[3]))
        elif isinstance(module, nn.Tanh | nn.ReLU):
            layers[-1].activation = RELU if isinstance(module, nn.ReLU) else TANH
    return layers


def _forward(layers: Sequence[Layer], x: np.ndarray) -> np.ndarray:
    for layer in layers:
        x = layer.forward(x)
    return x


def _backward(layers: Sequence[Layer], dy: np.ndarray) -> np.ndarray:
    for layer in reversed(layers):
        dy = layer.backward(dy)
    return dy


class _Branch:
    """One part of an encoder: how it reads the observations, and its layers."""

    def __init__(self, encoder: Any, weights: Weights) -> None:
        self._encoder, self.width = encoder, encoder.width
        self._copies: np.ndarray | None = None
        is_image = isinstance(encoder, ImageEncoder)
        self._read_flat = None if is_image else _flat_reader(encoder)
        self.layers, self._floats = layers_of(encoder.modules(), weights), Scratch()
        for layer in self.layers[:1]:
            layer.is_first = True

    def _pixels(self, images: np.ndarray) -> np.ndarray:
        """As `Pixels`, with the channels last."""
        pixels = self._encoder.cnn[0][0]
        stacks = images.reshape(-1, *pixels.shape)
        order = (0, 3, 4, 1, 2) if pixels.channels_first else (0, 2, 3, 1, 4)
        arranged = stacks.transpose(order)
        floats = np.multiply(arranged, pixels.scale.numpy(), out=self._floats(*arranged.shape))
        return floats.reshape(len(images), pixels.height, pixels.width, -1)

    def forward(self, inputs: Observations) -> np.ndarray:
        if self._read_flat:
            return _forward(self.layers, self._read_flat(inputs))
        images, self._copies = inputs.images[self._encoder.index], None
        if len(images) <= _TOO_FEW_TO_COMPARE:
            return _forward(self.layers, self._pixels(images))
        # A small world shows the same image again and again, and each is worked on only once.
        places, self._copies = _distinct(images)
        return _forward(self.layers, self._pixels(images[places]))[self._copies]

    def backward(self, dy: np.ndarray) -> None:
        """Only an image has layers."""
        if (copies := self._copies) is not None:
            sums = torch.zeros((copies.max() + 1, self.width), dtype=torch.float32)
            dy = sums.index_add_(0, torch.from_numpy(copies), torch.from_numpy(dy)).numpy()
        _backward(self.layers, dy)


def _distinct(images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A place where each distinct image occurs, and for each image which of those it is."""
    contents = images.reshape(len(images), -1).view(f"V{images[0].nbytes}")[:, 0].tolist()
    places = dict(zip(contents, range(len(images)), strict=True))
    numbers = dict(zip(places, range(len(places)), strict=True))
    return np.array([*places.values()]), np.array([*map(numbers.get, contents)])


def _flat_reader(encoder: FlatEncoder) -> Callable[[Observations], np.ndarray]:
    dense, index = encoder.dense_columns.numpy(), encoder.index_columns.numpy()
    offsets = encoder.index_offsets.numpy() + len(dense)

    def read(inputs: Observations) -> np.ndarray:
        features = inputs.features
        if len(dense) == features.shape[1]:
            return features
        x = np.zeros((len(features), encoder.width), np.float32)
        x[:, : len(dense)] = features[:, dense]
        np.put_along_axis(x, features[:, index].astype(np.int64) + offsets, 1, 1)
        return x

    return read


class _Trunk:
    """All of a network that follows its encoder's `branches`."""

    def __init__(self, network: Network, branches: list[_Branch], weights: Weights) -> None:
        self.branches, self.memory = branches, None
        self.layers = layers_of(network.body.children(), weights)
        if isinstance(network.memory, Recurrent):
            (self.memory,) = layers_of([network.memory.rnn], weights)
            self.layers.insert(0, self.memory)
        self.layers[0].is_first = not any(branch.layers for branch in branches)

    def remember(self, states: np.ndarray, opens: np.ndarray | None) -> Recurrence:
        assert isinstance(self.memory, Recurrence)
        self.memory.start_from(states, opens)
        return self.memory

    def joined(self, encoded: dict[_Branch, np.ndarray], inputs: Observations) -> np.ndarray:
        """`encoded` keeps each branch's features, for the other network if it shares that."""
        for branch in self.branches:
            if branch not in encoded:
                encoded[branch] = branch.forward(inputs)
        parts = [encoded[branch] for branch in self.branches]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, 1)


class Plan:
    """`Policy`'s mathematics on arrays. A row of `states` is the actor's, then the critic's."""

    def __init__(self, actor: Network, critic: Network, shares: bool, weights: Weights) -> None:
        def branches(encoder: nn.Module | None) -> list[_Branch]:
            parts = encoder if isinstance(encoder, Joined) else [encoder]
            return [_Branch(part, weights) for part in parts if part is not None]

        self._actor = _Trunk(actor, shared := branches(actor.encoder), weights)
        self._critic = _Trunk(critic, shared * shares + branches(critic.encoder), weights)
        self._split = actor.state_size
        self.shares_weights = shares and any(branch.layers for branch in shared)
        self._last = self._actor.layers.pop()

    def forward(
        self, inputs: Observations, states: np.ndarray | None, opens: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The actor's last hidden layer and its outputs, and the values, as [samples, ...]."""
        actor, critic, encoded = self._actor, self._critic, dict[_Branch, np.ndarray]()
        if states is not None:
            actor.remember(states[:, : self._split], opens)
            critic.remember(states[:, self._split :], opens)
        hidden = _forward(actor.layers, actor.joined(encoded, inputs))
        values = _forward(critic.layers, critic.joined(encoded, inputs))
        return hidden, self._last.forward(hidden), values

    def backward(
        self, d_hidden: np.ndarray | None, d_outputs: np.ndarray, d_values: np.ndarray
    ) -> None:
        """Write every layer's gradients, from the derivatives of what `forward` returned."""
        through = self._last.backward(d_outputs)
        if d_hidden is not None and not self._last.is_first:
            through += d_hidden
        d_encoded: dict[_Branch, np.ndarray] = {}
        for trunk, dy in (self._actor, through), (self._critic, d_values):
            dx, start = _backward(trunk.layers, dy), 0
            for branch in trunk.branches:
                if branch.layers:
                    own = dx[:, start : start + branch.width]
                    d_encoded[branch] = own + d_encoded.get(branch, np.float32(0))
                start += branch.width
        for branch, dy in d_encoded.items():
            branch.backward(dy)

    def values(self, inputs: Observations, states: np.ndarray | None) -> np.ndarray:
        if states is not None:
            self._critic.remember(states[:, self._split :], None)
        return _forward(self._critic.layers, self._critic.joined({}, inputs))[:, 0]

    def act(self, inputs: Observations, states: np.ndarray, next_states: np.ndarray) -> np.ndarray:
        """The actor's outputs. Without memory, the states have no columns."""
        actor, critic, encoded = self._actor, self._critic, dict[_Branch, np.ndarray]()
        if not self._split:
            return self._last.forward(_forward(actor.layers, actor.joined(encoded, inputs)))
        own = actor.remember(states[:, : self._split], None)
        outputs = self._last.forward(_forward(actor.layers, actor.joined(encoded, inputs)))
        other = critic.remember(states[:, self._split :], None)
        other.forward(critic.joined(encoded, inputs))
        next_states[:, : self._split] = own.next_states
        next_states[:, self._split :] = other.next_states
        return outputs
