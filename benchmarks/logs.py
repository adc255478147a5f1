"""The files of demonstrations that the tasks name. Each is made when it is first needed."""

import filelock
import gymnasium
import lightning
import numpy as np
from brought import Dock, damped_controller, swing_up
from store import RUNS

from ppo_lightning import PPOModule


def _good_hopper():
    module = PPOModule("Hopper-v5", seed=999)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    quiet |= {"enable_model_summary": False}
    lightning.Trainer(accelerator="cpu", **quiet).fit(module)
    return gymnasium.make("Hopper-v5"), lambda seen: module.predict(seen)[0], 20


_SOURCES = {"dock.npz": lambda: (Dock(), damped_controller, 50), "hopper.npz": _good_hopper}
_SOURCES |= {
    "pendulum.npz": lambda: (gymnasium.make("Pendulum-v1"), swing_up, 100),
    "pendulum-short.npz": lambda: (gymnasium.make("Pendulum-v1", max_episode_steps=8), swing_up, 5),
}


def path_of(name):
    RUNS.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(RUNS / f"{name}.lock"):
        if not (RUNS / name).exists():
            _log(RUNS / name, *_SOURCES[name]())
    return str(RUNS / name)


def _log(path, env, rule, episodes):
    rows = []
    for seed in range(episodes):
        (seen, _), is_first, is_over = env.reset(seed=seed), True, False
        while not is_over:
            rows.append((seen, action := rule(seen), is_first))
            seen, _, terminated, truncated, _ = env.step(action)
            is_first, is_over = False, terminated or truncated
    observations, actions, starts = zip(*rows, strict=True)
    np.savez(path, observations=observations, actions=actions, episode_starts=starts)
