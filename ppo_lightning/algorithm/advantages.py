"""Discounted sums, advantages and the critic's targets."""

from typing import TypeVar

import numpy as np
from torch import Tensor

Array = TypeVar("Array", np.ndarray, Tensor)


def discounted_sum(terms: Array, discounts: Array) -> Array:
    """Return the discounted sum of the `terms` from each step onwards, along the first axis.

    y[t] = terms[t] + discounts[t] y[t + 1], with y = 0 past the end. Each round doubles how far
    ahead y has summed, so T steps take log2(T) array operations.
    """
    sums, reach = terms * 1, discounts * 1
    span = 1
    while span < len(sums):
        sums[:-span] += reach[:-span] * sums[span:]
        reach[:-span] = reach[:-span] * reach[span:]
        span *= 2
    return sums


def generalized_advantages(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    last: Tensor,
    gamma: float | Tensor,
    gae_lambda: float,
) -> Tensor:
    """Return the advantages by generalised advantage estimation (GAE).

    A[t] = d[t] + gamma lambda A[t + 1], where d[t] = r[t] + gamma V(s[t + 1]) - V(s[t]).

    Inputs are [samples], one trajectory after another. The `last` step of a trajectory cuts the
    sum. After a termination `next_values` is 0, and after a time limit it is not. With lambda = 1,
    A + V over a trajectory that terminates is the reward-to-go. If steps take different times,
    `gamma` has each one's own discount.
    """
    errors = rewards + gamma * next_values - values
    return discounted_sum(errors, (~last).to(errors.dtype) * (gamma * gae_lambda))


def differential_advantages(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    last: Tensor,
    gae_lambda: float,
    durations: Tensor | None = None,
) -> Tensor:
    """Return GAE's advantages for the average-reward objective, which has no discount.

    Each reward counts by how far it is above the average. The average is that which leaves the mean
    TD error at 0, so that the values do not drift. With `durations`, it is per unit of time.
    """
    average = (rewards + next_values - values).mean()
    if durations is not None:
        average = average * durations / durations.mean().clamp(min=1e-30)
    return generalized_advantages(rewards - average, values, next_values, last, 1.0, gae_lambda)


def standardize(advantages: Tensor) -> Tensor:
    """Return (A - mean) / std along the last axis. A lone sample is returned unchanged."""
    if advantages.shape[-1] < 2:
        return advantages
    return (advantages - advantages.mean(-1, True)) / (advantages.std(-1, keepdim=True) + 1e-8)
