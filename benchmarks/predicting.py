"""Time `predict` beside Stable-Baselines3's on one core, for one observation and for 1,000.

The two alternate, and each figure is the median over the rounds, in process time. The `same` rows
give both libraries Stable-Baselines3's default network. In the `default` rows each has its own,
and the preset's may be larger.
"""

import argparse
import statistics
import time

import numpy as np
import stable_baselines3
import threadpoolctl
import torch

from ppo_lightning import PPOModule

SB3_NETWORK = {"hidden_sizes": [64, 64], "activation": "tanh", "layer_norm": False}


def microseconds(model, observation, deterministic):
    calls = 300 if observation.ndim == 1 else 40
    start = time.process_time()
    for _ in range(calls):
        model.predict(observation, deterministic=deterministic)
    return 1e6 * (time.process_time() - start) / calls


def measure(env, networks, rounds, deterministic):
    ours = PPOModule(env, seed=0, network=SB3_NETWORK if networks == "same" else None)
    theirs = stable_baselines3.PPO("MlpPolicy", env, seed=0, device="cpu")
    space = theirs.observation_space
    batch = np.random.default_rng(0).normal(size=(1000, *space.shape)).astype(space.dtype)
    ours.fit_statistics(batch)
    cells = []
    for observation in batch[0], batch:
        pairs = [
            [microseconds(model, observation, deterministic) for model in (ours, theirs)]
            for _ in range(1 + rounds)
        ][1:]
        own, other = map(statistics.median, zip(*pairs, strict=True))
        cells.append(f"{own:.0f} | {other:.0f} | {other / own:.2f}")
    print(f"| {env} | {networks} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", default=["CartPole-v1", "Pendulum-v1", "HalfCheetah-v5"])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--sampled", action="store_true", help="Sample the actions.")
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("| task | networks | 1: ours, us | SB3, us | ratio | 1,000: ours, us | SB3, us | ratio |")
    print("| --- " * 8 + "|")
    with threadpoolctl.threadpool_limits(1):
        for networks in "same", "default":
            for env in options.envs:
                measure(env, networks, options.rounds, not options.sampled)
