"""Estimates a mean from episodes, and the difference between two runs of the same episodes."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ppo_lightning.rollout.evaluation import Evaluation, interval_of_mean


class MeanEstimate(NamedTuple):
    """The mean of some values, one for each episode, with its 95% confidence interval."""

    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "MeanEstimate":
        """Estimate the mean with Student's t. One value gives an infinite interval."""
        return cls(statistics.fmean(values), *interval_of_mean(values))

    def __str__(self) -> str:
        if figure(self.low) == figure(self.high) or math.isinf(self.low):
            return figure(self.mean)
        return f"{figure(self.mean)} (95% interval {figure(self.low)} to {figure(self.high)})"


def lead(first: Evaluation, second: Evaluation) -> MeanEstimate:
    """Estimate by how much the returns of `first` exceed those of `second`, episode by episode."""
    return MeanEstimate.of(np.subtract(first.returns, second.returns).tolist())


def figure(number: float) -> str:
    """Return a number as text with three significant digits, and all those before its point."""
    return f"{number:,.0f}" if abs(number) >= 100 else f"{number + 0.0:.3g}"
