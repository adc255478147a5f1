"""Workers share the environments out, and the order in which they finish changes no value."""

import gc
import multiprocessing
import os
import random
import time
from pathlib import Path

import gymnasium
import pytest
from lightning import Callback

from benchmarks.brought import Dispatch
from ppo_lightning import PPOError
from ppo_lightning.envs.stepping import subprocesses
from tests.support.envs import Counter, Recall, Rules, cartpole
from tests.support.games import Nim, Shifts, Signal
from tests.support.running import differences, fit, fit_and_save, small, weights


def delayed(make):
    def made():
        env, delays = make(), random.Random()
        step = env.step
        env.step = lambda action: (time.sleep(delays.random() ** 8 / 300), step(action))[1]
        return env

    return made


def short_pendulum():
    return gymnasium.make("Pendulum-v1", max_episode_steps=7)


CASES = {
    "numbers": (short_pendulum, {"exploration": {"noise_exponent": 1}}),
    "masks and memory": (Recall, {"network": {"memory": "lstm"}}),
    "a mask's method": (lambda: Rules("method"), {}),
    "whole episodes": (cartpole, {"env_options": {"whole_episodes": True}}),
    "sets": (lambda: Dispatch(2, 9), {"sets": {"choose_from": "observation"}}),
    "groups": (Signal, {"network": {"memory": "lstm"}}),
    "comings and goings": (Shifts, {"agents": {"critic": "central"}}),
    "a pool": (Nim, {"agents": {"opponents": "pool"}}),
}


def trained(env, settings, **options):
    options = settings.get("env_options", {}) | options
    sizes = {"n_envs": 5, "n_steps": 8, "total_timesteps": 120, "env_options": options}
    module = fit(small(env, **settings | sizes))
    return weights(module).tolist(), module.live_run.state.recent_episodes, module.evaluate(3)


@pytest.mark.parametrize("case", CASES)
def test_any_number_of_workers_gives_the_values_of_sync(case, engine, monkeypatch):
    env, settings = CASES[case]
    expected = trained(env, settings := settings | {"engine": engine})
    # With two, they act for themselves after the first rollout, where the engine lets them.
    monkeypatch.setattr(subprocesses, "QUICK_STEP_SECONDS", 10)
    for workers in (2, None) if engine == "fused" else (3,):
        assert trained(delayed(env), settings, vectorization="async", n_workers=workers) == expected


class Waiting(Counter):
    """The first cannot take a step until the second has taken all of its own."""

    def __init__(self, index):
        super().__init__()
        self._index = index

    def step(self, action):
        if self.steps_taken == 31:
            Path("done").touch()
        while self._index == 0 and not Path("done").exists():
            time.sleep(0.001)
        return super().step(action)


def test_no_environment_waits_for_another_within_a_rollout():
    options = {"vectorization": "async", "index_key": "index", "step_timeout": 20}
    assert fit(small(Waiting, n_envs=2, total_timesteps=1, env_options=options)).env_steps == 64


class Port(Counter):
    """It holds a file while it lives, and notes each start."""

    def __init__(self, port=0):
        super().__init__()
        (held := Path(f"{port}.port")).touch(exist_ok=False)
        self.close = held.unlink
        with Path("starts").open("a") as starts:
            starts.write(str(port))


@pytest.mark.parametrize("vectorization", ["sync", "async"])
def test_each_live_environment_has_an_index_of_its_own(vectorization):
    options = {"vectorization": vectorization, "index_key": "port"}
    fit(small(Port, n_envs=3, total_timesteps=1, env_options=options, evaluation={"every": 1}))
    assert sorted(Path("starts").read_text()) == list("012345") and not [*Path().glob("*.port")]


@pytest.mark.parametrize("vectorization", ["sync", "async"])
def test_a_simulator_that_exists_once_is_started_once(vectorization):
    class Scores(Callback):
        def on_train_epoch_end(self, trainer, module):
            scores.append(float(trainer.callback_metrics["eval/mean_reward"]))

    evaluation, scores = {"every": 32, "reuse_envs": True}, []
    options = {"vectorization": vectorization}
    fit(small(Port, n_envs=1, env_options=options, evaluation=evaluation), Scores())
    assert Path("starts").read_text() == "0" and scores == [5] * 4


@pytest.mark.parametrize("env", ["CartPole-v1", Nim])
def test_evaluating_in_the_training_environments_resumes_exactly(env):
    settings = {"total_timesteps": 512, "evaluation": {"every": 256, "reuse_envs": True}}
    whole = fit_and_save(small(env, **settings), "whole")
    half = fit_and_save(small(env, **settings), "parts", max_epochs=2)
    assert differences(whole, fit_and_save(small(env, **settings), "parts", ckpt_path=half)) == []


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Counter, {"env_options": {"step_timeout": 1}}, "step_timeout needs .* async"),
        (Counter(), {"env_options": {"max_restarts": 1}}, "instance, so env_options.max_restarts"),
        (Counter, {"evaluation": {"reuse_envs": True, "env": Counter}}, "cannot be combined"),
    ],
)
def test_what_cannot_apply_is_refused(env, settings, message):
    with pytest.raises(PPOError, match=message):
        small(env, **settings)


def test_a_forked_worker_leaves_the_parents_garbage_alone():
    class Litter:
        def __del__(self):
            Path(f"finalised-in-{os.getpid()}").touch()

    def collecting():
        if multiprocessing.parent_process():
            gc.collect()
        return Counter()

    gc.collect()
    litter = Litter()
    litter.cycle = litter
    del litter
    small(collecting, env_options={"vectorization": "async"})
    gc.collect()
    assert [path.name for path in Path().glob("finalised-*")] == [f"finalised-in-{os.getpid()}"]
