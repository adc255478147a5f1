"""Scores of the same seeds, set side by side."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from ppo_lightning.plots.summary import interquartile_mean


class Estimate(NamedTuple):
    """With its 95% bootstrap interval. One seed bounds nothing."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        if math.isnan(self.value):
            return "none"
        bounds = f" ({_short(self.low)} to {_short(self.high)})" * math.isfinite(self.low)
        return _short(self.value) + bounds


def _short(number: float) -> str:
    return f"{number:,.0f}" if abs(number) >= 1000 else f"{number:.4g}"


def _estimate(statistic: Callable[..., np.ndarray], *samples: Sequence[float]) -> Estimate:
    """Seeds are resampled together, since they are the same for each config."""
    arrays = [np.array(sample, float) for sample in samples]
    if not np.isfinite(arrays).all():
        return Estimate(math.nan, math.nan, math.nan)
    value = float(statistic(*arrays))
    if len(arrays[0]) < 2:
        return Estimate(value, -math.inf, math.inf)
    result = stats.bootstrap(
        arrays,
        lambda *resampled, axis: statistic(*(np.moveaxis(one, axis, 0) for one in resampled)),
        paired=True,
        method="percentile",
        # SciPy's newer name for it, `rng`, came with version 1.15.
        random_state=np.random.default_rng(0),
    )
    return Estimate(value, *map(float, result.confidence_interval))


@dataclasses.dataclass(frozen=True)
class Comparison:
    """What `compare` found. Printed, it is a table.

    Attributes:
        seeds: the seeds that each config was run on.
        scores: for each config's name, the mean return of each seed. A run that diverged has NaN.
    """

    seeds: Sequence[int]
    scores: Mapping[str, Sequence[float]]

    def estimate(self, name: str) -> Estimate:
        """The interquartile mean of a config's scores, as (value, low, high)."""
        return _estimate(interquartile_mean, self.scores[name])

    def difference(self, name: str, baseline: str) -> Estimate:
        """How far that of `name` lies above that of `baseline`, as (value, low, high)."""
        return _estimate(
            lambda one, other: interquartile_mean(one) - interquartile_mean(other),
            self.scores[name],
            self.scores[baseline],
        )

    def __str__(self) -> str:
        first, *others = self.scores
        rows = [["config", "interquartile mean (95% interval)", f"difference from {first}"]]
        for name, scores in self.scores.items():
            diverged = sum(map(math.isnan, scores))
            found = f"{diverged} of {len(scores)} diverged" if diverged else self.estimate(name)
            rows.append([name, str(found), str(self.difference(name, first)) * (name != first)])
        rows = [[cell.replace("|", r"\|") for cell in row[: 3 if others else 2]] for row in rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        lines = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]
        caution = " With so few, an interval is too narrow." * (1 < len(self.seeds) < 5)
        return "\n".join([*lines, "", f"Seeds: {', '.join(map(str, self.seeds))}.{caution}"])
