"""Time what follows a fit, from Python and from the command, on a small and a large problem.

The times are in processor seconds on one thread. Python's are of a second call, and so leave out
the imports. A command's are of its whole process.
"""

import argparse
import contextlib
import logging
import os
import resource
import subprocess
import sys
import tempfile
import time

import lightning
from workers import QUIET

from ppo_lightning import PPOModule, audit, check

STEPS, PATH = 10_000, "policy.ckpt"


def jobs_for(env):
    """Return each job's function and its command's arguments, for a briefly trained policy."""
    trainer = lightning.Trainer(accelerator="cpu", **QUIET)
    trainer.fit(module := PPOModule(env, total_timesteps=STEPS, seed=0))
    trainer.save_checkpoint(PATH)
    stored = f"--ckpt_path={PATH}"
    jobs = {
        "load": (lambda: PPOModule.load_from_checkpoint(PATH), None),
        "evaluate": (module.evaluate, ["test", stored]),
        "check": (lambda: check(env), ["check", f"--model.env={env}"]),
        "audit": (lambda: audit(module, out="audit.html"), ["audit", stored, "--out=audit.html"]),
    }
    for name in ("policy.py", "policy.c", "policy.onnx", "policy.pt2"):
        command = ["export", stored, f"--output={name}"]
        jobs[f"export {name}"] = (lambda name=name: module.export(name), command)
    return jobs


def processor_seconds():
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def seconds_of(function, *args, **kwargs):
    started = processor_seconds()
    function(*args, **kwargs)
    return f"{processor_seconds() - started:.2f}"


def measure(env):
    for name, (function, arguments) in jobs_for(env).items():
        function()
        in_python, as_command = seconds_of(function), ""
        if arguments:
            line = [sys.executable, "-m", "ppo_lightning", *arguments]
            as_command = seconds_of(subprocess.run, line, capture_output=True, check=True)
        print(f"| {env} | {name} | {in_python} | {as_command} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", default=["Pendulum-v1", "Humanoid-v5"])
    envs = parser.parse_args().envs
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    print("| environment | job | Python, s | command, s |\n" + "| --- " * 4 + "|")
    for env in envs:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            measure(env)
