"""Reads the data in a pickle, without importing or calling anything that it names."""

import io
import pickle
from typing import Any

import numpy as np


class _InertObject:
    """A placeholder for any class or function in a pickle, which only records what it is given."""

    name = ""
    arguments: tuple[Any, ...]
    entries: dict[Any, Any]
    state: Any = None

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        if cls.name == "_make_skeleton_class":
            # That is how cloudpickle starts a class of the user's script.
            return _stand_in("")
        record = super().__new__(cls)
        record.arguments, record.entries = arguments, {}
        return record

    def __call__(self, *arguments: Any) -> "_InertObject":
        return _InertObject(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, item: Any) -> None:
        """Discard an item that unpickling appends to this placeholder, since no caller needs it."""


def _stand_in(name: str) -> type[_InertObject]:
    """Return a placeholder class for the pickled class or function called `name`."""
    return type("Record", (_InertObject,), {"name": name})


class InertUnpickler(pickle.Unpickler):
    """An unpickler that runs no code: it loads every class and function as a placeholder."""

    def find_class(self, module: str, name: str) -> type[_InertObject]:
        # Without its module, a name is the same in gym and Gymnasium, and in NumPy 1 and 2.
        return _stand_in(name)

    def persistent_load(self, storage: object) -> None:
        return None


class PickledObject:
    """The class name and attributes of a pickled object, which was never constructed.

    Attributes that are NumPy arrays or dicts are returned as real ones.
    """

    def __init__(self, class_name: str, attributes: dict[str, Any]) -> None:
        self.class_name, self._attributes = class_name, attributes

    def __getattr__(self, name: str) -> Any:
        if name not in self._attributes:
            raise AttributeError(f"{self.class_name} has no {name}")
        return _value_of(self._attributes[name])


def read_pickle(content: bytes) -> Any:
    """Return a pickle's content as plain values, arrays and `PickledObject`s, running no code."""
    return _value_of(InertUnpickler(io.BytesIO(content)).load())


def _value_of(item: Any) -> Any:
    """Convert a placeholder from safe unpickling to the dict, array or number that it stands for.

    Any other object becomes a `PickledObject`, which holds only its class name and attributes.
    """
    match item:
        case dict(entries) | _InertObject(name="OrderedDict", entries=entries):
            return {key: _value_of(value) for key, value in entries.items()}
        case _InertObject(name="_reconstruct", state=(_, shape, dtype, is_fortran, content)):
            return _numbers(content, dtype).reshape(shape, order="F" if is_fortran else "C")
        case _InertObject(name="_frombuffer", arguments=(content, dtype, shape, order)):
            return _numbers(content, dtype).reshape(shape, order=order)
        case _InertObject(name="scalar", arguments=(dtype, content)):
            return _numbers(content, dtype).item()
        case _InertObject(name=name, state=state):
            return PickledObject(name, state if isinstance(state, dict) else {})
    return item


def _numbers(content: Any, dtype: _InertObject) -> np.ndarray:
    """Decode the bytes of a pickled NumPy array into a flat array in native byte order."""
    if isinstance(content, _InertObject):
        # Protocol 2 writes bytes as text.
        content = content.arguments[0].encode("latin-1")
    code, byte_order = dtype.arguments[0], dtype.state[1]
    return np.frombuffer(content, byte_order + code).astype(code)
