"""What a second core gains by default, and how busy workers keep a slow simulator. Linux only."""

import argparse
import functools
import logging
import multiprocessing
import os
import statistics
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import lightning
import psutil
from brought import Uneven

from ppo_lightning import PPOModule

WARM_UP, ROUNDS = 2, 3
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
QUIET |= {"enable_model_summary": False}
# The rollouts to time.
DEFAULT_RUNS = {
    "Walker2d-v5": 10,
    "Ant-v5": 8,
    "shimmy:dm_control/walker-walk-v0": 4,
    "mpe2.simple_spread_v4:parallel_env": 8,
    "Pendulum-v1": 20,
    "CartPole-v1": 40,
}


class Timing(NamedTuple):
    steps_per_second: float
    share_waited: float
    mib: float
    checksum: int


class Meter(lightning.Callback):
    """Over whole rollouts with their updates, after the first few."""

    def __init__(self, warm_up, waits, clock):
        self.marks, self._warm_up, self._waits, self._clock = [], warm_up, waits, clock

    def on_train_epoch_end(self, trainer, module):
        if trainer.current_epoch + 1 in (self._warm_up, trainer.max_epochs):
            waited = statistics.fmean(module.envs.get_attr("waited")) if self._waits else 0
            self.marks.append((self._clock(), module.env_steps, waited))

    def on_train_end(self, trainer, module):
        family = [psutil.Process(), *psutil.Process().children()]
        self.mib = sum(one.memory_full_info().pss for one in family) / 2**20


def train(
    env, rollouts, warm_up=WARM_UP, waits=False, clock=time.perf_counter, cores=None, **settings
):
    """Time a run, on those cores if they are given."""
    os.sched_setaffinity(0, cores or os.sched_getaffinity(0))
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    meter = Meter(warm_up, waits, clock)
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=warm_up + rollouts, callbacks=[meter], **QUIET
    )
    trainer.fit(module := PPOModule(env, seed=0, **settings))
    seconds, steps, waited = (last - first for first, last in zip(*meter.marks, strict=True))
    weights = b"".join(one.detach().numpy().tobytes() for one in module.parameters())
    return Timing(steps / seconds, waited / seconds, meter.mib, zlib.crc32(weights))


def apart(function, *args, **kwargs):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *args, **kwargs).result()


def busy_under_stable_baselines(make):
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import SubprocVecEnv

    envs = SubprocVecEnv([make] * 16, "fork")
    model = PPO("MlpPolicy", envs, n_steps=256, batch_size=256, seed=0, device="cpu")
    started = time.perf_counter()
    model.learn(16 * 256)
    seconds, waited = time.perf_counter() - started, statistics.fmean(envs.get_attr("waited"))
    envs.close()
    return waited / seconds


def uneven():
    print("| reset, s | busy | under SubprocVecEnv |\n| --- | --- | --- |")
    for reset in 0.0, 0.5:
        make, options = functools.partial(Uneven, reset), {"vectorization": "async"}
        _, busy, *_ = apart(train, make, 3, 1, True, n_envs=16, n_steps=256, env_options=options)
        print(
            f"| {reset:g} | {busy:.0%} | {apart(busy_under_stable_baselines, make):.0%} |",
            flush=True,
        )


def spread(ratios):
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def two_cores(envs=DEFAULT_RUNS):
    cores = sorted(os.sched_getaffinity(0))
    print("| environment | one core, steps/s | two cores, times that (range) | same weights |")
    print("| --- " * 4 + "|")
    for env in envs:
        pairs = [
            [apart(train, env, DEFAULT_RUNS[env], cores=cores[:count]) for count in (1, 2)]
            for _ in range(ROUNDS)
        ]
        alone = statistics.median(one.steps_per_second for one, _ in pairs)
        ratios = [two.steps_per_second / one.steps_per_second for one, two in pairs]
        is_same = len({run.checksum for pair in pairs for run in pair}) == 1
        print(f"| {env} | {alone:,.0f} | {spread(ratios)} | {is_same} |", flush=True)


def side_by_side():
    first, second, *_ = sorted(os.sched_getaffinity(0))

    def seconds(env, places):
        """Return the seconds that the slower of two simultaneous runs takes for a step."""
        with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
            runs = [pool.submit(train, env, DEFAULT_RUNS[env], cores=cores) for cores in places]
            return max(1 / run.result().steps_per_second for run in runs)

    print("| environment | time on shared cores, over that on a core each |\n| --- | --- |")
    for env in "Walker2d-v5", "Pendulum-v1":
        ratios = [
            seconds(env, [[first, second]] * 2) / seconds(env, [[first], [second]])
            for _ in range(ROUNDS)
        ]
        print(f"| {env} | {spread(ratios)} |", flush=True)


def memory():
    for options in {"vectorization": "sync"}, {"vectorization": "async", "n_workers": 2}:
        mib = apart(train, "Walker2d-v5", 1, n_envs=64, env_options=options).mib
        print(f"64 Walker2d, {options}: {mib:.0f} MiB", flush=True)


PARTS = {
    "uneven": uneven,
    "two-cores": two_cores,
    "side-by-side": side_by_side,
    "memory": memory,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    for part in parser.parse_args().parts or PARTS:
        PARTS[part]()
