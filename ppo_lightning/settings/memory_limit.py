"""How much memory this process may have."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

from ppo_lightning.errors import PPOError

# A container's limit, under the second and the first version of control groups.
_GROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def memory_limit() -> int:
    """The machine's, or less where a container or `ulimit` says so."""
    limits, process = [psutil.virtual_memory().total], psutil.Process()
    for path in _GROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    if psutil.LINUX:
        used = process.memory_info()
        for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                limits.append(max(limit - taken, 0))
    return min(limits)


def require_memory(needed: float, cause: str, detail: str = "", advice: str = "") -> None:
    if needed > (limit := memory_limit()):
        raise PPOError(
            f"{cause} needs at least {needed / 2**30:,.1f} GiB of memory{detail}, and this process "
            f"may have {limit / 2**30:,.1f} GiB. {advice}".rstrip()
        )


@contextlib.contextmanager
def within_memory(cause: str) -> Iterator[None]:
    """Turn a failed allocation into a refusal, since `require_memory` knows only lower bounds."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # PyTorch has no class of error for the CPU's memory.
        if not (isinstance(error, MemoryError) or "can't allocate memory" in str(error)):
            raise
        raise PPOError(
            f"{cause} needs more memory than this process may have. Lower n_envs, n_steps, "
            "batch_size or the networks' sizes, or give smaller observations."
        ) from error
