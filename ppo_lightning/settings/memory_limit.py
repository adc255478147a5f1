"""Finds how much RAM this process may use, and raises a clear error for work that needs more."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

from ppo_lightning.errors import PPOError

# The files that hold a container's memory limit, under cgroups v2 and v1.
_CGROUP_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def memory_limit() -> int:
    """Return the bytes of RAM that this process may use.

    That is the machine's total, or less if a container or `ulimit` restricts it.
    """
    limits, process = [psutil.virtual_memory().total], psutil.Process()
    for path in _CGROUP_LIMIT_FILES:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    if psutil.LINUX:
        used = process.memory_info()
        for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                limits.append(max(limit - taken, 0))
    return min(limits)


def require_memory(needed: float, cause: str, detail: str = "", advice: str = "") -> None:
    """Raise `PPOError` if `needed` bytes exceed the RAM that this process may use.

    The message names `cause` as what needs the memory, and ends with `advice`.
    """
    if needed > (limit := memory_limit()):
        raise PPOError(
            f"{cause} needs at least {needed / 2**30:,.1f} GiB of memory{detail}, and this process "
            f"may have {limit / 2**30:,.1f} GiB. {advice}".rstrip()
        )


@contextlib.contextmanager
def within_memory(cause: str) -> Iterator[None]:
    """Turn a failed allocation of RAM in the block into a `PPOError` that names `cause`.

    `require_memory` cannot catch every case beforehand, since it is given only lower bounds.
    """
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # PyTorch has no exception class for running out of RAM.
        if not (isinstance(error, MemoryError) or "can't allocate memory" in str(error)):
            raise
        raise PPOError(
            f"{cause} needs more memory than this process may have. Lower n_envs, n_steps, "
            "batch_size or the networks' sizes, or give smaller observations."
        ) from error
