"""A change in place gives PyTorch's function, in the kernels and in the exports, or is refused."""

import runpy

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import nn
from torch.nn import functional

from ppo_lightning import PPOError
from ppo_lightning.fused.graph.operation import UntraceableError
from tests.support.envs import Bandit
from tests.support.graphs import Through, assert_agrees_with_autograd, module_with
from tests.support.running import fit, small, weights

VIEWS = {
    "itself": lambda h: h,
    "a slice": lambda h: h[:, :3],
    "a slice of a slice": lambda h: h[:, 1:][:, ::2],
    "a whole slice": lambda h: h[:, :],
    "a column": lambda h: h[..., 0],
    "a view": lambda h: h.view(-1, 2, 3)[:, 1],
    "a reshape": lambda h: h.reshape(h.shape[0], -1).flatten(1),
    "no copy": lambda h: h.contiguous().float(),
    "dropout": lambda h: functional.dropout(h, training=False),
}
COPIES = {
    "a clone": lambda h: h.clone(),
    "a product": lambda h: h * 1,
    "a lone concatenation": lambda h: torch.cat([h], 1),
}
SOURCES = (
    lambda x: x[:, :6],
    lambda x: x[:, :6] * 2,
    lambda x: -x[:, 2:],
    lambda x: x[:, 1:7] + 1,
)


def add(p):
    p += 1
    return p


def divide(p):
    p /= 4
    return p


CHANGES = add, divide, lambda p: functional.relu(p, inplace=True)


def changing(source, alias, change, returns_the_old):
    def function(_, x):
        h = source(x)
        changed = change(alias(h))
        return h if returns_the_old else changed

    return module_with(Through(function, 8))


@pytest.mark.parametrize("view", VIEWS)
def test_a_change_through_a_view_is_never_lost(view):
    for source in SOURCES:
        for change in CHANGES:
            with pytest.raises(UntraceableError, match="after changing it in place"):
                assert_agrees_with_autograd(changing(source, VIEWS[view], change, True), 5, 1)


@pytest.mark.parametrize(
    ("alias", "returns_the_old"), [*((name, True) for name in COPIES), ("a slice", False)]
)
def test_a_change_that_nothing_else_sees_stays_on_the_kernels(alias, returns_the_old):
    for source, change in zip(SOURCES, [*CHANGES, add], strict=True):
        module = changing(source, (VIEWS | COPIES)[alias], change, returns_the_old)
        assert_agrees_with_autograd(module, 5, 1)


def test_such_a_network_learns_and_exports_as_pytorch_runs_it():
    def function(_, x):
        h = x[:, :6] * 2
        add(h[:, :3])
        return h

    auto, autograd = (
        fit(small("Pendulum-v1", network={"actor": lambda: Through(function, 8)}, engine=engine))
        for engine in ("auto", "torch")
    )
    torch.testing.assert_close(weights(auto), weights(autograd), rtol=0, atol=2e-5)
    for ending in "py", "c":
        with pytest.raises(PPOError, match="after changing it in place.*.pt2"):
            auto.export(f"policy.{ending}")
    auto.export("policy.pt2")
    found = torch.export.load("policy.pt2").module()(seen := torch.randn(4, 3))
    np.testing.assert_allclose(found, auto.predict(seen.numpy())[0], atol=1e-6)


class Scales(nn.Module):
    def __init__(self, in_place, key=None):
        super().__init__()
        self.in_place, self.key, self.layer = in_place, key, nn.LazyLinear(3)

    def forward(self, x):
        x = x[self.key] if self.key else x
        return self.layer(divide(x) if self.in_place else x / 4)


class ScalingCell(nn.Module):
    state_size = 3

    def __init__(self, in_place, width):
        super().__init__()
        self.in_place, self.layer = in_place, nn.Linear(width + 3, 3)

    def forward(self, *inputs):
        parts = [divide(one) if self.in_place else one / 4 for one in inputs]
        return (state := self.layer(torch.cat(parts, 1)).tanh()), state


def keyed():
    return Bandit(Dict(a=Box(-1, 1, (2,))), Discrete(3), length=5)


NETWORKS = {
    "actor": lambda on: {"actor": lambda: Scales(on)},
    "critic": lambda on: {"critic": lambda: Scales(on)},
    "encoder": lambda on: {"encoder": lambda: Scales(on)},
    "shared": lambda on: {"actor": lambda: Scales(on), "share_encoder": True},
    "after memory": lambda on: {"actor": lambda: Scales(on), "memory": "gru"},
    "key": lambda on: {"actor": lambda: Scales(on, "a")},
    "memory": lambda on: {"memory": lambda width: ScalingCell(on, width)},
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_may_change_its_input_in_place(name, engine):
    env, engine = keyed if name == "key" else "Pendulum-v1", "auto" if name == "memory" else engine
    ours, theirs = (
        fit(small(env, network=NETWORKS[name](on), engine=engine)) for on in (True, False)
    )
    torch.testing.assert_close(weights(ours), weights(theirs), rtol=0, atol=1e-6)


def test_and_is_exported():
    module = small("Pendulum-v1", network={"encoder": lambda: Scales(True)})
    module.export("policy.py")
    seen = np.float32([[0.5, -1, 2]])
    found = runpy.run_path("policy.py")["predict"](seen)[0]
    np.testing.assert_allclose(found, module.predict(seen)[0], atol=1e-6)
