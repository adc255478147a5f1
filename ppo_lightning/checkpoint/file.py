"""Reads a checkpoint file, by default without running any code in it."""

import contextlib
import hashlib
import io
import os
import pickle
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import fsspec
import torch

from ppo_lightning.checkpoint.migrations import SECTION, upgrade
from ppo_lightning.checkpoint.pickled import InertUnpickler
from ppo_lightning.errors import PPOError


class _HoldsObjectsError(PPOError):
    """Raised if a checkpoint holds Python objects that `weights_only` loading refuses."""


def read_checkpoint(source: Any, weights_only: bool = True) -> dict[str, Any]:
    """Read a checkpoint, check that it is intact, and upgrade it to the current format.

    `source` is a path, a URL that fsspec can open, a run's folder or a binary file.
    """
    try:
        content = _content_of(file_in(source))
    except IsADirectoryError as error:
        raise PPOError(
            f"{source} is a folder, and holds no best.ckpt or last.ckpt, as a run's folder does."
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
        raise _HoldsObjectsError(
            f"{source} holds Python objects, and loading those could run code. ppo-lightning "
            "writes none; a callback or a subclass may have added them. If you trust the file, "
            "pass weights_only=False, or --weights_only false to the command."
        ) from error
    except Exception as error:
        raise PPOError(f"{source} is truncated or damaged, or is not a checkpoint.") from error
    upgrade(checkpoint, str(source))
    return checkpoint


def digest_of(source: Any) -> str:
    """Return the SHA-256 of the file that `read_checkpoint` reads."""
    return hashlib.sha256(_content_of(file_in(source)).getbuffer()).hexdigest()


def file_in(source: Any, names: Sequence[str] = ("best", "last")) -> Any:
    """Return the first checkpoint of `names` in a run's folder, or else `source` unchanged."""
    if not (isinstance(source, str | os.PathLike) and Path(source).is_dir()):
        return source
    places = (
        Path(source, inner, f"{name}.ckpt") for name in names for inner in ("checkpoints", "")
    )
    return next((str(place) for place in places if place.is_file()), source)


def peek_checkpoint(path: Any) -> dict[str, Any] | None:
    """Read a checkpoint only to learn which run it belongs to, or return None if that fails.

    If the file holds Python objects, those become inert placeholders and the weights are left out.
    """
    with contextlib.suppress(Exception):
        try:
            return read_checkpoint(path)
        except _HoldsObjectsError:
            archive = zipfile.ZipFile(_content_of(path))
            (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            checkpoint = InertUnpickler(archive.open(name)).load()
            # These hold tensors, which a migration would compute with.
            checkpoint |= {"state_dict": {}, "current_model_state": {}}
            for name in ("bookmarks", "pool"):
                checkpoint[SECTION]["run"].pop(name, None)
            upgrade(checkpoint)
            return checkpoint
    return None


def _content_of(source: Any) -> io.BytesIO:
    """Return all bytes of a path, a URL or an open binary file."""
    if hasattr(source, "read"):
        return io.BytesIO(source.read())
    filesystem, path = fsspec.core.url_to_fs(os.fspath(source))
    return io.BytesIO(filesystem.cat_file(path))
