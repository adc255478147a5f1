"""Running statistics that normalise observations and rewards, as SB3's `VecNormalize` does.

They are submodules of the policy, so they are saved and loaded with its weights.
"""

import numpy as np
import torch
from torch import Tensor, nn

from ppo_lightning.algorithm.moments import Moments, pool, varies
from ppo_lightning.envs.spaces.arrays import Array
from ppo_lightning.torch_private import FollowsDevice

OBSERVATION_LIMIT = 10.0
# The placeholder variance of a column that weight transfer added, until data for it arrives.
UNSEEN = -1.0


class RunningMoments(nn.Module):
    """A running count, mean and variance for each column, saved in the `state_dict`.

    They are stored as extra state and not as buffers, so that no change of device or precision
    rounds them.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.moments = Moments(0, np.zeros(width), np.ones(width))

    def absorb(self, moments: Moments) -> None:
        """Merge the moments of a new batch into the running statistics."""
        self.assign(pool(self.moments, moments))

    def assign(self, moments: Moments) -> None:
        """Replace the running statistics with `moments`."""
        self.moments = moments

    def get_extra_state(self) -> Tensor:
        samples, mean, variance = self.moments
        return torch.from_numpy(np.concatenate([[samples], mean, variance]))

    def set_extra_state(self, state: Tensor) -> None:
        values = state.numpy(force=True).copy()
        self.assign(Moments(float(values[0]), *values[1:].reshape(2, len(self.moments.mean))))


class ObservationNormalizer(RunningMoments, FollowsDevice):
    """Standardises observations with running statistics: clip((x - mean) / std, -10, 10).

    That applies to the `chosen` columns, and gives 0 in one that has never varied. Other columns
    pass unchanged, and so do those listed in `indices`: integers that a user's network may use as
    indices. That list is saved with the statistics, because weights trained on raw inputs do not
    work on standardised ones, or the reverse. `precise` marks the columns whose dtype float32
    cannot hold.
    """

    def __init__(self, chosen: np.ndarray, indices: np.ndarray, precise: np.ndarray) -> None:
        super().__init__(len(chosen))
        self._chosen, self._indices, self._precise = chosen, indices, precise
        self._device = torch.device("cpu")
        self.assign(self.moments)

    def assign(self, moments: Moments) -> None:
        """Replace the running statistics with `moments`, and recompute the transform from them."""
        super().assign(moments)
        self.transform = self.transform_under(moments)
        # Split the shift into two float32 parts, because one alone would lose digits.
        coarse = self.transform[0].astype(np.float32)
        rows = np.vstack([coarse, self.transform[0] - coarse, self.transform[1:]])
        self._operands = torch.tensor(rows, dtype=torch.float32, device=self._device).unbind()

    def absorb(self, moments: Moments, is_frozen: bool = False) -> None:
        """Merge the moments of a new batch into the running statistics, unless `is_frozen`.

        A column whose variance is `UNSEEN` takes the batch's moments as they are, even if
        `is_frozen`.
        """
        kept = self.moments if is_frozen else pool(self.moments, moments)
        unseen = self.moments.variance == UNSEEN
        if unseen.any() or not is_frozen:
            self.assign(Moments(kept.samples, *np.where(unseen, moments[1:], kept[1:])))

    def transform_under(self, moments: Moments) -> np.ndarray:
        """Return the normalisation that `moments` would give, as a [4, columns] array.

        Its rows are each column's shift, scale, lower clip limit and upper clip limit.
        """
        chosen = self._chosen.copy()
        chosen[self._indices] = False
        scale = np.where(varies(moments, self._precise), moments.variance, np.inf) ** -0.5
        limit = np.where(chosen, OBSERVATION_LIMIT, np.finfo(np.float32).max)
        return np.stack([moments.mean * chosen, np.where(chosen, scale, 1), -limit, limit])

    @property
    def needs_float64(self) -> np.ndarray:
        """A mask of the columns that float32 would round by over 1% of their standard deviation."""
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
        """Return the normalised `features` as float32.

        They may be a tensor or a NumPy array, because NumPy is faster on a few rows.
        """
        if isinstance(features, Tensor):
            coarse, fine, scale, low, high = self._operands
            return ((features - coarse - fine) * scale).float().clip(low, high)
        return standardized(features, self.transform)


def standardized(features: np.ndarray, transform: np.ndarray) -> np.ndarray:
    """Apply an `ObservationNormalizer`'s `transform` to `features`, and return float32."""
    # NumPy is quickest on one row if its operands have that row's shape.
    rows = transform[:, None] if features.ndim == 2 else transform
    # One expression, so that a large batch's temporary arrays are freed as it goes.
    return np.minimum(np.maximum((features - rows[0]) * rows[1], rows[2]), rows[3]).astype(
        np.float32
    )
