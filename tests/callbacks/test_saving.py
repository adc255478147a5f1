"""Saving depends on nothing else succeeding, and a file holds what is said of it."""

import datetime
import os
import resource
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Dict, Discrete, MultiDiscrete
from lightning import Callback
from lightning.pytorch import callbacks as stock
from lightning.pytorch.callbacks import (
    ModelCheckpoint,
    OnExceptionCheckpoint,
)
from lightning.pytorch.loggers import CSVLogger

from ppo_lightning import PPOModule
from ppo_lightning.run import metrics_file
from ppo_lightning.run.metrics_file import MetricsWriter
from ppo_lightning.tools.plots.runs import find_runs
from tests.support.command import CARTPOLE, LAST, RUN, run
from tests.support.envs import UNIT, Bandit, Tamper, cartpole, crash
from tests.support.processes import PATIENCE, Child
from tests.support.running import Watch, fit, fit_and_save, read_rows, small, weights


class Linger(Callback):
    def on_train_epoch_start(self, *_):
        Path("lingering").touch()
        time.sleep(PATIENCE)


def test_a_second_resume_is_refused_by_a_lock_that_dies_with_its_process(refusal):
    run(f"{CARTPOLE} --trainer.max_epochs 1")
    first = Child(run, f"fit --ckpt_path {LAST} --trainer.callbacks {__name__}.Linger")
    try:
        while not Path("lingering").exists():
            assert first.process.is_alive()
            time.sleep(0.01)
        before = LAST.read_bytes()
        assert "already training the run" in refusal(f"fit --ckpt_path {LAST}")
        assert LAST.read_bytes() == before
    finally:
        os.kill(first.process.pid, signal.SIGKILL)
    assert first.outcome() == -9
    LAST.with_name(".left-by-a-kill.partial").touch()
    run(f"fit --ckpt_path {LAST}")
    assert [row["step"] for row in read_rows(RUN / "metrics.csv")] == [128, 256]
    assert list(LAST.parent.iterdir()) == [LAST]


def test_two_saves_of_one_file_share_no_temporary_file():
    class Nested:
        def __reduce__(self):
            module.trainer.strategy.save_checkpoint({"inner": True}, "both.ckpt")
            return int, ()

    module = fit(small())
    module.trainer.strategy.save_checkpoint({"outer": Nested()}, "both.ckpt")
    assert torch.load("both.ckpt", weights_only=False) == {"outer": 0}


def test_a_logger_that_cannot_write_costs_no_checkpoint():
    class Broken(CSVLogger):
        def save(self):
            if self.experiment.metrics:
                raise PermissionError("Excel holds it")

        def finalize(self, status): ...

    # At the run's end Lightning itself saves the logger, and passes the error on.
    with pytest.warns(UserWarning, match="Broken cannot write.*Excel"), pytest.raises(OSError):
        fit_and_save(small(total_timesteps=256), ".", logger=Broken(".", version=0))
    path = "lightning_logs/version_0/checkpoints/last.ckpt"
    assert PPOModule.load_from_checkpoint(path).env_steps == 256


def steps_in(path):
    return [row["step"] for row in read_rows(path)]


def test_a_csv_that_is_held_open_to_the_end_loses_no_row(monkeypatch, caplog):
    def replace(self, target, real=Path.replace):
        if target.name == "metrics.csv":
            raise PermissionError(13, "Excel holds it")
        real(self, target)

    run(f"{CARTPOLE} --model.total_timesteps 384 --trainer.max_epochs 1")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace)
        run(f"fit --ckpt_path {LAST} --trainer.max_epochs 2")
    assert caplog.text.count("Excel holds it") == 1 and steps_in(RUN / "metrics.csv") == [128]
    run(f"fit --ckpt_path {LAST}")
    assert steps_in(RUN / "metrics.csv") == [128, 256, 384]


def test_rows_that_met_a_full_disk_are_written_once_there_is_room():
    (writer := MetricsWriter(Path(), 0)).add([{"step": 1, "a": 0.5}])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (Path("metrics.jsonl").stat().st_size + 5, limits[1]))
    try:
        with pytest.raises(OSError):
            writer.add([{"step": 2, "a": 0.25}])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert metrics_file.read_rows(Path("metrics.jsonl")) == [{"step": 1, "a": 0.5}]
    writer.add([{"step": 3, "b": 1}])
    assert steps_in("metrics.csv") == [1, 2, 3]


def with_semicolons(path):
    path.write_text(path.read_text().replace(",", ";").replace(".", ","), "utf-16")


def test_a_csv_that_is_saved_again_during_a_fit_is_written_anew():
    (writer := MetricsWriter(Path(), 0)).add([{"step": 1, "a": 0.5}])
    with_semicolons(Path("metrics.csv"))
    writer.add([{"step": 2, "a": 0.25}])
    assert read_rows("metrics.csv") == [{"step": 1, "a": 0.5}, {"step": 2, "a": 0.25}]


def as_in_version_0_1(path):
    path.with_name("metrics.jsonl").unlink()


@pytest.mark.parametrize("change", [with_semicolons, Path.unlink, as_in_version_0_1])
def test_either_file_of_metrics_is_enough_to_plot_and_resume(change):
    run(f"{CARTPOLE} --model.total_timesteps 384 --trainer.max_epochs 2")
    before = read_rows(path := RUN / "metrics.csv")
    change(path)
    (plotted,) = find_runs([RUN])
    assert plotted.curve("train/loss")[1].tolist() == [row["train/loss"] for row in before]
    run(f"fit --ckpt_path {LAST}")
    *kept, added = read_rows(path)
    assert kept == before and added["step"] == 384


def test_a_lone_csv_that_cannot_be_read_is_named_and_kept(refusal):
    run(f"{CARTPOLE} --trainer.max_epochs 1")
    as_in_version_0_1(path := RUN / "metrics.csv")
    for content in ("My run\nstep,a\n1,2\n", "step;a\n2.048;1\n"):
        path.write_text(content)
        for line in (f"plot {RUN}", f"fit --ckpt_path {LAST}"):
            assert "metrics.csv cannot be read" in refusal(line)
        assert path.read_text() == content


def many_leaves():
    space = Dict(cells=MultiDiscrete([3] * 30), x=UNIT, y=Discrete(7))
    return Bandit(space, UNIT, lambda seen, action: -abs(action[0] - seen["x"][0]))


@pytest.mark.skipif(not hasattr(stock, "WeightAveraging"), reason="it came with Lightning 2.6")
@pytest.mark.parametrize(
    ("averaging", "shares"),
    [
        (lambda: stock.WeightAveraging(), [1 / 3] * 3),
        (lambda: stock.EMAWeightAveraging(decay=0.9), [0.81, 0.09, 0.1]),
    ],
)
def test_the_saved_policy_acts_as_the_averaged_one(averaging, shares, engine):
    class Keep(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            steps.append(weights(module))

    steps, settings = [], {"total_timesteps": 384, "learning_rate": 0.01, "engine": engine}
    twin = fit(small(many_leaves, **settings), Keep())
    mean = sum(share * step for share, step in zip(shares, steps, strict=True))
    torch.nn.utils.vector_to_parameters(mean, twin.parameters())

    module = small(many_leaves, evaluation={"every": 384}, **settings)
    last = fit_and_save(module, ".", averaging(), watcher := Watch())
    expected = twin.evaluate().returns
    assert watcher.metrics[-1]["eval/mean_reward"] == pytest.approx(np.mean(expected), abs=1e-5)
    for path in (last, last.with_name("best.ckpt")):
        loaded = PPOModule.load_from_checkpoint(path, env=many_leaves)
        assert loaded.evaluate().returns == pytest.approx(expected, abs=1e-5)


def test_a_saver_on_a_clock_saves(monkeypatch):
    class Clock(Callback):
        def on_train_batch_end(self, trainer, *_):
            monkeypatch.setattr(time, "monotonic", lambda: 25.0 * trainer.global_step)

    monkeypatch.setattr(time, "monotonic", lambda: 0.0)
    minute = datetime.timedelta(minutes=1)
    saver = ModelCheckpoint("timed", "{step}", train_time_interval=minute, save_top_k=-1)
    fit_and_save(small(total_timesteps=128 * 7), ".", Clock(), saver)
    assert {path.stem for path in Path("timed").iterdir()} == {"step=3", "step=6", "last"}


def test_a_saver_for_exceptions_alone_leaves_last_ckpt_on():
    module = small(lambda: Tamper(cartpole(), 70, crash), total_timesteps=512)
    with pytest.raises(OSError, match="fell over"):
        fit_and_save(module, ".", OnExceptionCheckpoint("rescued"))
    for path in ("checkpoints/last.ckpt", "rescued/on_exception.ckpt"):
        assert PPOModule.load_from_checkpoint(path).env_steps == 256


def test_a_saver_on_steps_waits_for_a_score_of_its_own_weights():
    evaluation = {"every": 256, "n_episodes": 1}
    module = small(
        "Pendulum-v1", total_timesteps=128 * 7, learning_rate=0.01, evaluation=evaluation
    )
    saver = ModelCheckpoint(
        "mine", "{step}", "eval/mean_reward", every_n_train_steps=3, save_top_k=-1
    )
    fit_and_save(module, ".", saver)
    assert [Path(path).stem for path in saver.best_k_models] == ["step=4", "step=6"]
    for path, score in saver.best_k_models.items():
        assert PPOModule.load_from_checkpoint(path).evaluate().mean_return == score
