"""A recurrent layer that acts one step at a time and trains on sequences."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Sequences(NamedTuple):
    """How a flat minibatch falls into sequences, none of which crosses an episode.

    `heads` holds the first sample of each sequence. `slots` holds each sample's place in a padded
    [length, sequences] grid, flattened.
    """

    heads: Tensor
    slots: Tensor
    length: int


class Memory(nn.Module):
    """Its output is its input beside what it remembers, so the present need not pass through it.

    A state is one float32 row: the hidden vector, and for an LSTM the cell after it.
    """

    def __init__(self, kind: str, inputs: int, size: int) -> None:
        super().__init__()
        self._is_lstm = kind == "lstm"
        self.rnn = (nn.LSTM if self._is_lstm else nn.GRU)(inputs, size)
        self.state_size = size * (2 if self._is_lstm else 1)
        for name, parameter in self.rnn.named_parameters():
            (nn.init.zeros_ if "bias" in name else nn.init.orthogonal_)(parameter)

    def forward(
        self, features: Tensor, state: Tensor, sequences: Sequences | None = None
    ) -> tuple[Tensor, Tensor]:
        """One step from each row's state; with `sequences`, each unrolls from its head's state."""
        dtype = self.rnn.all_weights[0][0].dtype
        features, state = features.to(dtype), state.to(dtype)
        # In half precision, a step and an unrolled sequence would drift apart.
        with torch.autocast(features.device.type, enabled=False):
            if sequences is None:
                remembered, state = self._step(features, state)
            else:
                remembered = self._unroll(features, state, sequences)
        return torch.cat([features, remembered], 1), state.float()

    def _step(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        weights: Any = self.rnn.all_weights[0]
        if self._is_lstm:
            hidden, cell = torch.lstm_cell(features, state.chunk(2, 1), *weights)
            return hidden, torch.cat([hidden, cell], 1)
        hidden = torch.gru_cell(features, state, *weights)
        return hidden, hidden

    def _unroll(self, features: Tensor, state: Tensor, sequences: Sequences) -> Tensor:
        heads, slots, length = sequences
        padded = features.new_zeros(length * len(heads), features.shape[1])
        padded = padded.index_copy(0, slots, features).view(length, len(heads), -1)
        start = state[heads].unsqueeze(0)
        starts = tuple(half.contiguous() for half in start.chunk(2, 2)) if self._is_lstm else start
        outputs, _ = self.rnn(padded, starts)
        return outputs.flatten(0, 1).index_select(0, slots)
