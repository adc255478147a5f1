"""y[k] = x[index[k]]: each element gets its owner's numbers, or each edge one of its nodes'."""

import numpy as np

from ppo_lightning.fused.graph.operation import GraphValue, Operation
from ppo_lightning.fused.kernels.jit import AddressedKernel
from ppo_lightning.fused.kernels.pointers import clear
from ppo_lightning.fused.kernels.program import DX, DY, X2, X_DOMAIN, X, Y, domain, flat, values
from ppo_lightning.fused.kernels.runs import add_runs, runs_in, spread_runs


class Take(Operation):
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
        """dx[i] = the sum of dy[k] over the k whose index is i."""
        count = domain(site, X_DOMAIN)[0]
        clear(flat(site, DX, count))
        add_runs(values(site, DY, n), runs_in(flat(site, X2, n)), values(site, DX, count))

    @staticmethod
    def numpy(x: np.ndarray, index: np.ndarray) -> np.ndarray:
        return x[index[:, 0].astype(int)]
