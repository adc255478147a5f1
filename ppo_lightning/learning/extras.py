"""What a feature adds to an update, where a user's `rewards` and `advantages` would."""

from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np
from torch import Tensor

from ppo_lightning.rollout.collector import Seen
from ppo_lightning.rollout.record import Rollout


class Extra:
    """Its methods are called in this order, once for each rollout, with this process's own part."""

    def bonus(self, rollout: Rollout, rewards: np.ndarray, scale: float) -> np.ndarray | None:
        """What to add to the `rewards`, which have been divided by `scale`."""
        return None

    def shift(self, rollout: Rollout, undo: ExitStack) -> Tensor | None:
        """What to add to the advantages, in their standard deviations. The critic never sees it."""
        return None

    def conclude(self) -> dict[str, float]:
        """After the passes. It gives its diagnostics."""
        return {}

    def commit(self, seen: Sequence[Seen]) -> None:
        """Only now may the run's state change."""
