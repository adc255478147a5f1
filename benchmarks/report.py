"""The tables and the picture of docs/results.md, from the stored rows."""

import collections
import re
import statistics

import numpy as np
from scipy import stats
from store import ROOT, rows_of
from tasks import ABLATIONS, SUITES, TASKS, jobs_of

from ppo_lightning.plots import figures

PAGE = ROOT / "docs/results.md"
# The one that may be missing comes last, so that the others keep their colours in the picture.
COLUMNS = ("default", "plain", "tuned")


def latest_runs(rows):
    """By task and variant: a row for each seed, from the latest code that has run them all."""
    runs = {name: {} for name in TASKS}
    for name, task in TASKS.items():
        for variant in task.variants:
            jobs = jobs_of(name, variant)
            by_code = [{row["code"]: row for row in rows_of(job, rows)} for job in jobs]
            for code in by_code[0]:
                if all(code in found for found in by_code):
                    runs[name][variant] = [found[code] for found in by_code]
    return runs


def number(value, digits=3):
    return f"{value:,.0f}" if abs(value) >= 10 ** (digits - 1) else f"{value:.{digits}g}"


def mean_and_margin(rows):
    if not rows:
        return "not run"
    returns = [row["scores"]["return"] for row in rows]
    margin = stats.t.ppf(0.975, len(returns) - 1) * statistics.stdev(returns) / len(returns) ** 0.5
    return f"{number(statistics.mean(returns))} ± {number(margin, digits=2)}"


def each_seed(rows, measure):
    return ", ".join(number(row["scores"].get(measure, np.nan)) for row in rows)


def score_of(task, mean_return):
    random, best = task.scale
    return (mean_return - random) / (best - random)


def scores_of(task, rows):
    return [score_of(task, row["scores"]["return"]) for row in rows]


def mean_score(task, rows):
    return f"{statistics.mean(scores_of(task, rows)):.2f}" if task.scale and rows else ""


def each_score(task, rows):
    return ", ".join(f"{score:.2f}" for score in scores_of(task, rows)) or "not run"


def training_score(task, rows):
    """The mean over the whole run, which shows how soon it learned."""
    mean = statistics.mean(point for row in rows for _, point in row["curve"])
    return f"{score_of(task, mean):.2f}"


def locked_table(runs):
    yield ["locked task", "steps", "default, each seed", "the preset of 0.1, each seed"]
    found = {"default": [], "earlier": []}
    for name, task in SUITES["locked"].items():
        own = {variant: scores_of(task, runs[name].get(variant, [])) for variant in found}
        yield [
            task.title,
            f"{task.steps:,}",
            *(each_score(task, runs[name].get(variant, [])) for variant in found),
        ]
        found = {variant: found[variant] + own[variant] for variant in found}
    yield [
        "interquartile mean",
        "",
        *(f"{stats.trim_mean(one, 0.25):.2f}" if one else "" for one in found.values()),
    ]
    yield [
        "runs under 0.2",
        "",
        *(f"{sum(s < 0.2 for s in one)} of {len(one)}" for one in found.values()),
    ]


def ablations_table(runs):
    yield ["change", "task", "each seed's score by default", "with the change", "during training"]
    for part, (_, names) in ABLATIONS.items():
        for name in names:
            task, seeds = TASKS[name], len(TASKS[name].variants[part].seeds)
            pair = [runs[name].get(variant, [])[:seeds] for variant in ("default", part)]
            during = " to ".join(training_score(task, rows) for rows in pair) if all(pair) else ""
            yield [part, task.title, *(each_score(task, rows) for rows in pair), during]


def longer_table(runs):
    yield ["task", "steps", "score", "more steps", "score", "each seed's return", "seconds a run"]
    for name, task in SUITES["longer"].items():
        first, rows = name.removesuffix("-longer"), runs[name].get("default", [])
        seeds = len(task.variants["default"].seeds)
        before = mean_score(TASKS[first], runs[first].get("default", [])[:seeds])
        yield [
            *(task.title, f"{TASKS[first].steps:,}", before, f"{task.steps:,}"),
            mean_score(task, rows) or "not run",
            each_seed(rows, "return"),
            number(statistics.mean(row["seconds"] for row in rows)) if rows else "",
        ]


def returns_table(runs):
    yield ["environment", "steps", *COLUMNS, "score", "CleanRL", "RL Zoo", "Tianshou"]
    for name, task in SUITES["returns"].items():
        means = [mean_and_margin(runs[name].get(c)) if c in task.variants else "" for c in COLUMNS]
        yield [
            task.title,
            f"{task.steps:,}",
            *means,
            mean_score(task, runs[name].get("default")),
            *task.published,
        ]


def checks_table(runs):
    yield ["task", "steps", "each seed", "optimum"]
    for name, task in SUITES["checks"].items():
        for rows in runs[name].values():
            env = rows[0]["settings"]["env"]
            best = task.optimum(env) if callable(task.optimum) else task.optimum
            optimum = "" if best is None else number(best)
            yield [task.title, f"{task.steps:,}", each_seed(rows, "return"), optimum]


def _by_measure(runs, suite):
    for name, task in SUITES[suite].items():
        if not runs[name]:
            yield [task.title, f"{task.steps:,}", "", "not run"]
        for rows in runs[name].values():
            for place, measure in enumerate(rows[0]["scores"]):
                start = ["", ""] if place else [task.title, f"{task.steps:,}"]
                yield [*start, measure, each_seed(rows, measure)]


def games_table(runs):
    yield ["task", "steps", "measure", "each seed"]
    yield from _by_measure(runs, "games")


def brought_table(runs):
    yield ["problem", "steps", "measure", "each seed"]
    yield from _by_measure(runs, "brought")


def origins_table(runs):
    yield ["version", "processor", "runs"]
    shown = [row for variants in runs.values() for rows in variants.values() for row in rows]
    counts = collections.Counter((row["version"], row["processor"] or "unknown") for row in shown)
    yield from ([*origin, str(count)] for origin, count in sorted(counts.items()))


def with_tables(text, runs):
    """Each table replaces the one in `text` that has the same header."""
    for table in (
        returns_table,
        locked_table,
        ablations_table,
        longer_table,
        brought_table,
        checks_table,
        games_table,
        origins_table,
    ):
        header, *body = table(runs)
        lines = [f"| {' | '.join(cells)} |\n" for cells in (header, ["---"] * len(header), *body)]
        before, after = re.split(rf"{re.escape(lines[0])}(?:\|.*\n)*", text)
        text = before + "".join(lines) + after
    return text


def write_page(runs):
    PAGE.write_text(with_tables(PAGE.read_text(), runs))
    panels = {
        task.title: {
            variant: [np.array(row["curve"]).T for row in runs[name][variant]]
            for variant in COLUMNS
            if variant in runs[name]
        }
        for name, task in TASKS.items()
        if any(task.published)
    }
    figure = figures.draw_bands(panels, "training return", over_time=False)
    figures.save(figure, PAGE.with_suffix(".png"))
