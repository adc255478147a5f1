"""With `env_options.duration_key`, a step is discounted by the time that it took."""

import gymnasium
import numpy as np
import pytest
import torch

from benchmarks.brought import Loads
from ppo_lightning import PPOError, PPOModule
from ppo_lightning.algorithm.advantages import differential_advantages
from tests.support.envs import Counter, Tamper
from tests.support.running import Spy, differences, fit, fit_and_save, small, watch, weights

TIMED = {"env_options": {"duration_key": "time"}}


class Slowing(gymnasium.Wrapper):
    """Pays 1 for each of three steps, which take 1, 2 and 0 hours."""

    def __init__(self):
        super().__init__(Counter(3, terminates=True))

    def step(self, action):
        *outcome, _ = self.env.step(action)
        return *outcome, {"time": self.env.t % 3}


def test_returns_are_discounted_by_the_time_that_has_passed(engine):
    settings = {"gamma": 0.5, "gae_lambda": 1.0, "normalize": {"rewards": False}, "n_envs": 1}
    module = fit(small(Slowing, Spy, engine=engine, **settings | TIMED), max_epochs=1)
    returns = (module.estimates[0] + module.values[0])[:3]
    assert returns.tolist() == pytest.approx([1 + 0.5 + 0.5**3, 1 + 0.5**2, 1], abs=1e-5)


def test_the_reward_scale_follows_the_durations():
    settings = {"gamma": 0.5, "n_envs": 1, "n_steps": 30, "batch_size": 30}
    module = fit(small(Slowing, **settings | TIMED), max_epochs=1)
    # Each running return is the reward, plus the one before times this step's discount.
    assert module.policy.reward_scale() == pytest.approx(np.std([1, 1.25, 2.25]), rel=0.03)


def test_the_average_reward_is_per_unit_of_time():
    zeros, last = torch.zeros(2), torch.ones(2, dtype=torch.bool)
    rewards, hours = torch.tensor([3.0, 5.0]), torch.tensor([1.0, 3.0])
    assert differential_advantages(rewards, zeros, zeros, last, 1.0, hours).tolist() == [1, -1]


def test_the_presets_discount_suits_any_unit():
    def trained(unit):
        return weights(fit(PPOModule(lambda: Loads(unit), total_timesteps=2048, seed=0, **TIMED)))

    torch.testing.assert_close(trained(1), trained(4096))


def test_a_gamma_of_your_own_is_per_unit_of_time():
    module = PPOModule(Loads, total_timesteps=1024, gamma=0.9, **TIMED)
    (rollout,) = watch(module).rollouts
    torch.testing.assert_close(rollout.discounts, 0.9 ** rollout.durations.float())


def test_a_resume_keeps_the_unit_of_time():
    def module():
        return PPOModule(Loads, total_timesteps=2048, seed=0, **TIMED)

    whole, half = fit_and_save(module(), "whole"), fit_and_save(module(), "parts", max_epochs=1)
    assert differences(whole, fit_and_save(module(), "parts", ckpt_path=half)) == []


@pytest.mark.parametrize(
    ("info", "message"), [({}, "some step's info has lacked"), ({"time": -1}, "but it was -1")]
)
def test_a_missing_or_negative_duration_is_named(info, message):
    module = small(lambda: Tamper(Slowing(), 20, lambda step: (*step[:4], info)), **TIMED)
    with pytest.raises(PPOError, match=message):
        fit(module)


def test_settings_that_count_steps_are_refused():
    with pytest.raises(PPOError, match="count an episode in steps"):
        small(Loads, update={"bootstrap": False, "time_aware": True}, **TIMED)
