"""Write the tables and the picture of docs/results.md from the rows of results.jsonl.

A run is one row. `runs[task][variant]` lists the rows that the page shows, one for each seed.
"""

import collections
import re
import statistics

import numpy as np
from disguises import DISGUISES
from scipy import stats
from store import ROOT, read_rows, rows_of
from tasks import ABLATIONS, DISGUISED, SUITES, TASKS, jobs_of

from ppo_lightning.tools.plots import figures

PAGE = ROOT / "docs/results.md"
# The release that the held-out tasks are compared with.
EARLIER = "0.3.0"
# The page's words for ablations. A variant's own name is a key of the stored rows.
LABELS = {
    "novelty without homing, whatever the rewards": "unscaled novelty, with no goal shaping",
    "copies in phase": "no staggered resets",
    "wide noise whatever it costs": "no scaling of the initial standard deviation",
}


def latest_seeds(jobs, rows):
    """Return a row for each finished job, all from the code that has finished the most jobs.

    Among equals, the code that finished last wins.
    """
    by_code = {}
    for row in rows:
        if any(rows_of(job, [row]) for job in jobs):
            by_code[row["code"]] = by_code.pop(row["code"], {}) | {row["seed"]: row}
    by_seed = max(reversed(by_code.values()), key=len, default={})
    return [by_seed[seed] for seed in sorted(by_seed)]


def latest_runs(rows):
    """Return the rows to show, by task and variant. A variant without rows is left out."""
    runs = {name: {} for name in TASKS}
    for name, task in TASKS.items():
        own = [row for row in rows if row["task"] == name]
        for variant in task.variants:
            if found := latest_seeds(jobs_of(name, variant), own):
                runs[name][variant] = found
    return runs


def baseline_of(name, compared, rows):
    """Return the task's default runs from the version of `compared`, and as many seeds.

    They come from the very same code if that has run them all.
    """
    jobs = jobs_of(name, "default")[: len(compared)]
    for field in ("code", "version"):
        found = latest_seeds(jobs, [row for row in rows if row[field] == compared[0][field]])
        if len(found) == len(jobs):
            return found
    return []


def default_runs(runs, suite):
    """Yield the name, the task and the default's rows for each task of the suite that has any."""
    for name, task in SUITES[suite].items():
        if "default" in runs[name]:
            yield name, task, runs[name]["default"]


def number(value, digits=3):
    return f"{value:,.0f}" if abs(value) >= 10 ** (digits - 1) else f"{value:.{digits}g}"


def mean_and_margin(rows):
    returns = [row["scores"]["return"] for row in rows]
    if len(returns) == 1:
        return number(returns[0])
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


def shown_score(task, mean_return):
    """Return the score as text, or the return itself if the task has no scale."""
    return f"{score_of(task, mean_return):.2f}" if task.scale else number(mean_return)


def each_score(task, rows):
    return ", ".join(shown_score(task, row["scores"]["return"]) for row in rows)


def training_score(task, rows):
    """Return the mean score over the whole run, which shows how soon the policy learned."""
    mean = statistics.mean(point for row in rows for _, point in row["curve"])
    return shown_score(task, mean)


def versions_of(rows):
    return ", ".join(sorted({row["version"] for row in rows}))


def returns_table(runs):
    published = "CleanRL", "RL Zoo", "Tianshou"
    yield ["environment", "steps", "return", "worst seed", "score", "seeds", "version", *published]
    for _, task, rows in default_runs(runs, "returns"):
        worst = number(min(row["scores"]["return"] for row in rows))
        measured = mean_and_margin(rows), worst, mean_score(task, rows), str(len(rows))
        yield [task.title, f"{task.steps:,}", *measured, versions_of(rows), *task.published]


def locked_table(all_rows):
    yield ["held-out task", "steps", "each seed's score", f"the same with {EARLIER}"]
    today = latest_runs([row for row in all_rows if row["version"] != EARLIER])
    earlier = latest_runs([row for row in all_rows if row["version"] == EARLIER])
    pooled = [], []
    for name, task, rows in default_runs(today, "locked"):
        both = rows, earlier[name].get("default", [])
        yield [task.title, f"{task.steps:,}", *(each_score(task, own) for own in both)]
        for scores, own in zip(pooled, both, strict=True):
            scores += scores_of(task, own)
    if all(pooled):
        yield ["interquartile mean", "", *(f"{stats.trim_mean(one, 0.25):.2f}" for one in pooled)]
        yield [
            "runs under 0.2",
            "",
            *(f"{np.less(one, 0.2).sum()} of {len(one)}" for one in pooled),
        ]


def disguised_table(runs):
    names = [disguise.__name__ for disguise in DISGUISES]
    yield ["disguised task", *(f"`{name}`" for name in names)]
    for task in DISGUISED:
        cells = []
        for name in (f"{task}-{name}" for name in names):
            scores = scores_of(TASKS[name], runs[name].get("default", []))
            cells.append(f"{statistics.mean(scores):.2f} ({min(scores):.2f})" if scores else "")
        yield [TASKS[task].title, *cells]


def ablations_table(runs, all_rows):
    yield ["change", "task", "default", "with the change", "during training", "version"]
    for part, (_, names) in ABLATIONS.items():
        for name in names:
            task, changed = TASKS[name], runs[name].get(part)
            if not changed or not (default := baseline_of(name, changed, all_rows)):
                continue
            yield [
                LABELS.get(part, part),
                task.title,
                each_score(task, default),
                each_score(task, changed),
                f"{training_score(task, default)} to {training_score(task, changed)}",
                versions_of(changed) + " †" * (default[0]["code"] != changed[0]["code"]),
            ]


def longer_table(runs, all_rows):
    longer = "more steps", "score", "each seed's return", "seconds a run"
    yield ["task", "steps", "score", *longer, "version"]
    for name, task, rows in default_runs(runs, "longer"):
        shorter = name.removesuffix("-longer")
        yield [
            task.title,
            f"{TASKS[shorter].steps:,}",
            mean_score(task, baseline_of(shorter, rows, all_rows)),
            f"{task.steps:,}",
            mean_score(task, rows),
            each_seed(rows, "return"),
            number(statistics.mean(row["seconds"] for row in rows)),
            versions_of(rows),
        ]


def brought_table(runs):
    yield ["problem", "steps", "version", "measure", "each seed"]
    for _, task, rows in default_runs(runs, "brought"):
        for place, measure in enumerate(rows[0]["scores"]):
            start = ["", "", ""] if place else [task.title, f"{task.steps:,}", versions_of(rows)]
            yield [*start, measure, each_seed(rows, measure)]


def hardware_table(runs):
    yield ["version", "processor", "runs"]
    shown = [row for variants in runs.values() for rows in variants.values() for row in rows]
    counts = collections.Counter((row["version"], row["processor"] or "unknown") for row in shown)
    yield from ([*origin, str(count)] for origin, count in sorted(counts.items()))


def with_tables(text, runs, all_rows):
    """Return `text` with each table in place of the one that has the same header."""
    for header, *body in (
        returns_table(runs),
        locked_table(all_rows),
        disguised_table(runs),
        ablations_table(runs, all_rows),
        longer_table(runs, all_rows),
        brought_table(runs),
        hardware_table(runs),
    ):
        lines = [f"| {' | '.join(cells)} |\n" for cells in (header, ["---"] * len(header), *body)]
        before, after = re.split(rf"{re.escape(lines[0])}(?:\|.*\n)*", text)
        text = before + "".join(lines) + after
    return text


def write_page(runs):
    PAGE.write_text(with_tables(PAGE.read_text(), runs, read_rows()))
    panels = {
        task.title: {f"version {versions_of(rows)}": [np.array(row["curve"]).T for row in rows]}
        for _, task, rows in default_runs(runs, "returns")
        if any(task.published)
    }
    figure = figures.draw_bands(panels, "training return", over_time=False)
    figures.save(figure, PAGE.with_suffix(".png"))
