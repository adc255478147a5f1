"""The operation for `policy.sets.AttendWithinSets`: scaled dot-product attention.

The kernels take one head of one set at a time, and its queries in tiles of `RUN` columns. The
backward pass computes a tile's attention weights again, so memory grows only with the set's size
and not with its square.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from ppo_lightning.fused.graph.operation import GraphValue, Operation
from ppo_lightning.fused.kernels.jit import AddressedKernel, array_helper, helper
from ppo_lightning.fused.kernels.pointers import clear, matrix, room, vector
from ppo_lightning.fused.kernels.products import RUN, add_product, transpose
from ppo_lightning.fused.kernels.program import DX, DY, X2, X, Y, flat, table, values
from ppo_lightning.fused.kernels.runs import runs_in
from ppo_lightning.fused.kernels.scalars import ONE, ZERO, decay


class SetAttention(Operation):
    """Computes softmax(q k^T / sqrt(size)) v for each head, among the elements of each set.

    An element of `x` holds its queries, its keys and its values, each of `heads` equal parts.
    `owners` has each element's sample, and a sample's elements are consecutive.
    """

    def __init__(self, x: GraphValue, owners: GraphValue, heads: int) -> None:
        super().__init__((x, owners), (x.size // 3,))
        self._heads = heads

    def table(self) -> Iterable[int]:
        """Return the size of one head."""
        return [self.size // self._heads]

    def arguments(self) -> dict[str, Any]:
        return {"heads": self._heads}

    @AddressedKernel
    @staticmethod
    def forward(site: int, n: int) -> None:
        x, y, size = values(site, X, n), values(site, Y, n), table(site)[0]
        sets, scale = runs_in(flat(site, X2, n)), np.float32(1 / math.sqrt(size))
        tile, all_weights, spare = room(size, RUN), room(n, RUN), room(2, RUN)
        clear(flat(site, Y, n))
        for top in range(0, len(y), size):
            for number in range(len(sets)):
                start, stop = np.intp(sets[number, 1]), np.intp(sets[number, 2])
                q, k, v = _head(x, top, size, start, stop)
                weights, result = all_weights[: stop - start], y[top : top + size, start:stop]
                for first in range(0, stop - start, RUN):
                    _read_tile(q, first, scale, tile)
                    _attention_weights(k, tile, weights, spare)
                    _multiply(v, weights, tile)
                    _write_tile(tile, ONE, result, first)

    @AddressedKernel
    @staticmethod
    def backward(site: int, n: int) -> None:
        """With the weights p = softmax(s), compute dv = p^T dy and ds = p (dp - sum(p dp)).

        There dp = dy v^T. Then dq = ds k and dk = ds^T q, both divided by sqrt(size).
        """
        x, dx, dy = values(site, X, n), values(site, DX, n), values(site, DY, n)
        size, sets = table(site)[0], runs_in(flat(site, X2, n))
        scale, padded = np.float32(1 / math.sqrt(size)), -(-size // RUN) * RUN
        queries, d_tile, turned = room(padded, RUN), room(padded, RUN), room(RUN, padded)
        all_weights, all_d_scores, spare = room(n, RUN), room(n, RUN), room(2, RUN)
        all_sums = room(2 * n, padded)
        clear(flat(site, DX, n))
        clear(vector(queries, 0, queries.size))
        clear(vector(d_tile, 0, d_tile.size))
        for top in range(0, len(dy), size):
            for number in range(len(sets)):
                start, stop = np.intp(sets[number, 1]), np.intp(sets[number, 2])
                q, k, v = _head(x, top, size, start, stop)
                dq, dk, dv = _head(dx, top, size, start, stop)
                count = stop - start
                weights, d_scores = all_weights[:count], all_d_scores[:count]
                # The derivatives for the keys and the values, with a row for each element.
                d_keys, d_values = all_sums[:count], all_sums[count : 2 * count]
                clear(vector(all_sums, 0, 2 * count * padded))
                for first in range(0, count, RUN):
                    _read_tile(q, first, scale, queries)
                    _read_tile(dy[top : top + size, start:stop], first, ONE, d_tile)
                    _attention_weights(k, queries[:size], weights, spare)
                    _multiply(v.T, d_tile[:size], d_scores)
                    _softmax_backward(weights, d_scores, spare[0])
                    transpose(d_tile, turned)
                    add_product(weights, turned, d_values)
                    transpose(queries, turned)
                    add_product(d_scores, turned, d_keys)
                    _multiply(k, d_scores, d_tile[:size])
                    _write_tile(d_tile, scale, dq, first)
                for j in range(size):
                    for i in range(count):
                        dk[j, i], dv[j, i] = d_keys[i, j], d_values[i, j]

    @staticmethod
    def numpy(x: np.ndarray, owners: np.ndarray, heads: int) -> np.ndarray:
        results, width = [], x.shape[1] // 3
        for rows in np.split(x, np.flatnonzero(np.diff(owners[:, 0])) + 1):
            q, k, v = rows.reshape(len(rows), 3, heads, width // heads).transpose(1, 2, 0, 3)
            scores = q @ k.swapaxes(1, 2) / (width // heads) ** 0.5
            weights = np.exp(scores - scores.max(2, keepdims=True, initial=-np.inf))
            attended = weights @ v / weights.sum(2, keepdims=True)
            results.append(attended.swapaxes(0, 1).reshape(len(rows), width))
        return np.concatenate(results)


@array_helper
def _head(x: np.ndarray, top: int, size: int, start: int, stop: int) -> tuple[np.ndarray, ...]:
    """Return views of the queries, keys and values of the head whose queries begin in row `top`.

    Each is [size, elements], for the elements from `start` to `stop`.
    """
    keys, others = top + len(x) // 3, top + 2 * len(x) // 3
    own = x[:, start:stop]
    return own[top : top + size], own[keys : keys + size], own[others : others + size]


@helper
def _read_tile(source: np.ndarray, first: int, scale: np.float32, tile: np.ndarray) -> None:
    """Fill `tile` with `scale` times the columns of `source` from `first` on, and then zeros."""
    clear(vector(tile, 0, tile.size))
    for i in range(min(RUN, source.shape[1] - first)):
        column = source[:, first + i]
        for j in range(len(source)):
            tile[j, i] = scale * column[j]


@helper
def _write_tile(tile: np.ndarray, scale: np.float32, target: np.ndarray, first: int) -> None:
    """Write `scale` times `tile` into the columns of `target` from `first` on, up to its last."""
    for i in range(min(RUN, target.shape[1] - first)):
        column = target[:, first + i]
        for j in range(len(target)):
            column[j] = scale * tile[j, i]


@helper
def _multiply(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> None:
    """Compute c = a b, where b and c are tiles and `a` may be any view."""
    clear(vector(c, 0, c.size))
    add_product(a, b, c)


@helper
def _attention_weights(
    keys: np.ndarray, queries: np.ndarray, weights: np.ndarray, spare: np.ndarray
) -> None:
    """Fill each column of `weights`, which has a row for each key, with softmax(k^T q)."""
    _multiply(keys.T, queries, weights)
    p, tops, sums = matrix(weights[0], 0, len(weights), RUN), spare[0], spare[1]
    for i in range(RUN):
        tops[i], sums[i] = p[0, i], ZERO
    for key in range(len(p)):
        for i in range(RUN):
            tops[i] = p[key, i] if p[key, i] > tops[i] else tops[i]
    for key in range(len(p)):
        for i in range(RUN):
            p[key, i] = decay(tops[i] - p[key, i])
            sums[i] += p[key, i]
    for key in range(len(p)):
        for i in range(RUN):
            p[key, i] /= sums[i]


@helper
def _softmax_backward(p: np.ndarray, d: np.ndarray, sums: np.ndarray) -> None:
    """Turn `d` from the derivative for a tile's weights `p` into that for their scores."""
    clear(sums)
    for key in range(len(p)):
        for i in range(RUN):
            sums[i] += p[key, i] * d[key, i]
    for key in range(len(p)):
        for i in range(RUN):
            d[key, i] = p[key, i] * (d[key, i] - sums[i])
