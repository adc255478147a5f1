"""Copies values from samples to their set elements, and sums them back, by an index.

The index, such as each element's owner, tends to repeat. So the functions work on runs, which are
stretches of equal indices.
"""

import numpy as np

from ppo_lightning.fused.kernels.jit import array_helper, helper
from ppo_lightning.fused.kernels.scalars import ZERO


@array_helper
def runs_in(index: np.ndarray) -> np.ndarray:
    """Return a row (value, start, stop) for each run of equal numbers in `index`, up to any -1."""
    runs, count = np.empty((len(index), 3), np.uintp), 0
    for k in range(len(index)):
        if index[k] < 0:
            break
        if k == 0 or index[k] != index[k - 1]:
            runs[count, 0], runs[count, 1] = index[k], k
            count += 1
        runs[count - 1, 2] = k + 1
    return runs[:count]


@helper
def spread_runs(source: np.ndarray, runs: np.ndarray, target: np.ndarray) -> None:
    """Copy columns of `source` to stretches of `target`, as from samples to their set elements.

    Each row of `runs` is (source column, start, stop). Columns that are in no stretch get 0.
    """
    used = runs[-1, 2] if len(runs) else np.uintp(0)
    for j in range(len(target)):
        for run in range(len(runs)):
            value = source[j, runs[run, 0]]
            for k in range(runs[run, 1], runs[run, 2]):
                target[j, k] = value
        for k in range(used, np.uintp(target.shape[1])):
            target[j, k] = ZERO


@helper
def add_runs(source: np.ndarray, runs: np.ndarray, target: np.ndarray) -> None:
    """Add stretches of `source`'s columns into `target`, as from set elements to their samples.

    Each row of `runs` is (target column, start, stop).
    """
    for j in range(len(target)):
        for run in range(len(runs)):
            total = ZERO
            for k in range(runs[run, 1], runs[run, 2]):
                total += source[j, k]
            target[j, runs[run, 0]] += total
