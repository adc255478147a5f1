"""Draws learning curves and a run's diagnostics with Matplotlib."""

import math
import sys
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ppo_lightning.checkpoint.atomic import replacing
from ppo_lightning.errors import PPOError, missing_extra
from ppo_lightning.tools.plots.runs import LoggedRun, group_runs, without_repeats
from ppo_lightning.tools.plots.summary import summarize

Curves = Sequence[tuple[np.ndarray, np.ndarray]]

_FORMATS = (".png", ".svg", ".pdf")
_DIAGNOSTICS = (
    "rollout/ep_rew_mean",
    "eval/mean_reward",
    "rollout/ep_len_mean",
    "train/approx_kl",
    "train/clip_fraction",
    "train/entropy_loss",
    "train/explained_variance",
    "train/policy_gradient_loss",
    "train/value_loss",
    "train/learning_rate",
)


def learning_curves(runs: Sequence[LoggedRun], metric: str, over_time: bool) -> Any:
    """Return a figure of `metric`, with a panel per environment and a band per group of seeds.

    Runs that lack the metric are left out. If all lack it, that is an error.
    """
    if having := [run for run in runs if metric in run.metrics]:
        for run in runs:
            if metric not in run.metrics:
                print(f"Left out {run.folder}, which has no {metric}.", file=sys.stderr)
        runs = having
    panels = {
        env: {
            label: [run.curve(metric, over_time) for run in without_repeats(seeds, metric)]
            for label, seeds in groups.items()
        }
        for env, groups in group_runs(runs, metric).items()
    }
    return draw_bands(panels, metric, over_time)


def draw_bands(panels: Mapping[str, Mapping[str, Curves]], metric: str, over_time: bool) -> Any:
    """Return a figure with a panel for each title, and in it a curve for each label.

    A curve is the interquartile mean over that label's seeds, inside its 95% confidence band.
    """
    figure, axes = _panel_grid(len(panels), over_time, (6, 4) if len(panels) < 3 else (4, 3.2))
    for axis, (title, groups) in zip(axes, panels.items(), strict=True):
        bands = [summarize(curves) for curves in groups.values()]
        for band, (label, curves) in zip(bands, groups.items(), strict=True):
            seeds = f"{len(curves)} run{'s' * (len(curves) > 1)}"
            name = textwrap.fill(f"{label} ({seeds})" if label else seeds, 60)
            axis.plot(band.x, band.centre, label=_escaped(name))
            for x, y in curves:
                axis.update_datalim(np.column_stack([x, y]), updatex=False)
        # The runs set the scale, since the band of two seeds can be many times as high.
        axis.set_ylim(axis.get_ylim())
        for band, line in zip(bands, axis.lines, strict=True):
            axis.fill_between(band.x, band.low, band.high, color=line.get_color(), alpha=0.2, lw=0)
        axis.set(title=_escaped(title), ylabel=_escaped(metric))
        if bands:
            axis.legend(handles=axis.lines, fontsize="small", frameon=False)
    return figure


def diagnostics(runs: Sequence[LoggedRun], over_time: bool) -> Any:
    """Return a figure of one run's return, KL divergence, entropy, losses and similar metrics."""
    if len(runs) != 1:
        raise PPOError(f"--diagnostics shows one run, not {len(runs)}. Name a run's own folder.")
    (run,) = runs
    names = [name for name in _DIAGNOSTICS if name in run.metrics] or ["train/approx_kl"]
    figure, axes = _panel_grid(len(names), over_time, (3.6, 2.5))
    for axis, name in zip(axes, names, strict=True):
        x, y = run.curve(name, over_time)
        is_entropy = name == "train/entropy_loss"
        axis.plot(x, -y if is_entropy else y, lw=1, marker="." if len(x) < 30 else "")
        axis.set_title("entropy" if is_entropy else name, fontsize="medium")
        if name == "train/explained_variance":
            axis.set_ylim(max(min(y.min(), 0), -1) - 0.05, 1.05)
    figure.suptitle(_escaped(run.folder.resolve().name))
    return figure


def _panel_grid(count: int, over_time: bool, size: tuple[float, float]) -> tuple[Any, list[Any]]:
    """Return a figure and its `count` empty panels, each of `size` inches, up to three in a row."""
    try:
        from matplotlib.figure import Figure
        from matplotlib.ticker import EngFormatter
    except ImportError as error:
        raise missing_extra("Plotting", "plot") from error
    columns = min(count, 3)
    rows = math.ceil(count / columns)
    figure = Figure((size[0] * columns, size[1] * rows), layout="constrained")
    axes = [figure.add_subplot(rows, columns, place + 1) for place in range(count)]
    for axis in axes:
        axis.set_xlabel("seconds" if over_time else "environment steps")
        axis.xaxis.set_major_formatter(EngFormatter(sep=""))
        axis.spines[["top", "right"]].set_visible(False)
        axis.grid(alpha=0.25)
    return figure, axes


def _escaped(text: str) -> str:
    """Escape dollar signs, between which Matplotlib would read text as mathematics."""
    return text.replace("$", r"\$")


def save(figure: Any, path: Path) -> None:
    """Write the figure atomically, in the format that the path's suffix names."""
    if path.suffix not in _FORMATS:
        raise PPOError(f"Cannot plot to {path}: the name must end in {', '.join(_FORMATS)}.")
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:], dpi=110)
