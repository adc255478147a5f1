"""The operation for `nn.LSTM` and `nn.GRU`, with backpropagation through time.

A sequence's samples are consecutive. Within this file a sample is a row, and its depth is its time
step within its sequence. The rows at one depth of all sequences step together.

`entered` is the input's term in the gates, W x + b. `recalled` is the hidden vector's, U h + b.
"""

from typing import Any

import numpy as np
from torch import Tensor

from ppo_lightning.fused.graph.operation import GraphValue, Operation, as_array, require
from ppo_lightning.fused.kernels.jit import AddressedKernel, array_helper, helper
from ppo_lightning.fused.kernels.pointers import add, clear, copy, matrix, room, vector
from ppo_lightning.fused.kernels.products import multiply, transpose
from ppo_lightning.fused.kernels.program import (
    BIAS,
    D_BIAS,
    D_WEIGHT,
    DX,
    DY,
    SCRATCH,
    WEIGHT,
    X2,
    X,
    Y,
    flat,
    numbers,
    values,
)
from ppo_lightning.fused.kernels.scalars import ONE, sigmoid, tanh


class Recurrence(Operation):
    """Runs an LSTM or a GRU along sequences of samples, and outputs the state after each sample.

    Its inputs are `entered`, which is W x + b, and `start`, which is a stored state followed by a
    flag. Where the flag is 1, a sequence starts from the stored state. Elsewhere the state is the
    one that the previous sample left. A state is the hidden vector, followed for an LSTM by the
    cell.
    """

    c = """
{
    float r[$n], *e = $x, *h = $x2;
    for (int j = 0; j < $n; j++) {
        r[j] = $bias[j];
        for (int i = 0; i < $size; i++) r[j] += $weight[(long)j * $size + i] * h[i];
    }
    for (int i = 0; i < $size; i++) {
        int j = i + $size, k = j + $size, last = i + $n - $size, cell = i + $m - $size;
        float a = 0.5f + 0.5f * tanhf(0.5f * (e[i] + r[i]));
        float b = 0.5f + 0.5f * tanhf(0.5f * (e[j] + r[j]));
        if ($m == $size) $y[i] = (1 - b) * tanhf(e[k] + a * r[k]) + b * h[i];
        else {
            $y[cell] = b * h[cell] + a * tanhf(e[k] + r[k]);
            $y[i] = (0.5f + 0.5f * tanhf(0.5f * (e[last] + r[last]))) * tanhf($y[cell]);
        }
    }
}"""

    def __init__(
        self, entered: GraphValue, start: GraphValue, weight: Tensor, bias: Tensor
    ) -> None:
        gates, self._hidden = weight.shape
        size = self._hidden * (2 if gates == 4 * self._hidden else 1)
        require(entered.shape == bias.shape == (gates,) and start.shape == (size + 1,))
        require(weight.is_contiguous())
        super().__init__((entered, start), (size,), weight, bias)

    def scratch(self, capacity: int) -> int:
        return (4 * self._hidden + 2 * self.size) * capacity

    def arguments(self) -> dict[str, Any]:
        return {"weight": as_array(self.weight), "bias": as_array(self.bias), "size": self._hidden}

    @AddressedKernel
    @staticmethod
    def forward(site: int, n: int) -> None:
        """Run the LSTM or GRU along the sequences, and keep the states and gates for `backward`."""
        x, weights, (before, gates, after) = values(site, X, n), _weights(site), _history(site, n)
        entered = room(n, len(x))
        transpose(x, entered)
        transpose(matrix(flat(site, X2, n), 0, before.shape[1], n), before)
        order, bounds = _by_depth(site, n)
        unroll(entered, weights, numbers(site, BIAS), order, bounds, before, gates, after)
        transpose(after, values(site, Y, n))

    @AddressedKernel
    @staticmethod
    def backward(site: int, n: int) -> None:
        """Backpropagate through time. With m = U h + b, add dm h^T to dU, and dm to db.

        A stored state has no derivative.
        """
        weights, (before, gates, after) = _weights(site), _history(site, n)
        d_after, (width, size) = room(n, after.shape[1]), weights.shape
        d_entered, d_recalled = room(n, width), room(n, width)
        transpose(values(site, DY, n), d_after)
        order, bounds = _by_depth(site, n)
        unroll_backward(
            weights, order, bounds, before, gates, after, d_after, d_entered, d_recalled
        )
        if len(flat(site, DX, n)):
            transpose(d_entered, values(site, DX, n))
        hidden, product = room(n, size), room(1, width * size)[0]
        for row in range(n):
            add(_row(d_recalled, row), numbers(site, D_BIAS))
            copy(_row(before, row), _row(hidden, row))
        multiply(d_recalled.T, hidden, product[:0], matrix(product, 0, width, size))
        add(product, numbers(site, D_WEIGHT))

    @staticmethod
    def numpy(
        entered: np.ndarray, start: np.ndarray, weight: np.ndarray, bias: np.ndarray, size: int
    ) -> np.ndarray:
        hidden, cell = start[:, :size], start[:, size:-1]
        recalled = hidden @ weight.T + bias
        a, b, *others = np.hsplit(
            0.5 + 0.5 * np.tanh(0.5 * (entered + recalled)), len(bias) // size
        )
        third = slice(2 * size, 3 * size)
        if not cell.size:
            return (1 - b) * np.tanh(entered[:, third] + a * recalled[:, third]) + b * hidden
        cell = b * cell + a * np.tanh(entered[:, third] + recalled[:, third])
        return np.concatenate([others[1] * np.tanh(cell), cell], 1)


@array_helper
def _weights(site: int) -> np.ndarray:
    """Return the hidden-to-hidden weights U as a [gates, hidden size] matrix."""
    weights, width = numbers(site, WEIGHT), len(numbers(site, BIAS))
    return matrix(weights, 0, width, len(weights) // width)


@array_helper
def _history(site: int, n: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the arrays in which an LSTM or a GRU keeps its forward pass for backpropagation.

    They hold each sample's previous state, its gates and its next state.
    """
    kept, state, gates = numbers(site, SCRATCH), len(numbers(site, Y)), 4 * _weights(site).shape[1]
    before, after = matrix(kept, 0, n, state), matrix(kept, n * state, n, state)
    return before, matrix(kept, 2 * n * state, n, gates), after


@array_helper
def _by_depth(site: int, n: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the samples sorted by time step within their sequences, and each step's bounds."""
    opens, order, bounds = values(site, X2, n)[-1], np.empty(n, np.int64), np.zeros(n + 2, np.int64)
    count = depth = 0
    for sample in range(n):
        if opens[sample]:
            order[count], count = sample, count + 1
    while bounds[depth] < count:
        bounds[depth + 1] = count
        for k in range(bounds[depth], bounds[depth + 1]):
            if order[k] + 1 < n and not opens[order[k] + 1]:
                order[count], count = order[k] + 1, count + 1
        depth += 1
    return order, bounds[: depth + 1]


@array_helper
def _row(array: np.ndarray, row: int) -> np.ndarray:
    """Return a view of one row of a contiguous matrix."""
    return vector(array, row * array.shape[1], array.shape[1])


@array_helper
def _quarters(gates: np.ndarray, size: int) -> tuple[np.ndarray, ...]:
    """Split an LSTM's or a GRU's gate vector into four views, of `size` numbers each.

    A GRU's sums have only three gates, and then the last view must not be read.
    """
    first, second = vector(gates, 0, size), vector(gates, size, size)
    return first, second, vector(gates, 2 * size, size), vector(gates, 3 * size, size)


@helper
def _sigmoid_of_sum(a: np.ndarray, b: np.ndarray, result: np.ndarray) -> None:
    """Write sigmoid(a + b) into `result`."""
    for j in range(len(result)):
        result[j] = sigmoid(a[j] + b[j])


@helper
def lstm_cell(
    entered: np.ndarray, recalled: np.ndarray, before: np.ndarray, gates: np.ndarray, h: np.ndarray
) -> None:
    """Take one LSTM step for one sample: c' = f c + i g, and h' = o tanh(c').

    `gates` receives i, f, g and o, and `h` receives the next state. A state is h, followed by c.
    """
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
    """Backpropagate through one LSTM step, and write the gates' derivatives into `d_sums`.

    It adds dh' o (1 - tanh(c')^2) to dc', and then goes back through each gate. `dh` arrives as
    (dh', dc') and becomes (0, dc), where dc = dc' f.
    """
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
    """Take one GRU step for one sample: h' = (1 - z) n + z h, where n = tanh(W x + r m), m = U h.

    `gates` receives r, z, n and m, and `h` receives the next state.
    """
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
    """Backpropagate through one GRU step, to the gates' input terms and hidden-state terms.

    `d_entered` receives the derivative for W x + b, and `d_recalled` that for U h + b. With reset
    gate r, update gate z, candidate n and its hidden-state term m, the derivatives are dn = dh' (1
    - z), dz = dh' (h - n), dm = dn r and dr = dn m. `dh` arrives as dh' and becomes dh' z.
    """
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


@array_helper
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
    """Run an LSTM or a GRU along all sequences, one time step at a time, into `gates` and `after`.

    `entered` is W x + b. `before` and `after` hold the state before and after each sample, and
    `before` arrives with only each sequence's first. `order` has the samples sorted by time step,
    and `bounds` has where each step starts in it.
    """
    width, size = weights.shape
    hidden = room(1, bounds[1] * size)[0]
    products = room(1, bounds[1] * width)[0]
    transposed = room(size, width)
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


@array_helper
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
    """Backpropagate an LSTM or a GRU through time, along all sequences from their last steps.

    `d_entered` receives the derivative for W x + b, and `d_recalled` that for U h + b. Each sample
    adds its cell's dh, and d(U h) U, to `d_after`, the state's derivative, of the sample before it.
    """
    width, size = weights.shape
    d_hidden = room(1, bounds[1] * size)[0]
    gathered = room(1, bounds[1] * width)[0]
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
