"""Estimates a mean from episodes, and the difference between two runs of the same episodes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from ppo_lightning.rollout.evaluation import Evaluation


class MeanEstimate(NamedTuple):
    """The mean of some values, one for each episode, with its 95% confidence interval."""

    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float] | np.ndarray) -> "MeanEstimate":
        """Estimate the mean with Student's t. One value gives an infinite interval."""
        mean, count, margin = float(np.mean(values)), len(values), math.inf
        if count > 1:
            margin = float(stdtrit(count - 1, 0.975) * np.std(values, ddof=1)) / math.sqrt(count)
        return cls(mean, mean - margin, mean + margin)

    def __str__(self) -> str:
        if math.isclose(self.low, self.high) or math.isinf(self.low):
            return figure(self.mean)
        return f"{figure(self.mean)} (95% interval {figure(self.low)} to {figure(self.high)})"


def lead(first: Evaluation, second: Evaluation) -> MeanEstimate:
    """Estimate by how much the returns of `first` exceed those of `second`, episode by episode."""
    return MeanEstimate.of(np.subtract(first.returns, second.returns))


def figure(number: float) -> str:
    """Return a number as text with three significant digits, and all those before its point."""
    return f"{number:,.0f}" if abs(number) >= 100 else f"{number + 0.0:.3g}"
