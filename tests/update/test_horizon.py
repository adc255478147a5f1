"""The return up to a time limit, which the preset optimises."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from benchmarks.brought import Capital
from ppo_lightning import PPOError, PPOModule
from tests.support.envs import Counter, Tamper
from tests.support.games import Shifts
from tests.support.running import Spy, differences, fit, fit_and_save, learn, small, watch

FINITE = {"bootstrap": False, "time_aware": True}


def test_it_makes_an_investment_that_pays():
    options = {"info_keys": ["gain"]}
    module = fit(PPOModule(Capital, total_timesteps=40_000, seed=0, env_options=options))
    assert module.evaluate().info["gain"] > 66 - 5


class Orchard(gymnasium.Env):
    """Planting costs 1, and pays 2 four steps later. It truncates at its real end, step 8."""

    observation_space, action_space = Box(0, 8, (5,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._age, self._growing = 0, [0, 0, 0, 0]
        return np.float32([0, *self._growing]), {}

    def step(self, action):
        ripe, *self._growing = *self._growing, int(action)
        self._age += 1
        return np.float32([self._age, *self._growing]), 2 * ripe - action, False, self._age == 8, {}


@pytest.mark.parametrize("is_steady", [False, True])
def test_steps_past_the_limit_count_only_if_the_user_asks_for_a_steady_state(is_steady):
    update = {"bootstrap": True} if is_steady else {}
    module = fit(PPOModule(Orchard, total_timesteps=20_000, seed=0, update=update))
    plants = module.evaluate(1, record=True).trajectories["actions"]
    # Only in a steady state does it plant in the last four steps, what it will never reap.
    assert plants[:3].all() and plants[4:].any() == is_steady


def test_a_blind_critic_values_the_steps_that_are_left(engine):
    module = learn(lambda: Counter(4, pace=0), 6000, gamma=0.5, update=FINITE, engine=engine)
    values = [module.predict_value([0.0], step=step) for step in range(5)]
    assert values == pytest.approx([1.875, 1.75, 1.5, 1, 0], abs=0.02)
    with pytest.raises(PPOError, match="step must be"):
        module.predict_value([0.0], step=-1)


def test_the_hook_gets_values_that_are_scaled_by_the_time_left():
    settings = {"n_envs": 1, "n_steps": 6, "total_timesteps": 12, "learning_rate": 0, "gamma": 1}
    module = small(lambda: Counter(4, pace=0), Spy, update=FINITE, **settings)
    module.critic.body[-1].bias.data.fill_(4)
    fit(module)
    # The second rollout starts in the middle of an episode.
    assert module.values[-1].tolist() == pytest.approx([2, 1, 4, 3, 2, 1])


def test_a_truncation_that_other_episodes_outlive_is_no_time_limit():
    lengths = iter([3, 3, 100, 100, 100, 100])
    module = small(lambda: Counter(next(lengths)), n_envs=3, total_timesteps=96, update=FINITE)
    (rollout,) = watch(module).rollouts
    assert rollout.truncated.any() and (rollout.value_scales[:, 0] == 1).all()


def test_a_failure_of_the_environment_does_not_end_the_return():
    def fail(_):
        raise RuntimeError

    settings = {"n_envs": 1, "n_steps": 4, "total_timesteps": 1, "env_options": {"max_restarts": 9}}
    module = small(lambda: Tamper(Counter(100), 3, fail), update=FINITE, **settings)
    (rollout,) = watch(module).rollouts
    assert rollout.last.tolist() == [False, True, True] and not rollout.truncated.any()


class Ramp(Counter):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.t + self.np_random.random() / 10, *rest


@pytest.mark.parametrize(
    ("terminates", "first", "last"), [(False, 32**2 / 75, 200), (True, 100, 100)]
)
def test_the_horizon_starts_short_and_grows_where_a_time_limit_ends_episodes(
    terminates, first, last
):
    # 400 episodes allow a horizon of 200 steps.
    settings = {"total_timesteps": 12_800, "n_steps": 320, "batch_size": None, "n_epochs": 1}
    update = FINITE | {"fit_horizon": True}
    module = small(lambda: Ramp(32, terminates, not terminates), update=update, **settings)
    horizons = 1 / (1 - np.array(watch(module).series("train/gamma")))
    assert horizons[[0, -1]] == pytest.approx([first, last], rel=0.01)


@pytest.mark.parametrize("env", [lambda: Ramp(7), Shifts])
def test_the_engines_agree_and_each_resumes_exactly(env):
    settings = {"update": FINITE | {"fit_horizon": True}, "total_timesteps": 384}
    settings["env_options"] = {"max_episode_steps": 7}
    critics = []
    for engine in "fused", "torch":
        settings["engine"] = engine
        whole = fit_and_save(module := small(env, **settings), f"whole-{engine}")
        half = fit_and_save(small(env, **settings), engine, max_epochs=1)
        assert not differences(whole, fit_and_save(small(env, **settings), engine, ckpt_path=half))
        critics.append(list(module.policy.critic.parameters()))
    torch.testing.assert_close(*critics, atol=1e-4, rtol=0)


def test_a_given_discount_is_the_one_in_force():
    module = PPOModule(lambda: Ramp(20), total_timesteps=1, gamma=0.95)
    assert watch(module).rollouts[0].gamma == 0.95 and not module.settings.update.bootstrap


def test_a_given_minibatch_sizes_the_rollout():
    settings = PPOModule("CartPole-v1", total_timesteps=100_000, batch_size=4096).settings
    assert settings.n_envs * settings.n_steps == 8 * 4096
