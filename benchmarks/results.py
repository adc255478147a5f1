"""Rerun the table of returns in docs/results.md. Stop it at any time, and it goes on from there.

Each seed's result is a file in benchmarks/results/. A seed runs again if its settings change.
"""

import argparse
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
import yaml
from threadpoolctl import threadpool_limits

from ppo_lightning import PPOModule
from ppo_lightning.checkpoint.file import read_checkpoint
from ppo_lightning.plots import figures
from ppo_lightning.rollout.evaluation import Evaluation

ROOT = Path(__file__).parent.parent
RESULTS, PAGE = ROOT / "benchmarks/results", ROOT / "docs/results.md"
EPISODES, CURVE_POINTS = 20, 25
VARIANTS = ("tuned", "defaults")


class Landmarks(NamedTuple):
    """The published figures' sources and caveats are in docs/results.md."""

    cleanrl: str = ""
    zoo: str = ""
    tianshou: str = ""


TASKS = {
    "cartpole": Landmarks("490 (500k)", "500"),
    "pendulum": Landmarks("-1,142 (8M)", "-172"),
    "acrobot": Landmarks("-86 (500k)", "-74"),
    "mountaincar": Landmarks("-200 (500k)", "-110"),
    "lunarlander": Landmarks("", "242"),
    "bipedalwalker": Landmarks("172 (8M)", "288"),
    "halfcheetah": Landmarks("1,443", "5,819", "5,784"),
    "hopper": Landmarks("2,383", "2,410", "2,609"),
    "walker2d": Landmarks("2,288", "3,479", "3,589"),
    "swimmer": Landmarks("", "282", "67"),
    "ant": Landmarks("1,774 (8M)", "1,327", "3,258"),
    "humanoid": Landmarks("716", "", "787"),
}
# The configs were tuned on seeds below 100. One that was changed after its scoring has new seeds.
SEEDS = dict.fromkeys(TASKS, range(100, 105))
SEEDS |= {"halfcheetah": range(105, 110), "hopper": range(110, 115), "pendulum": range(110, 115)}


class Job(NamedTuple):
    task: str
    variant: str
    seed: int

    @property
    def settings(self):
        tuned = yaml.safe_load((ROOT / f"configs/{self.task}.yaml").read_text())["model"]
        if self.variant == "tuned":
            return tuned
        return {key: tuned[key] for key in ("env", "total_timesteps")}

    @property
    def path(self):
        return RESULTS / self.task / f"{self.variant}-{self.seed}.json"

    def result(self):
        """None unless it has run with the settings as they are now."""
        stored = json.loads(self.path.read_text()) if self.path.exists() else None
        return stored if stored and stored["settings"] == self.settings else None


class Curve(lightning.Callback):
    """The training return at evenly spaced steps. It is saved with the run."""

    def __init__(self):
        self.points = []

    def on_train_epoch_end(self, trainer, module):
        score = trainer.callback_metrics.get("rollout/ep_rew_mean")
        due = module.env_steps * CURVE_POINTS // module.settings.total_timesteps
        if score is not None and due >= len(self.points):
            self.points.append([module.env_steps, round(float(score), 1)])

    def state_dict(self):
        return {"points": self.points}

    def load_state_dict(self, state):
        self.points = state["points"]


def run(job):
    settings = job.settings
    name = hashlib.sha256(repr((settings, job.seed)).encode()).hexdigest()[:12]
    folder = ROOT / "runs" / "results" / f"{job.task}-{name}"
    last = folder / "checkpoints/last.ckpt"
    module, curve = PPOModule(**settings, seed=job.seed), Curve()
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
    final = PPOModule.load_from_checkpoint(last, env_options=env_options)
    result = {
        "settings": settings,
        "return": round(final.evaluate(EPISODES).mean_return, 2),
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
    results = [Job(task, variant, seed).result() for seed in SEEDS[task]]
    return results if all(results) else []


def number(value):
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def row(task):
    tuned, defaults = (finished(task, variant) for variant in VARIANTS)
    settings, published = Job(task, "tuned", 0).settings, TASKS[task]
    cells = ["not run", "", ""]
    if scores := [result["return"] for result in tuned]:
        mean, (low, high) = (
            statistics.mean(scores),
            Evaluation(scores, [], None).confidence_interval,
        )
        cells = [
            f"**{number(mean)}**",
            f"{number(low)} to {number(high)}",
            f"{number(min(scores))} to {number(max(scores))}",
        ]
    untuned = number(statistics.mean(r["return"] for r in defaults)) if defaults else "not run"
    return [settings["env"], f"{settings['total_timesteps']:,}", *cells, untuned, *published]


def write_page():
    header = ["environment", "steps", "tuned", "95% interval", "seeds' range", "defaults"]
    header += ["CleanRL", "RL Zoo", "Tianshou"]
    rows = [header, ["---"] * len(header), *map(row, TASKS)]
    table = "".join(f"| {' | '.join(cells)} |\n" for cells in rows)
    PAGE.write_text(re.sub(r"(?m)(^\|.*\n)+", table, PAGE.read_text(), count=1))
    print(table)
    panels = {
        Job(task, "tuned", 0).settings["env"]: {
            variant: [np.array(result["curve"]).T for result in results]
            for variant in VARIANTS
            if (results := finished(task, variant))
        }
        for task in TASKS
        if finished(task, "tuned")
    }
    if panels:
        figure = figures.draw_bands(panels, "training return", over_time=False)
        figures.save(figure, PAGE.with_suffix(".png"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", help=f"any of {', '.join(TASKS)}; all by default")
    parser.add_argument("--variant", choices=VARIANTS, help="both by default")
    parser.add_argument("--jobs", type=int, default=2, help="runs at once; 0 only writes the page")
    arguments = parser.parse_args()
    if unknown := set(arguments.tasks) - set(TASKS):
        parser.error(f"unknown tasks: {', '.join(sorted(unknown))}")
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    torch.set_num_threads(1)
    jobs = [
        Job(task, variant, seed)
        for variant in ([arguments.variant] if arguments.variant else VARIANTS)
        for task in arguments.tasks or TASKS
        for seed in SEEDS[task]
    ]
    if arguments.jobs:
        with multiprocessing.Pool(arguments.jobs) as pool:
            pool.map(run, [job for job in jobs if not job.result()], chunksize=1)
    write_page()
