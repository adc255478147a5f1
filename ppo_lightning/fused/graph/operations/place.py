"""The operation for `policy.sets.ScatterScores`, for actions that pick an element of a set."""

from typing import Any

import numpy as np

from ppo_lightning.fused.graph.operation import GraphValue, Operation
from ppo_lightning.fused.kernels.jit import AddressedKernel
from ppo_lightning.fused.kernels.pointers import clear
from ppo_lightning.fused.kernels.program import DX, DY, X2, X_DOMAIN, X, Y, domain, flat, values
from ppo_lightning.fused.kernels.scalars import ZERO


class Place(Operation):
    """Turns the scores of a set observation's elements into logits, for an action that picks one.

    `where` has each element's sample and its position in that sample's set. The result has `size`
    logits for each sample of `like`, which are 0 where there is no element.
    """

    def __init__(self, scores: GraphValue, where: GraphValue, like: GraphValue, size: int) -> None:
        super().__init__((scores, where, like), (size,))
        self.domain = like.source.domain

    def kernel_inputs(self) -> tuple[GraphValue | None, ...]:
        return self.inputs[:2]

    def arguments(self) -> dict[str, Any]:
        return {"size": self.size}

    @AddressedKernel
    @staticmethod
    def forward(site: int, n: int) -> None:
        count, y = domain(site, X_DOMAIN)[0], values(site, Y, n)
        scores, where = flat(site, X, count), values(site, X2, count)
        clear(flat(site, Y, n))
        for k in range(count):
            # A set from which no action will be chosen may have more elements than logits.
            if 0 <= where[1, k] < len(y):
                y[int(where[1, k]), int(where[0, k])] = scores[k]

    @AddressedKernel
    @staticmethod
    def backward(site: int, n: int) -> None:
        """Give each set element's score the derivative of the logit that it was written to."""
        count, dy = domain(site, X_DOMAIN)[0], values(site, DY, n)
        dx, where = flat(site, DX, count), values(site, X2, count)
        for k in range(len(dx)):
            is_placed = 0 <= where[1, k] < len(dy)
            dx[k] = dy[int(where[1, k]), int(where[0, k])] if is_placed else ZERO

    @staticmethod
    def numpy(scores: np.ndarray, where: np.ndarray, like: np.ndarray, size: int) -> np.ndarray:
        owners, places = where.T.astype(int)
        y = np.zeros((len(like), max(size, places.max(initial=0) + 1)), scores.dtype)
        y[owners, places] = scores[:, 0]
        return y
