"""A digest that two configs share only if they are the same, in this process or in a later one.

A pickle would not do: it holds addresses, the names of notebook cells, and sets in any order.
"""

import ast
import contextlib
import dataclasses
import dis
import hashlib
import importlib.util
import site
import sys
import sysconfig
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import fsspec
import gymnasium
import torch

from ppo_lightning.envs.making import factory_of
from ppo_lightning.files.checkpoint.file import file_in
from ppo_lightning.rollout.games.fixed import RANDOM
from ppo_lightning.settings.options import Settings
from ppo_lightning.settings.references import importable_name
from ppo_lightning.settings.rules import Options

_LIBRARIES = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
# What Python itself puts in a class, and what says nothing of how it behaves.
_INCIDENTAL = {"__dict__", "__weakref__", "__slotnames__", "_abc_impl", "__firstlineno__"}
_INCIDENTAL |= {"__doc__", "__annotations__", "__annotate_func__", "__annotations_cache__"}


def fingerprint(*values: Any) -> str:
    """Code counts by its content, but an installed library's by its name."""
    reader = _Reader()
    try:
        return _hash([reader.digest(values), sorted(reader.sources.items())])
    except Exception:
        # What cannot be read is not known to equal anything.
        return uuid.uuid4().hex


def _hash(parts: Any) -> str:
    return hashlib.sha256(parts if isinstance(parts, bytes) else ascii(parts).encode()).hexdigest()


class _Reader:
    def __init__(self) -> None:
        # The user's own modules that were met, without their comments and their layout.
        self.sources: dict[str, str] = {}
        # Each object is held, so that its id is not used again.
        self._seen: dict[int, tuple[Any, str]] = {}
        self._depth = 0

    def digest(self, value: Any) -> str:
        if value is None or value is ... or type(value) in (bool, int, float, complex, str):
            return ascii(value)
        if type(value) is bytes:
            return _hash(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = value, f"a cycle to depth {self._depth}"
            self._depth += 1
            parts = [self.digest(part) for part in self._parts(value)]
            self._depth -= 1
            parts = sorted(parts) if type(value) in (set, frozenset) else parts
            self._seen[id(value)] = value, _hash([type(value).__name__, parts])
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> Iterable[Any]:
        if type(value) in (list, tuple, set, frozenset):
            return list(value)
        if type(value) is dict:
            if isinstance(path := value.get("class_path"), str):
                self._read_source(path.rpartition(".")[0])
            return value.items()
        if isinstance(value, Options):
            return self._settings(value)
        if isinstance(value, Environment):
            return self._environment(value.env)
        if isinstance(value, ModuleType):
            self._read_source(value.__name__)
            return [value.__name__]
        if isinstance(value, type | FunctionType) and importable_name(value):
            self._read_source(value.__module__)
            return [importable_name(value)]
        if isinstance(value, FunctionType):
            return _function(value)
        if isinstance(value, CodeType):
            signature = value.co_argcount, value.co_kwonlyargcount, value.co_varnames
            return (
                value.co_code,
                value.co_consts,
                value.co_names,
                value.co_exceptiontable,
                signature,
            )
        if isinstance(value, type):
            own = sorted((k, v) for k, v in vars(value).items() if k not in _INCIDENTAL)
            return [value.__name__, value.__bases__, *own * (value.__module__ != "builtins")]
        if isinstance(value, torch.Tensor):
            return str(value.dtype), value.requires_grad, value.tolist()
        reduce = cloudpickle.Pickler.dispatch_table.get(type(value))
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return sys.modules.get(getattr(value, "__module__", "")), reduced
        return [list(part) if isinstance(part, Iterator) else part for part in reduced]

    def _settings(self, options: Options) -> Iterator[tuple[str, Any]]:
        """Without those at their plain defaults, which a later release may have added."""
        defaults = Settings(preset=None) if isinstance(options, Settings) else type(options)()
        for name, value in sorted(vars(options).items()):
            if _Reader().digest(value) == _Reader().digest(getattr(defaults, name)):
                continue
            if name == "kwargs":
                value = sorted(value.items())
            elif name == "env":
                value = Environment(value)
            elif name == "init_from" or (name == "demonstrations" and str(value).endswith(".npz")):
                value = _content_of(value)
            elif name == "fixed":
                value = [
                    (k, _content_of(v) if isinstance(v, str) and v != RANDOM else v)
                    for k, v in sorted(value.items())
                ]
            yield name, value

    def _environment(self, env: Any) -> list[Any]:
        """An id stands for whatever has been registered under it."""
        if not isinstance(env, str):
            return [env]
        module, _, name = env.rpartition(":")
        self._read_source(module)
        if (factory := factory_of(env)) is not None:
            return [factory]
        versions = [one for one in gymnasium.registry.values() if name in (one.id, one.name)]
        if not (spec := max(versions, key=lambda one: one.version or 0, default=None)):
            return [env]
        entry = Environment(spec.entry_point)
        return [spec.id, entry, spec.kwargs, spec.max_episode_steps, spec.additional_wrappers]

    def _read_source(self, name: str) -> None:
        """With that of the modules which it imports at its top."""
        if name in self.sources or name.partition(".")[0] in ("", "__main__", "ppo_lightning"):
            return
        try:
            spec = importlib.util.find_spec(name)
        except (ImportError, ValueError):
            return
        if not (spec and spec.origin and spec.origin.endswith(".py")):
            return
        if any(map(Path(spec.origin).is_relative_to, _LIBRARIES)):
            return
        tree = ast.parse(Path(spec.origin).read_bytes())
        self.sources[name] = ast.unparse(tree)
        for node in tree.body:
            if isinstance(node, ast.Import):
                names = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name(
                    "." * node.level + (node.module or ""), spec.parent
                )
                names = [base, *(f"{base}.{alias.name}" for alias in node.names)]
            else:
                continue
            for imported in names:
                self._read_source(imported)


@dataclasses.dataclass(frozen=True)
class Environment:
    """Marks a value as an `env`, in which text names code."""

    env: Any


def _function(function: FunctionType) -> list[Any]:
    enclosed = []
    for cell in function.__closure__ or ():
        # A cell is empty until its variable is set.
        with contextlib.suppress(ValueError):
            enclosed.append(cell.cell_contents)
    used = sorted(set(_global_names(function.__code__)) & function.__globals__.keys())
    defaults = function.__defaults__, function.__kwdefaults__, vars(function)
    return [function.__code__, defaults, enclosed, [function.__globals__[name] for name in used]]


def _global_names(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):
            yield from _global_names(instruction.argval)


def _content_of(path: str) -> bytes:
    with fsspec.open(file_in(path)) as file:
        return file.read()
