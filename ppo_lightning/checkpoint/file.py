"""Read a checkpoint without running anything in it."""

import io
import os
import pickle
import zipfile
from typing import Any

import fsspec
import torch

from ppo_lightning.checkpoint.migrations import upgrade
from ppo_lightning.errors import PPOError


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
