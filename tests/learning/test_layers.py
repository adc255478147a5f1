"""Single layers against autograd in float64, on the shapes that whole networks rarely reach."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from ppo_lightning.learning.engines.fused.layers.base import RELU, TANH, Weight
from ppo_lightning.learning.engines.fused.layers.convolution import Convolution
from ppo_lightning.learning.engines.fused.layers.wide import Wide
from ppo_lightning.learning.engines.fused.layers.winograd import Winograd


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def weight(value):
    return Weight(value, np.full_like(value, np.nan))


def assert_matches(layer, reference, x, weights, bias, rng):
    given = [torch.tensor(a).double().requires_grad_() for a in (x, weights.value, bias.value)]
    y = reference(*given)
    dy = normal(rng, *y.shape)
    y.backward(torch.tensor(dy).double())
    found = layer.forward(x).copy(), layer.backward(dy), weights.gradient, bias.gradient
    for own, expected in zip(found, (y.detach(), *(one.grad for one in given)), strict=True):
        np.testing.assert_allclose(own, expected, rtol=0, atol=1e-5 * expected.abs().max())


@pytest.mark.parametrize("stride", [1, 2, "winograd"])
def test_a_convolution_matches_autograd(stride):
    rng, step = np.random.default_rng(0), 1 if stride == "winograd" else stride
    for height in range(1, 18):
        samples, width, channels = rng.integers(1, 4), rng.integers(1, 14), rng.choice([16, 32])
        weights, bias = weight(normal(rng, 32, 3, 3, channels) / 20), weight(normal(rng, 32))
        is_direct = stride != "winograd"
        layer = Convolution(weights, bias, step, 1) if is_direct else Winograd(weights, bias)
        layer.activation, layer.flattens = TANH, bool(height % 2)

        def reference(x, w, b, flattens=layer.flattens):
            y = functional.conv2d(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), b, step, 1).tanh()
            return y.flatten(1) if flattens else y.permute(0, 2, 3, 1)

        x = normal(rng, samples, height, width, channels)
        assert_matches(layer, reference, x, weights, bias, rng)


@pytest.mark.parametrize("idle", [0, 1, 7, 19, 20])
def test_a_wide_layer_matches_autograd_however_many_units_are_off(idle):
    rng = np.random.default_rng(idle)
    weights, bias = weight(normal(rng, 20, 304) / 20), weight(normal(rng, 20) / 20)
    bias.value[rng.permutation(20)[:idle]] = -100
    layer = Wide(weights, bias)
    layer.activation = RELU
    for samples in 300, 32, 9, 3:
        x = normal(rng, samples, 304)
        assert_matches(layer, lambda *a: functional.linear(*a).relu(), x, weights, bias, rng)
