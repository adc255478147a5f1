"""Each operation against autograd, on one thread and on two, and in both kinds of plain file."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, MultiDiscrete
from torch import nn
from torch.nn import functional

from ppo_lightning.fused.graph.operation import GraphValue, Operation
from ppo_lightning.fused.graph.operations.convolution import Convolution
from tests.support.graphs import Through, check, check_function, check_layer, module_with

ACTIVATIONS = [nn.Tanh(), nn.ReLU(), nn.Sigmoid(), nn.LeakyReLU(0.2), nn.ELU(0.7), nn.SiLU()]
ACTIVATIONS += [nn.GELU(), nn.GELU("tanh"), nn.ReLU(inplace=True), nn.Mish()]


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_an_activation(activation):
    check_layer(lambda width: activation)


@pytest.mark.parametrize("bias", [True, False])
def test_linear(bias):
    check_layer(lambda width: nn.Linear(width, width + 30, bias))


def test_linear_on_a_long_input():
    check_layer(lambda width: nn.Sequential(nn.Linear(width, 1040), nn.Linear(1040, 9)))


@pytest.mark.parametrize(
    "options", [{}, {"bias": False}, {"elementwise_affine": False, "eps": 0.1}]
)
def test_layer_norm(options):
    check_layer(lambda width: nn.LayerNorm(width, **options))


FUNCTIONS = {
    "functions and methods": lambda _, x: functional.relu(torch.tanh(x).sigmoid() + x.relu()),
    "a value with several readers": lambda _, x: x.tanh().tanh() + x + x,
    "a sum of a list": lambda _, x: sum([x, x.tanh(), x * x]),
    "products": lambda _, x: 0.5 * (x * x.sigmoid()) * 3,
    "constants": lambda _, x: (1 - x / 4).tanh() + 0.5 - (-x - 2).sigmoid(),
    "concatenations": lambda _, x: torch.cat([x.relu(), x, torch.cat((x, x.tanh()), -1)], dim=1),
    "slices": lambda _, x: torch.cat([x[:, 1:], x[..., ::2][:, :1], x[:, 0].view(-1, 1)], 1),
    "views": lambda _, x: x.view(x.size(0), 1, -1).flatten(1).reshape(x.shape[0], -1).contiguous(),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function(name):
    check_function(FUNCTIONS[name])


def test_a_layer_that_is_used_twice():
    check_function(lambda own, x: own.layer(own.layer(x).tanh()), layer=lambda n: nn.Linear(n, n))


def test_a_frozen_layer_passes_derivatives_on():
    check_layer(lambda n: nn.Sequential(nn.Linear(n, n), nn.LayerNorm(n)).requires_grad_(False))


@pytest.mark.parametrize("first", [nn.Identity, nn.Tanh])
def test_one_hots_whether_or_not_a_linear_layer_reads_them(first):
    def make(rng):
        space = MultiDiscrete(rng.integers(2, 40, 3), start=[-1, 0, 5])
        return module_with(nn.Sequential(first(), Through(lambda _, x: x, 20)), space)

    check(make)


@pytest.mark.parametrize("channels_last", [False, True])
def test_convolutions_and_group_norm(channels_last):
    def make(rng):
        middle, side, stride = rng.integers(1, 20), rng.integers(1, 5), rng.integers(1, 3)
        layers = nn.Sequential(
            nn.LazyConv2d(int(middle), 3, padding="same", bias=bool(rng.integers(2))),
            nn.GroupNorm(1, int(middle)),
            nn.Tanh(),
            nn.LazyConv2d(int(rng.choice([3, 32])), int(side), int(stride), int(rng.integers(3))),
            nn.Flatten(),
        )
        shape = [(5, 6, 3), (2, 7, 5), (2, 5, 5, 3)][rng.integers(3)]
        module = module_with(layers, Box(0, 9, shape, np.uint8))
        return module.to(memory_format=torch.channels_last) if channels_last else module

    check(make)


@pytest.mark.parametrize("channels_last", [False, True])
def test_wide_convolutions_by_winograds_method(channels_last):
    def make(rng):
        middle, last = int(rng.integers(16, 20)), int(rng.choice([16, 48]))
        wide = nn.Conv2d(middle, last, 3, padding=1, bias=bool(rng.integers(2)))
        height, width = int(rng.choice([4, 5, 9, 13])), int(rng.integers(3, 6))
        direct = Convolution(
            GraphValue(Operation((), ()), (middle, height, width)), wide.weight, None, 1, 1
        )
        assert direct.suits_winograd()
        layers = nn.Sequential(nn.LazyConv2d(middle, 1), nn.Tanh(), wide, nn.Flatten())
        module = module_with(layers, Box(0, 9, (2, height, width), np.uint8))
        return module.to(memory_format=torch.channels_last) if channels_last else module

    check(make)
