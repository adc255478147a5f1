"""Reads runs back from their folders, and groups them by their settings."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ppo_lightning.errors import PPOError
from ppo_lightning.run.metrics_file import CONFIG_FILE, CSV_FILE, metrics_in, read_rows
from ppo_lightning.settings.options import Settings
from ppo_lightning.settings.yaml_text import read_file

SECONDS = "time/time_elapsed"
# What an evaluation measures depends on these `evaluation` settings, and on no others.
_OF_THE_SCORE = ("evaluation.env", "evaluation.kwargs", "evaluation.deterministic")


@dataclass(frozen=True)
class LoggedRun:
    """A run as read from its folder: its settings as text by dotted name, and its metrics."""

    folder: Path
    settings: dict[str, str]
    # For each metric, [steps, values].
    metrics: dict[str, np.ndarray]

    def curve(self, metric: str, over_time: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Return a metric's x and y values. x is environment steps, or with `over_time` seconds."""
        if metric not in self.metrics:
            raise PPOError(f"{self.folder} has no {metric}. It has: {', '.join(self.metrics)}.")
        steps, values = self.metrics[metric]
        return (np.interp(steps, *self.curve(SECONDS)) if over_time else steps), values


def find_runs(folders: Iterable[str]) -> list[LoggedRun]:
    """Read every run in the folders. Each folder is a run's own, or holds runs at any depth."""
    found: dict[Path, Path] = {}
    for folder in folders:
        files = [metrics_in(file.parent) for file in sorted(Path(folder).rglob("metrics.*"))]
        if not any(files):
            raise PPOError(f"There is no run in {folder}: name a folder with a {CSV_FILE} in it.")
        found |= {file.resolve(): file for file in files if file}
    return [_read(file.parent, file) for file in found.values()]


def _read(folder: Path, metrics: Path) -> LoggedRun:
    """Read one run's settings and its `metrics` file."""
    try:
        # A run of an earlier release lacks the settings that have come since.
        settings = dict([*_flatten(asdict(Settings())), *_flatten(_settings(folder))])
        return LoggedRun(folder, settings, _metrics(metrics))
    except PPOError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise PPOError(f"{folder} cannot be read as a run: {error!r}") from error


def _settings(folder: Path) -> Mapping[str, Any]:
    """Return a run's settings and module name, from its config file or else `hparams.yaml`."""
    if (folder / CONFIG_FILE).exists():
        config = read_file(folder / CONFIG_FILE)
        return config["model"] | {"module": config.get("module", "PPOModule")}
    return read_file(folder / "hparams.yaml") | {"module": "PPOModule"}


def _metrics(path: Path) -> dict[str, np.ndarray]:
    """Read a metrics file, and return an array of [steps, values] for each metric."""
    points: dict[str, list[tuple[float, float]]] = {}
    for row in read_rows(path):
        step = row.pop("step")
        for name, value in row.items():
            try:
                points.setdefault(name, []).append((step, float(value)))
            except ValueError:
                raise PPOError(
                    f"{path} has {value!r} for {name} at step {step}: no number."
                ) from None
    return {name: np.array(sorted(pairs)).T for name, pairs in points.items()}


def _flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield the dotted name of each nested setting, with its value as text."""
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", str(list(value) if isinstance(value, tuple) else value)


def group_runs(runs: Iterable[LoggedRun], metric: str) -> dict[str, dict[str, list[LoggedRun]]]:
    """Group runs by environment, and then by a label that names the settings in which they differ.

    Only the settings that bear on `metric` count.
    """
    by_env: dict[str, list[LoggedRun]] = {}
    for run in runs:
        by_env.setdefault(run.settings.get("env", ""), []).append(run)
    groups: dict[str, dict[str, list[LoggedRun]]] = {env: {} for env in by_env}
    for env, alike in by_env.items():
        names = sorted({name for run in alike for name in run.settings if _bears_on(name, metric)})
        differing = [name for name in names if len({r.settings.get(name) for r in alike}) > 1]
        for run in alike:
            label = ", ".join(f"{name}={run.settings.get(name)}" for name in differing)
            groups[env].setdefault(label, []).append(run)
    return groups


def _bears_on(setting: str, metric: str) -> bool:
    """Return whether runs that differ in `setting` need separate curves for `metric`."""
    if setting.startswith("evaluation."):
        return metric.startswith("eval/") and setting.startswith(_OF_THE_SCORE)
    return setting != "seed"


def without_repeats(runs: Iterable[LoggedRun], metric: str) -> list[LoggedRun]:
    """Return the runs without duplicates, which would count as independent samples.

    A duplicate has the same seed as a run that is at least as long, and repeats its curve.
    """
    kept: list[LoggedRun] = []
    for run in sorted(runs, key=lambda run: -len(run.curve(metric)[0])):
        seed, points = run.settings["seed"], run.metrics[metric]
        alike = (one for one in kept if one.settings["seed"] == seed != "None")
        for other in alike:
            if np.array_equal(other.metrics[metric][:, : points.shape[1]], points):
                print(f"Left out {run.folder}, which repeats {other.folder}.", file=sys.stderr)
                break
        else:
            kept.append(run)
    return kept
