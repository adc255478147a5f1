"""The operations for `nn.LayerNorm`, and for `nn.GroupNorm` with one group."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import numpy as np
from torch import Tensor
from torch.nn import functional

from ppo_lightning.fused.graph.operation import GraphValue, Operation, as_array, require
from ppo_lightning.fused.kernels.jit import AddressedKernel, helper
from ppo_lightning.fused.kernels.pointers import add, clear, matrix
from ppo_lightning.fused.kernels.program import (
    BIAS,
    CONSTANTS,
    D_BIAS,
    D_WEIGHT,
    DX,
    DY,
    SCRATCH,
    WEIGHT,
    X,
    Y,
    numbers,
    table,
    values,
)
from ppo_lightning.fused.kernels.scalars import ONE, ZERO


class LayerNorm(Operation):
    """Computes y = z gain + bias, where z = (x - mean) / std over all the numbers of a sample.

    One gain and one bias may serve a run of consecutive numbers, such as a whole channel.
    """

    calls: ClassVar[tuple[Any, ...]] = (functional.layer_norm,)
    c = """
{
    float mean = 0, variance = 0;
    for (int i = 0; i < $m; i++) mean += $x[i] / $m;
    for (int i = 0; i < $m; i++) variance += ($x[i] - mean) * ($x[i] - mean) / $m;
    for (int i = 0; i < $m; i++)
        $y[i] = ($x[i] - mean) / sqrtf(variance + $epsilon) * $gain[i / $run] + $bias[i / $run];
}"""

    def __init__(
        self,
        input: GraphValue,
        normalized_shape: Sequence[int],
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
    ) -> None:
        require(tuple(normalized_shape) == input.shape)
        super().__init__((input,), input.shape, weight, bias, epsilon=float(eps))
        self._count = self.parameters[0].numel() if self.parameters else 1
        require(all(one.numel() == self._count and one.is_contiguous() for one in self.parameters))
        require(self.size % self._count == 0)

    def table(self) -> Iterable[int]:
        """Return how many consecutive numbers share each gain and bias."""
        return (self.size // self._count,)

    def scratch(self, capacity: int) -> int:
        return 4 * capacity

    def arguments(self) -> dict[str, Any]:
        gain, bias = as_array(self.weight, 1, self._count), as_array(self.bias, 0, self._count)
        return {
            "gain": gain.ravel(),
            "bias": bias.ravel(),
            "run": self.size // self._count,
            **self.constants,
        }

    @AddressedKernel
    @staticmethod
    def forward(site: int, n: int) -> None:
        """Normalise each sample, and keep its mean and 1 / std in `SCRATCH` for `backward`."""
        x, y, kept = values(site, X, n), values(site, Y, n), matrix(numbers(site, SCRATCH), 0, 4, n)
        mean, precision, share = kept[0], kept[1], ONE / np.float32(len(x))
        clear(numbers(site, SCRATCH)[: 2 * n])
        for row in range(len(x)):
            add(x[row], mean)
        for i in range(n):
            mean[i] *= share
        for row in range(len(x)):
            for i in range(n):
                precision[i] += (x[row, i] - mean[i]) * (x[row, i] - mean[i])
        for i in range(n):
            precision[i] = ONE / np.sqrt(precision[i] * share + numbers(site, CONSTANTS)[0])
        for row in range(len(x)):
            gain, bias = _of_row(site, WEIGHT, row, ONE), _of_row(site, BIAS, row, ZERO)
            for i in range(n):
                y[row, i] = (x[row, i] - mean[i]) * precision[i] * gain + bias

    @AddressedKernel
    @staticmethod
    def backward(site: int, n: int) -> None:
        """Compute dx = (dz - mean(dz) - z mean(dz z)) / std, where dz = dy gain.

        It also adds to the gradients of the gain and the bias.
        """
        x, dy, dx = values(site, X, n), values(site, DY, n), values(site, DX, n)
        kept, share = matrix(numbers(site, SCRATCH), 0, 4, n), ONE / np.float32(len(x))
        mean, precision, offset, slope = kept[0], kept[1], kept[2], kept[3]
        d_gains, d_biases, run = numbers(site, D_WEIGHT), numbers(site, D_BIAS), table(site)[0]
        clear(numbers(site, SCRATCH)[2 * n : 4 * n])
        for row in range(len(x)):
            gain, d_gain, d_bias = _of_row(site, WEIGHT, row, ONE) * share, ZERO, ZERO
            for i in range(n):
                along = dy[row, i] * (x[row, i] - mean[i]) * precision[i]
                d_gain, d_bias = d_gain + along, d_bias + dy[row, i]
                offset[i] += dy[row, i] * gain
                slope[i] += along * gain
            if len(d_gains):
                d_gains[row // run] += d_gain
            if len(d_biases):
                d_biases[row // run] += d_bias
        for row in range(len(dx)):
            gain = _of_row(site, WEIGHT, row, ONE)
            for i in range(n):
                z = (x[row, i] - mean[i]) * precision[i]
                dx[row, i] = (dy[row, i] * gain - offset[i] - z * slope[i]) * precision[i]

    @staticmethod
    def numpy(
        x: np.ndarray, gain: np.ndarray, bias: np.ndarray, run: int, epsilon: float
    ) -> np.ndarray:
        # `mean` and `var` would take several times as long.
        z = x - np.add.reduce(x, 1, keepdims=True) / x.shape[1]
        z *= (np.add.reduce(z * z, 1, keepdims=True) / x.shape[1] + epsilon) ** -0.5
        z *= (gain if run == 1 else gain.repeat(run))[None]
        z += (bias if run == 1 else bias.repeat(run))[None]
        return z


class GroupNorm(LayerNorm):
    """Applies `nn.GroupNorm` with one group: a layer norm with a gain and a bias per channel."""

    calls = (functional.group_norm,)

    def __init__(
        self,
        input: GraphValue,
        num_groups: int,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
    ) -> None:
        super().__init__(input, input.shape, weight, bias, eps)
        require(num_groups == 1 and all(one.shape == input.shape[:1] for one in self.parameters))


@helper
def _of_row(site: int, slot: int, row: int, default: np.float32) -> np.float32:
    """Return the gain or the bias for one row of the input, or `default` if the layer has none."""
    parameter = numbers(site, slot)
    return parameter[row // table(site)[0]] if len(parameter) else default
