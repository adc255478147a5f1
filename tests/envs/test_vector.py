"""Every kind of vector environment gives the same transitions."""

import functools
import multiprocessing
import os

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from ppo_lightning import PPOError
from tests.support.envs import Counter, Tamper, cartpole, crash
from tests.support.running import fit, small, watch, weights


def transitions(rollouts):
    """(observation, next observation or None, terminated, truncated) of each sample."""
    found = []
    for rollout in rollouts:
        seen = rollout.observations.features[:, 0].tolist()
        for i, ends in enumerate(zip(rollout.terminated, rollout.truncated, strict=True)):
            found.append(
                (seen[i], None if ends[0] else seen[rollout.successor[i]], *map(bool, ends))
            )
    return found


@pytest.mark.parametrize("n_steps", [1, 4, 24])
@pytest.mark.parametrize("kind", ["plain", "wrapped", "async"])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_each_autoreset_mode_gives_the_real_transitions(mode, kind, n_steps, engine):
    makers = [lambda: Counter(3), lambda: Counter(2, True, False, offset=10)]
    env = (AsyncVectorEnv if kind == "async" else SyncVectorEnv)(makers, autoreset_mode=mode)
    env = VectorWrapper(env) if kind == "wrapped" else env
    module = small(env, n_steps=n_steps, total_timesteps=30, n_epochs=1, engine=engine)
    watcher = watch(module)
    found = transitions(watcher.rollouts)
    timed = [(0, 1, False, False), (1, 2, False, False), (2, 3, False, True)] * 30
    ended = [(10, 11, False, False), (11, None, True, False)] * 30
    first, second = env.unwrapped.get_attr("steps_taken")
    env.close()
    assert sorted(found, key=lambda row: row[0] >= 10) == timed[:first] + ended[:second]
    assert module.env_steps == first + second
    lengths = [3] * (first // 3) + [2] * (second // 2)
    assert watcher.metrics[-1]["rollout/ep_len_mean"] == pytest.approx(np.mean(lengths))


def cartpole_step(state, action):
    env = cartpole().unwrapped
    env.reset()
    env.state = state.double().numpy()
    return env.step(int(action))[0]


@pytest.mark.parametrize("kind", ["native", "envpool"])
def test_fast_cartpoles_obey_cartpoles_physics(kind, engine):
    if kind == "native":
        module = small(gymnasium.make_vec("CartPole-v1", 4, max_episode_steps=24), engine=engine)
    else:
        options = {"vectorization": "envpool", "max_episode_steps": 24}
        module = small(env_options=options, engine=engine)
    rollout = watch(module).rollouts[0]
    seen = rollout.observations.features
    assert rollout.rewards.eq(1).all() and rollout.n_samples < 128
    assert rollout.terminated.any() and (rollout.truncated & ~rollout.terminated).any()
    for i in torch.nonzero(~rollout.terminated).flatten():
        expected = cartpole_step(seen[i], rollout.actions[i])
        np.testing.assert_allclose(seen[rollout.successor[i]], expected, atol=1e-5)


def test_envpool_is_seeded_and_evaluates():
    first, again, other = (
        fit(small(seed=seed, env_options={"vectorization": "envpool"})) for seed in (0, 0, 1)
    )
    assert torch.equal(weights(first), weights(again))
    assert not torch.equal(weights(first), weights(other))
    assert first.evaluate(12) == again.evaluate(12)


class TensorCounters(VectorEnv):
    """As a GPU simulator: tensors in and out, one buffer, and resets within the step."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
    num_envs = 2
    single_observation_space, single_action_space = Counter.observation_space, Counter.action_space

    def __init__(self, device="cpu"):
        self._t = torch.zeros(2, 1, device=device)

    def reset(self, *, seed=None, options=None):
        return self._t.zero_(), {}

    def step(self, actions):
        assert (actions.device, actions.dtype, actions.shape) == (self._t.device, torch.int64, (2,))
        final = self._t.add_(1).clone()
        over = final[:, 0] == 3
        self._t[over] = 0
        return self._t, torch.ones_like(final[:, 0]), over & False, over, {"final_obs": final}


@pytest.mark.parametrize("memory", [None, "gru"])
def test_a_tensor_environment_trains_as_its_numpy_twin(memory):
    for engine in ["torch"] if memory else ["fused", "torch"]:
        settings = {"engine": engine, "network": {"memory": memory}}
        tensors = fit(small(TensorCounters(), **settings))
        arrays = fit(small(lambda: Counter(3), n_envs=2, **settings))
        torch.testing.assert_close(weights(tensors), weights(arrays))
        assert tensors.evaluate(3).returns == [3] * 3


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_rollout_stays_on_the_simulators_device():
    module = small(TensorCounters("cuda"))
    module.on_before_batch_transfer = lambda batch, _: (
        devices.add(batch.actions.device.type) or batch
    )
    devices = set()
    fit(module, accelerator="cuda", devices=1)
    assert devices == {"cuda"}


def test_subprocesses_train_as_this_process_does(engine):
    local, remote = (
        fit(small(total_timesteps=256, engine=engine, env_options={"vectorization": kind}))
        for kind in ("sync", "async")
    )
    assert torch.equal(weights(local), weights(remote))


@pytest.mark.filterwarnings("ignore:.*ERROR")
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [(crash, OSError, "fell over"), (lambda _: os._exit(7), PPOError, r"died \(exit code 7\)")],
)
def test_a_worker_that_dies_gives_its_error_and_leaves_no_process(change, error, message):
    class Fragile(Tamper):
        def reset(self, *, seed=None, options=None):
            if seed is not None and seed % 2:
                self._left = -1
            return super().reset(seed=seed)

    module = small(lambda: Fragile(cartpole(), 9, change), env_options={"vectorization": "async"})
    with pytest.raises(error, match=message):
        fit(module)
    assert not multiprocessing.active_children()


def test_a_native_batch_has_the_time_limit_that_was_asked_for(monkeypatch):
    def make(num_envs, max_episode_steps):
        one = functools.partial(gymnasium.wrappers.TimeLimit, max_episode_steps=max_episode_steps)
        batch = SyncVectorEnv([lambda: one(Counter(-1))] * num_envs)
        # As a batch of its own, which shows no single environment.
        hidden = VectorEnv()
        for name in ("num_envs", "single_observation_space", "single_action_space"):
            setattr(hidden, name, getattr(batch, name))
        hidden.metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.NEXT_STEP}
        hidden.reset, hidden.step = batch.reset, batch.step
        return hidden

    spec = gymnasium.envs.registration.EnvSpec(
        "Own-v0", max_episode_steps=10, vector_entry_point=make
    )
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    options = {"vectorization": "native", "max_episode_steps": 100, "whole_episodes": True}
    (rollout,) = watch(small(spec.id, env_options=options)).rollouts
    assert rollout.lengths.tolist() == [100] * 4
