"""Traces a policy's networks, built in or the user's, into a graph of operations with torch.fx."""

import math
import operator
import threading
from collections.abc import Iterable
from functools import partialmethod
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from ppo_lightning import torch_private
from ppo_lightning.envs.spaces.observations import Observations
from ppo_lightning.fused.graph.operation import (
    GraphValue,
    Operation,
    UntraceableError,
    known_calls,
    require,
)
from ppo_lightning.fused.graph.operations.attention import SetAttention
from ppo_lightning.fused.graph.operations.concatenation import Concatenation
from ppo_lightning.fused.graph.operations.gather import Gather
from ppo_lightning.fused.graph.operations.graph_convolution import GraphConvolution
from ppo_lightning.fused.graph.operations.linear import Linear
from ppo_lightning.fused.graph.operations.one_hot import OneHot
from ppo_lightning.fused.graph.operations.place import Place
from ppo_lightning.fused.graph.operations.pool import LogCountPool, MaxPool, MeanPool
from ppo_lightning.fused.graph.operations.recurrence import Recurrence
from ppo_lightning.fused.graph.operations.relu import Relu
from ppo_lightning.fused.graph.operations.select import Select
from ppo_lightning.fused.graph.operations.take import Take
from ppo_lightning.fused.graph.purity import TraceGuard
from ppo_lightning.policy import sets
from ppo_lightning.policy.distributions import ActionHead
from ppo_lightning.policy.encoders import FlatEncoder
from ppo_lightning.policy.images import ConvolutionStack, PixelScaling
from ppo_lightning.policy.inputs import PaddedSet
from ppo_lightning.policy.memory import RecurrentMemory
from ppo_lightning.policy.modes import evaluating
from ppo_lightning.policy.networks import Network
from ppo_lightning.policy.normalization import ObservationNormalizer
from ppo_lightning.policy.policy import Policy

# While it traces, torch.fx replaces methods of `nn.Module`, so traces must not overlap.
_PATCHING = threading.RLock()


class GraphInput(Operation):
    """The input node of a traced graph, which holds one flat vector for each sample.

    In order, the vector has:
        1. the standardised features;
        2. for a recurrent policy, the hidden state, and a flag that is 1 where a sequence starts;
        3. each image, flat and as the environment gave it;
        4. for each set, where it starts in its `PackedSets` table, and its size.
    """


class TracedGraph(NamedTuple):
    """A policy's networks as a graph of operations, given by its input and its results.

    Attributes:
        input: The node from which all the others are computed.
        outputs: The actor's outputs, from which the action distribution is made.
        hidden: The input of the actor's last linear layer.
        values: The critic's output, or None if the critic was not traced.
        states: The next hidden state of each recurrent layer.
    """

    input: GraphInput
    outputs: GraphValue
    hidden: GraphValue
    values: GraphValue | None
    states: list[GraphValue]


def trace(policy: Policy, guard: TraceGuard, with_critic: bool = True) -> TracedGraph:
    """Trace a policy's networks into a graph of operations, or raise `UntraceableError` with why.

    The graph is valid until `guard` detects a change in the networks or in what their code reads.
    """
    networks = [policy.actor, policy.critic][: 1 + with_critic]
    require_plain(policy, networks)
    if any(type(network.memory) not in (RecurrentMemory, NoneType) for network in networks):
        raise UntraceableError("network.memory is your own")
    if any(isinstance(one, PaddedSet) for network in networks for one in network.modules()):
        raise UntraceableError("your own network reads a set as a padded tensor")
    guard.require_pure(networks, [*known_calls(), *_VIEWS, "shape", "size"])
    root = _PolicyForward(policy, with_critic)
    layout, state_size = policy.layout.observations, sum(one.state_size for one in networks)
    sizes = [layout.width, state_size + bool(state_size), *(leaf.size for leaf in layout.images)]
    sizes += [2] * len(layout.sets)
    whole = GraphInput((), (sum(sizes),))
    places = np.split(np.arange(whole.size), np.cumsum(sizes)[:-1])
    try:
        with _PATCHING, evaluating(policy):
            traced = _Tracer().trace(root)
    except Exception as error:
        raise UntraceableError(f"torch.fx cannot trace the networks ({error})") from error
    reader = _GraphBuilder(root, graph=traced)
    reader.extra_traceback = False
    given: list[Any] = [Select.of(whole.output, own) for own in places]
    spans = given[len(given) - len(layout.sets) :]
    for number, one in enumerate(layout.sets):
        nodes = spans[number - 1] if one.are_edges else None
        rows = Gather(number, one.n_links + one.width, spans[number], nodes).output
        owners, *links = (Select.of(rows, [k]) for k in range(1 + one.n_links))
        features = Select.of(rows, range(1 + one.n_links, rows.size))
        given[number - len(layout.sets)] = features, owners, links
    outputs, hidden, values, states = reader.run(given)
    _require_unseen_overwrites(traced, root)
    guard.require_no_state()
    if not isinstance(outputs, GraphValue) or outputs.size != policy.head.width:
        raise UntraceableError("the actor gives the wrong number of outputs")
    if with_critic and not (isinstance(values, GraphValue) and values.size == 1):
        raise UntraceableError("the critic gives the wrong number of outputs")
    if not isinstance(hidden, GraphValue):
        raise UntraceableError("the actor has no linear layer")
    return TracedGraph(whole, _flat(outputs), hidden, values and _flat(values), list(states))


def require_plain(policy: Policy, networks: Iterable[nn.Module] = ()) -> None:
    """Refuse a policy with hooks, or with a replaced `forward` or part, which tracing misses."""
    parts = [policy, policy.head, policy.observation_statistics, *networks]
    is_stock = [*map(type, parts[:3])] == [Policy, ActionHead, ObservationNormalizer]
    modules = parts[:3] + [module for network in parts[3:] for module in network.modules()]
    if not is_stock or {*map(type, parts[3:])} - {Network}:
        raise UntraceableError("the policy has been altered")
    if any(map(torch_private.has_own_forward, modules)):
        raise UntraceableError("a module's forward has been replaced")
    if hooks := torch_private.kind_of_hooks(modules):
        raise UntraceableError(f"the policy has {hooks}")


def _flat(value: GraphValue) -> GraphValue:
    return GraphValue(value.source, (value.size,))


class _PolicyForward(nn.Module):
    """The forward pass of a `Policy`'s actor and critic, as one module that torch.fx can trace."""

    def __init__(self, policy: Policy, with_critic: bool) -> None:
        super().__init__()
        self.actor, self.critic = policy.actor, policy.critic if with_critic else None
        self._layout, self._policy = policy.layout.observations, [policy]
        self.pointing = policy.pointing
        self.latest_linear_input: Any = None

    def forward(self, given: Any) -> Any:
        """Return the actor's outputs, its last hidden layer, the values and the next states.

        `given` has the features, the hidden state, the images and the sets, ordered as in
        `GraphInput`.
        """
        n_images, n_sets = len(self._layout.images), len(self._layout.sets)
        images = tuple(given[2 + i] for i in range(n_images))
        inputs = Observations(given[0], images, tuple(given[k - n_sets] for k in range(n_sets)))
        states: list[Any] = []

        def through_memory(network: Network, features: Any, start: int) -> Any:
            if network.memory is None:
                return features
            pair = network.memory(features, given[1], start)
            states.append(pair[1])
            return pair[0]

        assert self.actor.encoder is not None
        encoded = self.actor.encoder(inputs)
        self.latest_linear_input = features = through_memory(self.actor, encoded, 0)
        outputs, values = self.actor(features), None
        hidden = self.latest_linear_input
        if self.pointing is not None:
            outputs = self.pointing(outputs, inputs, self.actor.scorers)
        if self.critic is not None:
            features = self._policy[0].critic_features(inputs, encoded)
            values = self.critic(through_memory(self.critic, features, self.actor.state_size))
        return outputs, hidden, values, states


class _Proxy(fx.Proxy):
    """A torch.fx proxy that records `+=`, `-=`, `*=` and `/=` as in-place operations.

    PyTorch's own would record `x += y` as `x = x + y`, which leaves the old tensor as it was.
    """

    def _in_place(self, function: Any, other: Any) -> Any:
        return self.tracer.create_proxy("call_function", function, (self, other), {"inplace": True})

    __iadd__ = partialmethod(_in_place, operator.add)
    __isub__ = partialmethod(_in_place, operator.sub)
    __imul__ = partialmethod(_in_place, operator.mul)
    __itruediv__ = partialmethod(_in_place, operator.truediv)


class _Tracer(fx.Tracer):
    """A torch.fx tracer that goes through PyTorch's own modules, down to the functions they call.

    It stops only at the few modules of this library that `_GraphBuilder` translates whole.
    """

    # Otherwise a branch on a buffer's value would be frozen, and a write would happen only once.
    proxy_buffer_attributes = True

    def __init__(self) -> None:
        super().__init__()
        # While it traces, torch.fx diverts the modules of every thread to the tracer.
        self._thread = threading.get_ident()

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: dict[str, Any]) -> Any:
        if threading.get_ident() != self._thread:
            return attr_val
        return super().getattr(attr, attr_val, parameter_proxy_cache)

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return type(module) in (
            FlatEncoder,
            PixelScaling,
            RecurrentMemory,
            sets.TakeElements,
            sets.PoolElements,
            sets.ScatterScores,
            sets.MessagePassing,
            sets.AttendWithinSets,
        )

    def call_module(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if threading.get_ident() != self._thread:
            return forward(*args, **kwargs)
        if isinstance(module, nn.Linear):
            self.root.latest_linear_input = args[0]
        if type(module) is ConvolutionStack:
            # Its own `forward` differs from this only in using less memory.
            return nn.Sequential.forward(module, *args)
        return super().call_module(module, forward, args, kwargs)


# Stands for the number of samples.
_BATCH = object()


def _reshape(input: GraphValue, *sizes: Any) -> GraphValue:
    """Return a graph value in a new shape. The batch dimension must stay as it is."""
    first, *shape = sizes[0] if isinstance(sizes[0], tuple | list) else sizes
    require(first is _BATCH or (first == -1 and math.prod(shape) == input.size))
    return GraphValue(input.source, np.empty(input.size, bool).reshape(shape).shape)


def _flatten(input: GraphValue, start_dim: int = 0, end_dim: int = -1) -> GraphValue:
    """Return a graph value with each sample flattened. Other uses of `flatten` are refused."""
    require(start_dim == 1 and end_dim == -1 and input.shape)
    return _flat(input)


def _squeeze(input: GraphValue, dim: int) -> GraphValue:
    """Return a graph value without its last dimension, which must have size 1."""
    require(dim in (-1, len(input.shape)) and input.shape[-1:] == (1,))
    return GraphValue(input.source, input.shape[:-1])


def _dropout(input: GraphValue, p: float = 0.5, training: bool = True) -> GraphValue:
    """Return the input of a dropout that is turned off, and refuse one that is active."""
    require(not training)
    return input


# Calls that leave their input's numbers unchanged. All but `clone` may share its memory.
_VIEWS: dict[Any, Any] = {
    **dict.fromkeys(["reshape", "view", torch.reshape], _reshape),
    **dict.fromkeys(["flatten", torch.flatten], _flatten),
    **dict.fromkeys(["squeeze", torch.squeeze], _squeeze),
    **dict.fromkeys(["clone", "contiguous", "float"], lambda input: input),
    functional.dropout: _dropout,
}


class _GraphBuilder(fx.Interpreter):
    """Turns a torch.fx trace into a graph of operations, by running it on `GraphValue`s."""

    def run_node(self, node: fx.Node) -> Any:
        """Translate one node of the trace, and raise `UntraceableError` if it is not supported."""
        try:
            return super().run_node(node)
        except (TypeError, ValueError, AttributeError, LookupError) as error:
            name = getattr(node.target, "__name__", node.target)
            raise UntraceableError(f"the kernels do not know {name} as it is used") from error

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        """Translate a function call or a tensor method into an operation, a view or a shape."""
        first: Any = args[0] if args else None
        options = dict(kwargs)
        if target is Observations:
            return args
        if target is operator.getitem and not isinstance(first, GraphValue | Tensor):
            return first[args[1]]
        if target == "size" or (target is getattr and args[1] == "shape"):
            require(isinstance(first, GraphValue) and not options)
            shape = (_BATCH, *first.shape)
            return shape[args[1]] if target == "size" and args[1:] else shape
        options.pop("inplace", None)
        if target not in _VIEWS and target not in known_calls():
            raise UntraceableError(f"the kernels do not know {getattr(target, '__name__', target)}")
        result = (_VIEWS.get(target) or known_calls()[target].read)(*args, **options)
        # The kernels see changes only to weights. Any other tensor would be frozen at its value.
        weights = [
            *map(id, result.source.parameters if isinstance(result, GraphValue) else [result])
        ]
        for one in torch_private.tree_leaves((args, options)):
            require(
                not isinstance(one, Tensor) or (type(one) is nn.Parameter and id(one) in weights)
            )
        return result

    call_method = call_function

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        """Translate a call of a module that torch.fx recorded as one node into graph operations."""
        module: Any = self.fetch_attr(target)
        if isinstance(module, PixelScaling):
            return Select.of(args[0], module.places(), float(module.scale))
        if isinstance(module, RecurrentMemory):
            return _recurrent_layer(module.rnn, *args)
        if isinstance(module, sets.TakeElements):
            return Take(*args).output
        if isinstance(module, sets.PoolElements):
            return {"mean": MeanPool, "max": MaxPool, "size": LogCountPool}[module.kind](
                *args
            ).output
        if isinstance(module, sets.ScatterScores):
            scores, owners, places, like = args
            return Place(scores, Concatenation(owners, places).output, like, module.size).output
        if isinstance(module, sets.MessagePassing):
            return _message_layer(module, *args)
        if isinstance(module, sets.AttendWithinSets):
            return SetAttention(args[0], args[1], module.heads).output
        features, dense, index = args[0][0], module.dense_columns, module.index_columns
        parts = [Select.of(features, dense.tolist())] if len(dense) else []
        if len(index):
            starts = np.array([*module.index_offsets.tolist(), module.width - len(dense)])
            parts.append(OneHot(Select.of(features, index.tolist()), starts).output)
        return Concatenation.read(parts, 1)


def _require_unseen_overwrites(traced: fx.Graph, root: nn.Module) -> None:
    """Refuse an in-place operation whose change could be seen other than through its own result.

    The graph makes a new value for each operation, so an older tensor in the same memory would miss
    the change. A result is taken to share its inputs' memory unless it is known to be new.
    """
    # For each node, the nodes that allocated the memory which it may lie in.
    owners: dict[fx.Node, set[fx.Node]] = {}
    overwritten: set[fx.Node] = set()
    for node in traced.nodes:
        shared = set[fx.Node]().union(*(owners[given] for given in node.all_input_nodes))
        if shared & overwritten:
            raise UntraceableError("the networks use a tensor again after changing it in place")
        if node.kwargs.get("inplace"):
            target, *others = node.all_input_nodes
            if any(owner.op in ("placeholder", "get_attr") for owner in owners[target]):
                raise UntraceableError("the networks change their input or a weight in place")
            if any(owners[other] & owners[target] for other in others):
                raise UntraceableError("the networks change a tensor in place by a view of itself")
            overwritten |= owners[target]
        is_new = node.op in ("placeholder", "get_attr") or node.kwargs.get("inplace")
        if node.op == "call_module":
            is_new = type(root.get_submodule(str(node.target))) is not FlatEncoder
        elif node.target is not operator.getitem:
            is_new = is_new or node.target in (*known_calls(), "clone", "size", getattr)
        owners[node] = {node} if is_new else shared


def _message_layer(
    layer: sets.MessagePassing, nodes: GraphValue, edges: Any, links: list[GraphValue]
) -> GraphValue:
    """Build the operations of one round of message passing, and return the nodes' new vectors."""
    require(type(layer.update) is nn.Linear and type(layer.edges) in (nn.Linear, NoneType))
    own = [] if layer.edges is None else [Linear.read(edges, layer.edges.weight, layer.edges.bias)]
    joined = Concatenation.read([*links, *own], 1)
    return Relu.read(GraphConvolution.read(joined, nodes, layer.update.weight, layer.update.bias))


def _recurrent_layer(
    rnn: Any, features: GraphValue, states: GraphValue, start: int
) -> tuple[GraphValue, GraphValue]:
    """Build the operations of an LSTM or a GRU layer, and return its output and its next state.

    As in `RecurrentMemory`, the output is `features` followed by the hidden vector. This layer's
    state begins at column `start` of `states`.
    """
    require(type(rnn) in (nn.LSTM, nn.GRU) and len(rnn.all_weights) == 1 and not rnn.proj_size)
    entry, recall, entry_bias, recall_bias = rnn.all_weights[0]
    size = rnn.hidden_size * (2 if isinstance(rnn, nn.LSTM) else 1)
    own = Select.of(states, [*range(start, start + size), states.size - 1])
    state = Recurrence(Linear(features, entry, entry_bias).output, own, recall, recall_bias).output
    return Concatenation(features, Select.of(state, range(rnn.hidden_size))).output, state
