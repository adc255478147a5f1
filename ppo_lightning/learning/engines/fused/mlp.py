"""An MLP's forward and backward pass, on a tile of samples.

Activations are [features, samples]. Then every loop runs along contiguous samples, whatever the
width, and the weights keep PyTorch's [outputs, inputs] layout.
"""

from typing import NamedTuple

import numpy as np

from ppo_lightning.learning.engines.fused.activations import ZERO, activate, activate_backward
from ppo_lightning.learning.engines.fused.jit import array_helper, helper
from ppo_lightning.learning.engines.fused.pointers import add, matrix, vector
from ppo_lightning.learning.engines.fused.products import multiply, multiply_transposed


class Mlp(NamedTuple):
    """One network. A row of `layers` is its weights' offset, its bias's, its outputs and inputs.

    The first layer reads `dense_columns` of the features, and then a one-hot of each of the
    `index_columns`, which is never built: column `index_offsets + index` of the weights is added.
    It takes up to `tile` samples at a time.
    """

    parameters: np.ndarray
    gradients: np.ndarray
    layers: np.ndarray
    relu: bool
    tile: int
    dense_columns: np.ndarray
    index_columns: np.ndarray
    index_offsets: np.ndarray
    # Scratch. Row l is what enters layer l, and the loss's derivative with respect to that.
    activations: np.ndarray
    derivatives: np.ndarray
    product: np.ndarray


@helper
def linear(
    weights: np.ndarray, bias: np.ndarray, x: np.ndarray, z: np.ndarray, spare: np.ndarray
) -> None:
    """z = W x + b. Columns of W beyond the rows of x belong to one-hots, and are left out."""
    if len(x) < weights.shape[1]:
        dense = matrix(spare, 0, len(z), len(x))
        for out in range(len(z)):
            for j in range(len(x)):
                dense[out, j] = weights[out, j]
        weights = dense
    multiply(weights, x, bias[: len(z)], z)


@helper
def linear_backward(
    d_weights: np.ndarray, d_bias: np.ndarray, x: np.ndarray, dz: np.ndarray, spare: np.ndarray
) -> None:
    """dW += dz x^T, db += sum of dz over the samples."""
    product = matrix(spare, 0, len(dz), len(x))
    multiply_transposed(dz, x, product, spare[product.size :])
    if len(x) == d_weights.shape[1]:
        add(spare, vector(d_weights, 0, product.size))
    else:
        for out in range(len(dz)):
            add(product[out], d_weights[out, : len(x)])
    for out in range(len(dz)):
        total = ZERO
        for sample in range(dz.shape[1]):
            total += dz[out, sample]
        d_bias[out] += total


@helper
def forward(net: Mlp, features: np.ndarray, rows: np.ndarray) -> None:
    """Fill the activations for `features[rows]`, which `outputs_of` and `backward` read."""
    n, dense_columns = len(rows), net.dense_columns
    x = matrix(net.activations[0], 0, len(dense_columns), n)
    for sample in range(n):
        row = rows[sample]
        for j in range(len(x)):
            x[j, sample] = features[row, dense_columns[j]]
    for layer in range(len(net.layers)):
        weights_at, bias_at, outputs, inputs = _shape(net, layer)
        weights = matrix(net.parameters, weights_at, outputs, inputs)
        flat = net.activations[layer + 1]
        z = matrix(flat, 0, outputs, n)
        linear(weights, net.parameters[bias_at:], x, z, net.product)
        for index in range(len(net.index_columns) if layer == 0 else 0):
            for sample in range(n):
                hot = _hot_column(net, features, rows[sample], index)
                for out in range(outputs):
                    z[out, sample] += weights[out, hot]
        if layer < len(net.layers) - 1:
            activate(flat, outputs * n, net.relu)
        x = z


@array_helper
def outputs_of(net: Mlp, n: int) -> np.ndarray:
    """The [outputs, samples] of the last `forward`."""
    return matrix(net.activations[len(net.layers)], 0, net.layers[-1, 2], n)


@array_helper
def output_derivatives(net: Mlp, n: int) -> np.ndarray:
    """Where a head writes dLoss/dOutputs for `backward`."""
    return matrix(net.derivatives[len(net.layers)], 0, net.layers[-1, 2], n)


@helper
def backward(net: Mlp, features: np.ndarray, rows: np.ndarray) -> None:
    """Add this tile's part to the gradients. Between layers, dh = W^T dz."""
    n = len(rows)
    dz = output_derivatives(net, n)
    for layer in range(len(net.layers) - 1, -1, -1):
        weights_at, bias_at, outputs, inputs = _shape(net, layer)
        d_weights = matrix(net.gradients, weights_at, outputs, inputs)
        x = matrix(net.activations[layer], 0, inputs if layer else len(net.dense_columns), n)
        linear_backward(d_weights, net.gradients[bias_at:], x, dz, net.product)
        if layer:
            dh = matrix(net.derivatives[layer], 0, inputs, n)
            weights = matrix(net.parameters, weights_at, outputs, inputs)
            multiply(weights.T, dz, net.product[:0], dh)
            activate_backward(net.derivatives[layer], net.activations[layer], inputs * n, net.relu)
            dz = dh
    for index in range(len(net.index_columns)):
        for sample in range(n):
            hot = _hot_column(net, features, rows[sample], index)
            for out in range(len(dz)):
                d_weights[out, hot] += dz[out, sample]


@helper
def _shape(net: Mlp, layer: int) -> tuple[int, int, int, int]:
    return net.layers[layer, 0], net.layers[layer, 1], net.layers[layer, 2], net.layers[layer, 3]


@helper
def _hot_column(net: Mlp, features: np.ndarray, row: int, index: int) -> int:
    category = int(features[row, net.index_columns[index]])
    return len(net.dense_columns) + net.index_offsets[index] + category
