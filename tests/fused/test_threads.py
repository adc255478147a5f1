"""The update on several threads."""

import os

import pytest
import torch

from ppo_lightning.fused import engine, threads
from ppo_lightning.fused.kernels.barrier import make_barrier
from tests.support.running import fit, small, weights

# A minibatch of nine tiles, the last of them short.
SIZES = {"n_envs": 4, "n_steps": 265, "batch_size": 530, "total_timesteps": 2120}
SIZES |= {"network": {"hidden_sizes": [96, 96], "layer_norm": True}}


@pytest.mark.parametrize(
    ("env", "settings"),
    [("Pendulum-v1", {}), ("CartPole-v1", {"target_kl": 1e-4, "learning_rate": 1e-3})],
)
def test_the_weights_are_the_same_on_any_cores_and_agree_with_autograd(env, settings, monkeypatch):
    del os.environ["OMP_NUM_THREADS"]
    monkeypatch.setattr(threads, "_TILES_IN_A_PART", 2)
    monkeypatch.setattr(threads, "_PAUSE", 0)
    counts, run, trained = set(), threads.KernelThreads.run, []

    def counting(self, calls, *others):
        counts.add(len(calls))
        return run(self, calls, *others)

    monkeypatch.setattr(threads.KernelThreads, "run", counting)
    for cores in 1, 3, 4:
        monkeypatch.setattr(engine, "usable_cores", lambda _, cores=cores: cores)
        trained.append(weights(fit(small(env, engine="fused", **SIZES | settings))))
    assert {1, 2, 4} <= counts
    assert all(torch.equal(trained[0], other) for other in trained[1:])
    reference = weights(fit(small(env, engine="torch", **SIZES | settings)))
    torch.testing.assert_close(trained[0], reference, atol=1e-4, rtol=0)


def test_threads_that_get_no_cores_give_way_to_one(monkeypatch):
    del os.environ["OMP_NUM_THREADS"]
    monkeypatch.setattr(threads, "_PAUSE", 1e9)
    monkeypatch.setattr(threads.time, "process_time", lambda: 0.0)
    pool = threads.KernelThreads(cores=2)
    assert pool.available(n_parts=4) == 2
    assert pool.run([lambda: "first", lambda: "second"], 4, make_barrier(2)) == "first"
    assert pool.available(n_parts=4) == 1


def test_omp_num_threads_limits_the_threads():
    os.environ["OMP_NUM_THREADS"] = "2"
    assert threads.KernelThreads(cores=8).available(n_parts=8) == 2
