"""`nn.LSTM` and `nn.GRU`, through time.

A sequence's samples are consecutive rows. The rows at one depth of all sequences step together.
"""

import numpy as np

from ppo_lightning.learning.engines.fused.activations import ONE, tanh
from ppo_lightning.learning.engines.fused.jit import array_helper, helper, kernel
from ppo_lightning.learning.engines.fused.layers.base import (
    IDENTITY,
    Layer,
    Scratch,
    Weight,
)
from ppo_lightning.learning.engines.fused.layers.dense import Dense, dense_backward
from ppo_lightning.learning.engines.fused.pointers import add, clear, copy, matrix, vector
from ppo_lightning.learning.engines.fused.products import multiply, transpose

HALF = np.float32(0.5)


class Recurrence(Layer):
    """As `policy.memory.Recurrent`: the output is the input beside the hidden vector."""

    def __init__(self, entry: Dense, weights: Weight, bias: Weight) -> None:
        self._entry, self._weights, self._bias = entry, weights, bias
        gates, self._size = weights.value.shape
        self.state_size = self._size * (2 if gates == 4 * self._size else 1)
        self._before, self._after, self._kept = Scratch(), Scratch(), Scratch()
        self._d_states, self._d_entered, self._d_recalled = Scratch(), Scratch(), Scratch()

    def start_from(self, states: np.ndarray, opens: np.ndarray | None) -> None:
        """For the next `forward`. Without `opens`, each row is a sequence of its own."""
        self._states = self._before(*states.shape)
        self._states[:] = states
        self._order = rows = np.arange(len(states))
        self._bounds = np.array([0, len(rows)])
        if opens is not None:
            depth = rows - np.maximum.accumulate(rows * opens)
            self._order = np.argsort(depth, kind="stable")
            self._bounds = np.append(0, np.bincount(depth).cumsum())

    def forward(self, x: np.ndarray) -> np.ndarray:
        self._entry.is_first = self.is_first
        self.next_states = after = self._after(*self._states.shape)
        self._gates = self._kept(len(x), 4 * self._size)
        entered, weights, bias = self._entry.forward(x), self._weights.value, self._bias.value
        unroll(entered, weights, bias, self._order, self._bounds, self._states, self._gates, after)
        return np.concatenate([x, after[:, : self._size]], 1)

    def backward(self, dy: np.ndarray) -> np.ndarray:
        size, (weights, d_weights), before = self._size, self._weights, self._states
        d_after = self._d_states(*before.shape)
        d_after[:, :size], d_after[:, size:] = dy[:, -size:], 0
        d_entered = self._d_entered(len(dy), len(weights))
        d_recalled = self._d_recalled(len(dy), len(weights))
        history = self._order, self._bounds, before, self._gates, self.next_states
        unroll_backward(weights, *history, d_after, d_entered, d_recalled)
        hidden, d_bias = np.ascontiguousarray(before[:, :size]), self._bias.gradient
        dense_backward(
            hidden, d_recalled, d_recalled, weights, IDENTITY, d_weights, d_bias, hidden[:0]
        )
        dx = self._entry.backward(d_entered)
        return dx if self.is_first else np.add(dx, dy[:, :-size], out=dx)


@array_helper
def _row(array: np.ndarray, row: int) -> np.ndarray:
    return vector(array, row * array.shape[1], array.shape[1])


@array_helper
def _quarters(gates: np.ndarray, size: int) -> tuple[np.ndarray, ...]:
    """A GRU's sums have only three, and then the last is not to be read."""
    first, second = vector(gates, 0, size), vector(gates, size, size)
    return first, second, vector(gates, 2 * size, size), vector(gates, 3 * size, size)


@helper
def _sigmoid_of_sum(a: np.ndarray, b: np.ndarray, result: np.ndarray) -> None:
    for j in range(len(result)):
        result[j] = HALF + HALF * tanh(HALF * (a[j] + b[j]))


@helper
def lstm_cell(
    entered: np.ndarray, recalled: np.ndarray, before: np.ndarray, gates: np.ndarray, h: np.ndarray
) -> None:
    """c' = f c + i g and h' = o tanh(c'). `gates` keeps i, f, g and o; a state is h, then c."""
    size = len(gates) // 4
    i, f, g, o = _quarters(gates, size)
    _, _, entered_g, entered_o = _quarters(entered, size)
    _, _, recalled_g, recalled_o = _quarters(recalled, size)
    c, next_c = vector(before, size, size), vector(h, size, size)
    _sigmoid_of_sum(entered, recalled, vector(gates, 0, 2 * size))
    _sigmoid_of_sum(entered_o, recalled_o, o)
    for j in range(size):
        g[j] = tanh(entered_g[j] + recalled_g[j])
    for j in range(size):
        next_c[j] = f[j] * c[j] + i[j] * g[j]
    for j in range(size):
        h[j] = o[j] * tanh(next_c[j])


@helper
def lstm_cell_backward(
    before: np.ndarray, gates: np.ndarray, after: np.ndarray, dh: np.ndarray, d_sums: np.ndarray
) -> None:
    """dc' += dh' o (1 - tanh(c')^2), then through each gate. `dh` becomes (0, dc = dc' f)."""
    size = len(gates) // 4
    i, f, g, o = _quarters(gates, size)
    di, df, dg, do = _quarters(d_sums, size)
    c, next_c, dc = vector(before, size, size), vector(after, size, size), vector(dh, size, size)
    for j in range(size):
        squashed, through = tanh(next_c[j]), dh[j] * o[j]
        do[j] = through * squashed * (ONE - o[j])
        dc[j] += through * (ONE - squashed * squashed)
    for j in range(size):
        di[j] = dc[j] * g[j] * i[j] * (ONE - i[j])
        dg[j] = dc[j] * i[j] * (ONE - g[j] * g[j])
    for j in range(size):
        dc[j] *= f[j]
        df[j] = dc[j] * c[j] * (ONE - f[j])
    clear(vector(dh, 0, size))


@helper
def gru_cell(
    entered: np.ndarray, recalled: np.ndarray, before: np.ndarray, gates: np.ndarray, h: np.ndarray
) -> None:
    """h' = (1 - z) n + z h, n = tanh(W x + r m), m = U h. `gates` keeps r, z, n and m."""
    size = len(h)
    r, z, n, m = _quarters(gates, size)
    entered_n = vector(entered, 2 * size, size)
    _sigmoid_of_sum(entered, recalled, vector(gates, 0, 2 * size))
    copy(vector(recalled, 2 * size, size), m)
    for j in range(size):
        n[j] = tanh(entered_n[j] + r[j] * m[j])
    for j in range(size):
        h[j] = n[j] + z[j] * (before[j] - n[j])


@helper
def gru_cell_backward(
    h: np.ndarray, gates: np.ndarray, dh: np.ndarray, d_entered: np.ndarray, d_recalled: np.ndarray
) -> None:
    """dn = dh' (1 - z), dz = dh' (h - n), dm = dn r, dr = dn m. `dh` becomes dh' z."""
    size = len(h)
    r, z, n, m = _quarters(gates, size)
    dr, dz, dn, _ = _quarters(d_entered, size)
    dm = vector(d_recalled, 2 * size, size)
    for j in range(size):
        dn[j] = dh[j] * (ONE - z[j]) * (ONE - n[j] * n[j])
    for j in range(size):
        dh[j] *= z[j]
        dz[j] = dh[j] * (h[j] - n[j]) * (ONE - z[j])
    for j in range(size):
        dm[j] = dn[j] * r[j]
        dr[j] = dm[j] * m[j] * (ONE - r[j])
    copy(d_entered, vector(d_recalled, 0, 2 * size))


@kernel
def unroll(
    entered: np.ndarray,
    weights: np.ndarray,
    bias: np.ndarray,
    order: np.ndarray,
    bounds: np.ndarray,
    before: np.ndarray,
    gates: np.ndarray,
    after: np.ndarray,
) -> None:
    """`entered` is W x + b. `before` holds the sequences' first states, and gets the others."""
    width, size = weights.shape
    hidden = np.empty(bounds[1] * size, np.float32)
    products = np.empty(bounds[1] * width, np.float32)
    transposed = np.empty((size, width), np.float32)
    transpose(weights, transposed)
    for depth in range(len(bounds) - 1):
        rows = order[bounds[depth] : bounds[depth + 1]]
        for k, row in enumerate(rows):
            if depth:
                copy(_row(after, row - 1), _row(before, row))
            copy(_row(before, row), vector(hidden, k * size, size))
        recalled = matrix(products, 0, len(rows), width)
        multiply(matrix(hidden, 0, len(rows), size), transposed, bias[:0], recalled)
        for k, row in enumerate(rows):
            add(bias, _row(recalled, k))
            sums = _row(entered, row), _row(recalled, k)
            if width == 4 * size:
                lstm_cell(*sums, _row(before, row), _row(gates, row), _row(after, row))
            else:
                gru_cell(*sums, _row(before, row), _row(gates, row), _row(after, row))


@kernel
def unroll_backward(
    weights: np.ndarray,
    order: np.ndarray,
    bounds: np.ndarray,
    before: np.ndarray,
    gates: np.ndarray,
    after: np.ndarray,
    d_after: np.ndarray,
    d_entered: np.ndarray,
    d_recalled: np.ndarray,
) -> None:
    """From the deepest rows back, each adds its cell's dh and d(U h) U to the row before it."""
    width, size = weights.shape
    d_hidden = np.empty(bounds[1] * size, np.float32)
    gathered = np.empty(bounds[1] * width, np.float32)
    for depth in range(len(bounds) - 2, -1, -1):
        rows = order[bounds[depth] : bounds[depth + 1]]
        for k, row in enumerate(rows):
            state, kept, d_state = _row(before, row), _row(gates, row), _row(d_after, row)
            if width == 4 * size:
                lstm_cell_backward(state, kept, _row(after, row), d_state, _row(d_entered, row))
                copy(_row(d_entered, row), _row(d_recalled, row))
            else:
                gru_cell_backward(state, kept, d_state, _row(d_entered, row), _row(d_recalled, row))
            copy(_row(d_recalled, row), vector(gathered, k * width, width))
        if not depth:
            break
        d_sums = matrix(gathered, 0, len(rows), width)
        multiply(d_sums, weights, d_hidden[:0], matrix(d_hidden, 0, len(rows), size))
        for k, row in enumerate(rows):
            add(_row(d_after, row), _row(d_after, row - 1))
            add(vector(d_hidden, k * size, size), vector(d_after, (row - 1) * after.shape[1], size))
