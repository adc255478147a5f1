"""A mock of SLURM: its variables, its signals, and an `scontrol` that does nothing."""

import os
import signal
from pathlib import Path

import pytest
from lightning import Callback
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.trainer.connectors import signal_connector
from lightning.pytorch.utilities import rank_zero_only

from ppo_lightning import PPOModule
from tests.support.command import CARTPOLE, LAST, RUN, run, settings_of
from tests.support.processes import on_two_ranks
from tests.support.running import fit, fit_and_save, read_rows, small, watch


@pytest.fixture
def start(monkeypatch):
    """Makes this process a task of a job, as it is once Lightning has been imported there."""
    monkeypatch.setattr(signal_connector, "call", lambda _: 0)

    def start(job=7, task=0, **others):
        for name in [name for name in os.environ if name.startswith("SLURM_")]:
            del os.environ[name]
        variables = {"JOB_ID": job, "PROCID": task, "LOCALID": task, "NTASKS": 1, "NODEID": 0}
        os.environ.update({f"SLURM_{k}": str(v) for k, v in (variables | others).items()})
        monkeypatch.setattr(rank_zero_only, "rank", task)

    return start


class Requeue(Callback):
    """The notice comes in the first rollout of a start, and the end after its second."""

    rollouts = 0

    def on_train_batch_end(self, *_):
        self.rollouts += 1
        signal.raise_signal(signal.SIGUSR1 if self.rollouts == 1 else signal.SIGTERM)


def steps_taken(**options):
    module = small(total_timesteps=384, seed=options.pop("seed", None))
    return watch(module, **options).series("time/total_timesteps")


def requeued(**options):
    with pytest.raises(SystemExit):
        fit(small(total_timesteps=384, seed=None), Requeue(), **options)


ARRAY = {"ARRAY_JOB_ID": 7, "ARRAY_TASK_ID": 1}


@pytest.mark.parametrize(
    ("other", "seed"),
    [
        ({"job": 8}, None),
        ({"job": 9, **ARRAY, "ARRAY_TASK_ID": 2}, None),
        ({"task": 1, **ARRAY}, None),
        (ARRAY, 2),
    ],
)
def test_a_job_resumes_itself_and_no_other(other, seed, start):
    start(**ARRAY)
    requeued()
    start(**other)
    assert steps_taken(seed=seed) == [128, 256, 384]
    start(**ARRAY, RESTART_COUNT=1)
    assert steps_taken() == [256, 384]


def test_a_file_that_another_program_left_is_not_resumed(start):
    fit(small()).trainer.save_checkpoint("hpc_ckpt_1.ckpt")
    start()
    assert steps_taken() == [128, 256, 384]


def test_a_requeued_fit_saves_where_it_did_though_its_logger_moves_on(start):
    start()
    requeued(enable_checkpointing=True, logger=CSVLogger("."))
    start(RESTART_COUNT=1)
    assert steps_taken(enable_checkpointing=True, logger=CSVLogger(".")) == [384]
    (last,) = Path().rglob("last.ckpt")
    assert "version_0" in last.parts and PPOModule.load_from_checkpoint(last).env_steps == 384


def test_equal_fits_in_a_row_each_go_on_after_a_requeue_without_notice(start):
    def seeds(**options):
        modules = [small(total_timesteps=256, seed=None) for _ in range(2)]
        return {fit_and_save(one, ".", **options): one.hparams["seed"] for one in modules}

    start()
    before = seeds(max_epochs=1)
    start(RESTART_COUNT=1)
    assert seeds() == before and len(set(before.values())) == 2


def test_the_command_goes_on_in_its_own_folder(start):
    line = f"{CARTPOLE} --model.total_timesteps 512 --trainer.callbacks {__name__}.Requeue"
    for job, flags in [(7, ""), (8, "--model.seed 2"), (7, "")]:
        start(job)
        with pytest.raises(SystemExit, match="143"):
            run(f"{line} {flags}")
    assert sorted(Path("runs").glob("Cart*")) == [RUN, other := RUN.with_name("CartPole-v1_2")]
    assert [row["step"] for row in read_rows(RUN / "metrics.csv")] == [128, 256, 384, 512]
    assert [row["step"] for row in read_rows(other / "metrics.csv")] == [128, 256]
    assert PPOModule.load_from_checkpoint(LAST).env_steps == 512
    assert settings_of(other)["seed"] == 2


@pytest.mark.parametrize("layout", [{}, {"NTASKS_PER_NODE": 4}])
def test_four_tasks_of_one_device_are_four_whole_runs(layout, start):
    for task in range(4):
        start(task=task, NTASKS=4, **layout)
        run(f"{CARTPOLE} --model.seed {task} --trainer.logger CSVLogger")
        assert rank_zero_only.rank == task
    for task in range(4):
        folder = RUN.with_name(f"CartPole-v1_{task + 1}")
        for metrics in ("metrics.csv", "lightning_logs/version_0/metrics.csv"):
            assert [row["step"] for row in read_rows(folder / metrics)] == [128, 256]
        loaded = PPOModule.load_from_checkpoint(folder / "checkpoints/last.ckpt")
        assert settings_of(folder)["seed"] == loaded.hparams["seed"] == task


def test_a_plain_fit_in_a_later_task_logs_into_a_version_of_its_own(start, monkeypatch):
    # Tasks that start together all see the same folders.
    monkeypatch.setattr(CSVLogger, "_get_next_version", lambda _: 0)
    for task in (1, 2):
        start(task=task, NTASKS=4, NTASKS_PER_NODE=4)
        fit(small(total_timesteps=128 * task), logger=CSVLogger("."))
    found = [read_rows(f"lightning_logs/version_{n}/metrics.csv") for n in (0, 1)]
    assert list(map(len, found)) == [1, 2]


def test_a_run_of_a_search_in_a_later_task_is_whole(start):
    from ppo_lightning.tools.search.configs import RunConfig
    from ppo_lightning.tools.search.runs import score_run

    start(task=2, NTASKS=4)
    score_run(
        RunConfig.read({"env": "CartPole-v1", "total_timesteps": 1, "n_steps": 32}), 0, Path("a")
    )
    assert len(read_rows("a/metrics.csv")) == 1 and settings_of(Path("a"))["seed"] == 0
    assert list(Path().iterdir()) == [Path("a")]


def as_one_of_two(rank, restarts):
    os.environ.update(SLURM_JOB_ID="7", SLURM_RESTART_COUNT=str(restarts))
    options = {"strategy": "ddp", "devices": 2, "enable_checkpointing": True}
    module = small(total_timesteps=768, seed=None)
    return watch(module, max_epochs=1 + restarts, **options).series("time/total_timesteps")


def test_the_processes_of_one_fit_resume_together():
    assert [on_two_ranks(as_one_of_two, n) for n in (0, 1)] == [[[256]] * 2, [[512]] * 2]
