"""Array functions for the exploration bonus: novelty, nearness to goals and standardisation."""

from typing import Any, NamedTuple

import numpy as np

# The most states that a sample of them holds.
SAMPLE_SIZE = 1024
_NEIGHBOURS, _ROWS_PER_PIECE = 16, 256


class Transitions(NamedTuple):
    """Holds each transition's observation and next observation, as short vectors to compare.

    Attributes:
        before: [samples, columns], the state that each sample started from.
        after: The state that it led to. For a termination, `before` stands in.
        visited: [rows, columns], a sample of the whole run's states.
        scale: [columns], as `distance_scale` gives it.
    """

    before: np.ndarray
    after: np.ndarray
    visited: np.ndarray
    scale: np.ndarray

    @property
    def moves(self) -> np.ndarray:
        return self.after - self.before


def distance_scale(states: np.ndarray, successors: np.ndarray, visited: np.ndarray) -> np.ndarray:
    """Return the factor on each column that makes distances between states comparable.

    A column counts in its own standard deviations, and by how much of it carries over from a state
    to its successor. So a sensor that is only noise hardly counts. Inputs are [rows, columns].
    """
    spread = np.vstack([states, visited]).std(0, float)
    spread[spread < 1e-12] = np.inf
    change = np.square((successors - states) / spread).sum(0) / max(len(states), 1)
    weights = (1 - change / 2).clip(0.01)
    return np.asarray(weights / np.sqrt(np.mean(weights**2)) / spread)


def novelty(states: np.ndarray, visited: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Return log(1 + the mean distance from each state to its nearest neighbours in `visited`).

    Both are [rows, columns], and `scale` is a factor on each column. Among discrete states, it is 0
    for those that are visited often and grows as they get rarer.
    """
    both = np.vstack([states, visited]).astype(np.float64)
    both = ((both - both.mean(0)) * scale).astype(np.float32)
    states, visited = np.split(both, [len(states)])
    k, doubled, sizes = min(_NEIGHBOURS, len(visited)), -2 * visited.T, np.square(visited).sum(1)
    distances = []
    for start in range(0, len(states), _ROWS_PER_PIECE):
        piece = states[start : start + _ROWS_PER_PIECE]
        squares = piece @ doubled
        squares += sizes
        squares.partition(k - 1)
        nearest = squares[:, :k] + np.square(piece).sum(1, keepdims=True)
        # Rounding leaves equal states a little apart, which is no novelty.
        distances.append(np.sqrt(nearest * (nearest > 1e-4)).mean(1))
    return np.log1p(np.concatenate(distances))


def goal_distance(states: np.ndarray, goal: Any, scale: Any) -> np.ndarray:
    """Return each row's root-mean-square distance from `goal`, with `scale` on each column."""
    return np.sqrt(np.square((states - goal) * scale).mean(1))


def is_first_visit(states: np.ndarray, successors: np.ndarray, last: np.ndarray) -> np.ndarray:
    """Return whether each sample leads to a state that its trajectory has not yet been in.

    All arrays are [samples]. States are integer ids, and `last` marks the end of each trajectory.
    """
    trajectory = (np.cumsum(last) - last)[:, None]
    visits = np.column_stack([states, successors])
    is_first = np.zeros(visits.size, bool)
    is_first[np.unique(visits + trajectory * (visits.max() + 1), return_index=True)[1]] = True
    return is_first[1::2]


def centered(values: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Standardise the values where the mask `chosen` is True, and return 0 for the others.

    The chosen values get mean 0 and mean absolute deviation 1.
    """
    result, found = np.zeros(len(values)), values[chosen]
    if len(found) and np.ptp(found):
        result[chosen] = (found - found.mean()) / deviation(found)
    return result


def deviation(values: np.ndarray) -> float:
    """Return the mean absolute deviation, which one rare large reward does not blow up."""
    return float(abs(values - values.mean()).mean())
