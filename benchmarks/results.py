"""Train and score the tasks of tasks.py, and rewrite the figures of docs/results.md.

After a stop, the same command resumes. A run is skipped only if this very code has scored it.
"""

import argparse
import shutil
import time

import lightning
import logs
import measures
import report
import scipy.linalg  # noqa: F401  (its BLAS must be loaded before its threads can be limited)
import store
import torch
from problems import Timed
from tasks import SUITES, TASKS, jobs_of
from threadpoolctl import threadpool_limits

from ppo_lightning import PPOModule
from ppo_lightning.checkpoint.file import read_checkpoint
from ppo_lightning.tools.search.workers import workers

CURVE_POINTS = 25
PACKAGES = ("brought", "disguises", "gymnasium_robotics", "minatar", "minigrid", "mpe2")
PACKAGES += ("pettingzoo", "popgym", "problems", "shimmy")


class Curve(lightning.Callback):
    """The training return at evenly spaced steps. It is saved with the run."""

    def __init__(self):
        self.points, self.evaluations = [], []

    def on_train_start(self, trainer, module):
        self.on_train_batch_end(trainer, module)

    def on_train_batch_end(self, trainer, module, *_):
        if "eval/mean_reward" in (row := module.live_run.row):
            self.evaluations.append(row["eval/mean_reward"])

    def on_train_epoch_end(self, trainer, module):
        score = trainer.callback_metrics.get("rollout/ep_rew_mean")
        due = module.env_steps * CURVE_POINTS // module.settings.total_timesteps
        if score is not None and due >= len(self.points):
            self.points.append([module.env_steps, float(f"{score:.4g}")])

    def state_dict(self):
        return {"points": self.points, "evaluations": self.evaluations}

    def load_state_dict(self, state):
        self.points, self.evaluations = state["points"], state["evaluations"]


def train(job, folder):
    """The final checkpoint. A run that is already in `folder` is resumed."""
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=job["processes"],
        strategy="ddp_fork" if job["processes"] > 1 else "auto",
        default_root_dir=folder,
        callbacks=[Curve()],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    settings, last = dict(job["settings"]), folder / "checkpoints/last.ckpt"
    if isinstance(settings.get("demonstrations"), str):
        settings["demonstrations"] = logs.path_of(settings["demonstrations"])
    module = PPOModule(**settings, seed=job["seed"])
    torch.set_num_threads(1)
    with threadpool_limits(1):
        trainer.fit(module, ckpt_path=last if last.exists() else None)
    return last


def run(job):
    """Train, score and store."""
    origin = store.origin()
    folder = store.RUNS / f"{job['task']}-{store.digest(job, origin['code'])}"
    Timed.seconds, started = 0.0, time.perf_counter()
    last = train(job, folder)
    share = Timed.seconds / (time.perf_counter() - started)
    scored = last.with_stem("best") if job["measure"].startswith("best_") else last
    final = PPOModule.load_from_checkpoint(scored, allow_import=PACKAGES)
    scores = getattr(measures, job["measure"])(final, job["episodes"])
    scores |= {"training time in `env.step`, %": 100 * share} if share else {}
    saved = read_checkpoint(last)
    if evaluations := saved["callbacks"]["Curve"]["evaluations"]:
        scores["lowest evaluation"] = min(evaluations)
    found = {
        "scores": {name: float(f"{score:.6g}") for name, score in scores.items()},
        "seconds": round(saved["ppo_lightning"]["run"]["seconds"], 1),
        "curve": saved["callbacks"]["Curve"]["points"],
    }
    store.add_row(job | origin | found)
    shutil.rmtree(folder)
    return found["scores"]


def pending(jobs):
    rows, code = store.read_rows(), store.origin()["code"]
    return [job for job in jobs if not store.rows_of(job | {"code": code}, rows)]


def run_all(jobs, at_once):
    """The number of runs that failed."""
    failures = 0
    with workers(at_once) as pool:
        for job in jobs:
            name = "{task}, {variant}, seed {seed}".format(**job)
            pool.submit(name, name, run, job)
        for name, outcome in pool.outcomes():
            failures += isinstance(outcome, Exception)
            print(f"{name}: {outcome}", flush=True)
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    known = ", ".join([*SUITES, *TASKS])
    parser.add_argument("tasks", nargs="*", help=f"suites or tasks: {known}; all by default")
    variants = sorted({variant for task in TASKS.values() for variant in task.variants})
    parser.add_argument("--variant", nargs="+", choices=variants, default=variants)
    parser.add_argument("--seeds", type=int, nargs="+", help="in place of the held-out seeds")
    parser.add_argument("--jobs", type=int, default=2, help="runs at once; 0 only writes the page")
    arguments = parser.parse_args()
    names = {
        name: None for given in arguments.tasks or TASKS for name in SUITES.get(given, [given])
    }
    if unknown := names.keys() - TASKS.keys():
        parser.error(f"unknown tasks: {', '.join(sorted(unknown))}")
    jobs = [
        job
        for name in names
        for variant in TASKS[name].variants
        if variant in arguments.variant
        for job in jobs_of(name, variant, arguments.seeds)
    ]
    if not jobs:
        parser.error("none of those tasks has such a variant")
    failures = run_all(pending(jobs), arguments.jobs) if arguments.jobs else 0
    runs = report.latest_runs(store.read_rows())
    report.write_page(runs)
    codes = [rows[0]["code"] for variants in runs.values() for rows in variants.values()]
    older = len(codes) - codes.count(store.origin()["code"])
    print(f"Wrote {report.PAGE}. Of its {len(codes)} variants, {older} were scored by other code.")
    if failures:
        raise SystemExit(f"{failures} of the runs failed.")


if __name__ == "__main__":
    main()
