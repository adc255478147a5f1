import numpy as np
import pytest

from ppo_lightning.algorithm.adaptation import cost_of_noise, sparsity
from ppo_lightning.algorithm.noise import colored
from ppo_lightning.extensions.exploration.control_cost import ControlCost
from ppo_lightning.extensions.exploration.distances import is_first_visit, nearness, novelty


@pytest.mark.parametrize("exponent", [0.5, 1, 2])
def test_coloured_noise_has_unit_variance_and_its_spectrum(exponent):
    noise = colored(np.random.default_rng(0).standard_normal((64, 20_000)), exponent)
    assert noise.var(1) == pytest.approx(1, abs=0.05)
    power = np.square(abs(np.fft.rfft(noise, axis=0))).mean(1)[1:32]
    slope = np.polyfit(np.log(np.arange(1, 32)), np.log(power), 1)[0]
    assert slope == pytest.approx(-exponent, abs=0.02)


def test_novelty_is_the_distance_to_the_nearest_states_in_any_units():
    rng = np.random.default_rng(0)
    states, visited = rng.standard_normal((5, 3)), rng.standard_normal((40, 3))
    spread = np.vstack([states, visited]).std(0)
    distances = np.linalg.norm((states[:, None] - visited) / spread, axis=2)
    expected = np.log1p(np.sort(distances)[:, :16].mean(1))
    for scale, shift in (1, 0), ([1e6, 1, 1e-6], [1e7, 0, 0]):
        found = novelty(states * scale + shift, visited * scale + shift)
        assert found == pytest.approx(expected, abs=1e-4)


def test_a_discrete_state_is_the_newer_the_less_it_was_visited():
    often, seldom, never = novelty(np.eye(3), np.eye(3)[[0] * 30 + [1] * 4])
    assert 0 == often < seldom < never


def test_rewards_are_sparse_if_they_are_rare_or_say_nothing_of_the_state():
    last, t = np.arange(1000) == 999, np.arange(1000)
    assert sparsity(np.sin(t / 20), last) < 0.01
    assert sparsity((t > 980) * 1.0, last) == pytest.approx(0.981)
    assert sparsity(np.random.default_rng(0).random(1000), last) > 0.9


def test_a_first_visit_is_the_first_within_its_own_trajectory():
    # Through 0, 1, 1, 0, 2, and then anew through 2, 0, 2.
    states, successors = np.array([[0, 1, 1, 0, 2, 0], [1, 1, 0, 2, 0, 2]])
    last = np.array([0, 0, 0, 1, 0, 1], bool)
    assert is_first_visit(states, successors, last).tolist() == [1, 0, 0, 1, 1, 0]


@pytest.mark.parametrize("unit", [1e-200, 1, 1e30])
def test_the_price_of_noise_is_its_cost_over_the_spread_of_the_rewards(unit):
    t, actions = np.arange(5000), np.random.default_rng(0).choice([0.0, 1.0], (5000, 4))
    last, never = t % 1000 == 999, t < 0
    # The state's part has a spread of 1, and the actions cost 0.15 on average.
    state, cost = 2**0.5 * np.sin(t / 50), 0.075 * actions.sum(1)
    assert cost_of_noise(actions, unit * (state - cost), last, never) == pytest.approx(0.5, 0.02)
    assert cost_of_noise(actions, unit * (state + cost), last, never) == 0
    assert cost_of_noise(actions, np.zeros(5000), last, last) == 0.5


def test_effort_is_alone_until_anything_else_moves_the_reward():
    actions = np.random.default_rng(0).uniform(-1, 1, (2000, 3))
    cost, goal = -0.01 * abs(actions).sum(1) - 5, np.arange(2000) == 7
    assert ControlCost(actions, cost).dominance == pytest.approx(1)
    assert ControlCost(actions, cost + goal).dominance < 1e-6
    # What an action earns is no cost, however well the action explains it.
    assert ControlCost(actions, actions[:, 0]).dominance == 0
    assert (
        ControlCost(actions, np.ones(2000)).dominance
        == ControlCost(actions[:, :0], cost).dominance
        == 0
    )


@pytest.mark.parametrize("shape", [(1024, 2000), (32, 17)])
def test_more_dimensions_than_the_samples_can_fit_do_not_explain_everything(shape):
    rng = np.random.default_rng(0)
    actions = rng.uniform(-1, 1, shape)
    assert ControlCost(actions, -np.square(actions).sum(1)).dominance == pytest.approx(1)
    assert ControlCost(actions, -rng.random(len(actions))).dominance < 1e-6


@pytest.mark.parametrize("price", [0, 0.05])
def test_a_prize_stands_above_rewards_that_are_otherwise_blank(price):
    actions, t = np.random.default_rng(0).uniform(-1, 1, (1000, 2)), np.arange(1000)
    cost = -1 - price * np.square(actions).sum(1)
    rare = 10 * (t == 7) + 6 * (t == 500) - 10 * (t == 900)
    assert t[ControlCost(actions, cost + rare).is_sparse_reward].tolist() == [7, 500]
    for other in 0, rare + np.sin(t / 20), 10 * (t < 900):
        assert not ControlCost(actions, cost + other).is_sparse_reward.any()


def test_nearness_is_to_the_nearest_goal_and_skips_a_column_that_never_varied():
    states, goals = np.array([[0.0, 0, 5], [9, 4, 5]]), np.array([[0.0, 0, 1], [3, 0, 1]])
    # The second is 3 and 4 spreads from the second goal.
    expected = -np.log([0.1, 0.1 + 5 / 3**0.5])
    assert nearness(states, goals, np.array([2, 1, 0])) == pytest.approx(expected)
