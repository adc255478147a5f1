"""Writes an audit as one HTML page, which has no scripts and loads nothing."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape

import numpy as np

from ppo_lightning.tools.audit import charts
from ppo_lightning.tools.audit.differences import MeanEstimate, figure, lead
from ppo_lightning.tools.audit.result import NOMINAL, Audit

_MOST_TRACES, _MOST_BARS = 4, 20
_STYLE = """
:root { color-scheme: light dark; --ink: #1d2430; --faint: #5d6775; --rule: #d9dde3;
  --paper: #fff; --accent: #2a6fbb; --alert: #b4451f; }
@media (prefers-color-scheme: dark) { :root { --ink: #e4e8ee; --faint: #9aa4b2; --rule: #39414d;
  --paper: #15191f; --accent: #6aa9ee; --alert: #f0916b; } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper);
  max-width: 820px; margin: 2em auto; padding: 0 1em; overflow-wrap: break-word; }
h1 { font-size: 1.5em; } h2 { font-size: 1.15em; margin-top: 2em; } p { color: var(--faint); }
.finding { color: var(--ink); border-left: 3px solid var(--alert); padding-left: .8em; }
.table { overflow-x: auto; margin: 1em 0; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { text-align: right; padding: .25em .6em; border-bottom: 1px solid var(--rule); }
th:first-child, td:first-child { text-align: left; }
svg { display: block; width: 100%; } text { font-size: 12px; fill: var(--faint); }
.label text { fill: var(--ink); } .grid { stroke: var(--rule); fill: none; }
.dot { fill: var(--accent); opacity: .4; } .mean { stroke: var(--ink); stroke-width: 2; }
.bar { fill: var(--accent); shape-rendering: crispEdges; }
.trace { fill: none; stroke: var(--accent); stroke-width: 1.2; }
"""


def render_page(
    result: Audit,
    title: str,
    constraints: Mapping[str, float],
    images: Mapping[str, tuple[int, int]],
) -> str:
    """Return the page's HTML. `images` has each image's axes of height and width, by its key."""
    findings = [f'<p class="finding">{escape(one)}</p>' for one in result.findings]
    body = [
        f"<h1>Audit of {escape(title)}</h1>",
        "<h2>Findings</h2>",
        *(findings or [_paragraph("There are no findings.")]),
        *_returns(result, constraints),
        *_actions(result),
        *_inputs(result, images),
        *_worst_episodes(result),
    ]
    return (
        '<!DOCTYPE html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>Audit of {escape(title)}</title>\n<style>{_STYLE}</style>\n"
        + "\n".join(body)
        + "\n</html>\n"
    )


def _returns(result: Audit, constraints: Mapping[str, float]) -> Iterator[str]:
    """Yield the section with every row's returns and costs."""
    rows, nominal = result.rows(), result.returns[NOMINAL]
    yield "<h2>Returns</h2>"
    yield _paragraph(
        f"Each row ran {len(nominal.returns):,} episodes, from the same seeds. A dot is an "
        "episode, and the cross is the mean with its 95% confidence interval."
    )
    yield charts.returns_chart(rows)
    has_success = any(row.success_rate is not None for row in rows.values())
    header = ["row", "mean return", "change from nominal", "its 95% interval", "worst"]
    header += ["success"] * has_success
    header += [f"{key} (at most {limit:g})" for key, limit in constraints.items()]
    lines = []
    for name, row in rows.items():
        change = ["", ""] if row is nominal else _with_interval(lead(row, nominal))
        line = [name, figure(row.mean_return), *change, figure(min(row.returns))]
        line += ["" if row.success_rate is None else f"{row.success_rate:.0%}"] * has_success
        lines.append(line + [figure(row.costs[key]) for key in constraints])
    yield _table(header, lines)
    yield from map(_paragraph, result.notes)


def _with_interval(estimate: MeanEstimate) -> list[str]:
    return [figure(estimate.mean), f"{figure(estimate.low)} to {figure(estimate.high)}"]


def _actions(result: Audit) -> Iterator[str]:
    """Yield the section on continuous actions, if there are any."""
    if not result.actions:
        return
    yield "<h2>Actions</h2>"
    yield _paragraph(
        "The rate is the mean change from one step to the next, as a share of the range. Chatter "
        "is the part of it that the next step undoes. A plot shows the start of the episode that "
        "had the most."
    )
    ranked = sorted(result.actions.items(), key=lambda item: -item[1].chatter)
    yield from (charts.action_chart(*item) for item in ranked[:_MOST_TRACES])
    yield _table(
        ["action", "rate", "chatter", "time at a bound"],
        (
            [name, f"{one.rate:.3f}", f"{one.chatter:.3f}", f"{one.at_bounds:.0%}"]
            for name, one in result.actions.items()
        ),
    )


def _inputs(result: Audit, images: Mapping[str, tuple[int, int]]) -> Iterator[str]:
    """Yield the section on which inputs drive the action."""
    numbers = {
        key + str(list(place)) * (values.size > 1): float(value)
        for key, values in result.importance.items()
        if key not in images
        for place, value in np.ndenumerate(values)
    }
    yield "<h2>Inputs that drive the action</h2>"
    yield _paragraph(
        "This is how far the action moves when one input takes its value from another step. An "
        "input that the actor does not see has 0."
        + f" These are the {_MOST_BARS} strongest of {len(numbers):,}."
        * (len(numbers) > _MOST_BARS)
    )
    if numbers:
        yield charts.bar_chart(dict(sorted(numbers.items(), key=lambda one: -one[1])[:_MOST_BARS]))
    for key, axes in images.items():
        if (values := result.importance.get(key)) is not None:
            yield charts.heat_map(key, values.mean(tuple({*range(values.ndim)} - {*axes})))


def _worst_episodes(result: Audit) -> Iterator[str]:
    """Yield the section with the worst nominal episodes."""
    is_batch = result.worst_episodes[0].place_in_batch is not None
    yield "<h2>Worst episodes</h2>"
    yield _paragraph("To run one again, reset the environment with its seed.")
    yield _table(
        ["seed", "return", "steps", *["place in the batch"] * is_batch],
        (
            [str(seed), figure(total), f"{length:,}", *[str(place)] * is_batch]
            for total, length, seed, place in result.worst_episodes
        ),
    )


def _paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def _table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    """Return a table of plain text, which scrolls sideways on a narrow screen."""
    rows = [
        "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"
        for tag, cells in [("th", header), *(("td", line) for line in lines)]
    ]
    return f'<div class="table"><table>{"".join(rows)}</table></div>'
