"""Time graphs, attention, a constraint and cloning beside their baselines, with default settings.

Each figure is measured in a process of its own, on one thread and in processor time, after a short
run that loads or compiles the kernels. The two sides of a ratio take turns.
"""

import argparse
import json
import logging
import os
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import lightning
import logs
from brought import Battery, Dispatch, Guests, Junctions
from workers import QUIET, train

from ppo_lightning import PPOModule

ROOT = Path(__file__).resolve().parents[1]
CHOOSING = {"choose_from": "observation"}


def speed_on_sets(env, **sets):
    """Steps a second, over two rollouts with their updates."""
    return train(env, 2, 1, clock=time.process_time, sets=CHOOSING | sets)[0]


def timed_fit(env, **settings):
    """The seconds of a whole fit, with all its evaluations, and the trained module."""
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    module, started = PPOModule(env, seed=0, **settings), time.process_time()
    lightning.Trainer(accelerator="cpu", **QUIET).fit(module)
    return time.process_time() - started, module


def speed_on_battery(steps, **settings):
    timed_fit(Battery, total_timesteps=2000, **settings)
    return steps / timed_fit(Battery, total_timesteps=steps, **settings)[0]


def cloning():
    """The seconds of a fit that clones and then stops, and the clone's mean return."""
    # With so small a budget, the one rollout would otherwise replace the clone's statistics.
    settings = {"total_timesteps": 1, "normalize": {"frozen": True}, "network": {"memory": "gru"}}
    fit = partial(timed_fit, "Pendulum-v1", **settings)
    fit(demonstrations=logs.path_of("pendulum-short.npz"))
    seconds, module = fit(demonstrations=logs.path_of("pendulum.npz"))
    return seconds, module.evaluate(100, seed=0).mean_return


# Each is to be twice as fast as in the other checkout.
SETS = {
    "guests": partial(speed_on_sets, partial(Guests, 15)),
    "junctions": partial(speed_on_sets, Junctions),
    "junctions-unweighted": partial(speed_on_sets, partial(Junctions, is_weighted=False)),
    "attention": partial(speed_on_sets, Dispatch, attention_layers=1),
}
BUDGETS = {"constraint-short": 100_000, "constraint": 300_000}
MEASURES = SETS | {"cloning": cloning}
for name, steps in BUDGETS.items():
    MEASURES[name] = partial(speed_on_battery, steps, constraints={"cost": 10})
    MEASURES[f"{name}, free"] = partial(speed_on_battery, steps)


def measured(name, checkout=ROOT):
    """The result of one of `MEASURES`, with the library of `checkout`."""
    env = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(checkout)}
    done = subprocess.run(
        [sys.executable, __file__, "--measure", name], env=env, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def print_row(name, ours, baseline, ratio, target, is_met):
    verdict = f"{target}, {'met' if is_met else 'MISSED'}"
    print("|", " | ".join([name, ours, baseline, ratio, verdict]), "|", flush=True)


def compare_speeds(name, baseline, target, rounds):
    pairs = [(measured(name), baseline()) for _ in range(rounds)]
    ratios = sorted(ours / theirs for ours, theirs in pairs)
    speeds = (f"{statistics.median(side):,.0f} steps/s" for side in zip(*pairs, strict=True))
    ratio = statistics.median(ratios)
    spread = f"{ratio:.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    print_row(name, *speeds, spread, target, ratio >= target)


def compare_cloning(against):
    ours, theirs = measured("cloning"), measured("cloning", against)
    cells = (f"{seconds:.1f} s, return {score:.1f}" for seconds, score in (ours, theirs))
    print_row("cloning", *cells, f"{theirs[0] / ours[0]:.2f}", "30 s", ours[0] < 30)


if __name__ == "__main__":
    cases = [*SETS, *BUDGETS, "cloning"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(cases)}; all by default")
    parser.add_argument("--against", type=Path, help="the checkout to compare with")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(MEASURES[arguments.measure]()))
        sys.exit()
    if unknown := set(arguments.cases) - set(cases):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    if not arguments.against and set(arguments.cases or cases) - set(BUDGETS):
        parser.error("all but the constraint's cases need --against")
    print("| case | this checkout | baseline | ratio (range) | target |\n" + "| --- " * 5 + "|")
    for case in arguments.cases or cases:
        if case in BUDGETS:
            compare_speeds(case, partial(measured, f"{case}, free"), 0.7, arguments.rounds)
        elif case in SETS:
            compare_speeds(case, partial(measured, case, arguments.against), 2, arguments.rounds)
        else:
            compare_cloning(arguments.against)
