"""One curve, with its uncertainty, from those of several seeds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_POINTS, _RESAMPLES = 200, 2000


class Band(NamedTuple):
    x: np.ndarray
    centre: np.ndarray
    low: np.ndarray
    high: np.ndarray


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """Along the first axis, the mean without the lowest and the highest quarter, rounded down."""
    cut = len(scores) // 4
    return np.sort(scores, axis=0)[cut : len(scores) - cut].mean(0)


def summarize(curves: Sequence[tuple[np.ndarray, np.ndarray]]) -> Band:
    """The interquartile mean and its 95% bootstrap interval, as far as every curve reaches."""
    end = min(x[-1] for x, _ in curves)
    grid = np.linspace(min(max(x[0] for x, _ in curves), end), end, _POINTS)
    scores = np.array([np.interp(grid, x, y) for x, y in curves])
    draws = np.random.default_rng(0).integers(len(scores), size=(_RESAMPLES, len(scores)))
    resampled = [interquartile_mean(scores[draw]) for draw in draws]
    return Band(grid, interquartile_mean(scores), *np.percentile(resampled, [2.5, 97.5], axis=0))
