"""Checkpoints on disk: written atomically, and read without running anything in them."""

import contextlib
import io
import os
import pickle
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import fsspec
import torch
from lightning.pytorch.plugins import TorchCheckpointIO

from ppo_lightning.errors import PPOError

SECTION = "ppo_lightning"
FORMAT_VERSION = 1


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write. The previous file stays whole until the new one is wholly on disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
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
        if damaged := zipfile.ZipFile(content).testzip():
            raise zipfile.BadZipFile(damaged)
        content.seek(0)
        checkpoint = torch.load(content, map_location="cpu", weights_only=weights_only)
    except pickle.UnpicklingError as error:
        raise PPOError(
            f"{source} holds Python objects, and loading those could run code. ppo-lightning "
            "writes none; a callback or a subclass may have added them."
        ) from error
    except Exception as error:
        raise PPOError(f"{source} is truncated or damaged, or is not a checkpoint.") from error
    check_format(checkpoint, str(source))
    return checkpoint


def check_format(checkpoint: Any, name: str = "The file") -> None:
    section = checkpoint.get(SECTION) if isinstance(checkpoint, dict) else None
    version = section.get("format_version") if isinstance(section, dict) else None
    if not isinstance(version, int):
        raise PPOError(f"{name} is not a checkpoint of ppo-lightning.")
    if version > FORMAT_VERSION:
        raise PPOError(
            f"{name} has checkpoint format {version}, from a newer ppo-lightning; this one reads "
            f"up to format {FORMAT_VERSION}. Upgrade ppo-lightning."
        )


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own goes through the system's temporary folder, and hides a PermissionError."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        if fsspec.utils.get_protocol(str(path)) != "file":
            # An object store shows an upload only once it is complete.
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        with replacing(Path(path)) as file:
            torch.save(checkpoint, file)
        if objects := torch.serialization.get_unsafe_globals_in_checkpoint(path):
            warnings.warn(
                f"A callback or a subclass put {', '.join(objects)} in the checkpoint, which will "
                "load only with weights_only=False. Store tensors and plain values instead.",
                stacklevel=1,
            )

    def load_checkpoint(
        self, path: Any, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        return read_checkpoint(path, weights_only is not False)
