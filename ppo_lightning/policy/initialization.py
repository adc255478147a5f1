"""Weight initialisation for the built-in layers."""

import math
from typing import Any, TypeVar

from torch import nn

AnyModule = TypeVar("AnyModule", bound=nn.Module)


def initialize(module: AnyModule, gain: float = math.sqrt(2)) -> AnyModule:
    """Give a module's linear and convolutional layers orthogonal weights and zero biases.

    That keeps a signal's size through the layers. The module is changed in place, and returned.
    """
    for layer in module.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.orthogonal_(layer.weight, gain)
            assert layer.bias is not None
            nn.init.zeros_(layer.bias)
    return module


def spread_biases(layer: Any) -> None:
    """Give a linear layer random biases, about as large as the norm of a row of its weights.

    With zero biases, a LayerNorm after the layer would erase the magnitude of the layer's input.
    """
    nn.init.normal_(layer.bias, std=float(layer.weight.detach().norm(dim=1).mean()))
