"""Stand-ins for robot simulators. `test_simulator_contracts.py` holds them to the real ones.

By default, an episode lasts five steps, each of which pays 1.
"""

import dataclasses
import math
import types

import gymnasium
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space


@dataclasses.dataclass
class OwnBox:
    shape: tuple
    dtype: str = "float32"
    low: float = -math.inf
    high: float = math.inf


@dataclasses.dataclass
class OwnDict:
    spaces: dict


class Mjlab:
    """Like `ManagerBasedRlEnv`: no `spec`, spaces of its own, and buffers that it reuses.

    An observation's first number counts the episode's steps.
    """

    is_vector_env, metadata = True, {"render_modes": [None, "rgb_array"]}

    def __init__(self, num_envs=4, limit=5, device="cpu", groups=("actor", "critic"), **cfg):
        self.num_envs, self.max_episode_length, self.device = num_envs, limit, device
        self.cfg = types.SimpleNamespace(**{"auto_reset": True, "is_finite_horizon": False} | cfg)
        self.single_observation_space = OwnDict({group: OwnBox((2,)) for group in groups})
        self.single_action_space, self._groups, self.extras = OwnBox((1,)), groups, {}
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long, device=device)
        self._place, self._reward = torch.zeros(2, num_envs, device=device)

    @property
    def unwrapped(self):
        return self

    def seed(self, seed):
        torch.manual_seed(seed)

    def observe(self):
        seen = torch.stack([self.episode_length_buf.float(), self._place], 1)
        return {group: seen + number for number, group in enumerate(self._groups)}

    def get_observations(self):
        return self.observe()

    def _restart(self, flags):
        self.episode_length_buf *= ~flags
        self._place.copy_(torch.where(flags, torch.rand_like(self._place), self._place))

    def reset(self, *, seed=None, env_ids=None, options=None):
        if seed is not None:
            self.seed(seed)
        flags = torch.zeros_like(self._place, dtype=torch.bool)
        flags[slice(None) if env_ids is None else env_ids] = True
        self._restart(flags)
        self.extras["log"] = {"Episode_Termination/time_out": flags.sum()}
        return self.observe(), self.extras

    def falls(self):
        return torch.zeros_like(self._place, dtype=torch.bool)

    def step(self, actions):
        self.episode_length_buf += 1
        self._place += 0.1 * actions[:, 0]
        fallen, late = self.falls(), self.episode_length_buf >= self.max_episode_length
        self.extras["log"] = {"Episode_Termination/time_out": late.sum()}
        if self.cfg.auto_reset:
            self._restart(fallen | late)
        return self.observe(), self._reward.fill_(1), fallen, late, self.extras

    def close(self):
        pass


class RslRlEnv:
    """All that rsl_rl's `VecEnv` requires, and no more: no spaces, no `reset` and no `close`."""

    num_actions = 1

    def __init__(self, simulator):
        self._simulator, self.cfg, self.device = simulator, simulator.cfg, simulator.device
        self.num_envs, self.max_episode_length = simulator.num_envs, simulator.max_episode_length

    @property
    def episode_length_buf(self):
        return self._simulator.episode_length_buf

    @episode_length_buf.setter
    def episode_length_buf(self, value):
        self._simulator.episode_length_buf = value

    def get_observations(self):
        return self._simulator.get_observations()

    def step(self, actions):
        observations, rewards, terminated, truncated, extras = self._simulator.step(actions)
        if not self.cfg.is_finite_horizon:
            extras["time_outs"] = truncated
        return observations, rewards, (terminated | truncated).long(), extras


class RslRlWrapper(RslRlEnv):
    """Like mjlab's `RslRlVecEnvWrapper`, whose `reset` takes no seed."""

    def __init__(self, env):
        super().__init__(env)
        self.env, self.unwrapped, self.seed, self.close = env, env.unwrapped, env.seed, env.close
        env.reset()

    def reset(self):
        return self.env.reset()


class ManiSkillTask(gymnasium.Env):
    """Like `BaseEnv`: a batch that never resets itself. Moving past `goal` succeeds.

    `pay` holds the reward of a step beside the goal, and that of a success.
    """

    def __init__(self, num_envs=4, goal=math.inf, pay=(1.0, 1.0)):
        self.num_envs, self.device, self.metadata = num_envs, torch.device("cpu"), {}
        self.single_observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,))
        self.single_action_space = gymnasium.spaces.Box(-1, 1, (1,))
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.elapsed_steps, self._goal, self._pay = torch.zeros(num_envs).int(), goal, pay
        self._place = torch.zeros(num_envs, 1)

    def reset(self, *, seed=None, options=None):
        envs = (options or {}).get("env_idx", slice(None))
        self.elapsed_steps[envs] = self._place[envs] = 0
        return self._place.clone(), {"success": torch.zeros(self.num_envs, dtype=torch.bool)}

    def step(self, action):
        self.elapsed_steps += 1
        self._place += 0.2 * action
        success, (near, at_goal) = self._place[:, 0] > self._goal, self._pay
        rewards = torch.where(success, at_goal, near)
        return self._place.clone(), rewards, success.clone(), success & False, {"success": success}


class ManiSkillTimeLimit(gymnasium.Wrapper):
    """What `gymnasium.make` gives. It is no `TimeLimit`, and no spec holds its limit."""

    def __init__(self, env, max_episode_steps=5):
        super().__init__(env)
        self._max_episode_steps = max_episode_steps

    def step(self, action):
        observation, reward, terminated, _, info = self.env.step(action)
        late = self.unwrapped.elapsed_steps >= self._max_episode_steps
        return observation, reward, terminated, late, info


class ManiSkillVectorEnv(VectorEnv):
    """It declares same-step autoreset, even with `auto_reset=False`."""

    def __init__(self, env, auto_reset=True):
        self._env, self.auto_reset, self.num_envs = env, auto_reset, env.unwrapped.num_envs
        self.metadata, self.device = (
            {"autoreset_mode": AutoresetMode.SAME_STEP},
            env.unwrapped.device,
        )
        self.single_observation_space = env.unwrapped.single_observation_space
        self.single_action_space = env.unwrapped.single_action_space

    @property
    def unwrapped(self):
        return self._env.unwrapped

    def reset(self, *, seed=None, options=None):
        return self._env.reset(seed=seed, options=options)

    def step(self, actions):
        observations, rewards, terminated, truncated, info = self._env.step(actions)
        if (done := terminated | truncated).any() and self.auto_reset:
            finals = {"final_observation": observations.clone(), "final_info": info}
            observations, info = self.reset(options={"env_idx": done.nonzero()[:, 0]})
            info |= finals | {f"_{key}": done for key in finals}
        return observations, rewards, terminated, truncated, info
