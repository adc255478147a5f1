"""Checkpoints on disk: written atomically, and read without running anything in them."""

import contextlib
import io
import os
import pickle
import uuid
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import fsspec
import torch

from ppo_lightning.checkpoint.migrations import upgrade
from ppo_lightning.errors import PPOError

PARTIAL_FILES = ".*.partial"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write. The previous file stays whole until the new one is wholly on disk."""
    partial = path.with_name(PARTIAL_FILES.replace("*", uuid.uuid4().hex))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:
        # When a write fails, torch.save raises again on closing its archive.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise PPOError(
            f"Could not save {path}: {cause.strerror}. Any earlier file is intact."
        ) from error
    finally:
        if partial.is_file():
            partial.unlink()


def read_checkpoint(source: Any, weights_only: bool = True) -> dict[str, Any]:
    """`source` is a path, a URL that fsspec can open, or a binary file. Tensors go to the CPU."""
    try:
        if hasattr(source, "read"):
            content = io.BytesIO(source.read())
        else:
            filesystem, path = fsspec.core.url_to_fs(os.fspath(source))
            content = io.BytesIO(filesystem.cat_file(path))
    except IsADirectoryError as error:
        raise PPOError(
            f"{source} is a folder. Name a file, such as checkpoints/last.ckpt."
        ) from error
    except OSError as error:
        raise PPOError(
            f"Cannot read the checkpoint {source}: {error.strerror or error}."
        ) from error
    try:
        # torch.load does not look at the archive's checksums.
        if damaged := (archive := zipfile.ZipFile(content)).testzip():
            raise zipfile.BadZipFile(damaged)
        if "policy.pth" in archive.namelist():
            raise PPOError(
                f"{source} is a model of Stable-Baselines3. Import it in Python: "
                "PPOModule.from_sb3(path, env)."
            )
        content.seek(0)
        checkpoint = torch.load(content, map_location="cpu", weights_only=weights_only)
    except PPOError:
        raise
    except pickle.UnpicklingError as error:
        raise PPOError(
            f"{source} holds Python objects, and loading those could run code. ppo-lightning "
            "writes none; a callback or a subclass may have added them."
        ) from error
    except Exception as error:
        raise PPOError(f"{source} is truncated or damaged, or is not a checkpoint.") from error
    upgrade(checkpoint, str(source))
    return checkpoint
