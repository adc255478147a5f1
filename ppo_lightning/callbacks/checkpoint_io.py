"""Replaces Lightning's checkpoint reader and writer with safe ones."""

from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import TorchCheckpointIO

from ppo_lightning.checkpoint.atomic import local_path, replacing
from ppo_lightning.checkpoint.file import read_checkpoint


def save_atomically(trainer: Trainer) -> None:
    """Give the Trainer an `AtomicCheckpointIO`, unless the user has chosen another plugin."""
    if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
        trainer.strategy.checkpoint_io = AtomicCheckpointIO()


def allow_objects(trainer: Trainer) -> None:
    """Let the Trainer resume from a checkpoint that holds Python objects, which can run code."""
    save_atomically(trainer)
    if isinstance(plugin := trainer.strategy.checkpoint_io, AtomicCheckpointIO):
        plugin.allows_objects = True


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes checkpoints atomically, and reads them with the library's checks and migrations.

    Lightning's own plugin writes through the system's temporary folder, and hides a
    `PermissionError`.

    Attributes:
        allows_objects: Whether to load Python objects even without `weights_only=False`, which
            `Trainer.fit` does not take in Lightning 2.5.
    """

    allows_objects = False

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        if local_path(path) is None:
            # An object store shows an upload only once it is complete.
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        with replacing(path) as file:
            torch.save(checkpoint, file)

    def load_checkpoint(
        self, path: Any, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        return read_checkpoint(path, weights_only is not False and not self.allows_objects)
