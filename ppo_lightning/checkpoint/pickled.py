"""What a pickle holds, without importing or calling anything that it names."""

import io
import pickle
from typing import Any

import numpy as np


class _InertObject:
    """Stands in for every class and function, and only notes what it was given."""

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
        """No sequence that is an object is of use here."""


def _stand_in(name: str) -> type[_InertObject]:
    return type("Record", (_InertObject,), {"name": name})


class InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[_InertObject]:
        # Without its module, a name is the same in gym and Gymnasium, and in NumPy 1 and 2.
        return _stand_in(name)

    def persistent_load(self, storage: object) -> None:
        return None


class PickledObject:
    """An object's attributes. Among them, arrays and dicts are themselves."""

    def __init__(self, class_name: str, attributes: dict[str, Any]) -> None:
        self.class_name, self._attributes = class_name, attributes

    def __getattr__(self, name: str) -> Any:
        if name not in self._attributes:
            raise AttributeError(f"{self.class_name} has no {name}")
        return _value_of(self._attributes[name])


def read_pickle(content: bytes) -> Any:
    return _value_of(InertUnpickler(io.BytesIO(content)).load())


def _value_of(item: Any) -> Any:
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
    if isinstance(content, _InertObject):
        # Protocol 2 writes bytes as text.
        content = content.arguments[0].encode("latin-1")
    code, byte_order = dtype.arguments[0], dtype.state[1]
    return np.frombuffer(content, byte_order + code).astype(code)
