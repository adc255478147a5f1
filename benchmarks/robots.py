"""A toy with the shapes of a legged robot, as a tensor simulator, and its form for rsl_rl.

Its physics is nearly free, so a timing shows the learner's own cost. Twelve joints push a body that
must follow a commanded velocity without tipping over. The best return is a little under 1,000.
"""

import numpy as np
import torch
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, VectorEnv

JOINTS = 12
# The columns of an observation. The last four are noise.
ANGLES, SPEEDS, LAST_ACTION = (slice(k * JOINTS, (k + 1) * JOINTS) for k in range(3))
VELOCITY, TILT, COMMAND, NOISE = slice(36, 39), slice(39, 41), slice(41, 44), slice(44, 48)


class Robots(VectorEnv):
    """It resets within the step and reuses its buffers. On a GPU, a step is one CUDA graph."""

    single_observation_space = Box(-np.inf, np.inf, (48,))
    single_action_space = Box(-np.inf, np.inf, (JOINTS,))
    max_episode_length = 1000

    def __init__(self, num_envs=4096, device="cpu"):
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.num_envs, self.device = num_envs, torch.device(device)
        rng = torch.Generator().manual_seed(0)
        self._levers = (torch.randn(JOINTS, 5, generator=rng) / 3).to(device)
        with self.device:
            self.state, self._final = torch.zeros(num_envs, 48), torch.zeros(num_envs, 48)
            self._action, self._reward = torch.zeros(num_envs, JOINTS), torch.zeros(num_envs)
            self.age = torch.zeros(num_envs, dtype=torch.long)
            self._fallen, self._late = torch.zeros(2, num_envs, dtype=torch.bool)
        self._run = self._simulate
        if self.device.type == "cuda":
            self._simulate()
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                self._simulate()
            self._run = graph.replay

    def _fresh_states(self):
        states = torch.randn_like(self.state) / 10
        states[:, COMMAND] *= 5
        return states

    def _simulate(self):
        old, new, action = self.state, self._final, self._action
        new[:, SPEEDS] = 0.6 * old[:, SPEEDS] + 2 * action.clamp(-10, 10) - 4 * old[:, ANGLES]
        new[:, ANGLES] = old[:, ANGLES] + new[:, SPEEDS] / 20
        force, torque = (new[:, ANGLES].sin() @ self._levers).split([3, 2], 1)
        new[:, VELOCITY] = velocity = 0.9 * old[:, VELOCITY] + 0.2 * force
        sway = 0.02 * velocity[:, :2] * velocity[:, 2:] + 0.01 * torch.randn_like(torque)
        new[:, TILT] = 1.04 * old[:, TILT] + 0.08 * torque + sway
        new[:, LAST_ACTION], new[:, COMMAND] = action, old[:, COMMAND]
        new[:, NOISE] = torch.randn_like(old[:, NOISE])
        miss = (velocity - old[:, COMMAND]).square().sum(1)
        jerk = (action - old[:, LAST_ACTION]).square().sum(1).clamp(max=100)
        self._reward[:] = torch.exp(-4 * miss) - 0.005 * jerk
        self.age += 1
        self._fallen[:] = (new[:, TILT].abs() > 1).any(1)
        self._late[:] = (self.age >= self.max_episode_length) & ~self._fallen
        done = self._fallen | self._late
        self.state[:] = torch.where(done[:, None], self._fresh_states(), new)
        self.age.masked_fill_(done, 0)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            torch.manual_seed(seed)
        self.state[:], self.age[:] = self._fresh_states(), 0
        return self.state, {}

    def step(self, actions):
        self._action[:] = actions
        self._run()
        return self.state, self._reward, self._fallen, self._late, {"final_obs": self._final}


class RslRlRobots:
    """`Robots` in rsl_rl's `VecEnv` protocol."""

    num_actions, max_episode_length = JOINTS, Robots.max_episode_length

    def __init__(self, num_envs=4096, device="cpu"):
        self._robots, self.cfg = Robots(num_envs, device), {}
        self.num_envs, self.device = num_envs, device
        self._robots.reset()

    @property
    def episode_length_buf(self):
        return self._robots.age

    @episode_length_buf.setter
    def episode_length_buf(self, ages):
        self._robots.age[:] = ages

    def get_observations(self):
        from tensordict import TensorDict

        return TensorDict({"policy": self._robots.state.clone()}, [self.num_envs])

    def step(self, actions):
        _, rewards, fallen, late, _ = self._robots.step(actions)
        return self.get_observations(), rewards, fallen | late, {"time_outs": late}
