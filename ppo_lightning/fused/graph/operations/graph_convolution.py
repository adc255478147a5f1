"""The operation for `policy.sets.MessagePassing`, which updates nodes from their neighbours.

Within this file a node or an edge is a row, so that each message is one contiguous vector. A node's
row of `joined` is the input of the linear layer: its own vector, and then for each direction of the
edges, the mean of its messages and log(1 + their number).
"""

from typing import Any

import numpy as np
from torch import Tensor

from ppo_lightning.fused.graph.operation import GraphValue, Operation, as_array, require
from ppo_lightning.fused.kernels.jit import AddressedKernel, array_helper, helper
from ppo_lightning.fused.kernels.pointers import add, clear, copy, matrix, room, vector
from ppo_lightning.fused.kernels.products import add_row_sums, multiply, transpose
from ppo_lightning.fused.kernels.program import (
    BIAS,
    D_BIAS,
    D_WEIGHT,
    DX,
    DX2,
    DY,
    SCRATCH,
    WEIGHT,
    X2,
    X_DOMAIN,
    X,
    Y,
    domain,
    flat,
    numbers,
    values,
)
from ppo_lightning.fused.kernels.scalars import ONE, ZERO


class GraphConvolution(Operation):
    """Computes y = W joined + b for each node of a batch of graphs.

    An edge holds the indices of its two nodes, and then either nothing or a vector e. Its message
    is the sender's vector x, or else relu(x + e).

    In an undirected graph without edge vectors, both directions bring the same messages. Their
    weights are then added up, and only one direction is computed.
    """

    def __init__(self, edges: GraphValue, nodes: GraphValue, weight: Tensor, bias: Tensor) -> None:
        require(weight.shape == (nodes.size, 3 * nodes.size + 2) and weight.is_contiguous())
        require(edges.size in (2, 2 + nodes.size) and bias.shape == nodes.shape)
        super().__init__((edges, nodes), nodes.shape, weight, bias)
        self.domain = nodes.source.domain

    def scratch(self, capacity: int) -> int:
        """Return the floats of working memory: the transposed weights, and `joined`."""
        return (3 * self.size + 2) * (self.size + capacity)

    def arguments(self) -> dict[str, Any]:
        return {"weight": as_array(self.weight), "bias": as_array(self.bias)}

    @AddressedKernel
    @staticmethod
    def forward(site: int, n: int) -> None:
        """Pass the messages, and keep `joined` and the transposed weights for `backward`."""
        y, bias = values(site, Y, n), numbers(site, BIAS)
        (ends, own, directions), width = _edges(site), len(y)
        weights, joined = _history(site, n, directions)
        clear(vector(joined, 0, joined.size))
        transpose(values(site, X2, n), joined)
        for direction in range(directions):
            _average_messages(ends[direction], ends[1 - direction], own, joined, width, direction)
        transpose(matrix(numbers(site, WEIGHT), 0, width, len(weights)), weights)
        if directions == 1:
            add(_weights_of(weights, 1), _weights_of(weights, 0))
        result = room(n, width)
        multiply(joined, weights[: joined.shape[1]], bias[:0], result)
        for node in range(n):
            add(bias, vector(result, node * width, width))
        transpose(result, y)

    @AddressedKernel
    @staticmethod
    def backward(site: int, n: int) -> None:
        """Add dy joined^T to dW, and send d(joined) = W^T dy back along the edges."""
        dy, gradient = values(site, DY, n), numbers(site, D_WEIGHT)
        (ends, own, directions), width = _edges(site), len(dy)
        (weights, joined), d_result = _history(site, n, directions), _transposed(dy)
        add_row_sums(dy, numbers(site, D_BIAS))
        if len(gradient):
            d_weights = room(len(weights), width)
            multiply(joined.T, d_result, gradient[:0], d_weights[: joined.shape[1]])
            if directions == 1:
                copy(_weights_of(d_weights, 0), _weights_of(d_weights, 1))
            turned = _transposed(d_weights)
            add(vector(turned, 0, turned.size), gradient)
        d_nodes, d_means, d_own = room(n, width), room(n, width), room(len(own), own.shape[1])
        clear(vector(d_own, 0, d_own.size))
        multiply(d_result, _transposed(weights[:width]), gradient[:0], d_nodes)
        for direction in range(directions):
            top = _start_of(direction, width)
            multiply(d_result, _transposed(weights[top : top + width]), gradient[:0], d_means)
            senders, receivers = ends[direction], ends[1 - direction]
            _return_messages(senders, receivers, own, joined, d_means, d_nodes, d_own)
        if len(flat(site, DX, len(own))):
            transpose(d_own, values(site, DX, len(own))[2:])
        if len(flat(site, DX2, n)):
            transpose(d_nodes, values(site, DX2, n))

    @staticmethod
    def numpy(
        edges: np.ndarray, nodes: np.ndarray, weight: np.ndarray, bias: np.ndarray
    ) -> np.ndarray:
        joined, ends, own = [nodes], edges[:, :2].T.astype(int), edges[:, 2:]
        for senders, receivers in ends, ends[::-1]:
            sums = np.zeros_like(nodes)
            messages = np.maximum(nodes[senders] + own, 0) if own.size else nodes[senders]
            np.add.at(sums, receivers, messages)
            counts = np.bincount(receivers, minlength=len(nodes))[:, None].astype(nodes.dtype)
            joined += sums / counts.clip(1), np.log1p(counts)
        return np.concatenate(joined, 1) @ weight.T + bias


@array_helper
def _transposed(source: np.ndarray) -> np.ndarray:
    """Return a transposed copy of a matrix."""
    target = room(source.shape[1], len(source))
    transpose(source, target)
    return target


@array_helper
def _edges(site: int) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the edges' nodes as [2, edges], their vectors, and how many directions differ.

    The vectors, which may have no columns, include the padding's edges. The nodes do not.
    """
    edges, count = values(site, X, domain(site, X_DOMAIN)[0]), 0
    while count < edges.shape[1] and edges[0, count] >= 0:
        count += 1
    ends = np.empty((2, count), np.uint64)
    for k in range(count):
        ends[0, k], ends[1, k] = edges[0, k], edges[1, k]
    return ends, _transposed(edges[2:]), 1 if len(edges) == 2 and _is_undirected(ends) else 2


@helper
def _is_undirected(ends: np.ndarray) -> bool:
    """Return whether reversing all the edges gives the same edges, in any order.

    It compares sums of 64-bit hashes, which takes one pass where sorting would take several.
    """
    balance = np.uint64(0)
    for k in range(ends.shape[1]):
        balance += _hash(ends[0, k], ends[1, k]) - _hash(ends[1, k], ends[0, k])
    return bool(balance == 0)


@helper
def _hash(sender: np.uint64, receiver: np.uint64) -> np.uint64:
    """Return a hash of an edge, by the mixing function of SplitMix64."""
    bits = sender << np.uint64(32) | receiver
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> np.uint64(31)


@helper
def _start_of(direction: int, width: int) -> int:
    """Return the column of `joined` at which a direction's mean message begins."""
    return width + direction * (width + 1)


@array_helper
def _history(site: int, n: int, directions: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the arrays that `forward` leaves for `backward`: W^T, and `joined`."""
    kept, width = numbers(site, SCRATCH), len(numbers(site, BIAS))
    weights = matrix(kept, 0, 3 * width + 2, width)
    return weights, matrix(kept, weights.size, n, _start_of(directions, width))


@array_helper
def _weights_of(weights: np.ndarray, direction: int) -> np.ndarray:
    """Return a flat view of the rows of W^T that multiply one direction's mean and count."""
    width = weights.shape[1]
    return vector(weights, _start_of(direction, width) * width, (width + 1) * width)


@array_helper
def _counts(receivers: np.ndarray, n: int) -> np.ndarray:
    """Return how many messages each of `n` nodes receives."""
    counts = np.zeros(n, np.float32)
    for k in range(len(receivers)):
        counts[receivers[k]] += ONE
    return counts


@array_helper
def _average_messages(
    senders: np.ndarray,
    receivers: np.ndarray,
    own: np.ndarray,
    joined: np.ndarray,
    width: int,
    direction: int,
) -> None:
    """Fill one direction's columns of `joined`, which arrive as zeros. `own` has the vectors e."""
    counts, top = _counts(receivers, len(joined)), np.uintp(_start_of(direction, width))
    for k in range(len(senders)):
        sender, receiver, share = senders[k], receivers[k], ONE / counts[receivers[k]]
        if own.size:
            for j in range(np.uintp(width)):
                message = joined[sender, j] + own[k, j]
                joined[receiver, top + j] += share * (ZERO if message < ZERO else message)
        else:
            for j in range(np.uintp(width)):
                joined[receiver, top + j] += share * joined[sender, j]
    for node in range(len(joined)):
        joined[node, top + np.uintp(width)] = np.log(ONE + counts[node])


@array_helper
def _return_messages(
    senders: np.ndarray,
    receivers: np.ndarray,
    own: np.ndarray,
    joined: np.ndarray,
    d_means: np.ndarray,
    d_nodes: np.ndarray,
    d_own: np.ndarray,
) -> None:
    """Add each message's share of its receiver's `d_means` to its sender and to its edge."""
    counts, width = _counts(receivers, len(joined)), d_nodes.shape[1]
    for k in range(len(senders)):
        sender, receiver, share = senders[k], receivers[k], ONE / counts[receivers[k]]
        if own.size:
            for j in range(width):
                is_open = joined[sender, j] + own[k, j] > ZERO
                d_message = d_means[receiver, j] * (share if is_open else ZERO)
                d_nodes[sender, j] += d_message
                d_own[k, j] += d_message
        else:
            for j in range(width):
                d_nodes[sender, j] += share * d_means[receiver, j]
