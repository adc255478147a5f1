"""What keeps a run fast, checked by its effects and never by a clock."""

import time
import types

import gymnasium
import pytest
import torch
from lightning import Callback

from ppo_lightning import PPOError
from ppo_lightning.callbacks import threads
from ppo_lightning.rollout import throughput
from tests.support.envs import Counter, cartpole
from tests.support.running import fit, small, watch

NATIVE = {"vectorization": "native"}


def test_native_steps_the_environments_own_batch(monkeypatch):
    monkeypatch.setattr("gymnasium.envs.classic_control.cartpole.CartPoleEnv.step", None)
    module = small(n_envs=16, env_options=NATIVE | {"max_episode_steps": 5})
    assert set(watch(module).rollouts[0].lengths.tolist()) <= {1, 2, 3, 4, 5}
    assert module.evaluate(3).lengths == [5, 5, 5]


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("Pendulum-v1", {}, "no batched implementation"),
        (lambda num_envs: cartpole(), {}, "must return a VectorEnv"),
        ("CartPole-v1", {"frame_stack": 2}, "cannot apply to a native batch"),
    ],
)
def test_native_refuses_what_it_cannot_do(env, options, message):
    with pytest.raises(PPOError, match=message):
        small(env, env_options=NATIVE | options)


@pytest.mark.parametrize(
    ("env", "advice"), [("CartPole-v1", "vectorization to native"), (Counter, "to async")]
)
def test_a_run_that_waits_for_its_environments_says_so_once(env, advice, caplog, monkeypatch):
    def slow(env):
        return gymnasium.wrappers.TransformReward(
            env, lambda reward: steps.append(reward) or reward
        )

    # On this clock, only a step takes any time.
    steps = []
    monkeypatch.setattr(
        throughput,
        "time",
        types.SimpleNamespace(perf_counter=lambda: len(steps) + 1e-9 * time.time()),
    )
    fit(small(env, total_timesteps=512, env_options={"wrappers": [slow]}))
    (line,) = [line for line in caplog.messages if line.startswith("Stepping the environments")]
    assert advice in line


@pytest.mark.parametrize(
    ("before", "network", "during"), [(2, {}, 1), (3, {}, 3), (2, {"hidden_sizes": [1024] * 2}, 2)]
)
def test_small_work_takes_one_thread_unless_the_user_chose(before, network, during, monkeypatch):
    class Count(Callback):
        def on_train_batch_end(self, *_):
            self.threads = torch.get_num_threads()

    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(threads, "_is_the_default", lambda count: count == 2)
    torch.set_num_threads(before)
    try:
        fit(small(network=network, n_epochs=1, engine="torch"), count := Count())
        assert (count.threads, torch.get_num_threads()) == (during, before)
    finally:
        torch.set_num_threads(1)
