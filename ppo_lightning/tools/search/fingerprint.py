"""Hashes the objects, code and files behind a config, to detect changes its text does not show."""

import ast
import hashlib
import importlib.util
import io
import site
import sysconfig
import uuid
from collections.abc import Mapping
from operator import attrgetter
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import fsspec
import gymnasium
import torch

from ppo_lightning.checkpoint.file import file_in
from ppo_lightning.envs.making.recipe import factory_of
from ppo_lightning.extensions.cloning.demonstrations import files_of
from ppo_lightning.multiagent.fixed_players import RANDOM
from ppo_lightning.settings.options import Settings
from ppo_lightning.settings.rules import fields_of

_LIBRARIES = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
# Entries of a pickled class or function that say nothing of how it behaves.
_INCIDENTAL = {
    *("__doc__", "__name__", "__module__", "__package__", "__file__", "__firstlineno__"),
    *("__slotnames__", "_cloudpickle_submodules"),
}


def fingerprint(*values: Any) -> str:
    """Return the SHA-256 of the pickled values, and of the user's source files that they name."""
    modules: set[str] = set()
    try:
        pickled = _pickled(values, modules)
        sources: dict[str, str] = {}
        for name in modules:
            _read_source(name, sources)
    except Exception:
        # What cannot be hashed gets a random value, so that it matches nothing.
        return uuid.uuid4().hex
    return hashlib.sha256(pickled + ascii(sorted(sources.items())).encode()).hexdigest()


def contents_of(settings: Settings) -> dict[str, Any]:
    """Return the settings that refer to objects, code or files, to be hashed before a resume.

    Environment ids and paths are replaced by what they name, so that the hash shows when that has
    changed. Settings with plain values are left out.
    """
    found = {name: attrgetter(name)(settings) for name, _ in fields_of(Settings)}
    found["env_options.kwargs"] = dict(sorted(settings.env_options.kwargs.items()))
    found["evaluation.kwargs"] = dict(sorted(settings.evaluation.kwargs.items()))
    found["evaluation.env"] = settings.evaluation.env and registered_as(settings.evaluation.env)
    found["init_from"] = settings.init_from and _File(file_in(settings.init_from))
    if isinstance(settings.demonstrations, str):
        found["demonstrations"] = [_File(path) for path in files_of(settings.demonstrations)]
    found["agents.fixed"] = {
        agent: _File(file_in(player)) if isinstance(player, str) and player != RANDOM else player
        for agent, player in sorted(settings.agents.fixed.items())
    }
    return {name: value for name, value in found.items() if not _is_plain(value)}


def _is_plain(value: Any) -> bool:
    """Return whether a value is only None, numbers, strings, lists of those or an empty mapping."""
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    if isinstance(value, Mapping):
        return not value
    return value is None or isinstance(value, bool | int | float | str)


def registered_as(env: Any) -> dict[str, Any]:
    """Return what an `env` stands for: a factory, or whatever Gymnasium holds under its id."""
    if not isinstance(env, str):
        return {"factory": env}
    # The pickler reads the source of the module in any `class_path`.
    found: dict[str, Any] = {"class_path": env.replace(":", ".") if ":" in env else ""}
    try:
        found["factory"] = factory_of(env)
    except ImportError:
        return found
    name = env.rpartition(":")[2]
    versions = [one for one in gymnasium.registry.values() if name in (one.id, one.name)]
    if spec := max(versions, key=lambda one: one.version or 0, default=None):
        found["spec"] = spec.id, spec.kwargs, spec.max_episode_steps, spec.additional_wrappers
        found["entry_point"] = registered_as(spec.entry_point)
    return found


class _File:
    """A path that is pickled as the hash of the file's bytes."""

    def __init__(self, path: Any) -> None:
        self._path = path

    def __getstate__(self) -> str:
        filesystem, path = fsspec.core.url_to_fs(str(self._path))
        with filesystem.open(path) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


def _pickled(value: Any, modules: set[str]) -> bytes:
    """Return a reproducible pickle of `value`, and add the modules that it names to `modules`."""
    _StablePickler(file := io.BytesIO(), modules).dump(value)
    return file.getvalue()


class _StablePickler(cloudpickle.Pickler):
    """A pickler for hashing, which writes the same bytes for equal values in any process.

    The bytes are never unpickled. What can be imported is pickled by its name, and its module is
    added to `modules`.
    """

    def __init__(self, file: io.BytesIO, modules: set[str]) -> None:
        super().__init__(file, protocol=4)
        self._modules = modules

    def persistent_id(self, value: Any) -> Any:
        """Return a stand-in for `value` that pickles the same in any process, for hashing.

        Return None to pickle the value itself.
        """
        # Copies, since a pickle would show whether two equal values are one object.
        if type(value) is str:
            return ascii(value).encode()
        if type(value) in (list, tuple):
            return [type(value), *value]
        if type(value) is dict:
            if isinstance(path := value.get("class_path"), str):
                self._modules.add(path.rpartition(".")[0])
            return {key: item for key, item in value.items() if key not in _INCIDENTAL}
        # A pickle of these holds an arbitrary order, a notebook cell's name, and an address.
        if type(value) in (set, frozenset):
            return sorted(_pickled(item, self._modules) for item in value)
        if isinstance(value, CodeType):
            return value.replace(co_filename="", co_firstlineno=1, co_linetable=b"")
        if isinstance(value, torch.Tensor):
            return str(value.dtype), value.requires_grad, value.tolist()
        return None

    def reducer_override(self, value: Any) -> Any:
        """Record the module of what is pickled by name, and drop cloudpickle's random class ids."""
        reduced = super().reducer_override(value)
        if isinstance(value, ModuleType):
            self._modules.add(value.__name__)
        elif isinstance(value, type | FunctionType) and reduced is NotImplemented:
            self._modules.add(value.__module__)
        elif isinstance(value, type) and value.__module__ != "builtins":
            # Cloudpickle draws a random id for a class that it pickles whole.
            make, (*arguments, _random_id, _), *state = reduced
            return make, tuple(arguments), *state
        return reduced


def _read_source(name: str, sources: dict[str, str]) -> None:
    """Add the source of a user's module and its imports to `sources`, to be hashed for changes.

    Comments are dropped. Only top-level imports are followed. Installed packages and the standard
    library are skipped.
    """
    if name in sources or name.partition(".")[0] in ("", "__main__", "ppo_lightning"):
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
    sources[name] = ast.unparse(tree)
    for node in tree.body:
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), spec.parent)
            names = [base, *(f"{base}.{alias.name}" for alias in node.names)]
        else:
            continue
        for imported in names:
            _read_source(imported, sources)
