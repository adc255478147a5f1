"""Implements `tune`, a hyperparameter search that confirms its best trials on fresh seeds."""

import dataclasses
import importlib.util
import itertools
import json
import math
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import yaml

from ppo_lightning.checkpoint.atomic import replacing
from ppo_lightning.errors import PPOError, missing_extra
from ppo_lightning.settings.references import holds_unsaved
from ppo_lightning.tools.search.configs import ConfigLike, RunConfig, refuse_overwriting_input
from ppo_lightning.tools.search.limits import read_counts
from ppo_lightning.tools.search.runs import has_several_agents, score_each, score_run
from ppo_lightning.tools.search.scores import Comparison, RunScore, measure_of
from ppo_lightning.tools.search.space import SpaceLike, read_space
from ppo_lightning.tools.search.workers import JobPool, cause_of, workers

if TYPE_CHECKING:
    from ppo_lightning.tools.search.study import Study

# Far from the seeds that people pick, and that `compare` uses, so that those stay held out.
_TRIAL_SEEDS, _FRESH_SEEDS = 10_000, 20_000
_FINALISTS, _LEAST_FRESH_SEEDS = 3, 3
_START = "start"
# The test is one-sided, so 5% of searches among equal configs report a significant winner.
_CONFIDENCE = 0.9


@dataclasses.dataclass(frozen=True)
class Tuning:
    """The result of `tune`: the best config and the scores that chose it. Print it for a report.

    Attributes:
        arguments: the module's arguments for the best config.
        changes: the settings that differ from the starting config, by dotted name. It is empty if
            no finalist scored better than the starting config.
        comparison: the scores of the starting config and of the finalists (the best trials), on
            seeds that no trial used. They chose the winner, so its score is biased upwards.
            `compare` gives an estimate on seeds that the search has not used.
        winner: the best config's name in `comparison`.
    """

    arguments: Mapping[str, Any]
    changes: Mapping[str, Any]
    comparison: Comparison
    winner: str

    @classmethod
    def of(
        cls, start: RunConfig, candidates: Mapping[str, Mapping[str, Any]], found: Comparison
    ) -> Self:
        """Build the result of a hyperparameter search, with the best of `candidates` as its winner.

        Each candidate is a set of changes to the config `start`. `found` holds their scores on
        seeds that no trial used.
        """
        winner, comparison = found.best, dataclasses.replace(found, confidence=_CONFIDENCE)
        return cls(start.changed(candidates[winner]).model, candidates[winner], comparison, winner)

    def __str__(self) -> str:
        lines = [str(self.comparison), self._verdict()]
        if len(self.comparison.scores) > 1:
            lines.append(
                f"These are selection scores: they chose {self.winner}, so its score is biased "
                "upwards. For an estimate, run compare, whose seeds the search has not used."
            )
        return "\n".join(lines)

    def _verdict(self) -> str:
        """Return the sentences that name the winner, and say how sure its lead is."""
        found = self.comparison
        scored = [name for name in found.scores if not math.isnan(found.estimate(name).value)]
        if not self.changes:
            if set(scored) <= {_START}:
                return "No other trial has a score on every fresh seed, so nothing is changed."
            return "No trial was better than the starting config on fresh seeds, so it is kept."
        listed = ", ".join(f"{name}: {json.dumps(v)}" for name, v in self.changes.items())
        verdict = f"The best on fresh seeds is {self.winner}, with {listed}."
        lead = found.difference(self.winner, _START)
        if _START not in scored:
            return f"{verdict} The starting config diverged, so no lead over it was measured."
        if lead.value <= 0:
            return f"{verdict} Its mean score is no higher than the starting config's."
        return verdict + " Its lead over the starting config may be chance." * (not lead.low > 0)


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
        seeds: How many seeds score a trial. A poor trial is pruned before its last seed.
        out: The file for the best config. The study is kept beside it, so that the same call
            resumes a search that was stopped.
        jobs: How many runs to train at once.
        storage: The URL of a database for the study, which several machines may share.
        space: A file or a mapping that gives, for each setting to vary, a list of choices or
            `{low, high, log}`. The default suits most tasks.
    """
    trials, seeds, jobs = read_counts(trials=trials, seeds=seeds, jobs=jobs)
    path = None if out is None else Path(out)
    return run_search(RunConfig.read(config), trials, seeds, path, jobs, storage, space)


def run_search(
    start: RunConfig,
    trials: int,
    seeds: int,
    out: Path | None,
    jobs: int,
    storage: str | None,
    space: SpaceLike | None,
) -> Tuning:
    """Run or resume a hyperparameter search, score its best trials on new seeds, and pick a winner.

    The arguments are those of `tune`, already parsed. The best config is written to `out`, if
    given.
    """
    if not importlib.util.find_spec("optuna"):
        raise missing_extra("Tuning", "tune")
    from ppo_lightning.tools.search import study as studies
    from ppo_lightning.tools.search.opening import open_search
    from ppo_lightning.tools.search.trials import run_trials

    module = start.build()
    # A bad space is refused before anything is written.
    read_space(space, start, module)
    if out is not None:
        _require_writable(out := out.expanduser(), start)
        storage = storage or studies.file_storage(out.with_suffix(".db"))
        database = studies.file_of(storage)
        for output in filter(None, [out, database]):
            refuse_overwriting_input(output, [start], space)
        if database and database.resolve() == out.resolve():
            raise PPOError(f"{out} is the study's storage. Give `out` another name.")
    with studies.quietly(), workers(jobs) as pool:
        study, (start, module), dimensions = open_search(storage, start, module, space, seeds, out)
        pools = module.settings.agents.opponents == "pool" and "agents.opponents" not in dimensions
        trial_seeds = range(_TRIAL_SEEDS, _TRIAL_SEEDS + seeds)
        run_trials(study, start, trials, trial_seeds, pool, jobs, pools)
        finalists = {f"finalist {k}": one for k, one in enumerate(study.best(_FINALISTS), 1)}
        candidates = {_START: {}, **finalists}
        fresh = range(_FRESH_SEEDS, _FRESH_SEEDS + max(seeds, _LEAST_FRESH_SEEDS))
        scores, failures = _score_on_fresh_seeds(
            study, start, candidates, fresh, pool, has_several_agents(module)
        )
        measure = study.measure(measure_of(scores.values(), pools))
    comparison = Comparison.of(scores, list(candidates), fresh, measure, failures)
    tuning = Tuning.of(start, candidates, comparison)
    if out is not None:
        best = start.changed(tuning.changes).plain()
        with replacing(out) as file:
            yaml.safe_dump(best, file, sort_keys=False, encoding="utf-8")
    return tuning


def _require_writable(out: Path, start: RunConfig) -> None:
    """Raise before the search begins if the best config could not be written to `out`."""
    if holds_unsaved(start.plain()):
        raise PPOError(
            f"The config holds a Python object that has no importable name, so {out} could not "
            "hold it. Move it into a module, or leave out `out` and read the result's arguments."
        )
    if out.is_dir() or out.suffix in (".db", ".py", ".ckpt"):
        raise PPOError(f"Cannot write {out}: name a file, such as tuned.yaml.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out.parent).close()
    except OSError as error:
        raise PPOError(f"Cannot write {out}: {error.strerror}.") from error


def _score_on_fresh_seeds(
    study: "Study",
    start: RunConfig,
    candidates: Mapping[str, Mapping[str, Any]],
    seeds: Sequence[int],
    pool: JobPool,
    has_several_agents: bool,
) -> tuple[dict[tuple[str, int], RunScore], dict[tuple[str, int], str]]:
    """Train and score a search's best trials and starting config on `seeds` that no trial used.

    Scores that the Optuna study already holds are reused. Return the scores, and why the other runs
    failed, both by name and seed. Only scores are stored, so a failed run is tried again by the
    next call.
    """
    scores, faults, calls = {}, {}, {}
    for seed, (name, changes) in itertools.product(seeds, candidates.items()):
        if score := study.stored_score([changes, seed], has_several_agents):
            scores[name, seed] = score
        else:
            calls[name, seed] = score_run, start.changed(changes), seed
    for (name, seed), outcome in score_each(pool, calls, "fresh seeds"):
        if isinstance(outcome, RunScore):
            scores[name, seed] = outcome
            study.store_score([candidates[name], seed], outcome)
        elif name == _START:
            # Without its score, no finalist can be judged.
            raise outcome
        else:
            faults[name, seed] = cause_of(outcome)
    return scores, faults
