"""Parses the `demonstrations` setting, and holds copies of the arrays or the module given."""

import copy
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ppo_lightning.errors import PPOError
from ppo_lightning.settings.references import path_or_function, unsaved
from ppo_lightning.settings.rules import ParsingRule

# Flags on an episode's last step, as Stable-Baselines3, Minari, Gymnasium and D4RL name them.
ENDS = ("dones", "terminations", "truncations", "terminated", "truncated", "terminals", "timeouts")
_USED = ("observations", "actions", "action_masks", "episode_starts", *ENDS)


def is_used(name: str) -> bool:
    """Return whether behaviour cloning reads an array of this name from the demonstrations."""
    return name.partition(".")[0] in _USED


class LoggedSteps:
    """A copy of demonstrations given as a mapping of arrays, named as in an `.npz` file.

    Logs and checkpoints hold only a hash of the arrays, since a resumed run does not repeat
    behaviour cloning.
    """

    def __init__(self, given: Any) -> None:
        columns = dict(_flattened(given))
        self.arrays = {
            name: _array(name, columns[name]) for name in sorted(filter(is_used, columns))
        }
        if not any(name.startswith("observations") for name in self.arrays):
            raise PPOError(
                "demonstrations needs the keys observations and actions, or else class_path for a "
                f"function, but has only {', '.join(columns) or 'none'}."
            )

    def to_plain(self) -> dict[str, str]:
        """Return the placeholder that logs and checkpoints store, with a hash of the arrays."""
        digest = hashlib.sha256()
        for name, array in self.arrays.items():
            digest.update(f"{name} {array.dtype} {array.shape}".encode())
            digest.update(array.data)
        return unsaved(f"arrays with SHA-256 {digest.hexdigest()[:16]}")


class TeacherSnapshot:
    """A copy of a `PPOModule` that is given as a teacher, in the form of its checkpoint.

    `network` holds its network settings, since a checkpoint only names the user's own classes.
    """

    def __init__(self, module: Any) -> None:
        self.checkpoint = {
            "state_dict": {k: v.cpu().clone() for k, v in module.state_dict().items()}
        }
        module.on_save_checkpoint(self.checkpoint)
        self.network = copy.deepcopy(module.settings.network)

    def to_plain(self) -> dict[str, str]:
        """Return the placeholder that logs and checkpoints store, with a hash of the weights."""
        weights = (one.double().numpy().tobytes() for one in self.checkpoint["state_dict"].values())
        return unsaved(
            f"a teacher with SHA-256 {hashlib.sha256(b''.join(weights)).hexdigest()[:16]}"
        )


def _flattened(given: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the (dotted name, value) pairs of a nested mapping."""
    for key, value in given.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _array(name: str, value: Any) -> np.ndarray:
    """Copy one column of demonstrations into a numeric NumPy array, or raise `PPOError`."""
    try:
        array = np.asarray(value.numpy(force=True) if hasattr(value, "detach") else value)
        # A DataFrame's column may hold an array in each cell, and its columns may differ in dtype.
        array = np.array(array.tolist() if array.dtype == object else array, order="C")
    except (TypeError, ValueError) as error:
        raise PPOError(
            f"demonstrations: {name} must be an array with rows of one shape."
        ) from error
    if array.dtype.kind not in "biuf":
        raise PPOError(f"demonstrations: {name} must hold only numbers, with none missing.")
    return array


def as_a_copy(given: Any) -> Any:
    """Convert a table to `LoggedSteps`, and a module to a `TeacherSnapshot`; leave other values."""
    if hasattr(given, "live_run"):
        return TeacherSnapshot(given)
    is_table = hasattr(given, "items") and not callable(given)
    return LoggedSteps(given) if is_table and "class_path" not in given else given


def _parse(value: Any) -> Any:
    """Parse `demonstrations` into a copy of its data, a path or a function reference."""
    value = as_a_copy(value)
    return (
        value
        if isinstance(value, LoggedSteps | TeacherSnapshot)
        else path_or_function("").parse(value)
    )


DEMONSTRATIONS = ParsingRule(
    "an .npz, a mapping with its keys, minari:ID, a function from observation to action, or a "
    "teacher: a PPOModule, a .ckpt or a run's folder",
    _parse,
)
