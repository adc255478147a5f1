"""Converts an environment's attributes to and from plain data that a checkpoint can hold.

Worker subprocesses run this module too, so it uses PyTorch only if that is already imported.
"""

import contextlib
import enum
import math
import sys
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import numpy as np

# A larger attribute is data rather than a setting, and copying it at each call would be slow.
_SMALL = 1_000


class NotPlainError(Exception):
    """Raised when a value cannot be stored as plain data, or cannot be restored in this process."""


def stored(value: Any, most: float = math.inf) -> Any:
    """Return a copy of an environment attribute as plain data and arrays, for a checkpoint.

    Raise `NotPlainError` if it has no such form, or if a list, dict or array in it has more than
    `most` entries.
    """
    kind, torch = type(value), sys.modules.get("torch")
    if value is None or kind in (bool, int, float, str):
        return value
    if isinstance(value, enum.Enum):
        return {
            "ppo_lightning.enum": [kind.__module__, kind.__qualname__, stored(value.value, most)]
        }
    if torch and kind is torch.Tensor and value.numel() <= most:
        with contextlib.suppress(TypeError):
            return {"ppo_lightning.tensor": [stored(value.numpy(force=True)), str(value.device)]}
    if kind is np.ndarray or isinstance(value, np.generic):
        if value.dtype.kind in "biuf" and value.size <= most:
            return value.copy()
    elif kind in (list, tuple) and len(value) <= most:
        return kind(stored(item, most) for item in value)
    elif kind is dict and len(value) <= most and {*map(type, value)} <= {str, int}:
        return {key: stored(item, most) for key, item in value.items()}
    raise NotPlainError


def revived(value: Any) -> Any:
    """Rebuild an environment attribute's value from the plain data that a checkpoint holds.

    Nothing is imported, so an enum whose module is not loaded raises `NotPlainError`.
    """
    match value:
        case {"ppo_lightning.tensor": [array, device]}:
            return sys.modules["torch"].tensor(array, device=device)
        case {"ppo_lightning.enum": [module, name, member]}:
            with contextlib.suppress(LookupError, AttributeError, ValueError):
                if isinstance(kind := attrgetter(name)(sys.modules[module]), enum.EnumType):
                    return kind(revived(member))
            raise NotPlainError
        case list() | tuple():
            return type(value)(map(revived, value))
        case dict():
            return {key: revived(item) for key, item in value.items()}
    return value.copy() if isinstance(value, np.ndarray) else value


def plain_attributes(layers: Iterable[Any]) -> dict[str, Any]:
    """Return the small attributes of an environment and its wrappers, as plain data by name.

    Attributes that a checkpoint could not hold are left out. If several of the wrappers in `layers`
    have an attribute of the same name, the first one's is used.
    """
    values = {name: value for layer in [*layers][::-1] for name, value in vars(layer).items()}
    found = {}
    for name, value in values.items():
        with contextlib.suppress(NotPlainError, RecursionError):
            found[name] = stored(value, _SMALL)
    return found
