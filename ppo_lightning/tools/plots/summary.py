"""Aggregates scores and curves over seeds: the interquartile mean and confidence intervals."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

_POINTS = 200
_ROUND_OFF = 1e-12


class CurveBand(NamedTuple):
    """A curve aggregated over seeds, with the lower and upper ends of its confidence interval."""

    x: np.ndarray
    centre: np.ndarray
    low: np.ndarray
    high: np.ndarray


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """Return the mean along the first axis, without the lowest and the highest quarter.

    The number of scores in a quarter is rounded down.
    """
    cut = len(scores) // 4
    return np.sort(scores, axis=0)[cut : len(scores) - cut].mean(0)


def margin_of_mean(scores: np.ndarray, confidence: float = 0.95, cut: int = 0) -> np.ndarray:
    """Return the half-width of Student's confidence interval for the mean along the first axis.

    It is infinite for one score, and for scores that all tie: those may be repeats of one episode,
    and say nothing of how far another could fall. For a mean without the `cut` lowest and highest
    scores, the interval is Yuen's. A bootstrap would be far too narrow for a few seeds.
    """
    count, kept = len(scores), len(scores) - 2 * cut
    if kept < 2:
        return np.full(scores.shape[1:], np.inf)
    ordered = np.sort(scores, axis=0)
    variance = np.clip(scores, ordered[cut], ordered[-1 - cut]).var(0) * count / kept / (kept - 1)
    margin = stdtrit(kept - 1, (1 + confidence) / 2) * np.sqrt(variance)
    return np.where(np.isclose(ordered[0], ordered[-1], rtol=_ROUND_OFF, atol=0), np.inf, margin)


def margin_of_interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """Return the half-width of the 95% confidence interval for the interquartile mean.

    It is never below that of the plain mean, because the middle scores often tie where a seed
    either solves a task or does not.
    """
    return np.maximum(margin_of_mean(scores, cut=len(scores) // 4), margin_of_mean(scores))


def summarize(curves: Sequence[tuple[np.ndarray, np.ndarray]]) -> CurveBand:
    """Return the curves' interquartile mean and its 95% interval, over the range that all cover."""
    end = min(x[-1] for x, _ in curves)
    grid = np.linspace(min(max(x[0] for x, _ in curves), end), end, _POINTS)
    scores = np.array([np.interp(grid, x, y) for x, y in curves])
    centre, margin = interquartile_mean(scores), margin_of_interquartile_mean(scores)
    return CurveBand(grid, centre, centre - margin, centre + margin)
