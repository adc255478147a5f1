"""Running statistics, kept inside the policy so that they go wherever its weights go."""

import numpy as np
import torch
from torch import Tensor, nn

from ppo_lightning.algorithm.moments import Moments, pool
from ppo_lightning.envs.arrays import Array
from ppo_lightning.torch_private import FollowsDevice

OBSERVATION_LIMIT = 10.0


class RunningMoments(nn.Module):
    """Extra state rather than buffers, so that no change of device or precision rounds them."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.moments = Moments(0, np.zeros(width), np.ones(width))

    def absorb(self, moments: Moments) -> None:
        self.assign(pool(self.moments, moments))

    def assign(self, moments: Moments) -> None:
        self.moments = moments

    def get_extra_state(self) -> Tensor:
        samples, mean, variance = self.moments
        return torch.from_numpy(np.concatenate([[samples], mean, variance]))

    def set_extra_state(self, state: Tensor) -> None:
        values = state.numpy(force=True).copy()
        self.assign(Moments(float(values[0]), *np.split(values[1:], 2)))


class ObservationNormalizer(RunningMoments, FollowsDevice):
    """clip((x - mean) / std, -10, 10) in the `chosen` columns. The others pass unchanged."""

    def __init__(self, chosen: np.ndarray) -> None:
        super().__init__(len(chosen))
        self._chosen = chosen
        self._device = torch.device("cpu")
        self.assign(self.moments)

    def assign(self, moments: Moments) -> None:
        super().assign(moments)
        shift = np.where(self._chosen, moments.mean, 0)
        scale = np.where(self._chosen, (moments.variance + 1e-8) ** -0.5, 1)
        limit = np.where(self._chosen, OBSERVATION_LIMIT, np.finfo(np.float32).max)
        self.transform = np.stack([shift, scale, -limit, limit]).astype(np.float32)
        self._rows = list(self.transform)
        self._operands = [torch.tensor(row, device=self._device) for row in self.transform]

    @property
    def device(self) -> torch.device:
        return self._device

    def move_to(self, device: torch.device) -> None:
        self._device = device
        self.assign(self.moments)

    def forward(self, features: Array) -> Array:
        """On a few rows, NumPy is the quicker, so arrays are welcome too."""
        if isinstance(features, Tensor):
            shift, scale, low, high = self._operands
            return ((features - shift) * scale).clip(low, high)
        shift, scale, low, high = self._rows
        return np.minimum(np.maximum((features - shift) * scale, low), high)
