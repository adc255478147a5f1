"""`compare`: several configs on the same seeds."""

import concurrent.futures
import csv
import importlib.util
import io
import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from tqdm.auto import tqdm

from ppo_lightning.atomic import replacing
from ppo_lightning.checkpoint.lock import sole_use_of
from ppo_lightning.errors import DivergedError, PPOError, missing_extra, writing
from ppo_lightning.plots import figures
from ppo_lightning.plots.runs import find_runs
from ppo_lightning.search.configs import Config, ConfigLike
from ppo_lightning.search.runs import Rule, score_rule, score_run
from ppo_lightning.search.scores import Comparison
from ppo_lightning.search.workers import outcome_of, workers
from ppo_lightning.validation import integer

_CURVE = "rollout/ep_rew_mean"
_SCORE_FILE, _SETTINGS_FILE = "score.json", "compared.json"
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
            observation to an action may stand in for one, and plays in the first's environment.
        seeds: How many seeds to run, counted from 0. They replace a config's own.
        out: The folder for the runs, `scores.csv`, `table.md` and `curves.png`. What it already
            holds of the same configs is resumed.
        jobs: How many runs to train at once.
    """
    named = configs if isinstance(configs, Mapping) else names_of(configs)
    entrants = {str(name): c if callable(c) else Config.read(c) for name, c in named.items()}
    return run_comparison(entrants, seeds, Path(out), jobs)


def names_of(files: Sequence[str | os.PathLike[str]]) -> dict[str, str]:
    """A file goes by its stem, unless another has the same."""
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
    entrants: Mapping[str, Config | Rule], seeds: int, out: Path, jobs: int
) -> Comparison:
    seeds, jobs = integer(1).apply("seeds", seeds), integer(1).apply("jobs", jobs)
    configs = {name: one for name, one in entrants.items() if isinstance(one, Config)}
    if not configs:
        raise PPOError("compare needs at least one config, which names the environment.")
    if not importlib.util.find_spec("matplotlib"):
        raise missing_extra("Drawing the curves", "plot")
    for name, config in configs.items():
        try:
            config.build()
        except PPOError as error:
            raise PPOError(f"In {name}: {error}") from error
    folders = _folders(list(configs), out)
    with writing(out):
        out.mkdir(parents=True, exist_ok=True)
    with sole_use_of(out):
        for name, config in configs.items():
            _claim(folders[name], config, name)
        comparison = Comparison(range(seeds), _score_all(entrants, folders, seeds, jobs))
        _write_results(comparison, folders, out)
    return comparison


def _folders(names: Sequence[str], out: Path) -> dict[str, Path]:
    stems = [re.sub(r"[^\w]+", "_", name)[-100:] or "_" for name in names]
    # Some file systems do not tell upper from lower case.
    folded = [stem.casefold() for stem in stems]
    return {
        name: out / (stem + f"-{folded[:k].count(folded[k]) + 1}" * (folded[k] in folded[:k]))
        for k, (name, stem) in enumerate(zip(names, stems, strict=True))
    }


def _claim(folder: Path, config: Config, name: str) -> None:
    """Runs of other settings must not pass for this config's."""
    path, wanted = folder / _SETTINGS_FILE, json.loads(json.dumps(config.plain()))
    has_runs = any(folder.glob(f"*/{_SCORE_FILE}")) or any(folder.glob("*/checkpoints/*.ckpt"))
    if has_runs and _read_json(path) != wanted:
        raise PPOError(
            f"{folder} holds runs of other settings than {name} has now. Remove that folder, or "
            "give another out."
        )
    with replacing(path) as file:
        file.write(json.dumps(wanted).encode())


def _read_json(path: Path) -> object:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise PPOError(f"Cannot read {path}: {error}. Remove {path.parent}.") from error


def _score_all(
    entrants: Mapping[str, Config | Rule], folders: Mapping[str, Path], seeds: int, jobs: int
) -> dict[str, list[float]]:
    scores = {name: [math.nan] * seeds for name in entrants}
    first = next(one for one in entrants.values() if isinstance(one, Config))
    with workers(jobs) as pool:
        running = {}
        for seed in range(seeds):
            for name, entrant in entrants.items():
                if not isinstance(entrant, Config):
                    running[pool.submit(score_rule, first, seed, entrant)] = name, seed
                elif (path := folders[name] / f"seed_{seed}" / _SCORE_FILE).exists():
                    scores[name][seed] = float(str(_read_json(path)))
                else:
                    running[pool.submit(score_run, entrant, seed, path.parent)] = name, seed
        total, finished = seeds * len(entrants), concurrent.futures.as_completed(running)
        for future in tqdm(finished, "compare", total, initial=total - len(running), unit="run"):
            (name, seed), outcome = running[future], outcome_of(future)
            if not isinstance(outcome, Exception):
                scores[name][seed] = outcome
            elif not isinstance(outcome, DivergedError):
                raise outcome
            if name in folders:
                with replacing(folders[name] / f"seed_{seed}" / _SCORE_FILE) as file:
                    file.write(json.dumps(scores[name][seed]).encode())
    return scores


def _write_results(comparison: Comparison, folders: Mapping[str, Path], out: Path) -> None:
    writer = csv.writer(text := io.StringIO())
    writer.writerow(["config", "seed", "mean_return"])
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
        runs = find_runs([str(place) for place in places if (place / "metrics.csv").exists()])
        if curves := [run.curve(_CURVE) for run in runs if _CURVE in run.metrics]:
            bands[name] = curves
    span = np.array([0, max((x[-1] for curves in bands.values() for x, _ in curves), default=1)])
    for name, scores in comparison.scores.items():
        if name not in folders:
            bands[name] = [(span, np.full(2, score)) for score in scores]
    with writing(out / "curves.png"):
        figures.save(figures.draw_bands({"": bands}, _CURVE, False), out / "curves.png")
