"""One fit at a time in a folder of checkpoints."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from ppo_lightning.checkpoint.atomic import PARTIAL_FILES
from ppo_lightning.errors import PPOError


class InUseError(PPOError):
    pass


@contextlib.contextmanager
def sole_use_of(folder: Path) -> Iterator[None]:
    """The lock is the operating system's, so it ends with its process however that ends."""
    lock = filelock.FileLock(path := folder / ".lock", timeout=0, thread_local=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise InUseError(
            f"Another process is already training the run in {folder}, and holds its lock. Wait "
            "for it or stop it, or give this run another default_root_dir."
        ) from None
    except OSError as error:
        raise PPOError(f"Cannot save checkpoints in {folder}: {error.strerror}.") from error
    try:
        # What a killed run was in the middle of saving.
        for leftover in folder.glob(PARTIAL_FILES):
            leftover.unlink(missing_ok=True)
        yield
    finally:
        # Windows does not delete an open file. It is the lock that counts, not the file.
        with contextlib.suppress(OSError):
            path.unlink()
        lock.release()
