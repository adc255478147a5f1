"""Does each feature learn? A task trains, and its final policy is scored on fresh episodes."""

import argparse
import logging
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import gymnasium
import lightning
import numpy as np
import torch
import yaml
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.wrappers import TransformObservation

from ppo_lightning import PPOModule

CONFIGS = Path(__file__).parent.parent / "configs"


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


def optimum(env_id):
    """The best expected return within the time limit, by dynamic programming on the model."""
    env = gymnasium.make(env_id)
    model, values = env.unwrapped.P, np.zeros(env.observation_space.n)
    for _ in range(env.spec.max_episode_steps or 1000):
        values = np.array(
            [
                max(
                    sum(p * (r + values[s] * (not end)) for p, s, r, end in a)
                    for a in model[state].values()
                )
                for state in range(len(values))
            ]
        )
    return values @ env.unwrapped.initial_state_distrib


class Task(NamedTuple):
    arguments: dict
    goal: str
    episodes: int = 20
    processes: int = 1


def untuned(env, steps, goal, episodes=20, **arguments):
    return Task({"env": env, "total_timesteps": steps, **arguments}, goal, episodes)


# The episodes that score each.
TOY_TEXT = {"FrozenLake-v1": 1000, "CliffWalkingSlippery-v1": 100}
TASKS = {
    "textbook": Task(yaml.safe_load((CONFIGS / "textbook.yaml").read_text())["model"], "-250", 100),
    **{env: untuned(env, 500_000, "optimum", episodes) for env, episodes in TOY_TEXT.items()},
    "no-velocities": untuned(cartpole_without_velocities, 200_000, "under 100"),
    "no-velocities-lstm": untuned(
        cartpole_without_velocities, 200_000, "400", network={"memory": "lstm"}
    ),
    "errand": untuned(Errand, 40_000, "optimum 2", 200, network={"memory": "lstm"}),
    "hopper": untuned("Hopper-v5", 200_000, ""),
    "hopper-two-processes": untuned("Hopper-v5", 200_000, "as one", n_envs=2)._replace(processes=2),
}


def score(task, seed):
    module = PPOModule(**task.arguments, seed=seed)
    strategy = "ddp_fork" if task.processes > 1 else "auto"
    lightning.Trainer(
        accelerator="cpu", devices=task.processes, strategy=strategy, barebones=True
    ).fit(module)
    return module.evaluate(task.episodes, seed=1000 + seed).mean_return


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", help=f"any of {', '.join(TASKS)}; all by default")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    torch.set_num_threads(1)
    print("| task | steps | each seed | mean | goal | seconds a seed |\n" + "| --- " * 6 + "|")
    for name in arguments.tasks or TASKS:
        task, started = TASKS[name], time.perf_counter()
        scores = [score(task, seed) for seed in range(arguments.seeds)]
        seconds = (time.perf_counter() - started) / len(scores)
        goal = f"optimum {optimum(name):.3g}" if name in TOY_TEXT else task.goal
        each = ", ".join(f"{one:.4g}" for one in scores)
        print(
            f"| {name} | {task.arguments['total_timesteps']:,} | {each} "
            f"| {statistics.mean(scores):.4g} | {goal} | {seconds:.0f} |",
            flush=True,
        )
