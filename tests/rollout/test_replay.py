"""What a resume sends to the environments, and what it restores of the changes made to them."""

import enum
import logging

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from lightning import Callback

from tests.support.envs import Bandit, Counter
from tests.support.running import differences, fit, fit_and_save, small


class Robot(Counter):
    """It writes each step into a log, and from step `drifts_at` on is somewhere else."""

    def __init__(self, drifts_at=np.inf):
        super().__init__(length=1000)
        self._drifts_at = drifts_at

    def observe(self):
        return super().observe() + (self.t >= self._drifts_at)

    def step(self, action):
        with open("steps", "a") as log:  # noqa: PTH123
            log.write(f"{self.t} ")
        logging.getLogger("lightning.pytorch").info("MOVED")
        return super().step(action)


def replayed(path, env, **settings):
    """The steps that the robots take before those of one new rollout."""
    (log := path.parents[1] / "steps").unlink()
    module = fit(small(env, total_timesteps=10**6, **settings), ckpt_path=path, max_epochs=2)
    return len(log.read_text().split()) - 32 * (module.settings.n_envs or 1)


@pytest.mark.parametrize(
    ("drifts_at", "vectorization", "sent"),
    [(np.inf, "sync", 64), (0, "sync", 0), (5, "sync", 5), (5, "async", 10)],
)
def test_a_replay_is_announced_and_ends_at_the_first_difference(
    drifts_at, vectorization, sent, caplog
):
    settings = {"n_envs": 2, "env_options": {"vectorization": vectorization}}
    path = fit_and_save(small(Robot, **settings), ".", max_epochs=1)
    caplog.clear()
    assert replayed(path, lambda: Robot(drifts_at), **settings) == sent
    assert "Sending 64 actions again" in "".join(caplog.messages).partition("MOVED")[0]
    assert ("not exact" in caplog.text) == (sent < 64)


@pytest.mark.parametrize(("limit", "sent"), [(None, 0), (0, 0), (100, 32)])
def test_an_instance_is_replayed_only_on_request(limit, sent, caplog):
    path = fit_and_save(small(Robot()), ".", max_epochs=1)
    assert replayed(path, Robot(), env_options={"replay_limit": limit}) == sent
    assert ("not exact" in caplog.text) == (not sent)


def test_an_image_that_differs_ends_the_replay_too():
    class Camera(Robot):
        observation_space = Box(0, 255, (4, 4, 3), np.uint8)

        def observe(self):
            return np.full((4, 4, 3), super().observe()[0], np.uint8)

    path = fit_and_save(small(Camera, n_envs=1, engine="torch"), ".", max_epochs=1)
    assert replayed(path, lambda: Camera(7), n_envs=1, engine="torch") == 7


def test_a_game_that_differs_gets_no_further_move():
    from mpe2.simple_spread_v4 import parallel_env

    moves = []

    def make(offset=0):
        env = parallel_env(max_cycles=100)
        step = env.step

        def drifting(actions):
            moves.append(actions)
            seen, *rest = step(actions)
            return {agent: one + offset * (len(moves) >= 5) for agent, one in seen.items()}, *rest

        env.step = drifting
        return env

    path = fit_and_save(small(make, n_envs=1), ".", max_epochs=1)
    moves.clear()
    fit(small(lambda: make(1), n_envs=1), ckpt_path=path, max_epochs=2)
    assert len(moves) == 5 + 32


class Weather(enum.Enum):
    CALM = 0
    STORM = 5


class Levels(Bandit):
    def __init__(self):
        super().__init__(length=50)
        self.level, self.wind, self.weather, self.helper = 0, torch.zeros(1), Weather.CALM, None

    def observe(self):
        return super().observe() + self.level + self.wind.numpy() + self.weather.value

    def harder(self):
        self.level += 1


class Change(Callback):
    def __init__(self, change):
        self._change = change

    def on_train_epoch_start(self, trainer, module):
        if module.env_steps == 128:
            self._change(module.envs)


@pytest.mark.parametrize("vectorization", ["sync", "async"])
@pytest.mark.parametrize(
    "change",
    [
        lambda envs: envs.call("harder"),
        lambda envs: envs.set_attr("wind", torch.ones(1)),
        lambda envs: envs.set_attr("weather", Weather.STORM),
    ],
)
def test_a_change_to_the_environments_is_restored(change, vectorization):
    def train(folder, **options):
        module = small(Levels, total_timesteps=384, env_options={"vectorization": vectorization})
        return fit_and_save(module, folder, Change(change), **options)

    half = train("parts", max_epochs=2)
    assert not differences(train("whole"), train("parts", ckpt_path=half))


@pytest.mark.parametrize(
    ("change", "line"),
    [
        (lambda envs: envs.set_attr("helper", object()), "not exact: envs.set_attr gave helper"),
        (lambda envs: envs.call("observe"), "The calls of observe are not repeated"),
        (lambda envs: envs.get_attr("level"), None),
    ],
)
def test_what_may_not_be_restored_is_named(change, line, caplog):
    path = fit_and_save(small(Levels, total_timesteps=256), ".", Change(change))
    fit(small(Levels, total_timesteps=384), ckpt_path=path)
    assert line in caplog.text if line else "not exact" not in caplog.text
