"""Gymnasium's Pendulum as a tensor simulator: one batch on one device, which resets itself."""

import math

import torch
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, VectorEnv

_STEPS, _DT = 200, 0.05


class Pendulums(VectorEnv):
    single_observation_space, single_action_space = Box(-8, 8, (3,)), Box(-2, 2, (1,))

    def __init__(self, num_envs, device):
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.num_envs, self._rng = num_envs, torch.Generator(device)
        self._never = torch.zeros(num_envs, dtype=torch.bool, device=device)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self._rng.manual_seed(seed)
        start = torch.rand(2, self.num_envs, generator=self._rng, device=self._rng.device) * 2 - 1
        self._angle, self._speed, self._steps = math.pi * start[0], start[1], 0
        return self._observe(), {}

    def step(self, actions):
        torque, tilt = actions[:, 0], (self._angle + math.pi) % math.tau - math.pi
        rewards = -(tilt**2 + 0.1 * self._speed**2 + 0.001 * torque**2)
        self._speed = (self._speed + (15 * self._angle.sin() + 3 * torque) * _DT).clamp(-8, 8)
        self._angle, self._steps = self._angle + self._speed * _DT, self._steps + 1
        if self._steps < _STEPS:
            return self._observe(), rewards, self._never, self._never, {}
        info = {"final_obs": self._observe()}
        return self.reset()[0], rewards, self._never, ~self._never, info

    def _observe(self):
        return torch.stack([self._angle.cos(), self._angle.sin(), self._speed], 1)
