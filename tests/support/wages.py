"""Environments whose score is known, whatever the policy."""

import math
import os
import signal
import sys
from pathlib import Path

import gymnasium
import numpy as np

MODEL = {"env": f"{__name__}:Paid", "total_timesteps": 8, "n_steps": 2, "n_epochs": 2}


class Paid(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1), gymnasium.spaces.Discrete(2)

    def __init__(self, wage=0.0):
        self.wage = wage

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), self.wage, True, False, {}


class Troubled(Paid):
    """While there is a file `trouble`, a step goes wrong as `how` says."""

    def __init__(self, how, wage=0.0):
        self.how = how if Path("trouble").exists() else None
        super().__init__(math.nan if self.how == "nan" else wage)

    def step(self, action):
        if self.how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.how == "exit":
            sys.exit(3)
        return super().step(action)
