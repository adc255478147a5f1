"""Draws the charts of an audit's page as inline SVG, so that the page needs no library."""

import math
from collections.abc import Callable, Mapping
from html import escape

import numpy as np

from ppo_lightning.envs.spaces.actions import UNBOUNDED
from ppo_lightning.rollout.evaluation import Evaluation
from ppo_lightning.tools.audit.actions import ActionUsage
from ppo_lightning.tools.audit.differences import MeanEstimate, figure

_WIDTH, _LABELS, _MARGIN = 760, 190, 30
_MOST_DOTS, _LONGEST_LABEL, _MOST_CELLS = 100, 26, 32


def returns_chart(rows: Mapping[str, Evaluation]) -> str:
    """Draw each row's episodes as dots, with their mean and its confidence interval."""
    every = np.concatenate([row.returns for row in rows.values()])
    low, high, bottom = float(every.min()), float(every.max()), 28 * len(rows) + 4
    x = _scale(low, high, _LABELS + 10, _WIDTH - _MARGIN)
    parts = []
    for tick in _ticks(low, high):
        parts.append(_line("grid", x(tick), 0, x(tick), bottom))
        parts.append(_text(f"{tick:,.6g}", x(tick), bottom + 14, "middle"))
    for number, (name, row) in enumerate(rows.items()):
        y, mean = 16 + 28 * number, MeanEstimate.of(row.returns)
        parts.append(_label(name, y))
        # Evenly spaced ranks keep the shape of a long list, and both of its ends.
        count = min(len(row.returns), _MOST_DOTS)
        shown = np.quantile(row.returns, np.linspace(0, 1, count), method="nearest")
        for rank, one in enumerate(shown):
            jitter = 14 * (rank * 0.618 % 1 - 0.5)
            parts.append(f'<circle class="dot" cx="{x(one):.1f}" cy="{y + jitter:.1f}" r="2.5"/>')
        parts.append(_line("mean", x(max(mean.low, low)), y, x(min(mean.high, high)), y))
        parts.append(_line("mean", x(mean.mean), y - 9, x(mean.mean), y + 9))
    return _svg("The return of each episode, by row", parts, bottom + 26)


def action_chart(name: str, usage: ActionUsage) -> str:
    """Draw one number of the action over the start of an episode, between its bounds."""
    values = usage.example
    low, high = (
        bound if abs(bound) < UNBOUNDED else seen
        for bound, seen in zip(usage.bounds, (min(values), max(values)), strict=True)
    )
    x, y = _scale(0, len(values) - 1, _LABELS + 10, _WIDTH - _MARGIN), _scale(low, high, 84, 10)
    points = " ".join(f"{x(step):.1f},{y(value):.1f}" for step, value in enumerate(values))
    parts = [_label(name, 47)]
    for level in (low, high):
        parts.append(_line("grid", _LABELS + 10, y(level), _WIDTH - _MARGIN, y(level)))
        parts.append(_text(figure(level), _LABELS, y(level), "end"))
    parts.append(f'<polyline class="trace" points="{points}"/>')
    parts.append(_text(f"step {len(values)}", _WIDTH - _MARGIN, 98, "end"))
    return _svg(f"{name} over time", parts, 110)


def bar_chart(values: Mapping[str, float]) -> str:
    """Draw a labelled bar for each input's importance."""
    x = _scale(0, max(values.values()) or 1, _LABELS + 10, _WIDTH - 3 * _MARGIN)
    parts = []
    for number, (name, value) in enumerate(values.items()):
        y, width = 12 + 22 * number, x(value) - x(0)
        parts.append(_label(name, y))
        parts.append(f'<rect class="bar" x="{x(0)}" y="{y - 7}" width="{width:.1f}" height="14"/>')
        parts.append(_text(figure(value), x(value) + 6, y, "start"))
    return _svg("The importance of each input", parts, 22 * len(values) + 4)


def heat_map(name: str, plane: np.ndarray) -> str:
    """Draw the importance of an image's parts, as [height, width]. Stronger colour matters more."""
    plane = plane[tuple(slice(None, None, math.ceil(side / _MOST_CELLS)) for side in plane.shape)]
    size, top = 192 // max(plane.shape), float(plane.max())
    height, width = (size * side for side in plane.shape)
    parts = [_label(name, height / 2)]
    parts.append(f'<rect class="grid" x="{_LABELS + 10}" width="{width}" height="{height}"/>')
    for (row, column), value in np.ndenumerate(plane / (top or 1)):
        parts.append(
            f'<rect class="bar" x="{_LABELS + 10 + column * size}" y="{row * size}" '
            f'width="{size}" height="{size}" opacity="{value:.2f}"/>'
        )
    parts.append(_text(f"strongest: {figure(top)}", _LABELS + width + 20, height / 2, "start"))
    return _svg(f"The importance of each part of {name}", parts, height + 8)


def _scale(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    """Return the linear map from [low, high] to [start, end], or to its middle if low is high."""
    return lambda value: (
        start + (end - start) * ((value - low) / (high - low) if high > low else 0.5)
    )


def _ticks(low: float, high: float) -> list[float]:
    """Return a few round numbers from `low` to `high`."""
    if not high > low:
        return [low]
    unit = 10.0 ** math.floor(math.log10((high - low) / 6))
    step = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 7)
    return [step * k for k in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _line(kind: str, x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<line class="{kind}" x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}"/>'


def _text(text: str, x: float, y: float, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y + 4:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _label(name: str, y: float) -> str:
    """Return a name for the left column. A long one is cut, and shown whole under the pointer."""
    shown = name if len(name) <= _LONGEST_LABEL else f"{name[: _LONGEST_LABEL - 1]}…"
    return f'<g class="label"><title>{escape(name)}</title>{_text(shown, _LABELS, y, "end")}</g>'


def _svg(description: str, parts: list[str], height: float) -> str:
    return (
        f'<svg viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{escape(description)}">'
        f"{''.join(parts)}</svg>"
    )
