"""Brings many small tensors from a device to the host in one copy."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppo_lightning.torch_private import tree_leaves, tree_map_only


class HostTransfer:
    """Collects nested values that hold tensors, and later returns them all with NumPy arrays.

    Each read of a tensor on a GPU waits until the GPU is idle. `add` only queues a copy, so the
    owner may reuse its tensors at once, and `fetch` waits once for everything.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._values = device, list[Any]()
        # This empty piece makes `torch.cat` promote the others to a type that holds them all.
        self._pieces = [torch.zeros(0, dtype=torch.float64, device=device)]

    def add(self, value: Any) -> None:
        """Queue a copy of `value`, which is any nest of dicts and tuples."""
        # What is on the host already is copied now, and keeps its place in the nest.
        value = tree_map_only((Tensor, np.ndarray), self._copied_if_on_host, value)
        tensors = [one.reshape(-1) for one in tree_leaves(value) if isinstance(one, Tensor)]
        self._pieces.append(torch.cat([self._pieces[0], *tensors]))
        self._values.append(tree_map_only(Tensor, _Placeholder, value))

    def _copied_if_on_host(self, array: Any) -> Any:
        if isinstance(array, np.ndarray):
            return array.copy()
        return array if array.device == self._device else array.numpy(force=True).copy()

    def fetch(self) -> list[Any]:
        """Return the queued values. Boolean tensors stay boolean, and the others become float64."""
        numbers, start = torch.cat(self._pieces).numpy(force=True), 0

        def filled(placeholder: _Placeholder) -> np.ndarray:
            nonlocal start
            start += placeholder.shape.numel()
            array = numbers[start - placeholder.shape.numel() : start].reshape(placeholder.shape)
            return array != 0 if placeholder.is_boolean else array

        return tree_map_only(_Placeholder, filled, self._values)


class _Placeholder:
    """Stands for a queued tensor, and remembers its shape."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.is_boolean = tensor.shape, tensor.dtype == torch.bool
