"""results.jsonl: a row for each finished run. docs/results.md explains the fields."""

import functools
import hashlib
import json
import re
import subprocess
from pathlib import Path

import filelock

from ppo_lightning.checkpoint.atomic import replacing

ROOT = Path(__file__).parent.parent
RESULTS, RUNS = ROOT / "benchmarks/results.jsonl", ROOT / "runs/results"
# All that decides a score, but for the task's own entry, which each row holds.
CODE = ["ppo_lightning/**/*.py", "constraints.txt"]
CODE += [f"benchmarks/{name}.py" for name in ("results", "measures", "problems", "brought", "logs")]
CODE += ["benchmarks/disguises.py"]


def read_rows():
    return [json.loads(line) for line in RESULTS.read_text().splitlines()]


def add_row(row):
    RUNS.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(RUNS / "rows.lock"), replacing(RESULTS) as file:
        file.write(RESULTS.read_bytes() + json.dumps(row).encode() + b"\n")


def rows_of(job, rows):
    """From any code, the oldest first."""
    return [row for row in rows if job.items() <= row.items()]


def digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


@functools.cache
def origin():
    """Cached, since a process keeps the code that it has imported."""
    files = [path for pattern in CODE for path in sorted(ROOT.glob(pattern))]
    changes = _git("status", "--porcelain", "ppo_lightning", "configs", "benchmarks/*.py")
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "version": re.search(r"(?m)^version = (.*)", (ROOT / "setup.cfg").read_text())[1],
        "commit": _git("rev-parse", "--short", "HEAD") + "-dirty" * bool(changes),
        "code": digest(*(path.read_bytes() for path in files)),
        "processor": processor[1] if processor else None,
    }


def _git(*arguments):
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True).strip()
