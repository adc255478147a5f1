"""Recurrent layers, which run one step at a time when acting and on sequences when training."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ppo_lightning.envs.spaces.arrays import as_tensor


class SequenceIndex(NamedTuple):
    """Describes how the samples of a flat minibatch form sequences, for a recurrent layer.

    No sequence crosses an episode boundary. `heads` holds the index of each sequence's first
    sample. `slots` holds each sample's index in a padded [length, sequences] grid, flattened.
    """

    heads: Tensor
    slots: Tensor
    length: int

    @classmethod
    def from_starts(cls, opens: np.ndarray, device: torch.device) -> "SequenceIndex":
        """Build the index from `opens`, which is True at each sample that begins a sequence.

        The sizes are computed on the CPU, and the tensors are then moved to `device`.
        """
        heads, sequence = np.flatnonzero(opens), np.cumsum(opens) - 1
        depth = np.arange(len(opens)) - heads[sequence]
        slots = depth * len(heads) + sequence
        return cls(as_tensor(heads, device), as_tensor(slots, device), int(depth.max()) + 1)


class Memory(nn.Module):
    """The base class of a network's recurrent layer.

    The output is the input concatenated with the recurrent output, so the current observation need
    not pass through the recurrence. A hidden state is one float32 row of `state_size` numbers,
    which are 0 at an episode's start.
    """

    state_size: int

    def forward(
        self, features: Tensor, state: Tensor, sequences: SequenceIndex | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the layer's output features and the next hidden states.

        Without `sequences`, each row takes one step from its own state. With `sequences`, each
        sequence is unrolled from the state of its first sample, and the states are returned without
        being advanced.
        """
        dtype = next(self.parameters(), features).dtype
        features, state = features.to(dtype), state.to(dtype)
        # In half precision, a step and an unrolled sequence would drift apart.
        with torch.autocast(features.device.type, enabled=False):
            if sequences is None:
                remembered, state = self._step(features, state)
            else:
                heads, slots, length = sequences
                padded = features.new_zeros(length * len(heads), features.shape[1])
                padded = padded.index_copy(0, slots, features).view(length, len(heads), -1)
                remembered = self._unroll(padded, state[heads]).flatten(0, 1).index_select(0, slots)
        return torch.cat([features, remembered], 1), state.float()

    def _step(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Take one time step, and return the recurrent output and the next hidden state."""
        raise NotImplementedError

    def _unroll(self, features: Tensor, state: Tensor) -> Tensor:
        """Run whole sequences from their initial `state`, and return every step's recurrent output.

        Both `features` and the result are [length, sequences, width].
        """
        remembered = []
        for step in features:
            outputs, state = self._step(step, state)
            remembered.append(outputs)
        return torch.stack(remembered)


class CustomMemory(Memory):
    """A recurrent layer that runs the user's `network.memory` module.

    That module, `cell`, has a `state_size`, and maps (features, state) to (outputs, next state).
    """

    def __init__(self, cell: nn.Module, state_size: int) -> None:
        super().__init__()
        self.cell, self.state_size = cell, state_size

    def _step(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        # Copies, since the cell may change them in place.
        return self.cell(features.clone(), state.clone())


class RecurrentMemory(Memory):
    """The built-in recurrent layer: an LSTM or a GRU.

    Its state is the hidden vector, followed for an LSTM by the cell state.
    """

    def __init__(self, kind: str, inputs: int, size: int) -> None:
        super().__init__()
        self._is_lstm = kind == "lstm"
        self.rnn = (nn.LSTM if self._is_lstm else nn.GRU)(inputs, size)
        self.state_size = size * (2 if self._is_lstm else 1)
        for name, parameter in self.rnn.named_parameters():
            (nn.init.zeros_ if "bias" in name else nn.init.orthogonal_)(parameter)

    def _step(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        weights: Any = self.rnn.all_weights[0]
        if self._is_lstm:
            hidden, cell = torch.lstm_cell(features, state.chunk(2, 1), *weights)
            return hidden, torch.cat([hidden, cell], 1)
        hidden = torch.gru_cell(features, state, *weights)
        return hidden, hidden

    def _unroll(self, features: Tensor, state: Tensor) -> Tensor:
        if not features.is_cpu:
            # cuDNN would round to TF32, unlike the single steps taken while acting.
            return super()._unroll(features, state)
        start = state.unsqueeze(0)
        starts = tuple(half.contiguous() for half in start.chunk(2, 2)) if self._is_lstm else start
        return self.rnn(features, starts)[0]
