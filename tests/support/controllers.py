"""Policies that compute a known function, and a task on which their scores are known."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from torch import nn

from tests.support.running import small


class Formula(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, observation):
        return self.function(observation)


def acting_by(function, env, network=None, **settings):
    """A module whose actor outputs `function` of a batch of raw observations."""
    network = {"actor": Formula(function), **(network or {})}
    if callable(env):
        settings = {"n_envs": 10} | settings
    return small(env, network=network, normalize={"observations": False}, **settings)


class Follow(gymnasium.Env):
    """Match a target, the first of two numbers. Each step loses its error, and `fee`.

    The target is `shown` times what is shown. That starts at random, and is multiplied by `turn` at
    each step. The second number is noise. A step costs the size of its action.
    """

    observation_space, action_space = Box(-np.inf, np.inf, (2,)), Box(-1, 1, (1,))
    resets = 0

    def __init__(self, turn=1.0, shown=1.0, fee=0.0, length=20):
        self._turn, self._shown, self._fee, self._length = turn, shown, fee, length

    def observe(self):
        return np.float32([self._value, self.np_random.normal()])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        Follow.resets += 1
        self._value, self._t = self.np_random.uniform(0.4, 0.6), 0
        return self.observe(), {}

    def step(self, action):
        reward = -abs(float(action[0]) - self._shown * self._value) - self._fee
        self._value, self._t = self._turn * self._value, self._t + 1
        return self.observe(), reward, False, self._t == self._length, {"cost": abs(action[0])}


def follower(kwargs=None, **settings):
    """A module whose action is the first number that `Follow` shows."""
    return acting_by(lambda x: x[:, :1], Follow, env_options={"kwargs": kwargs or {}}, **settings)
