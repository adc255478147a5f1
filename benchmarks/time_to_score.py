"""Processor seconds on one core until the mean of the last 10 training episodes reaches a score.

Each library runs on its own defaults, in a process of its own, and one wrapper scores them all.
Stable-Baselines3's PPO also gets VecNormalize, as its documentation advises. Imports are not timed.
rl-tools is included if RL_TOOLS_PYTHON names an interpreter that has it.
"""

import argparse
import collections
import json
import logging
import math
import os
import statistics
import subprocess
import sys
import time
from functools import partial

import gymnasium

SCORES = {
    "Pendulum-v1": -300,
    "InvertedPendulum-v5": 950,
    "Hopper-v5": 1000,
    "HalfCheetah-v5": 1000,
}
SEEDS, ENDLESS = (500, 501, 502), 10**8


class Race:
    """Counts the episodes of all a run's environments, and ends the process with its result."""

    def __init__(self, env, limit):
        self.env, self._limit = env, limit
        self._returns, self._steps = collections.deque(maxlen=10), 0

    def start(self):
        self._started = time.process_time()

    def make(self):
        return Scored(gymnasium.make(self.env), self)

    def add(self, episode_return, length):
        self._returns.append(episode_return)
        self._steps += length
        seconds = time.process_time() - self._started
        is_full = len(self._returns) == self._returns.maxlen
        if seconds > self._limit:
            self._finish(math.inf)
        if is_full and statistics.fmean(self._returns) >= SCORES[self.env]:
            self._finish(seconds)

    def _finish(self, seconds):
        # rl-tools calls the environment from C++, which an exception could not get through.
        print("\n" + json.dumps([seconds, self._steps]), flush=True)
        os._exit(0)


class Scored(gymnasium.Wrapper):
    """Reports each whole episode to a `Race`."""

    def __init__(self, env, race):
        super().__init__(env)
        self._race = race

    def reset(self, **arguments):
        self._return, self._length = 0.0, 0
        return self.env.reset(**arguments)

    def step(self, action):
        _, reward, terminated, truncated, _ = outcome = self.env.step(action)
        self._return, self._length = self._return + float(reward), self._length + 1
        if terminated or truncated:
            self._race.add(self._return, self._length)
        return outcome


def run_ours(race, seed):
    import lightning

    from ppo_lightning import PPOModule

    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    race.start()
    # Any evaluation gets environments of its own, whose episodes do not count.
    module = PPOModule(race.make, seed=seed, evaluation={"env": race.env})
    lightning.Trainer(accelerator="cpu", barebones=True).fit(module)


def run_stable_baselines(algorithm, race, seed):
    import stable_baselines3
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    race.start()
    envs = DummyVecEnv([race.make])
    envs = VecNormalize(envs) if algorithm == "PPO" else envs
    getattr(stable_baselines3, algorithm)("MlpPolicy", envs, seed=seed, device="cpu").learn(ENDLESS)


def run_rl_tools(race, seed):
    import rltools

    def make():
        env = race.make()
        is_scaled = (env.action_space.high == 1).all()
        return env if is_scaled else gymnasium.wrappers.RescaleAction(env, -1, 1)

    compiled = rltools.PPO(
        make,
        enable_evaluation=False,
        interface_name=race.env.partition("-")[0] + "Defaults",
        TOTAL_STEP_LIMIT=ENDLESS,
        EPISODE_STEP_LIMIT=gymnasium.spec(race.env).max_episode_steps,
    )
    race.start()
    state = compiled.State(seed)
    while not state.step():
        pass


LIBRARIES = {
    "ppo-lightning": run_ours,
    "SB3 PPO": partial(run_stable_baselines, "PPO"),
    "SB3 SAC": partial(run_stable_baselines, "SAC"),
    "rl-tools PPO": run_rl_tools,
}


def median_run(library, env, limit):
    """Describe the median seed's run. Once most seeds have failed, the rest cannot change it."""
    python = os.environ["RL_TOOLS_PYTHON"] if library.startswith("rl-tools") else sys.executable
    runs = []
    for seed in SEEDS:
        command = [python, __file__, env, "--libraries", library, f"--limit={limit}"]
        done = subprocess.run(
            [*command, f"--seed={seed}"],
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            check=True,
        )
        runs.append(json.loads(done.stdout.splitlines()[-1]))
        if sum(math.isinf(seconds) for seconds, _ in runs) > len(SEEDS) / 2:
            return f"over {limit} s"
    seconds, steps = sorted(runs)[len(runs) // 2]
    return f"{seconds:.1f} s ({steps / 1000:,.0f}k)"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    usual = [name for name in LIBRARIES if name != "rl-tools PPO" or os.getenv("RL_TOOLS_PYTHON")]
    parser.add_argument("envs", nargs="*", help=f"any of {', '.join(SCORES)}; all by default")
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=usual)
    parser.add_argument("--limit", type=int, default=90, help="the seconds before a run gives up")
    parser.add_argument("--seed", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.seed is not None:
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
        LIBRARIES[options.libraries[0]](Race(options.envs[0], options.limit), options.seed)
        # The run has spent its own budget.
        print(json.dumps([math.inf, 0]))
        sys.exit()
    print(f"| environment | score | {' | '.join(options.libraries)} |")
    print("| --- " * (2 + len(options.libraries)) + "|")
    for env in options.envs or SCORES:
        cells = (median_run(library, env, options.limit) for library in options.libraries)
        print(f"| {env} | {SCORES[env]:,} | {' | '.join(cells)} |", flush=True)
