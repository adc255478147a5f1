"""Against values worked out on paper."""

import math

import numpy as np
import pytest
import torch
from torch import tensor

from ppo_lightning.algorithm import losses
from ppo_lightning.algorithm.advantages import (
    differential_advantages,
    discounted_sum,
    generalized_advantages,
    standardize,
)
from ppo_lightning.algorithm.moments import Moments, pool, return_scale
from ppo_lightning.algorithm.schedules import linear
from ppo_lightning.algorithm.seeds import RandomStream, spawn_seeds

T, F = True, False


@pytest.mark.parametrize(
    ("terminal", "last", "expected"),
    [
        # With gamma 0.5 the errors are 1 + 1 - 1 = 1, 2 + 2 - 2 = 2, and 3 + 5 - 4 = 4 or 3 - 4.
        ([F, F, F], [F, F, T], [1 + 2 / 4 + 4 / 16, 2 + 4 / 4, 4]),
        ([F, F, T], [F, F, T], [1 + 2 / 4 - 1 / 16, 2 - 1 / 4, -1]),
        ([F, F, F], [F, T, T], [1 + 2 / 4, 2, 4]),
        ([F, T, F], [F, T, T], [1, 0, 4]),
    ],
)
def test_advantages(terminal, last, expected):
    rewards, values, next_values = tensor([[1.0, 2, 3], [1, 2, 4], [2, 4, 10]])
    found = generalized_advantages(
        rewards, values, next_values * ~tensor(terminal), tensor(last), 0.5, 0.5
    )
    assert found.tolist() == expected


def test_differential_advantages():
    # The errors are 2, 4 and 9 with no discount, which is -3, -1 and 4 about their mean.
    rewards, values, next_values = tensor([[1.0, 2, 3], [1, 2, 4], [2, 4, 10]])
    for offset in (0, 100):
        found = differential_advantages(
            rewards + offset, values, next_values, tensor([F, T, T]), 0.5
        )
        assert found.tolist() == [-3 - 1 / 2, -1, 4]


def test_lambda_one_gives_the_reward_to_go():
    values, end = tensor([7.0, -3, 5]), tensor([F, F, T])
    found = generalized_advantages(tensor([1.0, 2, 4]), values, values.roll(-1) * ~end, end, 0.5, 1)
    assert (found + values).tolist() == [3, 4, 4]


@pytest.mark.parametrize("length", [1, 2, 7, 64, 65])
def test_discounted_sum_equals_the_recurrence(length):
    terms, discounts = np.random.default_rng(length).random((2, length))
    expected = [0.0]
    for term, discount in zip(terms[::-1], discounts[::-1], strict=True):
        expected.insert(0, term + discount * expected[0])
    assert discounted_sum(terms, discounts) == pytest.approx(expected[:-1])


@pytest.mark.parametrize(
    ("ratio", "advantage", "clip_range", "loss", "slope"),
    [
        (1.1, 2, 0.2, -2.2, -2.2),
        (1.5, 2, 0.2, -2.4, 0),
        (0.5, 2, 0.2, -1.0, -1.0),
        (1.5, -2, 0.2, 3.0, 3.0),
        (0.5, -2, 0.2, 1.6, 0),
        (1.5, 2, math.inf, -3.0, -3.0),
    ],
)
def test_clipped_surrogate(ratio, advantage, clip_range, loss, slope):
    log_ratio = tensor([math.log(ratio)], requires_grad=True)
    found = losses.clipped_surrogate_loss(log_ratio, tensor([float(advantage)]), clip_range)
    found.backward()
    assert (found.item(), log_ratio.grad.item()) == pytest.approx((loss, slope))


def test_losses_are_means_over_all_that_their_inputs_broadcast_to():
    advantages = tensor([[1.0, 2], [3, 6]])
    assert losses.clipped_surrogate_loss(torch.zeros(2, 1), advantages, 0.2) == -3
    with pytest.warns(UserWarning, match="target size"):
        assert losses.squared_error_loss(torch.zeros(2, 1), advantages) == 12.5


def test_value_loss_and_diagnostics():
    assert losses.squared_error_loss(tensor([1.0, 2]), tensor([2.0, 5])) == 5
    log_ratio = torch.log(tensor([2, 0.5, 1.1, 1]))
    assert losses.approximate_kl(log_ratio).mean() == pytest.approx((0.6 - math.log(1.1)) / 4)
    assert losses.is_clipped(log_ratio, 0.2).tolist() == [1, 1, 0, 0]


def test_standardize():
    assert standardize(tensor([1.0, 3, 5])).tolist() == pytest.approx([-1, 0, 1])
    assert standardize(tensor([4.0])).tolist() == [4]
    assert standardize(tensor([4.0, 4])).tolist() == [0, 0]


def test_pooled_moments_are_those_of_all_the_rows():
    rows = np.random.default_rng(0).normal(1000, 2, (30, 3))
    pooled = pool(*(Moments(len(part), part.mean(0), part.var(0)) for part in np.split(rows, [7])))
    assert pooled.samples == 30
    np.testing.assert_allclose([pooled.mean, pooled.variance], [rows.mean(0), rows.var(0)])


@pytest.mark.parametrize(("mean", "variance", "scale"), [(1, 9, 3), (-50, 0, 5), (0, 0, 1)])
def test_return_scale(mean, variance, scale):
    assert return_scale(Moments(10, np.array([mean]), np.array([variance]))) == scale


def test_schedules():
    assert [linear((4, 2), fraction) for fraction in (0, 0.25, 1, 1.5)] == [4, 3.5, 2, 2]
    assert linear(4, 0.5) == 4


def test_neighbouring_seeds_and_ranks_share_no_environment():
    places = [(0, 0), (1, 0), (0, 1)]
    seeds = [
        s for seed, rank in places for s in spawn_seeds(8, seed, RandomStream.ENVIRONMENTS, rank)
    ]
    assert len(set(seeds)) == 24
