"""How busy subprocesses keep a slow simulator, and what they gain on a quick one. Linux only."""

import argparse
import functools
import logging
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import lightning
import psutil
from brought import Uneven

from ppo_lightning import PPOModule

WARM_UP, ROUNDS = 2, 5
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
QUIET |= {"enable_model_summary": False}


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


def train(env, rollouts, warm_up=WARM_UP, waits=False, clock=time.perf_counter, **settings):
    """Steps a second, the share of the time that the environments waited, and MiB in all."""
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    meter = Meter(warm_up, waits, clock)
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=warm_up + rollouts, callbacks=[meter], **QUIET
    )
    trainer.fit(PPOModule(env, seed=0, **settings))
    seconds, steps, waited = (last - first for first, last in zip(*meter.marks, strict=True))
    return steps / seconds, waited / seconds, meter.mib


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
        _, busy, _ = apart(train, make, 3, 1, True, n_envs=16, n_steps=256, env_options=options)
        print(
            f"| {reset:g} | {busy:.0%} | {apart(busy_under_stable_baselines, make):.0%} |",
            flush=True,
        )


def two_workers(preset):
    print("| environment | sync, steps/s | two workers, times that (range) |\n| --- | --- | --- |")
    cases = {"Walker2d-v5": 10, "mpe2.simple_spread_v4:parallel_env": 6, "CartPole-v1": 30}
    for env, rollouts in cases.items():
        pairs = [
            [
                apart(train, env, rollouts, n_envs=8, env_options=options, preset=preset)[0]
                for options in ({}, {"vectorization": "async", "n_workers": 2})
            ]
            for _ in range(ROUNDS)
        ]
        ratios = sorted(b / a for a, b in pairs)
        alone = statistics.median(a for a, _ in pairs)
        spread = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        print(f"| {env} | {alone:,.0f} | {spread} |", flush=True)


def memory():
    for options in {}, {"vectorization": "async", "n_workers": 2}:
        mib = apart(train, "Walker2d-v5", 1, n_envs=64, env_options=options)[2]
        print(f"64 Walker2d, {options or 'sync'}: {mib:.0f} MiB", flush=True)


PARTS = {
    "uneven": uneven,
    "two-workers": functools.partial(two_workers, "auto"),
    "two-workers-plain": functools.partial(two_workers, None),
    "memory": memory,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    for part in parser.parse_args().parts or PARTS:
        PARTS[part]()
