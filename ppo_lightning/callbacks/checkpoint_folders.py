"""Decides which checkpoint folder belongs to which run.

The first run has the folder that the Trainer names. Others get `run_2`, `run_3` and so on in it.
"""

import contextlib
import itertools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import fsspec

from ppo_lightning.checkpoint.atomic import local_path
from ppo_lightning.checkpoint.file import peek_checkpoint
from ppo_lightning.checkpoint.lock import InUseError, lock_folder
from ppo_lightning.checkpoint.migrations import SECTION

# The key under which a checkpoint holds the state of `RunCheckpoints`.
SAVER_KEY = "ppo_lightning"


def saver_state(checkpoint: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the state of `RunCheckpoints` that a checkpoint holds, or an empty dict."""
    return (checkpoint or {}).get("callbacks", {}).get(SAVER_KEY, {})


class RunPosition(NamedTuple):
    """Identifies a run and how far it has trained.

    `run` is the run's id. A module in memory and an old checkpoint have none, but their `seconds`
    of training are unique enough to tell them apart.
    """

    seed: int
    env_steps: int
    seconds: float
    run: str | None = None

    @classmethod
    def of(cls, checkpoint: Mapping[str, Any] | None) -> "RunPosition | None":
        """Return the position at which a checkpoint was saved, or None without a checkpoint."""
        if checkpoint is None:
            return None
        state, run = checkpoint[SECTION]["run"], saver_state(checkpoint).get("run")
        return cls(state["seed"], state["env_steps"], state["seconds"], run)

    def leads_to(self, other: "RunPosition") -> bool:
        """Return whether `other` is this position, or a later one in the same run."""
        if self.run and other.run:
            return self.run == other.run and self.env_steps <= other.env_steps
        return self[:3] == other[:3]


def exists(url: str) -> bool:
    """Return whether a local path or an fsspec URL exists."""
    filesystem, path = fsspec.core.url_to_fs(url)
    return filesystem.exists(path)


def names_in(folder: str, pattern: str) -> list[str]:
    """Return the names in `folder` that match `pattern`, with a number for `*`, in numeric order.

    A folder that cannot be listed has none.
    """
    filesystem, path = fsspec.core.url_to_fs(folder)
    try:
        names = [Path(entry).name for entry in filesystem.ls(path, detail=False)]
    except OSError:
        return []
    head, tail = pattern.split("*")
    numbers = [name.removeprefix(head).removesuffix(tail) for name in names]
    found = [f"{head}{n}{tail}" for n in sorted(filter(str.isdecimal, numbers), key=int)]
    return [name for name in found if name in names]


def run_name_of(run_folder: str) -> str | None:
    """Return the name of the run whose checkpoints are in `run_folder`, or None if it has none.

    It is `NAME` for `NAME/checkpoints`, and `NAME/run_2` for a second run in that folder.
    """
    match Path(os.path.realpath(local_path(run_folder) or run_folder)).parts[1:]:
        case (*_, name, "checkpoints"):
            return name
        case (*_, name, "checkpoints", own):
            return f"{name}/{own}"
    return None


def _run_folders_in(folder: str) -> list[str]:
    """Return `folder` and its `run_N` subfolders, each of which may hold one run's checkpoints."""
    return [folder, *(f"{folder}/{name}" for name in names_in(folder, "run_*"))]


def _latest_in(run_folder: str) -> str | None:
    """Return the path of the folder's `last.ckpt`, or else of its `best.ckpt`, or else None."""
    return next(filter(exists, (f"{run_folder}/last.ckpt", f"{run_folder}/best.ckpt")), None)


def _locked(run_folder: str) -> contextlib.AbstractContextManager[None]:
    """Return a context that locks a local folder. A remote folder is not locked."""
    local = local_path(run_folder)
    return contextlib.nullcontext() if local is None else lock_folder(Path(local))


def is_same_path(first: str, second: str) -> bool:
    """Return whether two paths or URLs name the same location, once links are resolved."""
    return len({os.path.realpath(local_path(url) or url) for url in (first, second)}) == 1


@contextlib.contextmanager
def claim_run_folder(
    folder: str, start: RunPosition | None, source: str | None
) -> Iterator[tuple[str, bool]]:
    """Choose and lock the folder in which a fit saves its checkpoints.

    Yields that folder, and whether it already holds the fit's run. `start` is the run id and step
    from which the fit continues, perhaps read from the checkpoint file `source`. The fit may
    overwrite only its own run's checkpoints up to that step, never later ones or another run's.
    """
    run_folders = _run_folders_in(folder) if start or source else []
    own = itertools.chain(
        (
            run_folder
            for run_folder in run_folders
            if source and is_same_path(source, f"{run_folder}/last.ckpt")
        ),
        (
            run_folder
            for run_folder in run_folders
            if start and _leads_to(_latest_in(run_folder), start)
        ),
    )
    if run_folder := next(own, None):
        with _locked(run_folder):
            yield run_folder, True
        return
    others = (f"{folder}/run_{number}" for number in itertools.count(2))
    with contextlib.ExitStack() as lock:
        for run_folder in itertools.filterfalse(_latest_in, itertools.chain([folder], others)):
            try:
                lock.enter_context(_locked(run_folder))
            except InUseError:
                continue
            # Another fit may have come and gone meanwhile.
            if not _latest_in(run_folder):
                yield run_folder, False
                return
            lock.close()


def _leads_to(path: str | None, start: RunPosition) -> bool:
    """Return whether the checkpoint at `path` was saved at `start`, or earlier in the same run."""
    position = RunPosition.of(peek_checkpoint(path))
    return position is not None and position.leads_to(start)


def last_of_closest_run(found: str, settings: Mapping[str, Any], start: RunPosition | None) -> str:
    """Return the `last.ckpt` that `ckpt_path="last"` should load, if several runs share a folder.

    `found` is Lightning's choice, which is the first run's. The module's own run is preferred, then
    the run whose settings are most like `settings`, and then the newest.
    """
    others = [
        f"{run_folder}/last.ckpt" for run_folder in _run_folders_in(str(Path(found).parent))[1:]
    ]
    paths = [found, *filter(os.path.exists, others)]

    def closeness(path: str) -> tuple[bool, bool, int, float]:
        stored = (peek_checkpoint(path) or {}).get("hyper_parameters", {})
        agreeing = [name for name, value in settings.items() if stored.get(name) == value]
        is_own = start is not None and _leads_to(path, start)
        return is_own, "seed" in agreeing, len(agreeing), Path(path).stat().st_mtime

    return max(paths, key=closeness) if len(paths) > 1 else found
