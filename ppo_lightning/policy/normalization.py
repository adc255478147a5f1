"""Running statistics, kept inside the policy so that they go wherever its weights go."""

import numpy as np
import torch
from torch import Tensor, nn

from ppo_lightning.algorithm.moments import Moments, pool, varies
from ppo_lightning.envs.spaces.arrays import Array
from ppo_lightning.torch_private import FollowsDevice

OBSERVATION_LIMIT = 10.0
# The variance of a column that a trained policy has been given, and has not yet seen.
UNSEEN = -1.0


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
        self.assign(Moments(float(values[0]), *values[1:].reshape(2, len(self.moments.mean))))


class ObservationNormalizer(RunningMoments, FollowsDevice):
    """clip((x - mean) / std, -10, 10) in the `chosen` columns, or 0 in one that has never varied.

    The others pass unchanged, and so do the columns in `indices`. Those are saved with the
    statistics, since weights that have learned from one kind of input are lost on the other.
    """

    def __init__(self, chosen: np.ndarray, indices: np.ndarray, precise: np.ndarray) -> None:
        super().__init__(len(chosen))
        self._chosen, self._indices, self._precise = chosen, indices, precise
        self._device = torch.device("cpu")
        self.assign(self.moments)

    def assign(self, moments: Moments) -> None:
        super().assign(moments)
        self.transform = self.transform_under(moments)
        # The shift in two parts, so that float32 holds all of it.
        coarse = self.transform[0].astype(np.float32)
        rows = np.vstack([coarse, self.transform[0] - coarse, self.transform[1:]])
        self._operands = torch.tensor(rows, dtype=torch.float32, device=self._device).unbind()

    def absorb(self, moments: Moments, is_frozen: bool = False) -> None:
        """A column whose variance is `UNSEEN` takes these as they are, even if it `is_frozen`."""
        kept = self.moments if is_frozen else pool(self.moments, moments)
        unseen = self.moments.variance == UNSEEN
        if unseen.any() or not is_frozen:
            self.assign(Moments(kept.samples, *np.where(unseen, moments[1:], kept[1:])))

    def transform_under(self, moments: Moments) -> np.ndarray:
        """Its rows are each column's shift, its scale and its two limits."""
        chosen = self._chosen.copy()
        chosen[self._indices] = False
        scale = np.where(varies(moments, self._precise), moments.variance, np.inf) ** -0.5
        limit = np.where(chosen, OBSERVATION_LIMIT, np.finfo(np.float32).max)
        return np.stack([moments.mean * chosen, np.where(chosen, scale, 1), -limit, limit])

    @property
    def needs_float64(self) -> np.ndarray:
        """The columns that float32 would round by over a hundredth of their spread."""
        shift, scale = self.transform[:2]
        return self._precise & (np.spacing(abs(shift).astype(np.float32)) * scale > 0.02)

    def get_extra_state(self) -> Tensor:
        return torch.cat([super().get_extra_state(), torch.from_numpy(self._indices)])

    def set_extra_state(self, state: Tensor) -> None:
        size = 1 + 2 * len(self._chosen)
        self._indices = state[size:].numpy(force=True).astype(np.int64)
        super().set_extra_state(state[:size])

    @property
    def device(self) -> torch.device:
        return self._device

    def move_to(self, device: torch.device) -> None:
        self._device = device
        self.assign(self.moments)

    def forward(self, features: Array) -> Array:
        """The result is float32. On a few rows, NumPy is the quicker, so arrays work too."""
        if isinstance(features, Tensor):
            coarse, fine, scale, low, high = self._operands
            return ((features - coarse - fine) * scale).float().clip(low, high)
        return standardized(features, self.transform)


def standardized(features: np.ndarray, transform: np.ndarray) -> np.ndarray:
    shift, scale, low, high = transform
    return np.minimum(np.maximum((features - shift) * scale, low), high).astype(np.float32)
