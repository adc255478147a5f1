"""Writes files atomically, so that a failure never leaves a file half written."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import fsspec

from ppo_lightning.errors import PPOError

PARTIAL_FILES = ".*.partial"


def local_path(url: str | os.PathLike[str]) -> str | None:
    """Return the local path to which Lightning would write `url`, or None for remote storage."""
    if (text := os.fspath(url)).startswith(("~", "file:/", "local:/")):
        return fsspec.core.strip_protocol(text)
    return None if "://" in text else text


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a binary file that atomically replaces `path` when the block succeeds.

    The previous file stays whole until the new one is wholly on disk. As with `open`, a link is
    followed, and the file keeps its permissions.
    """
    if (local := local_path(path)) is None:
        raise PPOError(f"Cannot write {path}: it is a URL. Name a file on this machine.")
    target = Path(os.path.realpath(local))
    partial = target.parent / PARTIAL_FILES.replace("*", uuid.uuid4().hex)
    try:
        if target.exists() and not target.is_file():
            raise PPOError(f"Cannot write {path}: it is a folder or a device. Name a file.")
        target.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        # There may be no earlier file, or no permissions on this file system.
        with contextlib.suppress(OSError):
            shutil.copymode(target, partial)
        partial.replace(target)
    except (OSError, RuntimeError) as error:
        # When a write fails, torch.save raises again on closing its archive.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise PPOError(
            f"Cannot write {path}: {cause.strerror or cause}. Any earlier file is intact."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
