"""However a run ends, `last.ckpt` holds a whole update."""

import os
import random
import re
import resource
import signal
import time
from pathlib import Path

import pytest
import torch
from lightning import Callback
from lightning.pytorch.trainer.connectors import signal_connector

from ppo_lightning import PPOError, PPOModule
from ppo_lightning.callbacks import saving
from ppo_lightning.cli import main
from tests.support.envs import Tamper, cartpole, crash
from tests.support.processes import PATIENCE, Child, in_new_process
from tests.support.running import differences, fit_and_save, read_rows, small

LAST = Path("run/checkpoints/last.ckpt")


def interrupted(where, action, **settings):
    """A module that calls `action(module)` in its third rollout, or between its two passes."""

    class Interrupted(PPOModule):
        estimates = 0

        def advantages(self, *args):
            self.estimates += 1
            if where == "update" and self.estimates == 6:
                action(self)
            return super().advantages(*args)

    def env():
        if where == "update":
            return cartpole()
        return Tamper(cartpole(), 70, lambda outcome: (action(None), outcome)[1])

    return small(env, Interrupted, total_timesteps=512, **settings)


def after_two_rollouts(engine):
    return fit_and_save(interrupted("update", None, engine=engine), "two", max_epochs=2)


@pytest.mark.parametrize("where", ["rollout", "update"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_the_last_whole_update(number, where, engine, caplog):
    with pytest.raises(SystemExit) as stop:
        fit_and_save(
            interrupted(where, lambda _: signal.raise_signal(number), engine=engine), "run"
        )
    assert stop.value.code not in (0, None)
    assert f"To resume: trainer.fit(module, ckpt_path='{LAST}')" in caplog.text
    assert not differences(LAST, after_two_rollouts(engine))


def test_an_environments_exception_leaves_the_same(engine):
    settings = {"total_timesteps": 512, "engine": engine}
    with pytest.raises(OSError, match="fell over") as stop:
        fit_and_save(small(lambda: Tamper(cartpole(), 70, crash), **settings), "run")
    advice = "To go on with a new one, set env_options.max_restarts."
    assert stop.value.__notes__ == [f"Raised at step 70 of environment 0. {advice}"]
    # But for the episodes in progress, which would lead a resumed run into the same crash.
    found = differences(LAST, fit_and_save(small(**settings), "two", max_epochs=2))
    assert [place for place in found if not re.search("'(collector_states|crashes)'", place)] == []


def test_a_diverging_update_is_undone_before_it_is_saved(engine):
    def explode(module):
        module.critic.body[0].weight.data.fill_(torch.nan)

    with pytest.raises(PPOError, match="diverged: the update after step 256"):
        fit_and_save(interrupted("update", explode, engine=engine), "run")
    assert not differences(LAST, after_two_rollouts(engine))


def test_an_absurd_learning_rate_is_reported_as_divergence(engine):
    with pytest.raises(PPOError, match="diverged.*Lower learning_rate"):
        fit_and_save(small("Pendulum-v1", learning_rate=1e20, engine=engine), "run")
    assert all(p.isfinite().all() for p in PPOModule.load_from_checkpoint(LAST).parameters())


def resume_with_room_for(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    fit_and_save(small(total_timesteps=256), "run", ckpt_path=LAST)


@pytest.mark.parametrize("share", [0, 0.5, 0.99])
def test_a_disk_that_fills_is_an_error_and_keeps_the_previous_file(share):
    before = fit_and_save(small(), "run").read_bytes()
    with pytest.raises(PPOError, match="Cannot write.*File too large"):
        in_new_process(resume_with_room_for, int(share * len(before)))
    assert LAST.read_bytes() == before and list(LAST.parent.iterdir()) == [LAST]


def test_slurms_requeue_waits_for_the_update_to_end(engine, monkeypatch):
    requests = []
    monkeypatch.setattr(signal_connector, "call", requests.append)
    os.environ |= {"SLURM_NTASKS": "1", "SLURM_JOB_ID": "7", "SLURM_PROCID": "0"}
    os.environ |= {"SLURM_LOCALID": "0", "SLURM_NODEID": "0"}
    module = interrupted("update", lambda _: signal.raise_signal(signal.SIGUSR1), engine=engine)
    fit_and_save(module, "run", max_epochs=3)
    assert requests == [["scontrol", "requeue", "7"]]
    (saved,) = Path("run").rglob("hpc_ckpt_1.ckpt")
    assert not differences(saved, LAST)


def test_an_evaluation_that_was_cut_short_is_made_up_for():
    def train(env, **options):
        module = small(total_timesteps=512, evaluation={"every": 256, "env": env})
        return fit_and_save(module, "run", **options)

    with pytest.raises(OSError, match="fell over"):
        train(lambda: Tamper(cartpole(), 2, crash))
    train(cartpole, ckpt_path=LAST, max_epochs=3)
    assert PPOModule.load_from_checkpoint(LAST.with_name("best.ckpt")).env_steps == 256


def test_saves_follow_the_clock(monkeypatch):
    saved = []

    class Clock(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            monkeypatch.setattr(saving.time, "monotonic", lambda: 25.0 * trainer.global_step)

        def on_save_checkpoint(self, trainer, module, checkpoint):
            saved.append(trainer.global_step)

    fit_and_save(small(total_timesteps=128 * 8), "run", Clock())
    assert saved == [1, 4, 7, 8]


def command(*args):
    # So that many a kill lands in the middle of a save.
    saving.SAVE_SECONDS = 0
    main(["fit", *args])
    return 0


def test_many_kills_lose_nothing():
    settings = ["--model.env=Pendulum-v1", "--model.seed=0", "--model.total_timesteps=100000"]
    settings += ["--model.n_steps=64", "--model.evaluation.every=20000"]
    alone = Child(command, *settings, "--trainer.default_root_dir=alone")
    folder, rng = Path("runs/Pendulum-v1_1"), random.Random(0)
    last = folder / "checkpoints/last.ckpt"

    def version():
        return last.exists() and last.stat().st_mtime_ns

    for kill in range(30):
        before, deadline = version(), time.monotonic() + PATIENCE
        child = Child(command, *([f"--ckpt_path={last}"] if kill else settings))
        while version() == before:
            assert child.process.is_alive() and time.monotonic() < deadline
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.04))
        os.kill(child.process.pid, [signal.SIGKILL, signal.SIGTERM, signal.SIGINT][kill % 3])
        assert child.outcome() == [-9, 143, 1][kill % 3]
    assert Child(command, f"--ckpt_path={last}").outcome() == alone.outcome() == 0

    unbroken = Path("alone/Pendulum-v1_1")
    for name in ("last", "best"):
        assert not differences(*(run / f"checkpoints/{name}.ckpt" for run in (folder, unbroken)))
    ours, theirs = (
        [
            {k: v for k, v in row.items() if "time/" not in k}
            for row in read_rows(run / "metrics.csv")
        ]
        for run in (folder, unbroken)
    )
    assert ours == theirs


def hang_up(handler):
    signal.signal(signal.SIGHUP, handler)
    module = interrupted("rollout", lambda _: signal.raise_signal(signal.SIGHUP))
    fit_and_save(module, "run")
    return 0


@pytest.mark.parametrize(
    ("handler", "code", "steps"), [(signal.SIG_DFL, 129, 256), (signal.SIG_IGN, 0, 512)]
)
def test_a_closed_terminal_saves_the_run_and_under_nohup_it_goes_on(handler, code, steps):
    assert Child(hang_up, handler).outcome() == code
    assert PPOModule.load_from_checkpoint(LAST).env_steps == steps


def test_a_callback_that_fails_after_an_exception_does_not_cost_the_run():
    class Clumsy(Callback):
        def on_exception(self, *_):
            raise KeyError

    with pytest.raises(KeyError):
        fit_and_save(
            small(lambda: Tamper(cartpole(), 70, crash), total_timesteps=512), "run", Clumsy()
        )
    assert PPOModule.load_from_checkpoint(LAST).env_steps == 256
    assert fit_and_save(small(total_timesteps=384), "run", ckpt_path=LAST) == LAST
