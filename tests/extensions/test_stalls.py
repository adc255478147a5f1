"""The penalty on actions that change nothing."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Discrete

from benchmarks.problems import Game2048
from ppo_lightning import PPOModule
from tests.support.running import differences, fit, fit_and_save, small, watch

AVOIDING = {"exploration": {"avoid_stalls": True}}


class Ring(gymnasium.Env):
    """Action 1 moves on and earns `pay`. Action 0 does nothing, but with a chance of `drift`."""

    observation_space, action_space = Discrete(5), Discrete(2)

    def __init__(self, pay=1, drift=0):
        self.pay, self.drift = pay, drift

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 0
        return self.place, {}

    def step(self, action):
        self.place = (self.place + int(action or self.np_random.random() < self.drift)) % 5
        return self.place, float(self.pay * action), False, False, {"cost": 0.0}


def test_only_the_steps_that_change_nothing_are_penalised():
    (rollout,) = watch(small(Ring, total_timesteps=1, **AVOIDING)).rollouts
    assert rollout.advantage_shift.tolist() == (-4 * (rollout.actions.flatten() == 0)).tolist()


@pytest.mark.parametrize("options", [{"drift": 0.5}, {"pay": -1}, {"pay": 0}])
def test_nothing_is_penalised_where_waiting_may_pay_or_no_reward_is_known(options):
    module = small(lambda: Ring(**options), n_steps=64, total_timesteps=1, **AVOIDING)
    (rollout,) = watch(module).rollouts
    assert rollout.advantage_shift is None or not rollout.advantage_shift.any()


def test_a_resume_remembers_that_waiting_may_pay():
    def module():
        return small(lambda: Ring(drift=0.1), n_steps=64, total_timesteps=1024, **AVOIDING)

    whole, half = fit_and_save(module(), "whole"), fit_and_save(part := module(), "p", max_epochs=2)
    assert part.live_run.state.features["stalls"] == {"exempt": [0]}
    assert differences(whole, fit_and_save(module(), "p", ckpt_path=half)) == []


def test_a_resume_that_adds_a_constraint_ends_the_penalty():
    def module(**settings):
        return small(Ring, total_timesteps=1024, **AVOIDING, **settings)

    half = fit_and_save(module(), "part", max_epochs=1)
    resumed = fit(module(constraints={"cost": 1}), ckpt_path=half, max_epochs=2)
    assert resumed.live_run.state.features["stalls"] == {"exempt": [0]}


def test_the_preset_has_it_for_a_board_unless_the_policy_has_memory():
    assert PPOModule(Game2048).settings.exploration.avoid_stalls
    assert not PPOModule(Game2048, network={"memory": "gru"}).settings.exploration.avoid_stalls
    assert not PPOModule(Ring).settings.exploration.avoid_stalls


def test_the_board_game_merges_each_pair_once():
    game = Game2048()
    game.reset(seed=0)
    game._powers = [1, 1, 2, 2] + [0] * 12
    board, points, *_ = game.step(0)
    assert points == 4 + 8 and np.argmax(board, 2)[0, :2].tolist() == [2, 3]
