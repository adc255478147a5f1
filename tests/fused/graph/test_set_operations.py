"""Message passing and attention against autograd, and in the NumPy file."""

import runpy

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Graph, GraphInstance, Sequence

from tests.support.graphs import assert_agrees_with_autograd, assert_close, module_with

PAIR = Box(-3, 3, (2,))


def check(space, draw, **sets):
    """`draw(rng, size)` gives an observation with that many elements."""
    rng = np.random.default_rng(0)
    # Around a tile's width, with empty sets, and past the size from which BLAS takes over.
    for width, sizes in (5, [3]), (20, [0, 1, 16, 17, 0]), (32, [40, 15, 2] * 5):
        torch.manual_seed(width)
        module = module_with(None, space, sets={"hidden_size": width, **sets})
        for parameter in module.actor.parameters():
            # Or the last activations would saturate, and pass no gradient on.
            parameter.data *= 0.5
        seen = [draw(rng, size) for size in sizes]
        assert_agrees_with_autograd(module, len(seen), 1, seen)
    module.export("policy.py")
    assert_close(runpy.run_path("policy.py")["predict"](seen)[0], module.predict(seen)[0])


@pytest.mark.parametrize("edge_space", [None, PAIR], ids=["plain", "features"])
@pytest.mark.parametrize("kind", ["directed", "undirected", "cycles"])
def test_message_passing(kind, edge_space):
    def draw(rng, size):
        links = rng.integers(max(size, 1), size=(2 * size, 2))
        if kind == "undirected":
            links = rng.permutation(np.vstack([links, links[:, ::-1]]))
        if kind == "cycles":
            # Each node sends as many messages as it receives, as in an undirected graph.
            links[:, 1] = np.roll(links[:, 0], 1)
        nodes, edges = (rng.normal(size=(n, 2)).astype("f") for n in (size, len(links)))
        return GraphInstance(nodes, edges if edge_space else None, links)

    check(Graph(PAIR, edge_space), draw)


@pytest.mark.parametrize("spread", [1, 8])
def test_attention(spread):
    def draw(rng, size):
        return rng.normal(0, spread, (size, 2)).astype("f")

    check(Sequence(PAIR, stack=True), draw, attention_layers=2)
