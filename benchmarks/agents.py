"""Train the configs for several agents, and score them in loops that use only `predict`."""

import argparse
import collections
import logging
import pkgutil
import statistics
import time
from pathlib import Path

import lightning
import numpy as np
import yaml
from pettingzoo.utils import BaseParallelWrapper

from ppo_lightning import PPOModule

CONFIGS = Path(__file__).parent.parent / "configs"
# No training episode is likely to have had one of these seeds.
GAMES, EPISODES = range(10**6, 10**6 + 1000), range(10**6, 10**6 + 200)


def against_random(module, env):
    """Half of the games in each seat."""
    outcomes, rng = collections.Counter(), np.random.default_rng(0)
    for seed in GAMES:
        env.reset(seed=seed)
        ours = env.possible_agents[seed % 2]
        for agent in env.agent_iter():
            observation, reward, terminated, truncated, _ = env.last()
            if terminated or truncated:
                outcomes[{1: "won", 0: "drawn", -1: "lost"}[reward]] += agent == ours
                env.step(None)
            elif agent == ours:
                env.step(module.predict(observation, agent=agent)[0])
            else:
                env.step(rng.choice(np.flatnonzero(observation["action_mask"])))
    return {name: outcomes[name] / len(GAMES) for name in ("won", "drawn", "lost")}


def play(module, env, change=lambda observations: None):
    """An agent's mean return, and its mean reward at the last step."""
    returns, last = [], []
    for seed in EPISODES:
        (observations, _), total = env.reset(seed=seed), 0.0
        while env.agents:
            change(observations)
            actions = {a: module.predict(observations[a], agent=a)[0] for a in env.agents}
            observations, rewards, *_ = env.step(actions)
            total += statistics.fmean(rewards.values())
        returns.append(total)
        last.append(statistics.fmean(rewards.values()))
    return statistics.fmean(returns), last


def together(module, env):
    return {"return": play(module, env)[0]}


def heard_and_muted(module, env):
    """The reward is minus the squared distance to the goal."""

    def mute(observations):
        observations["listener_0"][-3:] = 0

    found = {}
    for name, (mean, last) in {"": play(module, env), "muted ": play(module, env, mute)}.items():
        found |= {f"{name}return": mean, f"{name}last distance": np.sqrt(-np.array(last)).mean()}
    return found


class Timed(BaseParallelWrapper):
    seconds = 0.0

    def step(self, actions):
        started = time.perf_counter()
        outcome = self.env.step(actions)
        Timed.seconds += time.perf_counter() - started
        return outcome


TIMED = {"env_options": {"wrappers": [Timed]}}
TASKS = {
    "tictactoe": ("tictactoe", {}, against_random),
    "connect_four": ("connect_four", {}, against_random),
    "spread": ("simple_spread", TIMED, together),
    "spread-central": ("simple_spread_central", TIMED, together),
    "speaker_listener": ("simple_speaker_listener", {}, heard_and_muted),
}


def run(task, seed):
    config, changes, score = TASKS[task]
    settings = yaml.safe_load((CONFIGS / f"{config}.yaml").read_text())["model"] | changes
    module, Timed.seconds, started = PPOModule(**settings, seed=seed), 0.0, time.perf_counter()
    lightning.Trainer(accelerator="cpu", barebones=True).fit(module)
    found = {"seconds": (seconds := time.perf_counter() - started)}
    found |= {"share in env.step": Timed.seconds / seconds} if Timed.seconds else {}
    return score(module, pkgutil.resolve_name(settings["env"])()) | found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", help=f"any of {', '.join(TASKS)}; all by default")
    parser.add_argument("--seeds", type=int, nargs="+", default=[100, 101, 102])
    arguments = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    for task in arguments.tasks or TASKS:
        for seed in arguments.seeds:
            scores = ", ".join(f"{name} {value:.4g}" for name, value in run(task, seed).items())
            print(f"{task}, seed {seed}: {scores}", flush=True)
