"""Two real processes."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from lightning import Callback
from lightning.pytorch.loggers import CSVLogger

from benchmarks.brought import Battery
from ppo_lightning import PPOError, PPOModule
from tests.support.envs import Bandit, Counter, Recall, Tamper, cartpole, crash
from tests.support.processes import free_port, in_new_process, on_two_ranks, output_of, python
from tests.support.running import (
    Watch,
    differences,
    fit_and_save,
    read_rows,
    small,
    trainer,
    weights,
)

DDP = {"strategy": "ddp", "devices": 2}
LAST = Path("run/checkpoints/last.ckpt")


def train(rank, settings, folder="run", options=(), *callbacks):
    settings = settings(rank) if callable(settings) else settings
    module, watcher = small(**{"total_timesteps": 768} | settings), Watch()
    fit_and_save(module, folder, watcher, *callbacks, **DDP | dict(options))
    statistics = module.policy.observation_statistics.moments
    return {
        "weights": weights(module).tolist(),
        "seen": watcher.rollouts[0].observations.features.tolist(),
        "statistics": (statistics.samples, *statistics.mean, *statistics.variance),
        "metrics": [{k: v for k, v in row.items() if "time/" not in k} for row in watcher.metrics],
        "steps": module.env_steps,
        "adam_steps": {int(s["step"]) for s in module.trainer.optimizers[0].state.values()},
    }


@pytest.mark.parametrize(
    "settings",
    [
        {"engine": "fused", "seed": None},
        {"engine": "torch", "env": "Pendulum-v1", "evaluation": {"every": 256, "n_episodes": 1}},
        {"env": Recall, "network": {"memory": "lstm", "share_encoder": True}},
        {"env": Battery, "constraints": {"cost": 1}, "exploration": {"novelty": 1}},
    ],
)
def test_ranks_see_different_things_and_hold_the_same_weights(settings):
    first, second = on_two_ranks(train, settings)
    assert first["seen"] != second["seen"]
    assert first["weights"] == second["weights"] and first["metrics"] == second["metrics"]
    # The budget and batch_size are totals: 3 rollouts of 256, each in 2 passes of 8 minibatches.
    assert (first["steps"], first["adam_steps"]) == (768, {48})


class SmallValues(PPOModule):
    def loss(self, minibatch, outputs):
        return super().loss(minibatch, outputs) | {"small": outputs.values.square().mean()}


def grid():
    return Bandit(Box(0, 1, (4, 4, 2), np.uint8))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"cls": SmallValues},
        {"env": grid, "total_timesteps": 256},
        {"env": Recall, "network": {"memory": "gru"}},
    ],
    ids=["default", "own loss", "images", "memory"],
)
def test_both_engines_take_the_same_steps_from_the_samples_of_both_ranks(settings):
    settings = settings | {"batch_size": None, "normalize": {"advantages": False}}
    fused, autograd = (
        on_two_ranks(train, settings | {"engine": engine}, engine)[1]
        for engine in ("fused", "torch")
    )
    np.testing.assert_allclose(fused["weights"], autograd["weights"], atol=1e-5)
    assert fused["metrics"][-1] == pytest.approx(autograd["metrics"][-1], rel=1e-3, abs=1e-5)


class Apart:
    """Rank 0 observes 0, in episodes of 4 steps; rank 1 observes 10, in episodes of 8."""

    def __init__(self, engine):
        self._engine = engine

    def __call__(self, rank):
        return {
            "env": lambda: Counter(4 + 4 * rank, offset=10 * rank, pace=0),
            "engine": self._engine,
        }


def test_statistics_are_pooled_and_a_resume_does_not_inflate_them(engine):
    first, second = on_two_ranks(train, Apart(engine), "run", {"max_epochs": 1})
    assert first["statistics"] == second["statistics"] == (256, 5, 25)
    assert second["metrics"][0]["rollout/ep_len_mean"] == pytest.approx(256 / 48)
    first, second = on_two_ranks(train, Apart(engine), "run", {"ckpt_path": LAST})
    assert first["statistics"] == second["statistics"] == pytest.approx((768, 5, 25))


def test_a_resume_is_exact_at_the_same_size_and_works_at_another(engine, caplog):
    settings = {"engine": engine, "env": "Pendulum-v1"}
    on_two_ranks(train, settings, "whole")
    on_two_ranks(train, settings, "run", {"max_epochs": 1})
    on_two_ranks(train, settings, "resumed", {"ckpt_path": LAST})
    assert not differences("whole/checkpoints/last.ckpt", "resumed/checkpoints/last.ckpt")

    path = fit_and_save(module := small(total_timesteps=384, **settings), "one", ckpt_path=LAST)
    assert module.env_steps == 384 and "number of processes has changed" in caplog.text
    first, second = on_two_ranks(train, settings, "two", {"ckpt_path": path})
    assert first["steps"] == 896 and first["weights"] == second["weights"]


class Uneven(Apart):
    """Unequal numbers of samples, and a KL that only rank 1's rewards can move."""

    def __call__(self, rank):
        return {
            "env": lambda: Counter(7 + 40 * rank, reward=rank),
            "engine": self._engine,
            "env_options": {"whole_episodes": True},
            "n_epochs": 10,
            "learning_rate": 0.01,
            "target_kl": 1e-5,
        }


def test_a_kl_stop_on_uneven_ranks_hangs_nothing(engine):
    first, second = on_two_ranks(train, Uneven(engine))
    assert first["weights"] == second["weights"]
    assert first["metrics"][0]["train/n_updates"] < 10


class Fragile(Apart):
    def __call__(self, rank):
        return {"env": lambda: Tamper(cartpole(), 40 * rank, crash), "engine": self._engine}


def test_an_exception_on_one_rank_stops_both_and_saves(engine):
    first, second = on_two_ranks(train, Fragile(engine))
    assert isinstance(first, PPOError) and "process 1" in str(first) and "fell over" in str(first)
    assert isinstance(second, OSError)
    assert PPOModule.load_from_checkpoint(LAST).env_steps == 256


class StopOnRankOne(Callback):
    def __init__(self, number=None):
        self._number = number

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_rank == 1 and module.env_steps == 512:
            if self._number:
                os.kill(os.getpid(), self._number)
            else:
                trainer.should_stop = True


def test_one_ranks_wish_to_stop_is_everyones(engine):
    outcomes = on_two_ranks(train, {"engine": engine}, "run", {}, StopOnRankOne())
    assert [outcome["steps"] for outcome in outcomes] == [512, 512]


def test_a_signal_to_one_rank_saves_the_run(engine):
    first, second = on_two_ranks(
        train, {"engine": engine}, "run", {}, StopOnRankOne(signal.SIGTERM)
    )
    assert isinstance(first, PPOError) and second == 143
    assert PPOModule.load_from_checkpoint(LAST).env_steps == 512


def write_in_own_folder(rank):
    os.mkdir(folder := f"rank{rank}")  # noqa: PTH102
    os.chdir(folder)
    fit_and_save(small(evaluation={"every": 100}), ".", logger=CSVLogger("."), **DDP)
    return sorted(path.name for path in Path().rglob("*") if path.is_file())


def test_only_rank_zero_writes():
    files = ["best.ckpt", "hparams.yaml", "last.ckpt", "metrics.csv"]
    assert on_two_ranks(write_in_own_folder) == [files, []]


def forked():
    (caller := trainer(strategy="ddp_fork", devices=2)).fit(small(total_timesteps=512))
    caller.save_checkpoint("forked.ckpt")
    module = PPOModule.load_from_checkpoint("forked.ckpt")
    return module.env_steps, weights(module).tolist()


def test_a_forked_run_comes_back_to_the_parent():
    steps, trained = in_new_process(forked)
    assert steps == 512
    assert trained == on_two_ranks(train, {"total_timesteps": 512})[0]["weights"]


FIT = ["-m", "ppo_lightning", "fit", "--model.env=CartPole-v1", "--model.total_timesteps=8192"]
FIT += ["--model.seed=0", "--model.preset=null", "--trainer.strategy=ddp"]


def test_the_command_and_two_torchrun_nodes_agree():
    output_of(python(*FIT, "--trainer.devices=2", "--trainer.default_root_dir=local"))
    launch = ["-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    nodes = [
        python(*launch, f"--node-rank={node}", *FIT, "--trainer.num_nodes=2") for node in (0, 1)
    ]
    for node in nodes:
        output_of(node)
    (local,), (cluster,) = Path("local").iterdir(), Path("runs").iterdir()
    assert [row["step"] for row in read_rows(cluster / "metrics.csv")] == [4096, 8192]
    assert not differences(local / "checkpoints/last.ckpt", cluster / "checkpoints/last.ckpt")
    assert torch.load(local / "checkpoints/last.ckpt")["global_step"] == 2


def without_tensor_collectives_on_the_host(rank):
    """NCCL serves only tensors on a GPU. Here the policy's own are all float32."""
    all_gather = torch.distributed.all_gather

    def strict(outputs, tensor, *args, **kwargs):
        assert tensor.dtype != torch.float64, "this tensor would be on the CPU"
        return all_gather(outputs, tensor, *args, **kwargs)

    torch.distributed.all_gather = strict
    return train(rank, {"engine": "torch"})["metrics"][0]["train/explained_variance"]


def test_explained_variance_is_pooled_in_a_way_that_nccl_allows():
    first, second = on_two_ranks(without_tensor_collectives_on_the_host)
    fused = on_two_ranks(train, {"engine": "fused"}, "fused")[0]["metrics"][0]
    assert first == second == pytest.approx(fused["train/explained_variance"], abs=1e-4)


DYING = """
import os, pathlib, signal, lightning

class Die(lightning.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_rank == 1 and module.env_steps == 256 and not os.path.exists("died"):
            pathlib.Path("died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
"""


def test_torchrun_restarts_a_killed_rank_in_the_same_folder():
    Path("dying.py").write_text(DYING)
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    flags = "--model.total_timesteps 384 --model.n_envs 2 --model.n_steps 32 --model.engine torch"
    flags += " --model.env_options.vectorization async --trainer.callbacks+=dying.Die"
    command = f"-m ppo_lightning fit --model.env CartPole-v1 --trainer.devices 2 {flags}"
    output = output_of(python(*launch, *command.split()))
    (folder,) = Path("runs").glob("CartPole*")
    assert Path("died").exists() and "Restoring states" in output
    assert [row["step"] for row in read_rows(folder / "metrics.csv")] == [128, 256, 384]
