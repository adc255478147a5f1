"""Helps to start subprocesses that skip the main script and exit with their parent.

It also hands the parent's registered Gymnasium environments on to them.
"""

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
    """Provide the context in which to call `Process.start`.

    It lets a daemon, such as a worker of a `multiprocessing.Pool`, have children. With `spawns`, it
    hides the main script, so that the new process does not import it.
    """
    here, main = multiprocessing.current_process(), sys.modules["__main__"]
    was_daemon, here.daemon = here.daemon, False
    if spawns:
        sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        yield
    finally:
        here.daemon, sys.modules["__main__"] = was_daemon, main


def end_with_the_parent(lifeline: Connection | None = None, saving_seconds: int = 0) -> None:
    """Make the calling subprocess exit when its parent ends, or closes the pipe `lifeline`.

    For up to `saving_seconds` before it exits, the process sends itself SIGTERM, so that a training
    run can save a checkpoint.
    """
    parent, parent_id = multiprocessing.parent_process(), os.getppid()
    assert parent is not None

    def watch() -> None:
        # A pipe closes however its process ends, unless a forked sibling holds it open.
        while os.getppid() == parent_id and not wait([lifeline or parent.sentinel], 0.2):
            pass
        for _ in range(2 * saving_seconds):
            # The first SIGTERM makes a fit save. The first one after the fit ends the process.
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.5)
        for child in multiprocessing.active_children():
            child.kill()
        os._exit(1)

    # Watch from another thread, since the main one may be stuck in a step that hangs.
    threading.Thread(target=watch, daemon=True).start()


class _LateEntryPoint(NamedTuple):
    """A pickled entry point that imports an environment's module only when it is called."""

    pickled: bytes

    def __call__(self, **kwargs: Any) -> Any:
        return pickle.loads(self.pickled)(**kwargs)


def pickled_registry() -> dict[str, bytes]:
    """Return Gymnasium's registered specs, pickled and by id, for a spawned process to `register`.

    A spec that does not pickle is left out.
    """
    specs = {}
    for name, spec in gymnasium.registry.items():
        with contextlib.suppress(Exception):
            entries = {key: _portable(getattr(spec, key)) for key in _ENTRY_POINTS}
            specs[name] = cloudpickle.dumps(dataclasses.replace(spec, **entries))
    return specs


def _portable(entry: Any) -> Any:
    """Return a Gymnasium entry point in a form that works in a process without the main script."""
    if isinstance(entry, str) and entry.startswith("__main__:"):
        entry = pkgutil.resolve_name(entry)
    return _LateEntryPoint(cloudpickle.dumps(entry)) if callable(entry) else entry


def register(specs: dict[str, bytes]) -> None:
    """Add the parent process's pickled environment specs to this process's Gymnasium registry."""
    for name, spec in specs.items():
        gymnasium.registry[name] = pickle.loads(spec)
