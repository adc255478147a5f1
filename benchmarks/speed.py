"""Time ppo-lightning beside its peers on equal work. Linux only.

The contenders of a case are pinned to the same cores and take turns, so that a machine whose speed
drifts slows all of them alike. A ratio is the median over the rounds of turns.
"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from cases import CASES, GPU_CASES

ROOT = Path(__file__).resolve().parents[1]
PHASES = ("environment", "acting", "update")


class Process:
    def __init__(self, case_name, name, folder, checkout):
        cores = sorted(os.sched_getaffinity(0))[: CASES[case_name].cores]
        # rl-tools brings its own MKL, and so may be given an interpreter of its own.
        python = os.environ.get("RL_TOOLS_PYTHON") if name == "rl-tools" else None
        python = python or sys.executable
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            [python, checkout / "benchmarks/contender.py", case_name, name, folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            cwd=folder,
            env={**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(checkout)},
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
            start_new_session=True,
        )
        self._report()

    def _report(self):
        for line in self._process.stdout:
            if line.startswith("REPORT "):
                return json.loads(line.removeprefix("REPORT "))
        self._log.seek(0)
        sys.exit(self._log.read())

    def take_turn(self, seconds, time_phases=False):
        print(json.dumps([seconds, time_phases]), file=self._process.stdin, flush=True)
        return self._report()

    def stop(self):
        self._process.stdin.close()
        self._process.wait()


def _has(checkout, *names):
    return all(f'"{name}"' in (checkout / "benchmarks/cases.py").read_text() for name in names)


def measure(case_name, rounds, seconds, only, against):
    contenders = {
        name: contender
        for name, contender in CASES[case_name].contenders.items()
        # It brings JAX, so it is no part of the dev extra: pip install sbx-rl
        if name != "SBX" or importlib.util.find_spec("sbx")
        if only in name or name == next(iter(CASES[case_name].contenders))
    }
    with tempfile.TemporaryDirectory() as folder:
        processes = {}
        for name, contender in contenders.items():
            processes[name] = Process(case_name, name, folder, ROOT)
            if against and contender.library == "ppo_lightning" and _has(against, case_name, name):
                processes[f"{name} before"] = Process(case_name, name, folder, against.resolve())
        turns = [
            {name: p.take_turn(seconds) for name, p in processes.items()} for _ in range(rounds)
        ]
        # Timing the phases costs time, so it has a turn of its own.
        last = {name: p.take_turn(seconds, time_phases=True) for name, p in processes.items()}
        for process in processes.values():
            process.stop()

    baseline = next(iter(contenders))
    print(f"\n{case_name} (BLAS kernel: {', '.join(last[baseline]['blas'])})")
    print(
        "| | steps/s | ratio (range) | target |", " | ".join(PHASES), "| rest | peak MiB | change |"
    )
    print("| --- " * 10 + "|")
    for name, contender in contenders.items():
        speeds = [turn[name]["steps_per_second"] for turn in turns]
        ratios = [
            s / turn[baseline]["steps_per_second"] for s, turn in zip(speeds, turns, strict=True)
        ]
        ratio, shares = (
            statistics.median(ratios),
            [last[name]["phases"].get(phase, 0) for phase in PHASES],
        )
        changes = [
            speed / turn[f"{name} before"]["steps_per_second"]
            for speed, turn in zip(speeds, turns, strict=True)
            if f"{name} before" in turn
        ]
        peak = last[name]["peak_mib"]
        cells = [
            name,
            f"{statistics.median(speeds):,.0f}",
            f"{ratio:.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
            f"{contender.target:g}, {'met' if ratio >= contender.target else 'MISSED'}"
            if contender.target
            else "",
            *(f"{share:.0%}" for share in (*shares, 1 - sum(shares))),
            f"{peak:,.0f} ({peak / last[baseline]['peak_mib']:.2f})",
            f"{statistics.median(changes):.3f}" if changes else "",
        ]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="*", help=f"any of {', '.join(CASES)}; by default, those of the CPU"
    )
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=1.5, help="the least length of a turn")
    parser.add_argument(
        "--only", default="", help="besides the peer, those with this in their name"
    )
    parser.add_argument(
        "--against", type=Path, help="another checkout, to take turns with this one"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    # These two peers are no part of the dev extra.
    has_peer = {
        "rl-tools": "RL_TOOLS_PYTHON" in os.environ or importlib.util.find_spec("rltools"),
        "rsl_rl": importlib.util.find_spec("rsl_rl"),
    }
    usual = [
        name
        for name, case in CASES.items()
        if name not in GPU_CASES and has_peer.get(next(iter(case.contenders)), True)
    ]
    for case in arguments.cases or usual:
        measure(case, arguments.rounds, arguments.seconds, arguments.only, arguments.against)
