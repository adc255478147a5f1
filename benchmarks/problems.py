"""The environments and wrappers that the tasks need, and that no package has."""

import time

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.wrappers import TransformObservation, TransformReward
from pettingzoo.utils import BaseParallelWrapper


def scale_rewards(env, factor):
    return TransformReward(env, lambda reward: factor * reward)


def cartpole_without_velocities():
    env = gymnasium.make("CartPole-v1")
    return TransformObservation(env, lambda o: o[::2], Box(-np.inf, np.inf, (2,)))


class Errand(gymnasium.Env):
    """Remember a door and an amount shown at the start, wait while doors lock, then deliver.

    The best return is 2. Without memory it is at most 1.
    """

    observation_space = Dict(door=Discrete(4), amount=Box(-1, 1, (1,)), clock=Discrete(5))
    action_space = Dict(door=Discrete(4), amount=Box(-1, 1, (1,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._door, self._clock = int(self.np_random.integers(1, 4)), 0
        self._amount = self.np_random.choice([-0.5, 0.5], 1).astype(np.float32)
        return {"door": self._door, "amount": self._amount, "clock": 0}, self._lock()

    def _lock(self):
        self._open = self.np_random.random(4) < 0.5
        self._open[self._door if self._clock == 4 else 0] = True
        self._open |= self._clock == 4 and np.arange(4) > 0
        return {"action_mask": self._open}

    def step(self, action):
        if not self._open[action["door"]]:
            raise RuntimeError("that door is locked")
        done, self._clock = self._clock == 4, min(self._clock + 1, 4)
        error = abs(float(action["amount"][0] - self._amount[0]))
        reward = done * ((action["door"] == self._door) + 1 - error)
        observation = {"door": 0, "amount": np.zeros(1, np.float32), "clock": self._clock}
        return observation, reward, done, False, self._lock()


class Timed(BaseParallelWrapper):
    """Sums the time that this process spends in `env.step`."""

    seconds = 0.0

    def step(self, actions):
        started = time.perf_counter()
        outcome = self.env.step(actions)
        Timed.seconds += time.perf_counter() - started
        return outcome
