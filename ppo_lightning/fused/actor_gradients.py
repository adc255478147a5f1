"""Runs the actor forward and backward in kernels, for a supervised loss that PyTorch computes."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ppo_lightning.envs.spaces.observations import Observations
from ppo_lightning.fused.backend import packed_inputs
from ppo_lightning.fused.graph.assembly import ProgramBuilder
from ppo_lightning.fused.graph.operation import UntraceableError, in_order
from ppo_lightning.fused.graph.purity import TraceGuard
from ppo_lightning.fused.graph.tracing import TracedGraph, trace
from ppo_lightning.fused.kernels import program
from ppo_lightning.fused.kernels.jit import kernel
from ppo_lightning.fused.optimizer_state import GradientBuffer
from ppo_lightning.fused.trace_check import mismatch_on, rows_to_check
from ppo_lightning.policy.policy import Policy


class ActorGradients:
    """Computes the gradients of a loss on the actor's outputs, for minibatches of fixed `inputs`.

    Autograd runs through the loss alone. A recurrent actor starts each sequence from a state of 0.
    The inputs may hold no sets.
    """

    def __init__(self, policy: Policy, graph: TracedGraph, inputs: Observations) -> None:
        self._graph, self._inputs = graph, inputs
        self._states = _zero_states(policy, inputs)
        operations = in_order([graph.outputs])
        self._buffer = GradientBuffer(weight for one in operations for weight in one.parameters)
        self._views = {weight: self._buffer.view(weight) for weight in self._buffer.of}
        self._builder = self._builder_for(1)

    @classmethod
    def of(cls, policy: Policy, inputs: Observations) -> "ActorGradients | None":
        """Trace the policy's networks and check the trace, or return None if either step fails."""
        try:
            graph = trace(policy, TraceGuard(policy))
        except UntraceableError:
            return None
        some = inputs.take(rows_to_check(len(inputs.features)))
        if mismatch_on(policy, graph, some, _zero_states(policy, some)):
            return None
        return cls(policy, graph, inputs)

    def _builder_for(self, samples: int) -> ProgramBuilder:
        graph = self._graph
        return ProgramBuilder(graph.input, [graph.outputs], samples, (), self._buffer.of)

    def backward(
        self, rows: np.ndarray, opens: np.ndarray, loss: Callable[[Tensor], Tensor]
    ) -> None:
        """Set each weight's `grad` to that of `loss(outputs)`, for the actor's outputs on `rows`.

        `opens` flags the rows that start a sequence. The next call overwrites the gradients.
        """
        if self._builder.program.capacity < len(rows):
            self._builder = self._builder_for(len(rows))
        own = self._builder.program
        found = _forward(own, packed_inputs(self._inputs, self._states, rows, opens))
        outputs = torch.from_numpy(found[:, : len(rows)].T.copy()).requires_grad_()
        loss(outputs).backward()
        assert outputs.grad is not None
        d_output = own.d_output[: found.size].reshape(found.shape)
        d_output[:, : len(rows)], d_output[:, len(rows) :] = outputs.grad.numpy().T, 0
        self._buffer.flat.fill(0)
        _backward(own)
        for weight, gradient in self._views.items():
            weight.grad = gradient


def _zero_states(policy: Policy, inputs: Observations) -> Tensor | None:
    """Return a hidden state of 0 for each row, in the memory of one, or None without memory."""
    size = policy.state_size
    return torch.zeros(size).expand(len(inputs.features), size) if size else None


@kernel
def _forward(own: program.Program, inputs: np.ndarray) -> np.ndarray:
    """Run a compiled network on `inputs`, and return a copy of its [outputs, padded samples]."""
    return program.forward(own, inputs, np.arange(len(inputs))).copy()


@kernel
def _backward(own: program.Program) -> None:
    """Backpropagate the compiled network's `d_output` through the last `_forward`."""
    program.backward(own)
