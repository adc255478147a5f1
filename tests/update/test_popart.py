"""With `update.popart`, a critic's values keep their meaning as the reward scale changes."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

from tests.support.running import differences, fit, fit_and_save, small, weights

POPART = {"update": {"popart": True}}
ONE_ROLLOUT = {"n_envs": 1, "n_steps": 32, "batch_size": 32}


class Jackpot(gymnasium.Env):
    """Its episodes have one step, which pays ± `first` in the first 32 and then ± 7."""

    observation_space, action_space = Box(-1, 1, (1,)), Discrete(2)

    def __init__(self, first):
        self._first, self._steps = first, 0

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        self._steps += 1
        size = self._first if self._steps <= 32 else 7
        return np.ones(1, np.float32), size * (-1.0) ** self._steps, True, False, {}


class Squashed(nn.Module):
    """A critic whose last linear layer does not give its output."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 1)

    def forward(self, features):
        return self.layer(features).tanh()


def shrinkage(first, engine, popart=True, **settings):
    """The factor on the critic's output over two rollouts, in which it learns nothing."""
    settings |= {"update": {"popart": popart}, "normalize": {"observations": False}}
    settings |= {"total_timesteps": 64, "learning_rate": 1e-30, "engine": engine, **ONE_ROLLOUT}
    module = small(lambda: Jackpot(first), **settings)
    before = module.critic(torch.ones(1, 1)).item()
    return fit(module).critic(torch.ones(1, 1)).item() / before


def test_the_critics_output_shrinks_as_the_reward_scale_grows(engine):
    # The returns' standard deviation goes from 1 to sqrt((1 + 49) / 2) = 5.
    assert shrinkage(1, engine) == pytest.approx(1 / 5)
    assert shrinkage(1, engine, popart=False) == pytest.approx(1)


def test_the_first_reward_only_sets_the_scale(engine):
    assert shrinkage(0, engine) == pytest.approx(1)


def test_a_custom_critic_is_rescaled_only_if_it_ends_in_a_linear_layer():
    stack = nn.Sequential(nn.Tanh(), nn.Sequential(nn.Linear(1, 1)))
    assert shrinkage(1, "torch", network={"critic": stack}) == pytest.approx(1 / 5)
    assert shrinkage(1, "torch", network={"critic": Squashed()}) == pytest.approx(1)


def test_a_frozen_critic_is_left_alone():
    module = small("Pendulum-v1", total_timesteps=384, **POPART)
    before = weights(module.critic.requires_grad_(False))
    assert torch.equal(weights(fit(module).critic), before)


def test_both_engines_take_the_same_steps():
    fused, plain, other = (
        weights(fit(small("Pendulum-v1", total_timesteps=384, engine=engine, **settings)))
        for engine, settings in (("fused", POPART), ("torch", POPART), ("fused", {}))
    )
    assert (fused - plain).abs().max() < 1e-4 < (fused - other).abs().max()


def test_it_resumes_exactly():
    def module():
        return small("Pendulum-v1", total_timesteps=384, **POPART)

    whole, half = fit_and_save(module(), "whole"), fit_and_save(module(), "parts", max_epochs=2)
    assert differences(whole, fit_and_save(module(), "parts", ckpt_path=half)) == []
