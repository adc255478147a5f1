"""Writes a policy as a Python file: `numpy_runtime.py`, its operations and its blueprint."""

import base64
import enum
import inspect
import io
import textwrap
from typing import Any

import numpy as np

from ppo_lightning.errors import PPOError
from ppo_lightning.export import numpy_runtime
from ppo_lightning.export.blueprint import Blueprint
from ppo_lightning.export.origin import Origin
from ppo_lightning.fused.graph.operation import Operation

_ORIGIN = "ORIGIN: dict[str, Any] = "


def source_of(blueprint: Blueprint, origin: Origin) -> str:
    """Return the source of a Python file that runs the policy with NumPy alone."""
    entries = "".join(f"POLICY[{key!r}] = {_literal(part)}\n" for key, part in blueprint.items())
    functions = map(_function, dict.fromkeys(step["kind"] for step in blueprint["operations"]))
    runtime = inspect.getsource(numpy_runtime).replace(_ORIGIN + "{}", _ORIGIN + _literal(origin))
    return "\n\n".join([runtime, *functions, entries])


def _function(kind: Any) -> str:
    """Return the source of a network operation's NumPy implementation, for an exported .py file.

    The operation class's `numpy` method is rewritten as a top-level function.
    """
    source = textwrap.dedent(inspect.getsource(kind.numpy))
    return source.replace("@staticmethod\ndef numpy", f"def {_literal(kind)}")


def _literal(value: Any) -> str:
    """Return a value as ASCII Python source for an exported .py file, with arrays in base64."""
    if isinstance(value, type) and issubclass(value, Operation):
        return f"_{value.__name__}"
    if isinstance(value, np.ndarray):
        np.save(file := io.BytesIO(), value)
        return f"array({base64.b64encode(file.getvalue()).decode()!r})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!a}: {_literal(part)}" for key, part in value.items()) + "}"
    if isinstance(value, list | tuple):
        items = "".join(f"{_literal(item)}, " for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    # An enum that is also an int or a str is the same dict key as its value.
    value = value.value if isinstance(value, enum.Enum) and isinstance(value, int | str) else value
    value = value.item() if isinstance(value, np.generic) else value
    if value is not None and type(value) not in (bool, int, float, str, bytes):
        raise PPOError(
            f"A .py file cannot hold the key {value!r:.80}. Use text or numbers as keys."
        )
    return ascii(value)
