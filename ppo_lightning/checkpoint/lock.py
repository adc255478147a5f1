"""Locks a checkpoint folder, so that only one fit at a time writes to it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from ppo_lightning.checkpoint.atomic import PARTIAL_FILES
from ppo_lightning.errors import PPOError


class InUseError(PPOError):
    """Raised if another fit holds the lock on a folder."""


@contextlib.contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Lock a folder for the duration of the block, and delete any half-written files in it.

    Raises `InUseError` if it is locked already. The lock is the operating system's, so it is
    released however the process ends.
    """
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
