"""The operation for `nn.Conv2d`, on samples of shape [channels, height, width].

Each position of the output is one matrix product, of the weights and of the input's rows that its
patch covers. A table lists those rows, so that no patch is copied and no padding is multiplied.
Wide 3x3 layers use `kernels/winograd.py` instead.
"""

from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ppo_lightning.fused.graph.operation import GraphValue, Operation, as_array, require
from ppo_lightning.fused.kernels import winograd
from ppo_lightning.fused.kernels.jit import AddressedKernel, array_helper, helper
from ppo_lightning.fused.kernels.pointers import clear, copy, room
from ppo_lightning.fused.kernels.products import RUN, ScatteredMatrix, add_product, transpose
from ppo_lightning.fused.kernels.program import (
    BIAS,
    D_BIAS,
    D_WEIGHT,
    DX,
    DY,
    WEIGHT,
    X,
    Y,
    flat,
    numbers,
    table,
    values,
)
from ppo_lightning.fused.kernels.scalars import ZERO


class Convolution(Operation):
    """Applies a 2D convolution with a square kernel, and with no dilation or groups."""

    calls: ClassVar[tuple[Any, ...]] = (functional.conv2d,)
    multiple = RUN
    c = """
for (int i = 0; i < $m; i++) {
    int out = i / ($rows * $columns), row = i / $columns % $rows, column = i % $columns;
    float sum = $bias[out];
    for (int k = 0; k < $patch; k++) {
        int y = row * $stride + k / $side % $side - $padding;
        int x = column * $stride + k % $side - $padding;
        if (y >= 0 && y < $height && x >= 0 && x < $width)
            sum += $weight[out * $patch + k] * $x[(k / ($side * $side) * $height + y) * $width + x];
    }
    $y[i] = sum;
}"""

    def __init__(
        self,
        input: GraphValue,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> None:
        outputs, channels, side, _ = weight.shape
        if isinstance(padding, str):
            require(padding == "valid" or side % 2)
            padding = side // 2 * (padding == "same")
        sizes = [{*np.ravel(one).tolist()} for one in (weight.shape[2:], stride, padding)]
        require(all(len(one) == 1 for one in sizes) and {*np.ravel(dilation)} == {groups} == {1})
        require(len(input.shape) == 3 and input.shape[0] == channels)
        require(bias is None or bias.shape == (outputs,))
        require(weight.is_contiguous() or weight.is_contiguous(memory_format=torch.channels_last))
        (self._side,), (self._stride,), (self._padding,) = sizes
        self._strides = weight.stride()[1:]
        places = ((n + 2 * self._padding - side) // self._stride + 1 for n in input.shape[1:])
        super().__init__((input,), (outputs, *places), weight, bias)

    @classmethod
    def read(cls, *args: Any, **kwargs: Any) -> GraphValue:
        """Return the result of a `conv2d` call, computed by `Winograd` where that pays."""
        direct = cls(*args, **kwargs)
        return (Winograd(*args, **kwargs) if direct.suits_winograd() else direct).output

    def suits_winograd(self) -> bool:
        """Return whether Winograd's algorithm applies, and saves more than its transforms cost."""
        (channels, height, _), outputs = self.inputs[0].shape, self.output.shape[0]
        is_wide = channels >= RUN and outputs % RUN == 0
        saves = winograd.PLANES * -(-height // winograd.BAND) <= 0.7 * (3 * height - 2)
        return (self._side, self._stride, self._padding) == (3, 1, 1) and is_wide and saves

    def table(self) -> Iterable[int]:
        """Return the table of which weight multiplies which input at each output position.

        It has the number of output channels, the bounds of each position's terms, each term's
        offset in the weights, and each term's row of x.
        """
        (channels, height, width), (outputs, rows, columns) = (
            self.inputs[0].shape,
            self.output.shape,
        )
        row, column, c, dy, dx = np.ogrid[:rows, :columns, :channels, : self._side, : self._side]
        y, x = row * self._stride + dy - self._padding, column * self._stride + dx - self._padding
        inside, weights, sources = np.broadcast_arrays(
            (y >= 0) & (y < height) & (x >= 0) & (x < width),
            c * self._strides[0] + dy * self._strides[1] + dx * self._strides[2],
            (c * height + y) * width + x,
        )
        bounds = inside.sum((2, 3, 4)).cumsum()
        return np.concatenate([[outputs, 0], bounds, weights[inside], sources[inside]])

    def arguments(self) -> dict[str, Any]:
        (channels, height, width), (outputs, rows, columns) = (
            self.inputs[0].shape,
            self.output.shape,
        )
        sizes = {"side": self._side, "stride": self._stride, "padding": self._padding}
        sizes |= {"height": height, "width": width, "rows": rows, "columns": columns}
        arrays = {"weight": as_array(self.weight), "bias": as_array(self.bias, 0, outputs)}
        return arrays | sizes | {"patch": channels * self._side**2}

    @AddressedKernel
    @staticmethod
    def forward(site: int, n: int) -> None:
        """Compute y = W patch + b at each output position."""
        x, y, bias = flat(site, X, n), values(site, Y, n), numbers(site, BIAS)
        outputs, places, patch = _sizes(site)
        samples, units, rows = np.arange(n), np.arange(outputs), np.empty(patch, np.int64)
        of_weights, of_y = (
            _scaled(units, patch, units.copy()),
            _scaled(units, places * n, units.copy()),
        )
        for place in range(places):
            terms, sources = _terms(site, place)
            for out in range(outputs):
                start, target = bias[out] if len(bias) else ZERO, y[out * places + place]
                for i in range(n):
                    target[i] = start
            add_product(
                ScatteredMatrix(numbers(site, WEIGHT), of_weights, terms),
                ScatteredMatrix(x, _scaled(sources, n, rows), samples),
                ScatteredMatrix(flat(site, Y, n)[place * n :], of_y, samples),
            )

    @AddressedKernel
    @staticmethod
    def backward(site: int, n: int) -> None:
        """At each position, add patch dy^T to dW^T, the sum of dy to db, and W^T dy to d(patch)."""
        x, dx, dy = flat(site, X, n), flat(site, DX, n), values(site, DY, n)
        d_weights, d_bias = numbers(site, D_WEIGHT), numbers(site, D_BIAS)
        outputs, places, patch = _sizes(site)
        width = -(-outputs // RUN) * RUN
        samples, units = np.arange(n), np.arange(width)
        of_weights = _scaled(units[:outputs], patch, units.copy())
        rows, of_total = np.empty(patch, np.int64), np.empty(patch, np.int64)
        own, transposed, total = room(width, n), room(n, width), room(1, patch * width)[0]
        own[outputs:] = total[:] = ZERO
        clear(dx)
        for place in range(places):
            terms, sources = _terms(site, place)
            sources = _scaled(sources, n, rows)
            for out in range(outputs):
                copy(dy[out * places + place], own[out])
            for out in range(len(d_bias)):
                part = ZERO
                for i in range(n):
                    part += own[out, i]
                d_bias[out] += part
            if len(d_weights):
                transpose(own, transposed)
                sums = ScatteredMatrix(total, _scaled(terms, width, of_total), units)
                add_product(ScatteredMatrix(x, sources, samples), transposed, sums)
            if len(dx):
                weights = ScatteredMatrix(numbers(site, WEIGHT), terms, of_weights)
                add_product(weights, own[:outputs], ScatteredMatrix(dx, sources, samples))
        for k in range(len(d_weights)):
            d_weights[k] += total[k % patch * width + k // patch]

    @staticmethod
    def numpy(x: np.ndarray, weight: np.ndarray, bias: np.ndarray, **sizes: int) -> np.ndarray:
        margin, stride = (sizes["padding"],) * 2, sizes["stride"]
        images = x.reshape(len(x), -1, sizes["height"], sizes["width"])
        padded = np.pad(images, [(0, 0), (0, 0), margin, margin])
        windows = np.lib.stride_tricks.sliding_window_view(padded, weight.shape[2:], (2, 3))
        products = np.tensordot(windows[:, :, ::stride, ::stride], weight, ((1, 4, 5), (1, 2, 3)))
        return (products + bias).transpose(0, 3, 1, 2).reshape(len(x), -1)


class Winograd(Convolution):
    """Applies a 3x3 convolution by Winograd's algorithm, which needs fewer multiplications."""

    calls = ()
    forward, backward = winograd.forward, winograd.backward

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.constants = {str(k): number for k, number in enumerate(winograd.mixers())}

    def table(self) -> Iterable[int]:
        """Return the sizes that the compiled convolution needs.

        They are the input's shape, the output's channels and the weights' last three strides.
        """
        return *self.inputs[0].shape, self.output.shape[0], *self._strides


@helper
def _sizes(site: int) -> tuple[int, int, int]:
    """Return the number of output channels, of output positions, and of inputs in a whole patch."""
    outputs = table(site)[0]
    return outputs, len(numbers(site, Y)) // outputs, len(numbers(site, WEIGHT)) // outputs


@array_helper
def _terms(site: int, place: int) -> tuple[np.ndarray, np.ndarray]:
    """Return which weights multiply which inputs at one output position of a convolution.

    The result is the offsets in the weights, and the matching rows of the input.
    """
    entries, places = table(site), _sizes(site)[1]
    start, stop, count = entries[place + 1], entries[place + 2], entries[places + 1]
    listed = entries[places + 2 :]
    return listed[start:stop], listed[count + start : count + stop]


@array_helper
def _scaled(indices: np.ndarray, factor: int, room: np.ndarray) -> np.ndarray:
    """Write `indices` times `factor` into `room`, and return the part that was filled."""
    for i in range(len(indices)):
        room[i] = indices[i] * factor
    return room[: len(indices)]
