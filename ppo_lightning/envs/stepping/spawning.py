"""Start a process that imports no main script, knows our environments, and ends when we do."""

import contextlib
import dataclasses
import multiprocessing
import os
import pickle
import pkgutil
import signal
import sys
import threading
import time
import types
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import cloudpickle
import gymnasium

_ENTRY_POINTS = ("entry_point", "vector_entry_point")


@contextlib.contextmanager
def starting_a_process(spawns: bool) -> Iterator[None]:
    """A worker of a `Pool` may start one too, and a spawned one skips the main script's imports."""
    here, main = multiprocessing.current_process(), sys.modules["__main__"]
    was_daemon, here.daemon = here.daemon, False
    if spawns:
        sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        yield
    finally:
        here.daemon, sys.modules["__main__"] = was_daemon, main


def end_with_the_parent(lifeline: Connection | None = None, saving_seconds: int = 0) -> None:
    """In the new process. It also ends when the parent closes the other end of `lifeline`."""
    parent, parent_id = multiprocessing.parent_process(), os.getppid()
    assert parent is not None

    def watch() -> None:
        # A pipe closes however its process ends, unless a forked sibling holds it open.
        while os.getppid() == parent_id and not wait([lifeline or parent.sentinel], 0.2):
            pass
        for _ in range(2 * saving_seconds):
            # A fit takes the first as the sign to save. The first after the fit ends the process.
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.5)
        for child in multiprocessing.active_children():
            child.kill()
        os._exit(1)

    # A thread of its own, since a step that hangs would notice nothing.
    threading.Thread(target=watch, daemon=True).start()


class _LateEntryPoint(NamedTuple):
    """Imports an environment's module only if that environment is made."""

    pickled: bytes

    def __call__(self, **kwargs: Any) -> Any:
        return pickle.loads(self.pickled)(**kwargs)


def pickled_registry() -> dict[str, bytes]:
    """The ids that a new process would not know. One that does not pickle is left out."""
    specs = {}
    for name, spec in gymnasium.registry.items():
        with contextlib.suppress(Exception):
            entries = {key: _portable(getattr(spec, key)) for key in _ENTRY_POINTS}
            specs[name] = cloudpickle.dumps(dataclasses.replace(spec, **entries))
    return specs


def _portable(entry: Any) -> Any:
    if isinstance(entry, str) and entry.startswith("__main__:"):
        entry = pkgutil.resolve_name(entry)
    return _LateEntryPoint(cloudpickle.dumps(entry)) if callable(entry) else entry


def register(specs: dict[str, bytes]) -> None:
    """In the new process, from `pickled_registry`."""
    for name, spec in specs.items():
        gymnasium.registry[name] = pickle.loads(spec)
