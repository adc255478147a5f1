"""Between the columns of two domains, by an index that repeats, as an element's owner does."""

import numpy as np

from ppo_lightning.fused.kernels.jit import array_helper, helper
from ppo_lightning.fused.kernels.scalars import ZERO


@array_helper
def runs_in(index: np.ndarray) -> np.ndarray:
    """For each stretch of equal numbers up to any -1: the number, its start and its stop."""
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
    """Each run of `target` gets its column of `source`, and what is in no run gets 0."""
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
    """The sum of each run of `source` is added to its column of `target`."""
    for j in range(len(target)):
        for run in range(len(runs)):
            total = ZERO
            for k in range(runs[run, 1], runs[run, 2]):
                total += source[j, k]
            target[j, runs[run, 0]] += total
