"""How time and memory grow with the run, the rollout and the network. Linux only."""

import argparse
import functools
import logging
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import gymnasium
import lightning
import torch
from gymnasium.spaces import Discrete
from gymnasium.wrappers import TransformAction
from threadpoolctl import threadpool_limits

from ppo_lightning import PPOModule


class Meter(lightning.Callback):
    """The seconds, the peak MiB so far and the size in MiB of each rollout with its update."""

    def __init__(self):
        self.seconds, self.peaks = [], {}

    def on_train_epoch_start(self, trainer, module):
        self._started = time.perf_counter()

    def on_train_batch_end(self, trainer, module, outputs, rollout, batch_idx):
        self.seconds.append(time.perf_counter() - self._started)
        self.peaks[module.env_steps] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        tensors = [rollout.observations.features, *filter(torch.is_tensor, vars(rollout).values())]
        self.rollout_mib = sum(tensor.nbytes for tensor in tensors) / 2**20


def train(rollouts, env="CartPole-v1", cores=1, **settings):
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    os.sched_setaffinity(0, range(cores))
    torch.set_num_threads(cores)
    module, meter = PPOModule(env, preset=None, total_timesteps=10**9, seed=0, **settings), Meter()
    # Imported first, so that its BLAS is there to be limited.
    import scipy.linalg  # noqa: F401

    with tempfile.TemporaryDirectory() as folder, threadpool_limits(cores):
        quiet = {"enable_progress_bar": False, "enable_model_summary": False}
        options = {"accelerator": "cpu", "max_epochs": rollouts, "default_root_dir": folder}
        lightning.Trainer(callbacks=[meter], **options, **quiet).fit(module)
    return meter


def train_apart(*args, **kwargs):
    """In a process of its own, whose peak memory is this run's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(train, *args, **kwargs).result()


def long_run():
    print("| engine | peak MiB at 100k steps | at 1M | growth |\n" + "| --- " * 4 + "|")
    # The torch engine makes fewer passes, or its million steps would take ten minutes.
    for engine, settings in {
        "fused": {},
        "torch": {"n_envs": 16, "n_steps": 128, "n_epochs": 1},
    }.items():
        peaks = train_apart(489, engine=engine, **settings).peaks
        early, late = peaks[49 * 2048], peaks[489 * 2048]
        print(f"| {engine} | {early:.0f} | {late:.0f} | {late / early - 1:.1%} |", flush=True)


def tenfold():
    print("| environments x steps | time | rollout's memory | peak MiB |\n" + "| --- " * 4 + "|")
    shapes = (8, 512), (80, 512), (8, 5120)
    rounds = [
        [train_apart(21 if n * t < 5000 else 3, n_envs=n, n_steps=t) for n, t in shapes]
        for _ in range(3)
    ]
    for k, (n_envs, n_steps) in enumerate(shapes):
        ratios = [
            statistics.mean(r[k].seconds[1:]) / statistics.mean(r[0].seconds[1:]) for r in rounds
        ]
        base, meter = rounds[-1][0], rounds[-1][k]
        print(
            f"| {n_envs} x {n_steps} | {statistics.median(ratios):.1f} "
            f"| {meter.rollout_mib / base.rollout_mib:.1f} | {max(meter.peaks.values()):.0f} |"
        )


def many_actions(count):
    return TransformAction(gymnasium.make("CartPole-v1"), lambda a: a % 2, Discrete(count))


def widths():
    print("How many times as fast as torch the fused engine is.")
    columns = [(cores, batch_size) for cores in (1, 2) for batch_size in (64, 1024)]
    names = " | ".join(f"{cores} core(s), minibatch {size}" for cores, size in columns)
    print(f"| network | {names} |\n" + "| --- " * 5 + "|")
    for width, actions in [(64, 2), (256, 2), (1024, 2), (2048, 2), (64, 100), (64, 8000)]:
        ratios = []
        for cores, batch_size in columns:
            settings = {"n_envs": 32, "n_steps": 32, "n_epochs": 2, "batch_size": batch_size}
            settings |= {"cores": cores, "network": {"hidden_sizes": [width, width]}}
            settings["env"] = functools.partial(many_actions, actions)
            fused, autograd = (
                min(
                    train_apart(
                        3 if width + actions > 999 else 8, engine=engine, **settings
                    ).seconds[1:]
                )
                for engine in ("fused", "torch")
            )
            ratios.append(f"{autograd / fused:.2f}")
        print(f"| {width} x {width}, {actions} actions | {' | '.join(ratios)} |", flush=True)


PARTS = {"long-run": long_run, "tenfold": tenfold, "widths": widths}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    # Compile once, here, for all the processes that follow.
    train_apart(1)
    for part in parser.parse_args().parts or PARTS:
        print(f"\n{part}", flush=True)
        PARTS[part]()
