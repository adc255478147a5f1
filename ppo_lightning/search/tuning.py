"""`tune`: search from a config, and keep only what still scores better on fresh seeds."""

import concurrent.futures
import dataclasses
import importlib.util
import json
import math
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from tqdm.auto import tqdm

from ppo_lightning.atomic import replacing
from ppo_lightning.errors import DivergedError, PPOError, missing_extra
from ppo_lightning.launch.given import entry
from ppo_lightning.references import holds_unsaved
from ppo_lightning.search.configs import Config, ConfigLike
from ppo_lightning.search.runs import score_run
from ppo_lightning.search.scores import Comparison
from ppo_lightning.search.space import SpaceLike, read_space
from ppo_lightning.search.workers import Workers, outcome_of, workers
from ppo_lightning.validation import integer

if TYPE_CHECKING:
    from ppo_lightning.search.study import Study

# Far from the seeds that people pick, and that `compare` uses, so that those have chosen nothing.
_TRIAL_SEEDS, _FRESH_SEEDS = 10_000, 20_000
_FINALISTS, _LEAST_FRESH_SEEDS = 3, 3
_START = "start"


@dataclasses.dataclass(frozen=True)
class Tuning:
    """What `tune` found. Printed, it is a report.

    Attributes:
        arguments: those of the module, for the best config.
        changes: how they differ from the starting config's, by dotted name. It is empty if no
            finalist scored better than the start.
        comparison: the scores of the start and of the finalists, on fresh seeds.
        winner: the best config's name in `comparison`.
    """

    arguments: Mapping[str, Any]
    changes: Mapping[str, Any]
    comparison: Comparison
    winner: str

    def __str__(self) -> str:
        if not self.changes:
            verdict = "No trial was better than the starting config on fresh seeds, so it stands."
        else:
            listed = ", ".join(f"{name}: {json.dumps(v)}" for name, v in self.changes.items())
            verdict = f"The best on fresh seeds is {self.winner}, with {listed}."
            if self.comparison.difference(self.winner, _START).low <= 0:
                verdict += " Its lead over the start may be chance."
        return f"{self.comparison}\n{verdict}"


def tune(
    config: ConfigLike,
    *,
    trials: int = 30,
    seeds: int = 2,
    out: str | os.PathLike[str] | None = None,
    jobs: int = 1,
    storage: str | None = None,
    space: SpaceLike | None = None,
) -> Tuning:
    """Search for better settings with Optuna, and score the best few again on fresh seeds.

    Args:
        config: Where to start: a file, a mapping of its sections, or a mapping of `PPOModule`'s
            arguments. It is the first trial.
        trials: How many trials the study is to hold, counting those that it has already.
        seeds: How many seeds score a trial. A poor one is pruned before its last.
        out: The file for the best config. The study is kept beside it, so that the same call
            resumes a search that was stopped.
        jobs: How many runs to train at once.
        storage: The URL of a database for the study, which several machines may share.
        space: A file or a mapping that gives, for each setting to vary, a list of choices or
            `{low, high, log}`. The default suits most tasks.
    """
    if out is not None and not isinstance(config, Mapping):
        require_other_files(Path(out), [os.fspath(config)])
    path = None if out is None else Path(out)
    return run_search(Config.read(config), trials, seeds, path, jobs, storage, space)


def require_other_files(out: Path, sources: Sequence[str]) -> None:
    if out.resolve() in [Path(source).resolve() for source in sources]:
        raise PPOError(f"{out} is what the search starts from. Give out another name.")


def run_search(
    start: Config,
    trials: int,
    seeds: int,
    out: Path | None,
    jobs: int,
    storage: str | None,
    space: SpaceLike | None,
) -> Tuning:
    counts = {"trials": trials, "seeds": seeds, "jobs": jobs}
    trials, seeds, jobs = (integer(1).apply(name, count) for name, count in counts.items())
    if not importlib.util.find_spec("optuna"):
        raise missing_extra("Tuning", "tune")
    from ppo_lightning.search import study as studies
    from ppo_lightning.search.trials import run_trials

    module = start.build()
    dimensions = read_space(space, start, module)
    if out is not None:
        _require_writable(out, start)
        storage = storage or studies.file_storage(out.with_suffix(".db"))
    values = {name: entry(module.hparams, name) for name in dimensions}
    with studies.quietly():
        study = studies.Study(storage, [start.plain(), seeds], dimensions, values)
        with workers(jobs) as pool:
            run_trials(study, start, trials, range(_TRIAL_SEEDS, _TRIAL_SEEDS + seeds), pool, jobs)
            finalists = {f"finalist {k}": one for k, one in enumerate(study.best(_FINALISTS), 1)}
            entrants = {_START: {}, **finalists}
            fresh = range(_FRESH_SEEDS, _FRESH_SEEDS + max(seeds, _LEAST_FRESH_SEEDS))
            comparison = _score_afresh(study, start, entrants, fresh, pool)
    means = {name: comparison.estimate(name).value for name in entrants}
    winner = max(means, key=lambda name: -math.inf if math.isnan(means[name]) else means[name])
    best = start.changed(entrants[winner])
    if out is not None:
        with replacing(out) as file:
            yaml.safe_dump(best.plain(), file, sort_keys=False, encoding="utf-8")
    return Tuning(best.model, entrants[winner], comparison, winner)


def _require_writable(out: Path, start: Config) -> None:
    if holds_unsaved(start.plain()):
        raise PPOError(
            f"The config holds a Python object that has no importable name, so {out} could not "
            "hold it. Move it into a module, or leave out `out` and read the result's arguments."
        )
    if out.is_dir() or out.suffix == ".db":
        raise PPOError(f"Cannot write {out}: name a file, such as tuned.yaml.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out.parent).close()
    except OSError as error:
        raise PPOError(f"Cannot write {out}: {error.strerror}.") from error


def _score_afresh(
    study: "Study",
    start: Config,
    entrants: Mapping[str, Mapping[str, Any]],
    seeds: Sequence[int],
    pool: Workers,
) -> Comparison:
    scores = {
        (name, seed): study.recall([changes, seed])
        for seed in seeds
        for name, changes in entrants.items()
    }
    running = {
        pool.submit(score_run, start.changed(entrants[name]), seed): (name, seed)
        for (name, seed), score in scores.items()
        if score is None
    }
    finished = concurrent.futures.as_completed(running)
    for future in tqdm(finished, "fresh seeds", len(running), unit="run", disable=not running):
        (name, seed), outcome = running[future], outcome_of(future)
        if isinstance(outcome, Exception):
            if name == _START and not isinstance(outcome, DivergedError):
                raise outcome
            tqdm.write(f"{name.capitalize()} failed on seed {seed}. {outcome}")
            outcome = math.nan
        scores[name, seed] = outcome
        study.remember([entrants[name], seed], outcome)
    return Comparison(seeds, {name: [scores[name, s] or 0.0 for s in seeds] for name in entrants})
