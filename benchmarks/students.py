"""Score a student with a GRU that cannot see the velocity, with a teacher and alone.

A score is the share of the teacher's gain over random actions that the student reaches. Each
budget is a run of its own, with the default settings.
"""

import argparse
import logging

import gymnasium
import lightning
import robots
import torch
from gymnasium.spaces import Box, Dict

from ppo_lightning import PPOModule

EVALUATION_SEED = 10**6


def pendulum():
    space = Dict(sensors=Box(-1, 1, (2,)), velocity=Box(-8, 8, (1,)))
    return gymnasium.wrappers.TransformObservation(
        gymnasium.make("Pendulum-v1"), lambda x: {"sensors": x[:2], "velocity": x[2:]}, space
    )


class SplitRobots(robots.Robots):
    """`Robots` with the body's velocity under a key of its own."""

    single_observation_space = Dict(
        sensors=Box(-torch.inf, torch.inf, (45,)), velocity=Box(-torch.inf, torch.inf, (3,))
    )

    def __init__(self):
        super().__init__(256)

    @staticmethod
    def _split(state):
        sensors = torch.cat(
            [state[:, : robots.VELOCITY.start], state[:, robots.VELOCITY.stop :]], 1
        )
        return {"sensors": sensors, "velocity": state[:, robots.VELOCITY]}

    def reset(self, **arguments):
        return self._split(super().reset(**arguments)[0]), {}

    def step(self, actions):
        state, *outcome, info = super().step(actions)
        return self._split(state), *outcome, {"final_obs": self._split(info["final_obs"])}


# The environment, the teacher's budget, the episodes to score, and the return of random actions.
TASKS = {"pendulum": (pendulum, 100_000, 100, -1230), "robots": (SplitRobots, 1_000_000, 256, 0)}


def trained(task, steps, seed, **settings):
    """Return the trained module, and its mean return."""
    env, _, episodes, _ = TASKS[task]
    module = PPOModule(env, total_timesteps=steps, seed=seed, **settings)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(accelerator="cpu", enable_model_summary=False, **quiet).fit(module)
    return module, module.evaluate(episodes, seed=EVALUATION_SEED).mean_return


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--taught", type=int, nargs="*", default=[], help="budgets with a teacher")
    parser.add_argument("--alone", type=int, nargs="*", default=[], help="budgets without")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(500, 505))
    options = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    _, teacher_steps, _, random = TASKS[options.task]
    keys = ["sensors", "velocity"]
    teacher, best = trained(options.task, teacher_steps, 0, network={"actor_keys": keys})
    print(f"teacher: {best:.4g}")
    student = {"network": {"memory": "gru", "actor_keys": keys[:1]}}
    for name, given in (("taught", teacher), ("alone", None)):
        for steps in getattr(options, name):
            returns = [
                trained(options.task, steps, seed, demonstrations=given, **student)[1]
                for seed in options.seeds
            ]
            shares = ", ".join(f"{(one - random) / (best - random):.3f}" for one in returns)
            print(f"{name}, {steps:,} steps: {shares}", flush=True)


if __name__ == "__main__":
    main()
