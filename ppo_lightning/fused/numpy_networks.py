"""Runs a policy's traced networks in NumPy, for `predict` and its siblings.

On a few rows, PyTorch spends far longer on calling a layer than in it. The operations here read
views of the weights, so they see every change of a weight's value, and nothing is compiled.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ppo_lightning.envs.spaces.observations import Observations
from ppo_lightning.fused.graph.operation import GraphValue, Operation, UntraceableError, in_order
from ppo_lightning.fused.graph.operations.concatenation import Concatenation
from ppo_lightning.fused.graph.operations.layer_norm import LayerNorm
from ppo_lightning.fused.graph.operations.linear import Linear
from ppo_lightning.fused.graph.operations.one_hot import OneHot
from ppo_lightning.fused.graph.operations.relu import Relu
from ppo_lightning.fused.graph.operations.select import Select
from ppo_lightning.fused.graph.operations.sum import Sum
from ppo_lightning.fused.graph.operations.tanh import Tanh
from ppo_lightning.fused.graph.purity import TraceGuard
from ppo_lightning.fused.graph.tracing import GraphInput, trace
from ppo_lightning.policy.modes import evaluating
from ppo_lightning.policy.policy import Policy

# From this many numbers in a layer on, the arithmetic takes longer than the calls.
_MANY_NUMBERS = 2**13
# On that many, NumPy keeps up with PyTorch only in these operations.
_QUICK_IN_BULK = Linear, Tanh, Relu, LayerNorm, Select, OneHot, Concatenation, Sum, GraphInput
# A large batch is run in parts, so that its layers take little memory.
_PART_NUMBERS, _FEWEST_PART_ROWS = 2**17, 256
# On more, PyTorch would wake its own threads, which then compete with those of NumPy's BLAS.
_ONE_THREAD_NUMBERS = 2**15


class NumpyNetwork:
    """Computes the outputs of a policy's actor, or of its critic, without calling its modules.

    It is valid while `holds()` is true. If the networks cannot be run this way, `obstacle` says
    why, and that too is valid while `holds()` is true. Past `most_rows`, PyTorch is the quicker.
    """

    def __init__(self, policy: Policy, of_critic: bool) -> None:
        guard = TraceGuard(policy, of_critic)
        self.holds, self.obstacle = guard.holds, None
        self._statistics, head = policy.observation_statistics, policy.head
        self.mode_of = None if head.has_custom_distribution else head.mode_of
        # A view of the flag, since reading a tensor would take a tenth of a prediction's time.
        has_own_masks = policy.layout.observations.mask_leaf is not None
        self.needs_masks = has_own_masks or policy.trained_with_masks.numpy()
        try:
            _require_stock_methods(policy)
            graph = trace(policy, guard, of_critic)
            results = [graph.values] if graph.values else [graph.outputs, *graph.states]
            # Every operation depends on the graph's input, so that comes first.
            order = in_order(results, _inputs_of)
            # Each step is a function, and the numbers of its inputs: two, or one and None.
            self._steps: list[Any] = [
                (_function_of(one), *(order.index(x.source) for x in _inputs_of(one)), None)[:3]
                for one in order[1:]
            ]
            self._results = [order.index(value.source) for value in results]
            widest = max(one.size for one in order)
            self._part_rows = max(_PART_NUMBERS // widest, _FEWEST_PART_ROWS)
            is_quick = all(isinstance(one, _QUICK_IN_BULK) for one in order)
            self.most_rows = math.inf if is_quick else max(1, 2 * _MANY_NUMBERS // widest)
            self._require_agreement(policy, of_critic)
        except UntraceableError as error:
            self.obstacle = str(error)

    def run(self, features: np.ndarray, states: np.ndarray | None) -> list[np.ndarray]:
        """Return the critic's values, or the actor's outputs and any next hidden states.

        `features` are raw. Each result is [rows, size].
        """
        # NumPy's loops are quicker along a batch's many rows than along its few columns.
        features = self._statistics.forward(np.asfortranarray(features))
        if states is not None:
            # The last column marks the start of a sequence, as each row is.
            features = np.concatenate([features, states, np.ones((len(states), 1), np.float32)], 1)
        if len(features) <= (rows := self._part_rows):
            return self._forward(features)
        parts = [self._forward(features[k : k + rows]) for k in range(0, len(features), rows)]
        return [np.concatenate(same) for same in zip(*parts, strict=True)]

    def _forward(self, inputs: np.ndarray) -> list[np.ndarray]:
        """Return the graph's results for rows of its input."""
        values = [inputs]
        for function, x, x2 in self._steps:
            values.append(function(values[x]) if x2 is None else function(values[x], values[x2]))
        return [values[number] for number in self._results]

    @torch.no_grad()
    def _require_agreement(self, policy: Policy, of_critic: bool) -> None:
        """Refuse a trace that computes something else than PyTorch does, on made-up inputs."""
        layout, rng = policy.layout.observations, np.random.default_rng(0)
        size = policy.state_size if of_critic else policy.actor.state_size
        features, states = (rng.standard_normal((16, n), np.float32) for n in (layout.width, size))
        _, mean, variance = policy.observation_statistics.moments
        features = mean + abs(variance) ** 0.5 * features
        features = np.where(layout.continuous, features, features.round())
        features = layout.with_valid_categories(features)
        found = self.run(features, states if size else None)
        inputs = policy.normalize(Observations(features)).to(None)
        given = inputs, torch.from_numpy(states) if size else None
        with evaluating(policy):
            expected = [policy.values(*given)[:, None]] if of_critic else policy.step(*given)
        for ours, theirs in zip(found, map(np.asarray, expected), strict=False):
            if not abs(ours - theirs).max() <= 1e-6 + 1e-4 * abs(theirs).max():
                raise UntraceableError("the trace and PyTorch compute different outputs")


def _require_stock_methods(policy: Policy) -> None:
    """Refuse a policy in which the user has replaced a method, which NumPy would not call."""
    for part in policy, policy.head:
        if names := [name for name in vars(part) if callable(vars(type(part)).get(name))]:
            raise UntraceableError(f"{names[0]} has been replaced")


def _merged_linear(operation: Operation) -> Operation | None:
    """Return the linear layer in front of a tanh, since the two are run as one step, or None."""
    source = operation.inputs[0].source if type(operation) is Tanh else None
    return source if type(source) is Linear else None


def _inputs_of(operation: Operation) -> tuple[GraphValue, ...]:
    """Return the inputs of the step that computes `operation`."""
    return (_merged_linear(operation) or operation).inputs


def _function_of(operation: Operation) -> Callable[..., np.ndarray]:
    """Return the step that computes `operation` from `_inputs_of` it, on views of the weights."""
    linear = _merged_linear(operation)
    arguments = (linear or operation).arguments()
    arrays = [one for one in arguments.values() if isinstance(one, np.ndarray)]
    for weight in (linear or operation).parameters:
        if not any(array.ctypes.data == weight.data_ptr() for array in arrays):
            raise UntraceableError("a weight is not a plain float32 array on the CPU")
    return functools.partial(_tanh_layer if linear else type(operation).numpy, **arguments)


def _tanh_layer(x: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Return tanh(z) for a linear layer's output z.

    On many numbers it is computed as 2 sigmoid(2z) - 1, which takes half as long.
    """
    if len(x) * len(bias) < _MANY_NUMBERS:
        return np.tanh(Linear.numpy(x, weight, bias))
    y = Linear.numpy(x, 2 * weight, 2 * bias)
    flat = y.ravel("K")
    for start in range(0, len(flat), _ONE_THREAD_NUMBERS):
        torch.from_numpy(flat[start : start + _ONE_THREAD_NUMBERS]).sigmoid_()
    y *= 2
    y -= 1
    return y
