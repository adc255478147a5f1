import numpy as np
import pytest

from ppo_lightning.algorithm.adaptation import cost_of_noise, sparsity
from ppo_lightning.algorithm.noise import colored
from ppo_lightning.extensions.exploration.distances import (
    distance_scale,
    goal_distance,
    is_first_visit,
    novelty,
)
from ppo_lightning.extensions.exploration.progress import (
    baseline_of,
    gains,
    is_progress,
    next_boost,
)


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
        own, others = states * scale + shift, visited * scale + shift
        found = novelty(own, others, distance_scale(own, own, others))
        assert found == pytest.approx(expected, abs=1e-4)


def test_a_discrete_state_is_the_newer_the_less_it_was_visited():
    often, seldom, never = novelty(np.eye(3), np.eye(3)[[0] * 30 + [1] * 4], np.ones(3))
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


def test_a_column_counts_by_what_carries_over_to_the_next_step():
    t, rng = np.arange(5001), np.random.default_rng(0)
    states = np.column_stack([np.sin(t / 50), rng.standard_normal(len(t)), np.full(len(t), 5)])
    smooth, noise, constant = distance_scale(states[:-1], states[1:], states) * states.std(0)
    assert noise < smooth / 20 and constant == 0


LAST = np.arange(2000) % 100 == 99


@pytest.mark.parametrize("unit", [1e-6, 1, 1e9])
@pytest.mark.parametrize("noise", [0, 0.01])
def test_only_a_prize_is_progress_and_not_a_saving_of_control_cost(unit, noise):
    rng = np.random.default_rng(0)

    def play(size, prizes=0):
        actions = size * rng.uniform(-1, 1, (2000, 2))
        rewards = -0.05 * np.square(actions).sum(1) + noise * rng.standard_normal(2000)
        return actions, unit * (rewards + 10 * (np.arange(2000) < prizes))

    def progresses(actions, rewards):
        found = gains(baseline, actions, rewards, 0)
        return is_progress(baseline, found.mean(), found.std() / len(found) ** 0.5)

    baseline = baseline_of(*play(1, prizes=1), LAST)
    assert baseline.is_sparse and 0 < baseline.prize < 10 * unit
    assert np.divide(baseline.prices, unit) == pytest.approx([0, 0, -0.05, -0.05], abs=noise + 1e-9)
    assert not progresses(*play(0)) and not progresses(*play(1))
    assert progresses(*play(1, prizes=20))


def test_avoiding_a_penalty_is_no_progress_but_ending_a_costly_episode_is():
    no_actions, never = np.zeros((2000, 0)), np.zeros(2000)
    baseline = baseline_of(no_actions, -1 - 9.0 * (np.arange(2000) % 7 == 0), LAST)
    assert baseline.is_sparse and baseline.level == -1
    assert gains(baseline, no_actions, never - 1, never).mean() == 0
    assert gains(baseline, no_actions, never - 1, 100 * LAST).mean() == 1


def test_there_is_no_search_where_rewards_follow_the_state_or_are_often_positive():
    actions, t = np.random.default_rng(0).uniform(-1, 1, (2000, 2)), np.arange(2000)
    for rewards in np.sin(t / 20) - np.square(actions).sum(1), np.ones(2000), 1.0 * (t % 4 == 0):
        assert not baseline_of(actions, rewards, LAST).is_sparse


@pytest.mark.parametrize("shape", [(1024, 2000), (128, 17)])
def test_more_dimensions_than_the_samples_can_fit_do_not_explain_everything(shape):
    actions, t = np.random.default_rng(0).uniform(-1, 1, shape), np.arange(shape[0])
    assert baseline_of(actions, -np.square(actions).sum(1), t < 0).is_sparse
    assert not baseline_of(actions, np.sin(t / 20), t < 0).is_sparse


def test_the_boost_grows_without_progress_to_a_limit_and_falls_back_to_1():
    assert [next_boost(one, False) for one in (1, 4.9)] == [1.3, 5]
    assert [next_boost(one, True) for one in (5, 2)] == [1.25, 1]


def test_the_distance_is_to_the_nearest_goal():
    states, goals = np.array([[0.0, 0, 5], [9, 4, 5]]), np.array([[0.0, 0, 1], [3, 0, 1]])
    # The second is 3 and 4 units from the second goal.
    assert goal_distance(states, goals, np.array([0.5, 1, 0])) == pytest.approx([0, 5 / 3**0.5])
