"""Hold a network's graph to PyTorch: its kernels, its NumPy file and its C file."""

import ctypes
import runpy
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import threadpoolctl
import torch
from gymnasium.spaces import Box
from torch import nn

from ppo_lightning import PPOModule
from ppo_lightning.fused.backend import spans_of
from ppo_lightning.fused.graph.assembly import ProgramBuilder
from ppo_lightning.fused.graph.purity import TraceGuard
from ppo_lightning.fused.graph.tracing import trace
from ppo_lightning.fused.kernels import program
from ppo_lightning.fused.kernels.jit import kernel
from ppo_lightning.fused.optimizer_state import GradientBuffer
from tests.support.envs import Bandit


class Through(nn.Module):
    """`function(self, x)`, between linear layers, so that each of its derivatives is needed."""

    def __init__(self, function, width, **parts):
        super().__init__()
        self.function, self.first, self.last = function, nn.LazyLinear(width), nn.LazyLinear(2)
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.last(self.function(self, self.first(x)).flatten(1))


def module_with(actor, space=None, **settings):
    """Its deterministic action is the actor's output, and its weights are not their first."""
    space = space or Box(-3, 3, (5,))
    network = {"actor": actor, "rescale_actions": False}
    module = PPOModule(
        lambda: Bandit(space, Box(-np.inf, np.inf, (2,))), network=network, seed=0, **settings
    )
    for parameter in module.actor.parameters():
        parameter.data += 0.2 * torch.randn(parameter.shape)
    return module


@kernel
def _forward_and_backward(own, inputs, rows, d_outputs):
    outputs = program.forward(own, inputs, rows).copy()
    d_output = own.d_output[: outputs.size].reshape(outputs.shape)
    for j in range(len(outputs)):
        for sample in range(outputs.shape[1]):
            d_output[j, sample] = d_outputs[sample, j] if sample < len(rows) else 0
    program.backward(own)
    return outputs


def assert_close(found, expected, floor=1e-7):
    np.testing.assert_allclose(found, expected, rtol=0, atol=3e-5 * abs(expected).max() + floor)


def assert_agrees_with_autograd(module, samples, threads, observations=None):
    """The reference is in float64. `samples` is a count, of `observations` or of random ones."""
    policy, layout = module.policy, module.policy.layout.observations
    graph = trace(policy, TraceGuard(policy), with_critic=False)
    gradients = GradientBuffer(
        p for p in policy.actor.parameters() if p is not policy.actor.log_std
    )
    seen = layout.allocate(samples)
    layout.space.seed(samples)
    for row in range(samples):
        layout.write(seen, row, observations[row] if observations else layout.space.sample())
    seen = seen._replace(sets=policy.normalize(seen).sets)
    elements = [len(one.table) for one in seen.sets]
    assembly = ProgramBuilder(graph.input, [graph.outputs], samples, elements, gradients.of)
    assembly.read_from(seen.sets)
    rows = [array.reshape(samples, -1) for array in (seen.features, *seen.images)]
    rows += [spans_of(seen.sets)] if seen.sets else []
    inputs, d_outputs = np.hstack(rows, dtype=np.float32), torch.randn(samples, 2)
    with threadpoolctl.threadpool_limits(threads):
        found = _forward_and_backward(
            assembly.program, inputs, np.arange(samples), d_outputs.numpy()
        )

    strides = {parameter: parameter.stride() for parameter in gradients.of}
    exact = tuple(replace(one, table=one.table.astype(float)) for one in seen.sets)
    expected, _ = policy.double().step(seen._replace(sets=exact).to(None), None)
    expected.backward(d_outputs.double())
    assert_close(found[:, :samples].T, expected.detach().numpy())
    for parameter, gradient in gradients.of.items():
        own = torch.from_numpy(gradient).as_strided(parameter.shape, strides[parameter])
        # A bias in front of a normalisation has none, but for rounding.
        assert_close(own, parameter.grad.numpy(), floor=2e-6 * samples**0.5)
    policy.float().zero_grad()


def compiled(module, name="policy", **options):
    """The C file's function, which takes arrays."""
    module.export(f"{name}.c", **options)
    flags = "-std=c99 -Wall -Wextra -pedantic -Werror -shared -fPIC"
    subprocess.run(["cc", *flags.split(), f"{name}.c", "-o", f"{name}.so", "-lm"], check=True)
    function = ctypes.CDLL(str(Path(f"{name}.so").resolve())).policy_predict
    return lambda *arrays: function(*(ctypes.c_void_p(array.ctypes.data) for array in arrays))


def assert_exports_agree(module):
    """For an observation that is one array."""
    space = module.policy.layout.observations.space
    seen = np.stack([space.sample() for _ in range(8)])
    expected, in_c, predict_in_c = module.predict(seen)[0], np.zeros((8, 2), "f"), compiled(module)
    for observation, action in zip(seen, in_c, strict=True):
        predict_in_c(observation.astype(np.float32), action)
    module.export("policy.py")
    assert_close(runpy.run_path("policy.py")["predict"](seen)[0], expected)
    assert_close(in_c, expected)


def check(make):
    """`make(rng)` gives a module of a random size."""
    rng = np.random.default_rng(0)
    # On each side of a block's width, and past the size from which BLAS takes over.
    for samples, threads in (1, 1), (7, 2), (16, 1), (33, 1), (64, 2), (300, 1), (300, 2):
        assert_agrees_with_autograd(module := make(rng), samples, threads)
    assert_exports_agree(module)


def check_function(function, **parts):
    """`function(network, x)` on a vector. Each of `parts` makes a layer from the width."""

    def make(rng):
        width = int(rng.choice([3, 16, 37, 270]))
        return module_with(
            Through(function, width, **{k: part(width) for k, part in parts.items()})
        )

    check(make)


def check_layer(layer):
    check_function(lambda network, x: network.layer(x), layer=layer)
