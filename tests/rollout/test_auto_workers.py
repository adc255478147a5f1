"""When `vectorization: auto` takes workers, and how many cores a run believes it has."""

import os
import threading
import time

import gymnasium
import pytest
import torch
from gymnasium.envs.classic_control import CartPoleEnv

from ppo_lightning import PPOModule
from ppo_lightning.rollout import auto_workers, cores, dataset
from tests.support.running import fit, weights

SLOW = f"{__name__}:Slow"


class Slow(CartPoleEnv):
    def __init__(self, seconds=1e-3, is_threaded=False, steered_by=None):
        super().__init__()
        self.seconds, self.is_threaded, self.process = seconds, is_threaded, os.getpid()

    def compute(self):
        until = time.thread_time() + self.seconds
        while time.thread_time() < until:
            pass

    def step(self, action):
        if self.is_threaded:
            (thread := threading.Thread(target=self.compute)).start()
            thread.join()
        else:
            self.compute()
        return super().step(action)


class Placed(PPOModule):
    def on_train_epoch_end(self):
        self.workers = set(self.envs.get_attr("process")) - {os.getpid()}


def run(env, total_timesteps=10**6, **options):
    sizes = {"n_envs": 4, "n_steps": 8, "batch_size": 16, "total_timesteps": total_timesteps}
    return fit(Placed(env, seed=0, env_options=options, **sizes), max_epochs=3)


@pytest.fixture
def three_cores(monkeypatch):
    monkeypatch.setattr(dataset, "usable_cores", lambda n_processes: 3)


@pytest.mark.usefixtures("three_cores")
def test_a_slow_environment_gets_workers_and_trains_to_the_same_weights():
    auto, sync = run(SLOW), run(SLOW, vectorization="sync")
    # A third worker would not shorten the longest share of four environments.
    assert (len(auto.workers), len(sync.workers)) == (2, 0)
    assert torch.equal(weights(auto), weights(sync))


@pytest.mark.usefixtures("three_cores")
@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Slow, {}),
        (SLOW, {"kwargs": {"steered_by": threading.Event}}),
        (SLOW, {"kwargs": {"is_threaded": True}}),
        (SLOW, {"total_timesteps": 96}),
        ("InTheScript-v0", {}),
    ],
    ids=["an object", "an object as a keyword", "threads", "a short run", "in the script"],
)
def test_environments_stay_in_the_process(env, settings, monkeypatch):
    in_the_script = type("InTheScript", (Slow,), {"__module__": "__main__"})
    spec = gymnasium.envs.registration.EnvSpec("InTheScript-v0", in_the_script)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    assert not run(env, **settings).workers


def test_a_quick_step_never_pays_for_workers():
    assert not auto_workers.workers_pay(1e-5, 10**9, have_own_actors=True)
    assert auto_workers.workers_pay(1e-3, 10**6, have_own_actors=False)


@pytest.mark.parametrize(
    ("quota", "variables", "n_processes", "expected"),
    [
        ("max 100000", {}, 1, 12),
        ("450000 100000", {}, 1, 4),
        ("50000 100000", {}, 1, 1),
        ("max 100000", {}, 4, 3),
        ("max 100000", {"LOCAL_WORLD_SIZE": "2"}, 8, 6),
        ("max 100000", {cores.JOBS_VARIABLE: "3"}, 2, 2),
    ],
)
def test_a_process_counts_only_its_own_share_of_the_cores(
    quota, variables, n_processes, expected, monkeypatch, tmp_path
):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(cores, "_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(cores.psutil, "cpu_count", lambda logical: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(12)), raising=False)
    os.environ.update(variables)
    assert cores.usable_cores(n_processes) == expected
