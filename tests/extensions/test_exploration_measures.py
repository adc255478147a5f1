import numpy as np
import pytest

from ppo_lightning.algorithm.adaptation import cost_of_noise, sparsity
from ppo_lightning.algorithm.noise import colored
from ppo_lightning.extensions.exploration.distances import (
    Transitions,
    distance_scale,
    is_first_visit,
    novelty,
)
from ppo_lightning.extensions.exploration.goal_shaping import distance_to_rewarded_states
from ppo_lightning.extensions.exploration.progress import (
    follows_state,
    is_progress,
    next_boost,
    prize_threshold,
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
STATES = np.random.default_rng(1).normal(100, 1, (2000, 3))


@pytest.mark.parametrize("unit", [1e-6, 1, 1e9])
@pytest.mark.parametrize("noise", [0, 0.01])
def test_a_prize_stands_out_and_a_saving_of_control_cost_does_not(unit, noise):
    rng = np.random.default_rng(0)
    actions, errors = rng.uniform(-1, 1, (2000, 2)), noise * rng.standard_normal(2000)
    rewards = -0.05 * np.square(actions).sum(1) + errors + 10 * (np.arange(2000) < 100)
    # Doing nothing earns the noise alone.
    assert errors.max() < prize_threshold(STATES, actions, unit * rewards, LAST) / unit < 1


def test_avoiding_a_penalty_is_no_prize_and_a_cost_of_each_step_gives_a_threshold_below_0():
    no_actions, rewards = np.zeros((2000, 0)), -1 - 9.0 * (np.arange(2000) % 7 == 0)
    assert -1 < prize_threshold(STATES, no_actions, rewards, LAST) < -0.999


def test_there_is_no_search_where_rewards_follow_the_state_or_are_often_positive():
    actions, t = np.random.default_rng(0).uniform(-1, 1, (2000, 2)), np.arange(2000)
    cost = np.square(actions).sum(1)
    for rewards in np.sin(t / 20) - cost, np.ones(2000), 1.0 * (t % 4 == 0), 1 - cost:
        assert prize_threshold(STATES, actions, rewards, LAST) is None


@pytest.mark.parametrize("unit", [1e-6, 1e9])
@pytest.mark.parametrize("edge", [0, 0.2])
def test_a_dense_reward_is_seen_under_noise_that_is_five_times_its_size(unit, edge):
    rng = np.random.default_rng(0)
    positions = rng.choice([-1.0, 1], (2000, 1))
    profits = positions[:, 0] * (edge * (100 - STATES[:, 0]) + rng.standard_normal(2000))
    assert (prize_threshold(STATES, positions, unit * profits, LAST) is None) == bool(edge)


def test_pure_noise_is_seldom_taken_for_a_dense_reward_however_many_columns_there_are():
    rng = np.random.default_rng(0)
    states, actions = rng.standard_normal((500, 64)), rng.standard_normal((500, 20))
    assert sum(follows_state(rng.standard_normal(500), states, actions) for _ in range(300)) <= 3


@pytest.mark.parametrize("shape", [(1024, 2000), (128, 17)])
def test_more_dimensions_than_the_samples_can_fit_do_not_explain_everything(shape):
    actions, t = np.random.default_rng(0).uniform(-1, 1, shape), np.arange(shape[0])
    assert prize_threshold(STATES[t], actions, -np.square(actions).sum(1), t < 0) > 0
    assert prize_threshold(STATES[t], actions, np.sin(t / 20), t < 0) is None


def test_the_boost_grows_without_progress_to_a_limit_and_falls_back_to_1():
    assert [next_boost(one, False) for one in (1, 4.9)] == [1.3, 5]
    assert [next_boost(one, True) for one in (5, 2)] == [1.25, 1]


def test_passing_through_a_goal_is_progress_only_if_the_reward_is_not_for_staying():
    assert is_progress(0.03, must_stay=False) and not is_progress(0.03, must_stay=True)


def heading_for(goals, before, after, lasts):
    """The distances of some steps, in a run that has visited the corners of a square."""
    corners = np.array([[-1.0, -1], [-1, 1], [1, -1], [1, 1]])
    steps = Transitions(np.array(before), np.array(after), corners, np.ones(2))
    return distance_to_rewarded_states(steps, np.array(goals), lasts)[0]


def test_a_column_on_which_the_goals_disagree_does_not_count():
    states = [[1.0, 0], [1, 5], [-1, 0]]
    distances = heading_for([[1.0, -1], [1, 1]], states, states, False)
    assert distances == pytest.approx([0, 0, 2**0.5])


def test_rushing_through_a_goal_counts_as_leaving_it_only_if_the_reward_is_for_staying():
    before, after = [[0.0, 0], [-0.01, 0], [0.01, 0]], [[0.0, 0]] * 3
    assert heading_for([[0.0, 0]], before, after, False).tolist() == [0, 0, 0]
    # Ten steps on, the last two are 0.1 away in one of the two columns.
    assert heading_for([[0.0, 0]], before, after, True) == pytest.approx([0, *[0.1 / 2**0.5] * 2])
