"""Train on default settings, and count how often `unfamiliar` flags the policy's own observations.

It also spoils each feature in turn with -300 and with a NaN, and counts what is flagged. With
`--files`, the exported NumPy, C and ONNX files count too, if the observation is one vector.
"""

import argparse
import ctypes
import logging
import pkgutil
import runpy
import subprocess
import tempfile
from pathlib import Path

import gymnasium
import lightning
import numpy as np

from ppo_lightning import PPOModule


def own_observations(module, env, count, deterministic):
    seen, episodes = [], 0
    while len(seen) < count:
        (observation, _), state, done = env.reset(seed=10_000 + episodes), None, False
        episodes += 1
        while not done:
            seen.append(observation)
            action, state = module.predict(observation, state, deterministic=deterministic)
            observation, _, terminated, truncated, _ = env.step(action)
            done = terminated or truncated
    return seen


def spoiled(space, observation, value):
    row = gymnasium.spaces.flatten(space, observation)
    for place in range(len(row)):
        yield gymnasium.spaces.unflatten(space, np.where(np.arange(len(row)) == place, value, row))


def checks_of_files(module, folder):
    import onnxruntime

    for ending in "py", "c", "onnx":
        module.export(folder / f"policy.{ending}", unfamiliar=True)
    subprocess.run(
        ["cc", "-O2", "-shared", "-fPIC", "policy.c", "-o", "policy.so", "-lm"],
        cwd=folder,
        check=True,
    )
    in_c = ctypes.CDLL(str(folder / "policy.so")).policy_predict
    action = np.zeros(module.policy.layout.actions.width, np.float32)
    session = onnxruntime.InferenceSession(folder / "policy.onnx")
    return {
        "NumPy": runpy.run_path(str(folder / "policy.py"))["unfamiliar"],
        "C": lambda one: in_c(np.float32(one).ctypes, action.ctypes),
        "ONNX": lambda one: session.run(["unfamiliar"], {"observation": one[None]})[0][0],
    }


def measure(name, seed, steps, count, files):
    make = pkgutil.resolve_name(name) if ":" in name else lambda: gymnasium.make(name)
    module = PPOModule(name, seed=seed, **{"total_timesteps": steps} if steps else {})
    lightning.Trainer(accelerator="cpu", barebones=True).fit(module)
    env, checks = make(), {"module": module.unfamiliar}
    if files:
        with tempfile.TemporaryDirectory() as folder:
            checks |= checks_of_files(module, Path(folder))
    seen = {
        kind: own_observations(module, env, count, kind == "deterministic")
        for kind in ("deterministic", "sampled")
    }
    for value in -300, np.nan:
        seen[f"with {value}"] = list(spoiled(env.observation_space, seen["sampled"][0], value))
    for checker, check in checks.items():
        counts = (
            f"{sum(bool(check(one)) for one in some)} of {len(some):,} {kind}"
            for kind, some in seen.items()
        )
        print(
            f"{name}, seed {seed}, {module.env_steps:,} steps: {checker} flags", ", ".join(counts)
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="+", help="Ids, or module:name of factories.")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(500, 505))
    parser.add_argument("--steps", type=int, help="The budget, in place of the default.")
    parser.add_argument("--observations", type=int, default=10_000)
    parser.add_argument("--files", action="store_true")
    options = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    for name in options.envs:
        for seed in options.seeds:
            measure(name, seed, options.steps, options.observations, options.files)
