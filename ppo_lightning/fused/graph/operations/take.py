"""The operation for `policy.sets.TakeElements`."""

import numpy as np

from ppo_lightning.fused.graph.operation import GraphValue, Operation
from ppo_lightning.fused.kernels.jit import AddressedKernel
from ppo_lightning.fused.kernels.pointers import clear
from ppo_lightning.fused.kernels.program import DX, DY, X2, X_DOMAIN, X, Y, domain, flat, values
from ppo_lightning.fused.kernels.runs import add_runs, runs_in, spread_runs


class Take(Operation):
    """Looks values up by index: y[k] = x[index[k]].

    It gives each set element the features of its sample.
    """

    def __init__(self, x: GraphValue, index: GraphValue) -> None:
        super().__init__((x, index), x.shape)
        self.domain = index.source.domain

    @AddressedKernel
    @staticmethod
    def forward(site: int, n: int) -> None:
        x = values(site, X, domain(site, X_DOMAIN)[0])
        spread_runs(x, runs_in(flat(site, X2, n)), values(site, Y, n))

    @AddressedKernel
    @staticmethod
    def backward(site: int, n: int) -> None:
        """Set dx[i] to the sum of dy[k] over all k whose index is i."""
        count = domain(site, X_DOMAIN)[0]
        clear(flat(site, DX, count))
        add_runs(values(site, DY, n), runs_in(flat(site, X2, n)), values(site, DX, count))

    @staticmethod
    def numpy(x: np.ndarray, index: np.ndarray) -> np.ndarray:
        return x[index[:, 0].astype(int)]
