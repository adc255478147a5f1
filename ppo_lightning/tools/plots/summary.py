"""One curve, with its uncertainty, from those of several seeds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

_POINTS = 200
_ROUND_OFF = 1e-12


class CurveBand(NamedTuple):
    x: np.ndarray
    centre: np.ndarray
    low: np.ndarray
    high: np.ndarray


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """Along the first axis, the mean without the lowest and the highest quarter, rounded down."""
    cut = len(scores) // 4
    return np.sort(scores, axis=0)[cut : len(scores) - cut].mean(0)


def margin_of_mean(scores: np.ndarray, confidence: float = 0.95, cut: int = 0) -> np.ndarray:
    """Half of Student's interval, along the first axis.

    It is infinite for one score, and for scores that all tie: those may be repeats of one episode,
    and say nothing of how far another could fall. For a mean without the `cut` lowest and highest,
    it is Yuen's. A bootstrap would be far too narrow for a few seeds.
    """
    count, kept = len(scores), len(scores) - 2 * cut
    if kept < 2:
        return np.full(scores.shape[1:], np.inf)
    ordered = np.sort(scores, axis=0)
    variance = np.clip(scores, ordered[cut], ordered[-1 - cut]).var(0) * count / kept / (kept - 1)
    margin = stdtrit(kept - 1, (1 + confidence) / 2) * np.sqrt(variance)
    return np.where(np.isclose(ordered[0], ordered[-1], rtol=_ROUND_OFF, atol=0), np.inf, margin)


def margin_of_interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """Never below the mean's: where a seed solves a task or does not, the middle ones often tie."""
    return np.maximum(margin_of_mean(scores, cut=len(scores) // 4), margin_of_mean(scores))


def summarize(curves: Sequence[tuple[np.ndarray, np.ndarray]]) -> CurveBand:
    """The interquartile mean and its 95% interval, as far as every curve reaches."""
    end = min(x[-1] for x, _ in curves)
    grid = np.linspace(min(max(x[0] for x, _ in curves), end), end, _POINTS)
    scores = np.array([np.interp(grid, x, y) for x, y in curves])
    centre, margin = interquartile_mean(scores), margin_of_interquartile_mean(scores)
    return CurveBand(grid, centre, centre - margin, centre + margin)
