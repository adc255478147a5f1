"""Provides array helpers that work alike on NumPy arrays and on PyTorch tensors."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from ppo_lightning.envs.values import to_numpy

# An ndarray, or a tensor on the device of an environment that works in tensors.
Array: TypeAlias = Any
_COLUMNS, _PINNED_BYTES = 2048, 2**16


def torch_dtype(dtype: Any) -> torch.dtype:
    """Return the PyTorch dtype that matches a NumPy dtype."""
    return torch.from_numpy(np.zeros(0, dtype)).dtype


def zeros(shape: tuple[int, ...], dtype: Any, device: torch.device | None) -> Array:
    """Return zeros as a tensor on an accelerator `device`, or else as a NumPy array.

    On the CPU, NumPy is quicker to index, and PyTorch can view the same memory.
    """
    if device is None or device.type == "cpu":
        return np.zeros(shape, dtype)
    return torch.zeros(shape, dtype=torch_dtype(dtype), device=device)


def like(values: Any, other: Array) -> Array:
    """Convert `values` to the same kind of array as `other`, on its device, keeping their dtype."""
    if isinstance(other, torch.Tensor):
        return as_tensor(torch.as_tensor(values), other.device).detach()
    return to_numpy(values)


def as_tensor(array: Array, device: torch.device | None) -> torch.Tensor:
    """Return `array` as a tensor on `device`, or where it is if `device` is None.

    This takes half the time of `torch.as_tensor`, and does not wait for a GPU.
    """
    tensor = torch.from_numpy(array) if isinstance(array, np.ndarray) else array
    if device is None or device == tensor.device:
        return tensor
    if device.type != "cuda":
        return tensor.to(device)
    # A large copy runs in the background only from pinned memory.
    is_worth_pinning = tensor.is_cpu and tensor.nbytes > _PINNED_BYTES and torch.cuda.is_available()
    return (tensor.pin_memory() if is_worth_pinning else tensor).to(device, non_blocking=True)


def where(condition: Array, chosen: Array, other: Array) -> Array:
    """Return `chosen` where `condition` is true, and `other` elsewhere."""
    choose: Any = torch.where if torch.is_tensor(condition) else np.where
    return choose(condition, chosen, other)


def concatenate(arrays: Sequence[Array], axis: int = 0) -> Array:
    """Join arrays, or tensors, along `axis`."""
    join: Any = torch.cat if torch.is_tensor(arrays[0]) else np.concatenate
    return join(tuple(arrays), axis)


def cast(values: Array, dtype: Any) -> Array:
    """Return a copy of an array or tensor in the NumPy `dtype`."""
    if isinstance(values, torch.Tensor):
        return values.to(torch_dtype(dtype), copy=True)
    return values.astype(dtype, order="C")


def gather_in_place(array: Array, rows: np.ndarray) -> Array:
    """Return `array[rows]`, written over the start of `array` if it fits there.

    A few columns are moved at a time, so that the data is never held twice.
    """
    rows = like(rows, array)
    if len(rows) > len(array):
        return array[rows]
    flat = array.reshape(len(array), -1)
    for start in range(0, flat.shape[1], _COLUMNS):
        flat[: len(rows), start : start + _COLUMNS] = flat[rows, start : start + _COLUMNS]
    return array[: len(rows)]
