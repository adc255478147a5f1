"""Coloured noise and the novelty bonus in a run, and the horizon that follows the episodes."""

import itertools

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from benchmarks.brought import Dock
from benchmarks.disguises import noisy_reward, other_origin
from benchmarks.problems import BitFlipping, Chain, Maze, Parking, ShuffledChain, Trading
from ppo_lightning import PPOModule
from tests.support.envs import Bandit, Counter, Recall
from tests.support.games import Signal
from tests.support.processes import on_two_ranks
from tests.support.running import differences, fit, fit_and_save, small, watch, weights

EXPLORING = {"exploration": {"noise_exponent": 1.0, "novelty": 1.0}}


def kept(module):
    """The state of the novelty bonus."""
    return module.live_run.state.features["novelty"]["groups"][0]


def test_only_with_the_bonus_is_a_long_chain_solved():
    def score(**settings):
        return fit(PPOModule(Chain, total_timesteps=30_000, seed=0, **settings)).evaluate(1)

    assert score().mean_return == pytest.approx(0.86)
    assert score(exploration={"novelty": 0, "noise_exponent": 0}).mean_return == 0


def test_a_search_grows_until_it_solves_a_chain_whose_actions_vary():
    modules = (
        PPOModule(lambda: ShuffledChain(16), total_timesteps=100_000, seed=s) for s in range(3)
    )
    assert any(fit(one).evaluate(1).mean_return == pytest.approx(0.84) for one in modules)


def test_a_goal_in_the_observation_is_followed_before_it_is_ever_reached():
    def success(**settings):
        module = fit(
            PPOModule(lambda: BitFlipping(10), total_timesteps=150_000, seed=0, **settings)
        )
        return module.evaluate(100).mean_return

    assert success() > 0.8 > 0.3 > success(exploration={"novelty": 0})


@pytest.mark.parametrize(
    ("env", "rollouts", "least"),
    [
        (Maze, 60, 9),
        (lambda: noisy_reward(Parking()), 30, 9),
        (lambda: other_origin(Parking()), 30, 9),
        (Dock, 70, 7),
    ],
)
def test_a_goal_is_found_despite_a_cost_of_effort_whether_it_is_far_or_near(env, rollouts, least):
    # A search can fail, and which one does depends on how the processor rounds.
    modules = (PPOModule(env, total_timesteps=200_000, seed=seed) for seed in range(3))
    assert any(fit(one, max_epochs=rollouts).evaluate(10).mean_return > least for one in modules)


def test_a_search_that_finds_nothing_at_the_centre_starts_afresh():
    def after(rollouts):
        module = fit(PPOModule(Dock, total_timesteps=12 * 1024, seed=0), max_epochs=rollouts)
        action, _ = module.predict(np.float32([1, 1, 0, 0]))
        return kept(module)["inward"], module.actor.log_std.exp().tolist(), abs(action).max()

    (before, narrow, pushing), (later, wide, still) = after(4), after(5)
    assert before and not later and still < pushing / 20
    assert max(narrow) < 0.8 and wide == pytest.approx([1.2, 1.2], 0.01)


# With seed 24, the starts are two steps' moves from the centre.
@pytest.mark.parametrize("seed", [0, 24])
def test_a_search_leads_outward_at_once_if_the_episodes_start_at_the_centre(seed):
    state = kept(fit(PPOModule(Maze, total_timesteps=200_000, seed=seed), max_epochs=1))
    assert state["boost"] > 1 and not state["inward"]


@pytest.mark.parametrize(("pay", "searches"), [(0, True), (1, False), (-1, False)])
def test_there_is_no_search_where_the_length_of_an_episode_is_its_reward(pay, searches):
    def make():
        return Bandit(score=lambda _, a: pay - 0.1 * a @ a, length=5)

    module = fit(PPOModule(make, seed=0), max_epochs=1)
    assert (kept(module).get("boost", 1) > 1) == searches


def test_there_is_no_search_where_the_reward_is_dense_but_noisy():
    assert kept(fit(PPOModule(Trading, seed=0), max_epochs=1))["prize"] is None


@pytest.mark.parametrize(("later", "has_bonus"), [(0, True), (1, False)])
def test_the_bonus_outlasts_its_schedule_only_where_no_reward_has_been_found(later, has_bonus):
    def visited(rollouts):
        calls = itertools.count()

        def make():
            return Bandit(score=lambda o, _: 0 if next(calls) < 128 else later, length=10**6)

        options = {"env_options": {"max_episode_steps": 8}, "n_steps": 16, "n_epochs": 1}
        module = PPOModule(make, total_timesteps=1280, seed=0, **options)
        return kept(fit(module, max_epochs=rollouts))["visited"]

    # The schedule ends halfway, and the sample of states changes only while there is a bonus.
    assert visited(7).equal(visited(8)) != has_bonus


@pytest.mark.parametrize(("paid", "has_stayed"), [(4, False), (16, True)])
def test_a_reward_for_staying_is_progress_once_a_whole_trajectory_has_earned_it(paid, has_stayed):
    def make(index=0):
        """From its second rollout on, one environment is paid for the first steps of each."""
        own = itertools.count()

        def score(observation, action):
            t = next(own)
            return float(index == 0 and t >= 16 and t % 16 < paid)

        return Bandit(score=score, length=10**6)

    options = {"index_key": "index", "stagger": False}
    module = PPOModule(make, n_steps=16, n_epochs=1, env_options=options, seed=0)
    state = kept(fit(module, max_epochs=3))
    assert state["lasts"] and state["has_stayed"] == (state["boost"] == 1) == has_stayed


def parking():
    return PPOModule(Parking, total_timesteps=200_000, seed=0)


def test_a_search_resumes_exactly():
    whole = fit_and_save(parking(), "whole", max_epochs=12)
    half = fit_and_save(part := parking(), "parts", max_epochs=9)
    # One step before it parked, the puck was near the origin and slow.
    assert abs(kept(part)["goals"]).max() < 0.5
    assert differences(whole, fit_and_save(parking(), "parts", ckpt_path=half, max_epochs=12)) == []


def test_a_search_resumes_exactly_with_images_categories_and_memory():
    space = Dict(at=Box(-1, 1, (1,)), kind=Discrete(3), view=Box(0, 255, (7, 7, 3), np.uint8))

    def make():
        return Bandit(space, score=lambda o, a: 10 * (o["at"][0] > 0.97) - 0.1 * a @ a, length=9)

    def module():
        homing = {"exploration": {"novelty": 0.5, "only_if_sparse": True}, "engine": "torch"}
        return small(make, total_timesteps=384, network={"memory": "gru"}, **homing)

    whole, half = fit_and_save(module(), "whole"), fit_and_save(part := module(), "p", max_epochs=2)
    assert len(kept(part)["goals"])
    assert differences(whole, fit_and_save(module(), "p", ckpt_path=half)) == []


def parked_on_two_ranks(rank):
    module = fit(parking(), strategy="ddp", devices=2, max_epochs=9)
    return weights(module).tolist(), kept(module)["goals"].tolist()


def test_processes_share_the_goals_that_they_find():
    first, second = on_two_ranks(parked_on_two_ranks)
    assert first == second


def test_states_that_recur_are_counted_and_others_are_not():
    def visits(env):
        return kept(fit(small(env, total_timesteps=128, **EXPLORING))).get("visits")

    # It shows the step's number, and 32 episodes pass each of four.
    counts = visits(lambda: Counter(4, True, False))
    assert counts[counts > 0].tolist() == [32] * 4
    assert visits("Pendulum-v1") is None


def test_the_logged_return_is_the_environments_own():
    watcher = watch(small(lambda: Counter(length=5, reward=2.0), **EXPLORING))
    assert watcher.series("rollout/ep_rew_mean") == [10]


def test_the_noise_carries_over_between_one_environments_steps_only():
    options = {"n_envs": 2, "n_steps": 1024, "total_timesteps": 1, "n_epochs": 1}
    (rollout,) = watch(small(lambda: Bandit(length=10**6), **options, **EXPLORING)).rollouts
    first, second = rollout.actions.view(2, -1).numpy()
    assert np.corrcoef(first[1:], first[:-1])[0, 1] > 0.6
    assert abs(np.corrcoef(np.diff(first), np.diff(second))[0, 1]) < 0.1


def picture():
    return Bandit(Box(0, 255, (7, 7, 3), np.uint8), length=3)


@pytest.mark.parametrize("env", [Recall, Signal, picture])
def test_it_changes_the_update_and_resumes_exactly(env):
    settings = {"total_timesteps": 384, "engine": "torch", "network": {"memory": "gru"}}
    whole = fit_and_save(module := small(env, **settings, **EXPLORING), "whole")
    half = fit_and_save(small(env, **settings, **EXPLORING), "parts", max_epochs=2)
    resumed = fit_and_save(small(env, **settings, **EXPLORING), "parts", ckpt_path=half)
    assert differences(whole, resumed) == []
    # Recall's states are all visited equally often, so only the noise changes that one.
    without = small(env, **settings, exploration={"noise_exponent": float(env is not Recall)})
    assert not weights(fit(without)).equal(weights(module))


class Ramp(Counter):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.t + self.np_random.random() / 10, *rest


def with_rewards_on_one_rank(rank):
    options = {"novelty": [1, 0, 0], "only_if_sparse": True}
    env = Ramp if rank else Counter
    module = small(lambda: env(10**6), total_timesteps=1024, exploration=options)
    fit(module, strategy="ddp", devices=2)
    return weights(module).tolist(), kept(module)["visits"].sum().item()


def test_the_bonus_stops_waiting_in_all_processes_at_once():
    first, second = on_two_ranks(with_rewards_on_one_rank)
    assert first == second and 512 <= first[1] < 600


def pushing(price, **settings):
    def make():
        space = Box(-1, 1, (3,))
        return Bandit(action_space=space, score=lambda _, a: -price * a @ a, length=10**6)

    noise = {"exploration": {"fit_noise": True}, "network": {"log_std_init": 0}, "ent_coef": 0.5}
    return small(make, total_timesteps=384, **noise | settings)


@pytest.mark.parametrize(("price", "factor"), [(0, 1), (1, 3**-0.7)])
def test_noise_and_its_bonus_are_lowered_only_where_it_costs_reward(price, factor):
    row = watch(module := pushing(price, learning_rate=1e-9)).metrics[-1]
    assert module.actor.log_std.exp().tolist() == pytest.approx([factor] * 3, 1e-4)
    bonus = row["train/loss"] - row["train/policy_gradient_loss"]
    bonus -= module.settings.vf_coef * row["train/value_loss"]
    assert bonus / row["train/entropy_loss"] == pytest.approx(0.5 * factor**0.75, 1e-3)


def test_lowered_noise_resumes_exactly():
    whole, half = fit_and_save(pushing(1), "whole"), fit_and_save(pushing(1), "parts", max_epochs=2)
    assert differences(whole, fit_and_save(pushing(1), "parts", ckpt_path=half)) == []
