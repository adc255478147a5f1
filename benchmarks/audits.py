"""Train policies with known faults and without, and audit them. It takes a few minutes.

Usage: python benchmarks/audits.py [TASK ...]
"""

import logging
import sys
import time

import gymnasium as gym
import lightning
import numpy as np
from brought import Rig
from gymnasium import spaces

from ppo_lightning import PPOModule, audit


class Prices(gym.Env):
    """Hold a short, no or long position for 200 days of one random walk, which `series` chooses.

    It shows the last eight changes of the price. They predict nothing, but they identify the day.
    """

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (8,)), spaces.Discrete(3)

    def __init__(self, series=0):
        self.changes = np.random.default_rng(series).normal(size=208).astype(np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day = 8
        return self.changes[:8], {}

    def step(self, action):
        reward, self.day = (action - 1) * float(self.changes[self.day]), self.day + 1
        return self.changes[self.day - 8 : self.day], reward, False, self.day == 208, {}


TASKS = {
    "Rig": lambda seed: PPOModule(
        Rig, total_timesteps=100_000, seed=seed, network={"critic_only_keys": ["hidden"]}
    ),
    "Prices": lambda seed: PPOModule(
        Prices, total_timesteps=100_000, seed=seed, evaluation={"kwargs": {"series": seed}}
    ),
    "CartPole": lambda seed: PPOModule("CartPole-v1", total_timesteps=100_000, seed=seed),
    "Pendulum": lambda seed: PPOModule("Pendulum-v1", total_timesteps=100_000, seed=seed),
}

if __name__ == "__main__":
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    for name in sys.argv[1:] or TASKS:
        for seed in range(500, 505):
            module = TASKS[name](seed)
            lightning.Trainer(accelerator="cpu", barebones=True).fit(module)
            began = time.perf_counter()
            result = audit(module)
            print(
                f"{name}, seed {seed}, audited in {time.perf_counter() - began:.1f} s\n{result}\n"
            )
