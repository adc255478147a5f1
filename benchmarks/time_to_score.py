"""Processor seconds on one core until the mean of the last 100 training episodes reaches a score.

Each library runs on its own defaults; Stable-Baselines3 also gets VecNormalize on HalfCheetah, as
its documentation advises. Imports are not timed. Compiling is, unless its cache is warm.
"""

import argparse
import logging
import math
import os
import statistics
import time

import lightning
import stable_baselines3
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from ppo_lightning import PPOModule

# The score, and the budget.
TASKS = {"CartPole-v1": (475, 200_000), "HalfCheetah-v5": (1000, 1_000_000)}


def ours(env, score, budget, seed):
    class Stop(lightning.Callback):
        def on_train_epoch_end(self, trainer, module):
            self.reached = trainer.callback_metrics.get("rollout/ep_rew_mean", -math.inf) >= score
            trainer.should_stop |= bool(self.reached)

    module = PPOModule(env, total_timesteps=budget, seed=seed)
    lightning.Trainer(accelerator="cpu", barebones=True, callbacks=[stop := Stop()]).fit(module)
    return module.env_steps if stop.reached else None


def theirs(env, score, budget, seed):
    envs = make_vec_env(env, seed=seed)
    envs = VecNormalize(envs) if env.startswith("HalfCheetah") else envs
    model = stable_baselines3.PPO("MlpPolicy", envs, seed=seed, device="cpu")
    while model.num_timesteps < budget:
        model.learn(model.n_steps, reset_num_timesteps=False)
        if statistics.fmean(episode["r"] for episode in model.ep_info_buffer) >= score:
            return model.num_timesteps
    return None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", help=f"any of {', '.join(TASKS)}; all by default")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    torch.set_num_threads(1)
    print("| environment | score | seed | ppo-lightning | Stable-Baselines3 |")
    print("| --- " * 5 + "|")
    for env in arguments.envs or TASKS:
        score, budget = TASKS[env]
        for seed in range(arguments.seeds):
            cells = []
            for train in (ours, theirs):
                started = time.process_time()
                steps = train(env, score, budget, seed)
                seconds = f"{time.process_time() - started:.1f} s"
                cells.append(f"{seconds}, {steps:,} steps" if steps else f"not within {seconds}")
            print(f"| {env} | {score:,} | {seed} | {' | '.join(cells)} |", flush=True)
