"""What the layers share."""

import abc
import math
from typing import NamedTuple

import numpy as np
import torch

from ppo_lightning.learning.engines.fused.activations import activate, activate_backward
from ppo_lightning.learning.engines.fused.jit import helper

# What follows a layer's own arithmetic.
IDENTITY, TANH, RELU = range(3)


class Weight(NamedTuple):
    """A parameter, and where its gradient goes."""

    value: np.ndarray
    gradient: np.ndarray


def zeros(*shape: int) -> np.ndarray:
    # PyTorch's allocations start on a cache line, and NumPy's need not.
    return torch.zeros(shape, dtype=torch.float32).numpy()


class Scratch:
    """An array that is used again, since the pages of a new one cost more than filling them."""

    def __init__(self) -> None:
        self._memory = self._latest = zeros(0)

    def __call__(self, *shape: int) -> np.ndarray:
        if shape != self._latest.shape:
            if (size := math.prod(shape)) > len(self._memory):
                self._memory = zeros(size)
            self._latest = self._memory[:size].reshape(shape)
        return self._latest


class Layer(abc.ABC):
    """What either method returns is valid until its next call."""

    activation = IDENTITY
    # Nothing reads the derivative with respect to an observation.
    is_first = False

    @abc.abstractmethod
    def forward(self, x: np.ndarray) -> np.ndarray: ...

    @abc.abstractmethod
    def backward(self, dy: np.ndarray) -> np.ndarray:
        """From dLoss/dy of the last `forward`, which it may overwrite: the gradients, and dx."""


@helper
def finish(y: np.ndarray, activation: int) -> None:
    """y = f(y)."""
    if activation != IDENTITY:
        activate(y, len(y), activation == RELU)


@helper
def finish_backward(dy: np.ndarray, y: np.ndarray, activation: int) -> None:
    """dy = dy f'."""
    if activation != IDENTITY:
        activate_backward(dy, y, len(y), activation == RELU)
