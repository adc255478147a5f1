"""The first weights of the library's own layers."""

import math
from typing import Any, TypeVar

from torch import nn

AnyModule = TypeVar("AnyModule", bound=nn.Module)


def initialize(module: AnyModule, gain: float = math.sqrt(2)) -> AnyModule:
    """Orthogonal weights and zero biases, which keep a signal's size through the layers."""
    for layer in module.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.orthogonal_(layer.weight, gain)
            assert layer.bias is not None
            nn.init.zeros_(layer.bias)
    return module


def spread_biases(layer: Any) -> None:
    """Without biases, a LayerNorm after the layer would erase the size of its input."""
    nn.init.normal_(layer.bias, std=float(layer.weight.detach().norm(dim=1).mean()))
