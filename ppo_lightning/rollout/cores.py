"""Counts the CPU cores that a run may use for its environments and its update."""

import contextlib
import os
from pathlib import Path

import psutil

# A search sets this in each of its processes, to say how many of them share the machine.
JOBS_VARIABLE = "PPO_LIGHTNING_JOBS"
_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def usable_cores(n_processes: int) -> int:
    """Return this process's share of the cores, in a run of `n_processes` distributed processes.

    The cores are the physical ones that its affinity and its container's quota allow. They are
    divided among the run's processes on this machine, and among the jobs of a search.
    """
    cores = psutil.cpu_count(logical=False) or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    # The file is missing outside Linux, and says "max" where there is no quota.
    with contextlib.suppress(OSError, ValueError):
        allowed, period = map(int, _QUOTA.read_text().split())
        cores = min(cores, allowed // period)
    here = min(int(os.environ.get("LOCAL_WORLD_SIZE", n_processes)), n_processes)
    return max(cores // (here * int(os.environ.get(JOBS_VARIABLE, 1))), 1)
