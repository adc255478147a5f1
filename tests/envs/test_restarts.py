"""An environment that raises, dies or hangs is made anew, and the run loses nothing else."""

import logging
import os
import time
from pathlib import Path

import gymnasium
import psutil
import pytest
from lightning import Callback

from ppo_lightning import PPOError, PPOModule
from ppo_lightning.envs.stepping import workers
from tests.support.envs import Counter, Tamper, cartpole, crash
from tests.support.games import Shifts
from tests.support.processes import PATIENCE, in_new_process
from tests.support.running import Watch, fit, fit_and_save, small, watch, weights

FAULTS = {"raises": crash, "dies": lambda _: os._exit(3), "hangs": lambda _: time.sleep(PATIENCE)}


class Faulty(gymnasium.Wrapper):
    """Among all its copies, it fails 50 times."""

    def __init__(self):
        super().__init__(cartpole())
        self._age = 0

    def step(self, action):
        self._age += 1
        for number in range(50) if self._age == 60 else ():
            try:
                Path(f"{number}.fault").touch(exist_ok=False)
            except FileExistsError:
                continue
            FAULTS["hangs" if number % 10 == 0 else "dies" if number % 2 else "raises"](None)
        return self.env.step(action)


def with_fifty_faults():
    options = {"vectorization": "async", "max_restarts": 50, "step_timeout": 1}
    module = PPOModule(Faulty, total_timesteps=24_000, n_envs=4, seed=0, env_options=options)
    watcher = watch(module)
    left = psutil.Process().children() + list(Path("/dev/shm").glob(f"pym-{os.getpid()}-*"))
    # A cart moves by its velocity, which no two episodes agree on.
    gaps = []
    for rollout in watcher.rollouts:
        before, after = (
            rollout.observations.features[: rollout.n_samples],
            rollout.following(slice(None)).features,
        )
        gaps.append(float((before[:, 0] + 0.02 * before[:, 1] - after[:, 0]).abs().max()))
    return watcher.series("rollout/restarts")[-1], module.evaluate(4).mean_return, left, max(gaps)


def test_a_run_with_fifty_faults_learns_and_leaves_nothing_behind():
    restarts, score, children, gap = in_new_process(with_fifty_faults)
    assert restarts == 50 and score > 200 and children == [] and gap < 1e-5


def once(fault, make=lambda: Counter(length=10), at=14):
    """Only the first that is made with the index 1 is faulty."""

    def made(index):
        is_first = index == 1 and not Path("made").exists()
        Path("made" if index == 1 else "other").touch()
        env, count = make(), iter(range(1, 10**6))
        if is_first:
            step = env.step
            env.step = lambda action: fault(None) if next(count) == at else step(action)
        return env

    return made


def options_for(kind, **more):
    options = {"index_key": "index", "max_restarts": 1, **more}
    return options | ({} if kind == "sync" else {"vectorization": "async", "step_timeout": 1})


@pytest.mark.parametrize("kind", ["sync", *FAULTS])
def test_the_broken_episode_is_cut_and_is_not_counted(kind, caplog):
    env, settings = once(FAULTS.get(kind, crash)), {"n_envs": 2, "total_timesteps": 1}
    with caplog.at_level(logging.WARNING):
        watcher = watch(module := small(env, **settings, env_options=options_for(kind)))
    (rollout,), (line,) = watcher.rollouts, caplog.messages
    assert rollout.lengths.tolist() == [10, 10, 10, 2, 10, 3, 10, 8]
    assert rollout.last[44] and not rollout.truncated[44]
    assert rollout.following([44]).features.item() == 3
    assert [one["length"] for one in module.live_run.state.recent_episodes] == [10] * 5
    assert line.startswith("At step 14 of environment 1, it") and "restart 1 of 1" in line


def test_those_that_share_a_dead_worker_keep_their_samples_and_count_once():
    options = options_for("dies", n_workers=1)
    watcher = watch(small(once(FAULTS["dies"]), n_envs=2, total_timesteps=1, env_options=options))
    assert watcher.rollouts[0].lengths.tolist() == [10, 3, 10, 8] * 2
    assert watcher.series("rollout/restarts") == [1]


@pytest.mark.parametrize("kind", ["sync", "dies"])
def test_a_game_is_cut_for_each_of_its_agents(kind):
    env = once(FAULTS.get(kind, crash), Shifts, at=7)
    module = small(env, n_envs=2, n_steps=17, total_timesteps=1, env_options=options_for(kind))
    (rollout,) = watch(module).rollouts
    # Those of the second game: `a`, `b` and `c`, before the fault and after it.
    assert rollout.lengths[-6:].tolist() == [6, 10, 2, 2, 2, 6]
    has_ended = (rollout.truncated | rollout.terminated)[rollout.last][-6:]
    assert has_ended.tolist() == [False, True, True, True, False, True]
    assert [one["length"] for one in module.live_run.state.recent_episodes] == [10, 10]


def test_a_new_environment_gets_the_attributes_that_the_run_has_set():
    class Curriculum(Callback):
        def on_train_start(self, trainer, module):
            module.envs.set_attr("_reward", 7.0)

    module = small(once(crash), n_envs=2, total_timesteps=1, env_options=options_for("sync"))
    fit(module, Curriculum(), watcher := Watch())
    assert set(watcher.rollouts[0].rewards.tolist()) == {7}


def test_restarts_give_the_same_weights_in_a_subprocess():
    def trained(vectorization):
        options = {"vectorization": vectorization, "max_restarts": 99}
        env = lambda: Tamper(cartpole(), 20, crash)  # noqa: E731
        return weights(fit(small(env, total_timesteps=256, env_options=options)))

    assert trained("sync").equal(trained("async"))


def test_past_the_limit_the_run_saves_and_names_the_setting():
    module = small(lambda: Tamper(Counter(), 40, crash), n_envs=1, env_options={"max_restarts": 1})
    with pytest.raises(PPOError, match=r"fell over.*all 1 of env_options.max_restarts"):
        fit_and_save(module, "run")
    assert PPOModule.load_from_checkpoint("run").env_steps == 63


class Cursed(gymnasium.Wrapper):
    """It fails whenever it is in the state in which it first took a 50th step."""

    def __init__(self):
        super().__init__(gymnasium.make("Pendulum-v1"))
        self._age = 0

    def step(self, action):
        self._age, state, curse = self._age + 1, repr(self.unwrapped.state), Path("curse")
        if self._age == 50 and not curse.exists():
            curse.write_text(state)
        if curse.exists() and curse.read_text() == state:
            crash(None)
        return self.env.step(action)


def test_a_resume_does_not_walk_into_the_same_crash():
    with pytest.raises(OSError, match="max_restarts"):
        fit_and_save(small(Cursed, n_envs=1), "run")
    assert fit(small(Cursed, n_envs=1), ckpt_path="run/checkpoints/last.ckpt").env_steps == 128


def test_without_a_timeout_a_silent_environment_is_named(caplog, monkeypatch):
    monkeypatch.setattr(workers, "SILENT_SECONDS", 0.8)
    monkeypatch.setattr(workers, "_SILENT_FACTOR", 1)
    options = {"vectorization": "async", "index_key": "index"}
    with caplog.at_level(logging.WARNING):
        env = once(lambda _: time.sleep(1.2) or ([0], 0, False, False, {}))
        fit(small(env, n_envs=2, total_timesteps=1, env_options=options))
    assert any(line.startswith("Environment 1 has been silent") for line in caplog.messages)
