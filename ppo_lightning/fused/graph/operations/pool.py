"""The operations for `policy.sets.PoolElements`, which reduce a set's elements to one vector."""

import numpy as np

from ppo_lightning.fused.graph.operation import GraphValue, Operation
from ppo_lightning.fused.kernels.jit import AddressedKernel, array_helper
from ppo_lightning.fused.kernels.pointers import clear
from ppo_lightning.fused.kernels.program import DX, DY, X2, X_DOMAIN, X, Y, domain, flat, values
from ppo_lightning.fused.kernels.runs import add_runs, runs_in, spread_runs
from ppo_lightning.fused.kernels.scalars import ONE, ZERO


@array_helper
def _counts(runs: np.ndarray, n: int) -> np.ndarray:
    """Return the size of each of `n` groups to pool, given rows (group, start, stop) in `runs`."""
    counts = np.zeros(n, np.float32)
    for run in range(len(runs)):
        counts[runs[run, 0]] += np.float32(runs[run, 2] - runs[run, 1])
    return counts


class MeanPool(Operation):
    """Averages the elements of `x` that have the same `index`, such as those of one sample's set.

    The result has an entry for each sample or element of `like`, which is 0 if no element has that
    index.
    """

    def __init__(self, x: GraphValue, index: GraphValue, like: GraphValue) -> None:
        super().__init__((x, index, like), x.shape)
        self.domain = like.source.domain

    def kernel_inputs(self) -> tuple[GraphValue | None, ...]:
        return self.inputs[:2]

    @AddressedKernel
    @staticmethod
    def forward(site: int, n: int) -> None:
        count, y = domain(site, X_DOMAIN)[0], values(site, Y, n)
        runs = runs_in(flat(site, X2, count))
        clear(flat(site, Y, n))
        add_runs(values(site, X, count), runs, y)
        counts = _counts(runs, n)
        for j in range(len(y)):
            for i in range(n):
                y[j, i] /= max(counts[i], ONE)

    @AddressedKernel
    @staticmethod
    def backward(site: int, n: int) -> None:
        """Give each element its group's dy, divided by the size of the group."""
        count, dy = domain(site, X_DOMAIN)[0], values(site, DY, n)
        runs = runs_in(flat(site, X2, count))
        counts = _counts(runs, n)
        for j in range(len(dy)):
            for i in range(n):
                dy[j, i] /= max(counts[i], ONE)
        spread_runs(dy, runs, values(site, DX, count))

    @staticmethod
    def numpy(x: np.ndarray, index: np.ndarray, like: np.ndarray) -> np.ndarray:
        y, owners = np.zeros((len(like), x.shape[1]), x.dtype), index[:, 0].astype(int)
        np.add.at(y, owners, x)
        return y / np.bincount(owners, minlength=len(y)).clip(1)[:, None].astype(x.dtype)


class MaxPool(MeanPool):
    """Takes the maximum over the elements of `x` that have the same `index`.

    No number may be below 0, and the elements with the same index must be consecutive.
    """

    @AddressedKernel
    @staticmethod
    def forward(site: int, n: int) -> None:
        count, y = domain(site, X_DOMAIN)[0], values(site, Y, n)
        # Non-negative floats sort as their bits do, and a maximum of integers is vectorised.
        runs, bits = runs_in(flat(site, X2, count)), values(site, X, count).view(np.int32)
        clear(flat(site, Y, n))
        tops = y.view(np.int32)
        for j in range(len(y)):
            for run in range(len(runs)):
                top = np.int32(0)
                for k in range(runs[run, 1], runs[run, 2]):
                    top = max(top, bits[j, k])
                tops[j, runs[run, 0]] = top

    @AddressedKernel
    @staticmethod
    def backward(site: int, n: int) -> None:
        """Share dy equally among the elements that tie for the maximum.

        A maximum of 0 gets none, because the ReLU before it would pass nothing on.
        """
        count, y, dy = domain(site, X_DOMAIN)[0], values(site, Y, n), values(site, DY, n)
        runs, x, dx = (
            runs_in(flat(site, X2, count)),
            values(site, X, count),
            values(site, DX, count),
        )
        clear(flat(site, DX, count))
        for j in range(len(dx)):
            for run in range(len(runs)):
                top, ties = y[j, runs[run, 0]], ZERO
                if top <= ZERO:
                    continue
                for k in range(runs[run, 1], runs[run, 2]):
                    ties += ONE if x[j, k] == top else ZERO
                share = dy[j, runs[run, 0]] / ties
                for k in range(runs[run, 1], runs[run, 2]):
                    dx[j, k] = share if x[j, k] == top else ZERO

    @staticmethod
    def numpy(x: np.ndarray, index: np.ndarray, like: np.ndarray) -> np.ndarray:
        y = np.zeros((len(like), x.shape[1]), x.dtype)
        np.maximum.at(y, index[:, 0].astype(int), x)
        return y


class LogCountPool(MeanPool):
    """Computes log(1 + count), where count is the number of elements that have each `index`."""

    def __init__(self, x: GraphValue, index: GraphValue, like: GraphValue) -> None:
        super().__init__(index, index, like)

    @AddressedKernel
    @staticmethod
    def forward(site: int, n: int) -> None:
        counts = _counts(runs_in(flat(site, X2, domain(site, X_DOMAIN)[0])), n)
        y = flat(site, Y, n)
        for i in range(n):
            y[i] = np.log1p(counts[i])

    @staticmethod
    def numpy(x: np.ndarray, index: np.ndarray, like: np.ndarray) -> np.ndarray:
        counts = np.bincount(index[:, 0].astype(int), minlength=len(like))
        return np.log1p(counts)[:, None].astype(x.dtype)
