"""Handles settings that refer to code, such as a class or a function given by its import path.

It parses and imports such references, converts them to plain data for checkpoints, and keeps a
checkpoint from importing a module that the user has not allowed.
"""

import dataclasses
import functools
import importlib
import os
import sys
from collections.abc import Collection, Mapping
from typing import Any

import gymnasium
import numpy as np

from ppo_lightning.errors import PPOError
from ppo_lightning.settings.rules import ParsingRule, require

# The key of a checkpoint's placeholder for an object that has no importable name.
_UNSAVED = "not_saved"
# Gymnasium's wrappers only transform values, except for those that write files or open windows.
_HARMLESS = {f"gymnasium.wrappers.{name}" for name in gymnasium.wrappers.__all__} - {
    "gymnasium.wrappers.RecordVideo",
    "gymnasium.wrappers.HumanRendering",
}


class ImportRefusedError(PPOError):
    """Raised when a checkpoint names code in a module that `allow_import` does not list."""

    def __init__(self, name: str, module: str) -> None:
        super().__init__(
            f"The checkpoint names {name!r}. Importing it would run code of the checkpoint's "
            f"choosing. If you trust that module, pass allow_import=[{module!r}]."
        )
        self.name, self.module = name, module


@dataclasses.dataclass(frozen=True)
class UnusableReference:
    """A placeholder for a checkpoint's setting that was not saved or may not be imported.

    It raises `error` only when it is called or resolved, so a setting that is never needed does no
    harm. `stored` is the value that the checkpoint held.
    """

    stored: Any
    error: PPOError

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise self.error


def _parse_reference(value: Any) -> Any:
    """Parse a setting that names a class or function into `{class_path, init_args}`.

    It may be an import path or a mapping. A callable is returned as it is.
    """
    if callable(value):
        return value
    value = {"class_path": value} if isinstance(value, str) else {**value}
    names = str(value.get("class_path")).split(".")
    require(set(value) <= {"class_path", "init_args"} and len(names) > 1)
    require(all(names) and not names[0].isdigit())
    return {"class_path": value["class_path"], "init_args": {**(value.get("init_args") or {})}}


REFERENCE = ParsingRule(
    "a Python object, a path such as package.Class, or {class_path: ..., init_args: {...}}",
    _parse_reference,
    names_code=True,
)
FUNCTION = ParsingRule("a function of progress from 0 to 1", _parse_reference, names_code=True)


def path_or_function(expects: str) -> ParsingRule:
    """Return a parser for a setting that is a file path or a function.

    A string is never taken for code, so in YAML a function is `{class_path: package.function}`.
    """

    def parse(value: Any) -> Any:
        return os.fspath(value) if isinstance(value, str | os.PathLike) else _parse_reference(value)

    return ParsingRule(expects, parse)


def resolve(reference: Any, setting: str) -> Any:
    """Import the class or function that a setting names, and return it with its arguments bound.

    `reference` is `{class_path, init_args}`. An object that was given directly is returned as it
    is. `setting` is the setting's name in error messages.
    """
    if isinstance(reference, UnusableReference):
        raise reference.error
    if not isinstance(reference, Mapping):
        return reference
    module, _, name = reference["class_path"].rpartition(".")
    try:
        target = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise PPOError(f"{setting}: cannot import {reference['class_path']}: {error}.") from error
    return functools.partial(target, **reference["init_args"])


def importable_name(target: Any, separator: str = ".") -> str | None:
    """Return the path `module.name` by which another process could import `target`, or None."""
    module, name = getattr(target, "__module__", ""), getattr(target, "__qualname__", "")
    if not name:
        return None
    if getattr(gymnasium.wrappers, name, None) is target:
        module = "gymnasium.wrappers"
    if module != "__main__" and getattr(sys.modules.get(module), name, None) is target:
        return f"{module}{separator}{name}"
    return None


def to_plain(value: Any) -> Any:
    """Convert `value` to numbers, strings, lists and dicts, which load with `weights_only=True`.

    An object that cannot be converted becomes an `unsaved` placeholder.
    """
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, UnusableReference):
        return value.stored
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, float):
        return float(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {to_plain(key): to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (tuple if isinstance(value, tuple) else list)(to_plain(item) for item in value)
    return unsaved(getattr(value, "__qualname__", type(value).__qualname__))


def unsaved(description: str) -> dict[str, str]:
    """Return the placeholder that a checkpoint stores in place of a value that it cannot hold."""
    return {_UNSAVED: description}


def reference_to_plain(reference: Any) -> Any:
    """Convert a class, function or partial to `{class_path, init_args}`, for a checkpoint.

    Anything without an importable name is converted by `to_plain`.
    """
    function, arguments = reference, {}
    if isinstance(reference, functools.partial) and not reference.args:
        function, arguments = reference.func, reference.keywords
    name = importable_name(function)
    return to_plain({"class_path": name, "init_args": arguments} if name else reference)


def holds_unsaved(stored: Any) -> bool:
    """Return whether a stored value contains an `unsaved` placeholder, at any depth."""
    if isinstance(stored, Mapping):
        return _UNSAVED in stored or holds_unsaved(list(stored.values()))
    return isinstance(stored, list | tuple) and any(holds_unsaved(item) for item in stored)


def not_saved(setting: str) -> PPOError:
    """Return the error for a setting that a checkpoint lacks, and the user must give again."""
    return PPOError(
        f"{setting} held a Python object, which a checkpoint cannot store. Give it again: to "
        f"load_from_checkpoint, or as --model.{setting}."
    )


def vet(stored: Any, setting: str, allow_import: Collection[str]) -> Any:
    """Check that a checkpoint's environment id or reference to code is complete and safe to import.

    Returns `stored` unchanged if so. Returns an `UnusableReference` if part of it was not saved, or
    if it names a module outside `allow_import`. Gymnasium's harmless wrappers are always allowed.
    """
    if holds_unsaved(stored):
        return UnusableReference(stored, not_saved(setting))
    if not isinstance(stored, str | Mapping):
        return stored
    if setting.endswith("env"):
        name = str(stored)
        module = name.rpartition(":")[0]
    else:
        name = stored if isinstance(stored, str) else str(stored.get("class_path"))
        module = "" if name in _HARMLESS else name.rpartition(".")[0]
    if module and not any(f"{module}.".startswith(f"{allowed}.") for allowed in allow_import):
        return UnusableReference(stored, ImportRefusedError(name, module))
    return stored
