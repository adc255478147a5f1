"""Random numbers that are drawn on an accelerator, and noise that is correlated in time."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppo_lightning.algorithm.randomness import seeded_torch


class DeviceGenerator:
    """Draws random tensors on an accelerator, through the methods of NumPy's `Generator`.

    Each draw is seeded from `rng`, and leaves PyTorch's global generators as they were.
    """

    def __init__(self, rng: np.random.Generator, device: torch.device) -> None:
        self._rng, self._device = rng, device

    def _draw(self, function: Callable[..., Tensor], size: Any) -> Tensor:
        with seeded_torch(int(self._rng.integers(2**63)), self._device):
            return function(size, device=self._device)

    def random(self, size: tuple[int, ...], dtype: Any = None) -> Tensor:
        """Return float32 numbers that are uniform in [0, 1)."""
        return self._draw(torch.rand, size).float()

    def standard_normal(self, size: tuple[int, ...], dtype: Any = None) -> Tensor:
        """Return float32 unit normals."""
        return self._draw(torch.randn, size).float()

    def permutation(self, count: int) -> Tensor:
        """Return the integers below `count`, in a random order."""
        return self._draw(torch.randperm, count)


def colored(white: Any, exponent: float) -> Any:
    """Filter unit normals along the first axis, so that their power falls as 1 / f^exponent.

    `white` is an array or a tensor. Each result is still a unit normal, so an action keeps its
    probability (arXiv 2312.11091).
    """
    count = len(white)
    gains: Any = np.maximum(abs(np.fft.fftfreq(count)), 1 / count) ** (-exponent / 2)
    gains = gains[: count // 2 + 1, None] / np.sqrt(np.mean(gains**2))
    fft: Any = np.fft
    if isinstance(white, Tensor):
        fft, gains = torch.fft, torch.from_numpy(gains).to(white.device, white.dtype, True)
    return fft.irfft(fft.rfft(white, None, 0) * gains, count, 0)
