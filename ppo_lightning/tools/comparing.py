"""Implements `compare`, which trains several configs on the same seeds and reports scores."""

import csv
import importlib.util
import io
import itertools
import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ppo_lightning.checkpoint.atomic import replacing
from ppo_lightning.checkpoint.file import peek_checkpoint
from ppo_lightning.checkpoint.lock import lock_folder
from ppo_lightning.checkpoint.migrations import upgrade_comparison
from ppo_lightning.errors import PPOError, missing_extra
from ppo_lightning.module import PPOModule
from ppo_lightning.run.metrics_file import metrics_in
from ppo_lightning.tools.plots import figures
from ppo_lightning.tools.plots.runs import find_runs
from ppo_lightning.tools.search.configs import ConfigLike, RunConfig, refuse_overwriting_input
from ppo_lightning.tools.search.limits import read_counts
from ppo_lightning.tools.search.resuming import (
    BuiltConfig,
    ConfigRecord,
    record_of,
    resumed_config,
    settings_in,
    warn_of_unchecked,
)
from ppo_lightning.tools.search.runs import (
    Rule,
    has_several_agents,
    score_each,
    score_rule,
    score_run,
)
from ppo_lightning.tools.search.scores import Comparison, RunScore, measure_of
from ppo_lightning.tools.search.workers import cause_of, workers

_CURVE = "rollout/ep_rew_mean"
_SCORE_FILE, _SETTINGS_FILE = "score.json", "compared.json"
_RESULT_FILES = "scores.csv", "table.md", "curves.png"
# What a spreadsheet would take for the start of a formula.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def compare(
    configs: Sequence[str | os.PathLike[str]] | Mapping[str, ConfigLike | Rule],
    *,
    seeds: int = 5,
    out: str | os.PathLike[str] = "comparison",
    jobs: int = 1,
) -> Comparison:
    """Train each config on the same seeds, and score the final policies on the same episodes.

    Args:
        configs: Config files, or a mapping from names to configs. There, a config is a file, a
            mapping of its sections, or a mapping of `PPOModule`'s arguments. A function from an
            observation to an action may replace a config as a baseline. It is scored in the first
            config's environment.
        seeds: How many seeds to run, counted from 0. They replace a config's own.
        out: The folder for the runs, `scores.csv`, `table.md` and `curves.png`. What it already
            holds of the same configs is resumed.
        jobs: How many runs to train at once.
    """
    seeds, jobs = read_counts(seeds=seeds, jobs=jobs)
    named = configs if isinstance(configs, Mapping) else names_of(configs)
    candidates = {str(name): c if callable(c) else RunConfig.read(c) for name, c in named.items()}
    return run_comparison(candidates, seeds, Path(out), jobs)


def names_of(files: Sequence[str | os.PathLike[str]]) -> dict[str, str]:
    """Map a display name to each config file: its stem, or its path if stems are shared."""
    if isinstance(files, str | os.PathLike):
        files = [files]
    paths, stems = [os.fspath(file) for file in files], [Path(file).stem for file in files]
    if twice := [path for path in paths if paths.count(path) > 1]:
        raise PPOError(f"{twice[0]} is given twice.")
    return {
        stem if stems.count(stem) == 1 else path: path
        for stem, path in zip(stems, paths, strict=True)
    }


def run_comparison(
    candidates: Mapping[str, RunConfig | Rule], seeds: int, out: Path, jobs: int
) -> Comparison:
    """Train and score each candidate on each seed, write the results to `out` and return them.

    A candidate is a config, or a rule: a function from an observation to an action. Runs that `out`
    already holds are resumed, and their stored scores are reused.
    """
    configs = {name: one for name, one in candidates.items() if isinstance(one, RunConfig)}
    if not configs:
        raise PPOError("compare needs at least one config, which names the environment.")
    if not importlib.util.find_spec("matplotlib"):
        raise missing_extra("Drawing the curves", "plot")
    out, modules = out.expanduser(), {}
    folders = _folders(list(configs), out)
    for name, config in configs.items():
        try:
            modules[name] = config.build()
        except PPOError as error:
            raise PPOError(f"In {name}: {error}") from error
    if len(candidates) > len(configs) and has_several_agents(next(iter(modules.values()))):
        raise PPOError(
            "A function acts for one agent, so leave it out of a multi-agent comparison."
        )
    for file_name in _RESULT_FILES:
        refuse_overwriting_input(out / file_name, list(configs.values()))
    with lock_folder(out):
        for name, config in configs.items():
            configs[name], modules[name] = _claim(folders[name], config, modules[name], name)
        stored = {
            (name, seed): score
            for name, module in modules.items()
            for seed in range(seeds)
            if (score := _stored_score(folders[name], seed, module))
        }
        scores, faults = _score_the_rest({**candidates, **configs}, folders, seeds, jobs, stored)
        if not any(name in configs for name, _ in scores):
            raise next(fault for (name, _), fault in faults.items() if name in configs)
        pools = all(module.settings.agents.opponents == "pool" for module in modules.values())
        measure = measure_of(scores.values(), pools)
        failures = {run: cause_of(fault) for run, fault in faults.items()}
        comparison = Comparison.of(scores, list(candidates), range(seeds), measure, failures)
        _write_results(comparison, folders, out)
    return comparison


def _folders(names: Sequence[str], out: Path) -> dict[str, Path]:
    """Return a distinct folder under `out` for each config's name, safe on any file system."""
    stems = [re.sub(r"[^\w]+", "_", name)[-100:] or "_" for name in names]
    # Some file systems do not tell upper from lower case.
    folded = [stem.casefold() for stem in stems]
    return {
        name: out / (stem + f"-{folded[:k].count(folded[k]) + 1}" * (folded[k] in folded[:k]))
        for k, (name, stem) in enumerate(zip(names, stems, strict=True))
    }


def _claim(folder: Path, config: RunConfig, module: PPOModule, name: str) -> BuiltConfig:
    """Reserve `folder` for one compared config's runs, by writing a record of the config there.

    Return the config with the settings of any runs that are already there, so that they can resume.
    A folder that holds runs of another config is refused.
    """
    built, record = BuiltConfig(config, module), record_of(config, module)
    if any(folder.glob(f"*/{_SCORE_FILE}")) or any(folder.glob("*/checkpoints/*.ckpt")):
        stored = _stored_record(folder)
        if not (stored and (resumed := resumed_config(stored, record, built))):
            raise PPOError(
                f"{folder} holds runs of other settings or code than {name} has now, or of some "
                "that cannot be shown to be the same. Remove that folder, or change `out`."
            )
        if stored["fingerprint"] is None:
            warn_of_unchecked(folder)
        built, record["settings"] = resumed, settings_in(resumed.module.hparams)
    with replacing(folder / _SETTINGS_FILE) as file:
        file.write(json.dumps(record).encode())
    return built


def _stored_record(folder: Path) -> ConfigRecord | None:
    """Read which config produced the runs in a folder of `compare`, or return None if unknown.

    A record from an earlier version is upgraded to the current format.
    """
    last = next(folder.glob("*/checkpoints/last.ckpt"), None)
    checkpoint = peek_checkpoint(last) if last else None
    settings = settings_in(checkpoint["hyper_parameters"]) if checkpoint else {}
    return upgrade_comparison(_read_json(folder / _SETTINGS_FILE), settings)


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise PPOError(f"Cannot read {path}: {error}. Remove {path.parent}.") from error


def _stored_score(folder: Path, seed: int, module: PPOModule) -> RunScore | None:
    """Return the score that an earlier `compare` saved for this seed, if there is a usable one."""
    if not (path := folder / f"seed_{seed}" / _SCORE_FILE).exists():
        return None
    try:
        return RunScore.from_plain(_read_json(path), has_several_agents(module))
    except TypeError as error:
        raise PPOError(f"{path} holds no score. Remove it.") from error


def _score_the_rest(
    candidates: Mapping[str, RunConfig | Rule],
    folders: Mapping[str, Path],
    seeds: int,
    jobs: int,
    stored: Mapping[tuple[str, int], RunScore],
) -> tuple[dict[tuple[str, int], RunScore], dict[tuple[str, int], Exception]]:
    """Run whatever has no stored score in worker processes, and store each config's new scores.

    Return all the scores, and the exceptions of the runs that have none, both by name and seed.
    """
    scores, faults = dict(stored), {}
    first = next(one for one in candidates.values() if isinstance(one, RunConfig))
    calls: dict[tuple[str, int], tuple[Any, ...]] = {}
    for seed, (name, candidate) in itertools.product(range(seeds), candidates.items()):
        if not isinstance(candidate, RunConfig):
            calls[name, seed] = score_rule, first, seed, candidate
        elif (name, seed) not in stored:
            calls[name, seed] = score_run, candidate, seed, folders[name] / f"seed_{seed}"
    with workers(jobs) as pool:
        for (name, seed), score in score_each(pool, calls, "compare"):
            if isinstance(score, Exception):
                faults[name, seed] = score
                continue
            scores[name, seed] = score
            if name in folders:
                with replacing(folders[name] / f"seed_{seed}" / _SCORE_FILE) as file:
                    file.write(json.dumps(score.to_plain()).encode())
    return scores, faults


def _write_results(comparison: Comparison, folders: Mapping[str, Path], out: Path) -> None:
    """Write `scores.csv`, `table.md` and `curves.png` to `out`."""
    writer = csv.writer(text := io.StringIO())
    writer.writerow(["config", "seed", comparison.measure])
    for name, scores in comparison.scores.items():
        label = "'" * name.startswith(_FORMULA_STARTS) + name
        for seed, score in zip(comparison.seeds, scores, strict=True):
            writer.writerow([label, seed, "" if math.isnan(score) else score])
    for file_name, content in {
        "scores.csv": text.getvalue(),
        "table.md": f"{comparison}\n",
    }.items():
        with replacing(out / file_name) as file:
            file.write(content.encode())

    bands: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {}
    for name, folder in folders.items():
        places = [folder / f"seed_{seed}" for seed in comparison.seeds]
        runs = find_runs([str(place) for place in places if metrics_in(place)])
        if curves := [run.curve(_CURVE) for run in runs if _CURVE in run.metrics]:
            bands[name] = curves
    span = np.array([0, max((x[-1] for curves in bands.values() for x, _ in curves), default=1)])
    for name, scores in comparison.scores.items():
        if name not in folders and np.isfinite(scores).all():
            # A rule has no training episodes, and the evaluation's may be of another task.
            bands[f"{name}, in evaluation"] = [(span, np.full(2, score)) for score in scores]
    figures.save(figures.draw_bands({"": bands}, _CURVE, False), out / "curves.png")
