"""Clips the gradients and takes Adam steps, in place on PyTorch's weights and optimiser state."""

from typing import NamedTuple

import numpy as np

from ppo_lightning.fused.kernels.jit import helper
from ppo_lightning.fused.kernels.pointers import floats_at
from ppo_lightning.fused.kernels.scalars import ONE, ZERO

# A moment whose gradient stays 0 would decay into subnormal numbers, which are slow.
_NEGLIGIBLE = np.float32(1e-30)


class AdamArrays(NamedTuple):
    """The gradients, parameters and Adam state, in the form that `clip_and_step` takes.

    Attributes:
        gradients: All the gradients, as one flat array.
        tensors: A row for each parameter. It has the addresses of the parameter, its gradient, its
            two moments, its step count and its flag, and then its size and its row of `groups`. As
            in PyTorch, a parameter is left alone unless the flag says that the loss has reached it.
        groups: A row for each parameter group. It has the learning rate, the two betas, epsilon,
            the L2 penalty and the decoupled weight decay.
    """

    gradients: np.ndarray
    tensors: np.ndarray
    groups: np.ndarray


@helper
def clip_and_step(adam: AdamArrays, max_norm: np.float32, other_squares: np.float32) -> np.float32:
    """Clip the gradients by their global norm, and step Adam on each parameter that got one.

    `other_squares` is the sum of squares of any further gradients that count towards the norm.
    Return the clipping factor.
    """
    scale = clipping_factor(other_squares + sum_of_squares(adam.gradients), max_norm)
    count_step(adam)
    step_between(adam, np.intp(0), len(adam.gradients), scale)
    return scale


@helper
def sum_of_squares(gradients: np.ndarray) -> np.float32:
    squares = ZERO
    for i in range(len(gradients)):
        squares += gradients[i] * gradients[i]
    return squares


@helper
def clipping_factor(squares: np.float32, max_norm: np.float32) -> np.float32:
    """Return min(1, max_norm / |g|), given the sum of the `squares` of all the gradients g."""
    return min(max_norm / (np.sqrt(squares) + np.float32(1e-6)), ONE)


@helper
def count_step(adam: AdamArrays) -> None:
    """Add 1 to the step count of each parameter that got a gradient, before its step."""
    for index in range(len(adam.tensors)):
        if floats_at(adam.tensors[index, 5], 1)[0]:
            floats_at(adam.tensors[index, 4], 1)[0] += ONE


@helper
def step_between(adam: AdamArrays, start: int, stop: int, scale: np.float32) -> None:
    """Step Adam on the weights whose gradients are `adam.gradients[start:stop]`, times `scale`."""
    for index in range(len(adam.tensors)):
        tensor = adam.tensors[index]
        at = (tensor[1] - np.intp(adam.gradients.ctypes.data)) // 4
        first, last = max(start - at, 0), min(stop - at, tensor[6])
        if first < last and floats_at(tensor[5], 1)[0]:
            _step(tensor, 4 * first, last - first, adam.groups[tensor[7]], scale)


@helper
def _step(tensor: np.ndarray, offset: int, size: int, group: np.ndarray, scale: np.float32) -> None:
    """Take one Adam step on `size` weights of one parameter, from `offset` bytes on.

    The step is w -= rate m / (sqrt(v) + eps), where m and v are the bias-corrected running means of
    g and g^2, and g is the gradient times `scale`.
    """
    steps = floats_at(tensor[4], 1)
    weights, gradients = floats_at(tensor[0] + offset, size), floats_at(tensor[1] + offset, size)
    first, second = floats_at(tensor[2] + offset, size), floats_at(tensor[3] + offset, size)
    rate = np.float32(group[0] / (1 - group[1] ** np.float64(steps[0])))
    correction = np.float32(1 / np.sqrt(1 - group[2] ** np.float64(steps[0])))
    gain1, gain2, epsilon = np.float32(1 - group[1]), np.float32(1 - group[2]), np.float32(group[3])
    penalty, kept = np.float32(group[4]), np.float32(1 - group[0] * group[5])
    for i in range(size):
        gradient = gradients[i] * scale + penalty * weights[i]
        m = first[i] + gain1 * (gradient - first[i])
        v = second[i] + gain2 * (gradient * gradient - second[i])
        weights[i] = kept * weights[i] - rate * m / (np.sqrt(v) * correction + epsilon)
        first[i] = ZERO if abs(m) < _NEGLIGIBLE else m
        second[i] = ZERO if v < _NEGLIGIBLE else v
