"""Which folder of checkpoints belongs to which run.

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
from ppo_lightning.checkpoint.file import plain_parts_of
from ppo_lightning.checkpoint.lock import InUseError, sole_use_of
from ppo_lightning.checkpoint.migrations import SECTION

# Under which a checkpoint holds the state of `RunCheckpoints`.
SAVER_KEY = "ppo_lightning"


def saver_state(checkpoint: Mapping[str, Any] | None) -> dict[str, Any]:
    return (checkpoint or {}).get("callbacks", {}).get(SAVER_KEY, {})


class RunPosition(NamedTuple):
    """A point in a run. A module and an old file name no `run`, but their `seconds` are unique."""

    seed: int
    env_steps: int
    seconds: float
    run: str | None = None

    @classmethod
    def of(cls, checkpoint: Mapping[str, Any] | None) -> "RunPosition | None":
        if checkpoint is None:
            return None
        state, run = checkpoint[SECTION]["run"], saver_state(checkpoint).get("run")
        return cls(state["seed"], state["env_steps"], state["seconds"], run)

    def leads_to(self, other: "RunPosition") -> bool:
        if self.run and other.run:
            return self.run == other.run and self.env_steps <= other.env_steps
        return self[:3] == other[:3]


def exists(url: str) -> bool:
    filesystem, path = fsspec.core.url_to_fs(url)
    return filesystem.exists(path)


def names_in(folder: str, pattern: str) -> list[str]:
    """Those that are `pattern` with a number for its `*`, in the numbers' order."""
    filesystem, path = fsspec.core.url_to_fs(folder)
    try:
        names = [Path(entry).name for entry in filesystem.ls(path, detail=False)]
    except OSError:
        return []
    head, tail = pattern.split("*")
    numbers = [name.removeprefix(head).removesuffix(tail) for name in names]
    found = [f"{head}{n}{tail}" for n in sorted(filter(str.isdecimal, numbers), key=int)]
    return [name for name in found if name in names]


def _places_in(folder: str) -> list[str]:
    return [folder, *(f"{folder}/{name}" for name in names_in(folder, "run_*"))]


def _latest_in(place: str) -> str | None:
    return next(filter(exists, (f"{place}/last.ckpt", f"{place}/best.ckpt")), None)


def _locked(place: str) -> contextlib.AbstractContextManager[None]:
    local = local_path(place)
    return contextlib.nullcontext() if local is None else sole_use_of(Path(local))


def is_same_path(first: str, second: str) -> bool:
    return len({os.path.realpath(local_path(url) or url) for url in (first, second)}) == 1


@contextlib.contextmanager
def own_place(
    folder: str, start: RunPosition | None, source: str | None
) -> Iterator[tuple[str, bool]]:
    """Where a fit may save, locked, and whether its run is there already.

    The fit goes on from `start`, perhaps read from the file `source`. It replaces only files that
    lead up to that, so neither another run's nor later ones of its own.
    """
    places = _places_in(folder) if start or source else []
    own = itertools.chain(
        (place for place in places if source and is_same_path(source, f"{place}/last.ckpt")),
        (place for place in places if start and _leads_to(_latest_in(place), start)),
    )
    if place := next(own, None):
        with _locked(place):
            yield place, True
        return
    others = (f"{folder}/run_{number}" for number in itertools.count(2))
    with contextlib.ExitStack() as lock:
        for place in itertools.filterfalse(_latest_in, itertools.chain([folder], others)):
            try:
                lock.enter_context(_locked(place))
            except InUseError:
                continue
            # Another fit may have come and gone meanwhile.
            if not _latest_in(place):
                yield place, False
                return
            lock.close()


def _leads_to(path: str | None, start: RunPosition) -> bool:
    moment = RunPosition.of(plain_parts_of(path))
    return moment is not None and moment.leads_to(start)


def last_of_closest_run(found: str, settings: Mapping[str, Any], start: RunPosition | None) -> str:
    """For `ckpt_path="last"`, where Lightning has `found` the first run's.

    That of the module's own run, or else of the one most like it, or else the newest.
    """
    others = [f"{place}/last.ckpt" for place in _places_in(str(Path(found).parent))[1:]]
    paths = [found, *filter(os.path.exists, others)]

    def closeness(path: str) -> tuple[bool, bool, int, float]:
        stored = (plain_parts_of(path) or {}).get("hyper_parameters", {})
        agreeing = [name for name, value in settings.items() if stored.get(name) == value]
        is_own = start is not None and _leads_to(path, start)
        return is_own, "seed" in agreeing, len(agreeing), Path(path).stat().st_mtime

    return max(paths, key=closeness) if len(paths) > 1 else found
