"""Compares what the kernels compute from a trace with what PyTorch computes from the networks."""

import math

import numpy as np
import torch
from torch import Tensor

from ppo_lightning.envs.spaces.observations import Observations
from ppo_lightning.fused.backend import packed_inputs
from ppo_lightning.fused.engine import element_capacity
from ppo_lightning.fused.graph.assembly import ProgramBuilder
from ppo_lightning.fused.graph.tracing import TracedGraph
from ppo_lightning.fused.kernels import program
from ppo_lightning.policy.modes import evaluating
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.rollout import Rollout

_SAMPLES = 32
_NAMES = "the actor's outputs", "the critic's values", "the next hidden state"


def rows_to_check(count: int) -> slice:
    """Return a few of `count` rows, evenly spread, on which to compare a trace with PyTorch."""
    return slice(0, count, math.ceil(count / _SAMPLES))


def find_mismatch(policy: Policy, graph: TracedGraph, rollout: Rollout) -> str | None:
    """Return the result of `mismatch_on` for some of a rollout's observations."""
    rows = rows_to_check(rollout.n_samples)
    inputs = policy.normalize(rollout.observations.take(rows)).to(policy.device)
    states = None if rollout.states is None else rollout.states[rows]
    return mismatch_on(policy, graph, inputs, states)


@torch.no_grad()
def mismatch_on(
    policy: Policy, graph: TracedGraph, inputs: Observations, states: Tensor | None
) -> str | None:
    """Return how the kernels' outputs differ from PyTorch's on `inputs`, or None if they agree.

    The check draws no random number and changes nothing, so the run goes on as it would have.
    """
    found = _by_kernels(graph, inputs, states)
    expected = _by_pytorch(policy, inputs, states)
    # Nudging the inputs' last digits shows how much these networks magnify rounding errors.
    nudged = _by_pytorch(policy, inputs._replace(features=inputs.features * (1 + 1e-6)), states)
    parts = found.split([one.shape[1] for one in expected], 1)
    for name, ours, theirs, near in zip(_NAMES, parts, expected, nudged, strict=False):
        size, error = theirs.abs().max(), (ours - theirs).abs().max()
        rounding = torch.minimum(20 * (near - theirs).abs().max(), 0.05 * size)
        # Weights that are not finite are no fault of the trace, and the update reports them.
        if size.isfinite() and not error <= 1e-5 + 1e-3 * size + rounding:
            return (
                f"on this run's observations, the kernels and PyTorch differ by {error:.2g} in "
                f"{name}, of size {size:.2g}"
            )
    return None


def _by_pytorch(policy: Policy, inputs: Observations, states: Tensor | None) -> list[Tensor]:
    """Return the actor's outputs, the values and any next hidden state, computed by PyTorch."""
    with evaluating(policy):
        outputs, next_states = policy.step(inputs, states)
        values = policy.values(inputs, states).unsqueeze(1)
    return [outputs, values] if next_states is None else [outputs, values, next_states]


def _by_kernels(graph: TracedGraph, seen: Observations, states: Tensor | None) -> Tensor:
    """Return the actor's outputs, the values and any next state from the kernels, side by side."""
    assert graph.values is not None
    inputs, sets = packed_inputs(seen, states, slice(None), opens=None), seen.sets
    elements = [element_capacity(np.asarray(one.counts), len(inputs)) for one in sets]
    outputs = [graph.outputs, graph.values, *graph.states]
    builder = ProgramBuilder(graph.input, outputs, len(inputs), elements, {})
    builder.read_from(sets)
    own = builder.program
    # The samples fit in one go, so all their outputs are still in the program afterwards.
    program.evaluate(own, inputs, np.arange(len(inputs)), np.zeros(len(inputs), np.float32))
    return torch.from_numpy(own.output.reshape(own.n_outputs, -1).T[: len(inputs)])
