"""Rerun the table of returns in docs/results.md. Stop it at any time, and it goes on from there.

Each seed's result is a file in benchmarks/results/. A seed runs again if its settings change.
"""

import argparse
import functools
import hashlib
import json
import logging
import multiprocessing
import re
import shutil
import statistics
from pathlib import Path
from typing import NamedTuple

import lightning
import numpy as np
import torch
from tasks import TASKS
from threadpoolctl import threadpool_limits

from ppo_lightning import PPOModule
from ppo_lightning.files.checkpoint.file import read_checkpoint
from ppo_lightning.plots import figures
from ppo_lightning.rollout.evaluation import Evaluation

ROOT = Path(__file__).parent.parent
RESULTS, PAGE = ROOT / "benchmarks/results", ROOT / "docs/results.md"
CURVE_POINTS = 25
SUITES = ("minatar", "minigrid", "popgym", "shimmy", "tasks")
# The one that may be missing comes last, so that the others keep their colours in the picture.
VARIANTS = ("defaults", "preset", "tuned")


class Job(NamedTuple):
    task: str
    variant: str
    seed: int

    @property
    def settings(self):
        return settings_of(self.task, self.variant)

    @property
    def path(self):
        return RESULTS / self.task / f"{self.variant}-{self.seed}.json"

    def result(self):
        """None unless it has run with the settings as they are now."""
        stored = json.loads(self.path.read_text()) if self.path.exists() else None
        return stored if stored and stored["settings"] == self.settings else None


@functools.cache
def settings_of(name, variant):
    """The preset's choices are written out, so that a change to it shows."""
    task = TASKS[name]
    if variant != "preset":
        return task.tuned if variant == "tuned" else task.given
    chosen, plain = (PPOModule(**task.given, preset=p, seed=0).hparams for p in ("auto", None))
    return json.loads(json.dumps(task.given | difference(chosen, plain, task.given)))


def difference(settings, plain, given):
    return {
        key: given.get(key, {}) | difference(value, plain[key], {})
        if isinstance(value, dict)
        else value
        for key, value in settings.items()
        if value != plain[key]
    }


def jobs_of(name, variant):
    task = TASKS[name]
    if variant == "tuned" and task.tuned is None:
        return []
    seeds = {"preset": task.preset_seeds, "tuned": task.tuned_seeds}.get(variant) or task.seeds
    return [Job(name, variant, seed) for seed in seeds]


class Curve(lightning.Callback):
    """The training return at evenly spaced steps. It is saved with the run."""

    def __init__(self):
        self.points = []

    def on_train_epoch_end(self, trainer, module):
        score = trainer.callback_metrics.get("rollout/ep_rew_mean")
        due = module.env_steps * CURVE_POINTS // module.settings.total_timesteps
        if score is not None and due >= len(self.points):
            self.points.append([module.env_steps, float(f"{score:.4g}")])

    def state_dict(self):
        return {"points": self.points}

    def load_state_dict(self, state):
        self.points = state["points"]


def run(job):
    settings = job.settings
    name = hashlib.sha256(repr((settings, job.seed)).encode()).hexdigest()[:12]
    folder = ROOT / "runs" / "results" / f"{job.task}-{name}"
    last = folder / "checkpoints/last.ckpt"
    given = TASKS[job.task].given | {"preset": "auto"} if job.variant == "preset" else settings
    module, curve = PPOModule(**given, seed=job.seed), Curve()
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", default_root_dir=folder, callbacks=[curve], **quiet
    )
    # Imported first, so that its BLAS is there to be limited.
    import scipy.linalg  # noqa: F401

    with threadpool_limits(1):
        trainer.fit(module, ckpt_path=last if last.exists() else None)
    # EnvPool's environments are ports, so the score is taken in Gymnasium's.
    env_options = settings.get("env_options", {}) | {"vectorization": "sync"}
    final = PPOModule.load_from_checkpoint(last, env_options=env_options, allow_import=SUITES)
    result = {
        "settings": settings,
        "return": float(f"{final.evaluate(TASKS[job.task].episodes).mean_return:.6g}"),
        "seconds": round(read_checkpoint(last)["ppo_lightning"]["run"]["seconds"], 1),
        "curve": curve.points,
    }
    job.path.parent.mkdir(parents=True, exist_ok=True)
    (partial := folder / "result.json").write_text(json.dumps(result) + "\n")
    partial.replace(job.path)
    shutil.rmtree(folder)
    print(*job, result["return"], f"in {result['seconds']:.0f} s", flush=True)


def finished(task, variant):
    """Every seed's result, or nothing: a mean over some of them would drop the others."""
    results = [job.result() for job in jobs_of(task, variant)]
    return results if all(results) else []


def number(value, digits=3):
    return f"{value:,.0f}" if abs(value) >= 10 ** (digits - 1) else f"{value:.{digits}g}"


def cell(task, variant):
    if not (scores := [result["return"] for result in finished(task, variant)]):
        return "not run" if jobs_of(task, variant) else ""
    low, high = Evaluation(scores, [], None).confidence_interval
    return f"{number(statistics.mean(scores))} ± {number((high - low) / 2, digits=2)}"


def row(name):
    task = TASKS[name]
    steps = f"{task.given['total_timesteps']:,}"
    return [task.title, steps, *(cell(name, variant) for variant in VARIANTS), *task.published]


def write_page():
    header = ["environment", "steps", *VARIANTS, "CleanRL", "RL Zoo", "Tianshou"]
    scored = [task for task in TASKS if any(finished(task, variant) for variant in VARIANTS)]
    rows = [header, ["---"] * len(header), *map(row, scored)]
    table = "".join(f"| {' | '.join(cells)} |\n" for cells in rows)
    PAGE.write_text(re.sub(r"(?m)(^\|.*\n)+", table, PAGE.read_text(), count=1))
    print(table)
    panels = {
        TASKS[task].title: {
            variant: [np.array(result["curve"]).T for result in results]
            for variant in VARIANTS
            if (results := finished(task, variant))
        }
        for task in TASKS
        if any(TASKS[task].published) and finished(task, "defaults")
    }
    if panels:
        figure = figures.draw_bands(panels, "training return", over_time=False)
        figures.save(figure, PAGE.with_suffix(".png"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", help=f"any of {', '.join(TASKS)}; all by default")
    parser.add_argument("--variant", choices=VARIANTS, help="all by default")
    parser.add_argument("--jobs", type=int, default=2, help="runs at once; 0 only writes the page")
    arguments = parser.parse_args()
    if unknown := set(arguments.tasks) - set(TASKS):
        parser.error(f"unknown tasks: {', '.join(sorted(unknown))}")
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    torch.set_num_threads(1)
    jobs = [
        job
        for variant in ([arguments.variant] if arguments.variant else VARIANTS)
        for task in arguments.tasks or TASKS
        for job in jobs_of(task, variant)
    ]
    if arguments.jobs:
        with multiprocessing.Pool(arguments.jobs) as pool:
            pool.map(run, [job for job in jobs if not job.result()], chunksize=1)
    write_page()
