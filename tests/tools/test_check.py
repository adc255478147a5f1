import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import TransformAction, TransformObservation, TransformReward

from benchmarks.brought import Dispatch
from ppo_lightning import check
from ppo_lightning.tools import checking
from tests.support.command import run
from tests.support.envs import Bandit, Tamper, cartpole, crash
from tests.support.games import Nim

TAXI = max(name for name in gymnasium.registry if name.startswith("Taxi-"))


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    for name, seconds in ("_SECONDS", 0.05), ("_PATIENT_SECONDS", 0.1), ("_ROLLOUT_SECONDS", 10):
        monkeypatch.setattr(checking, name, seconds)
    monkeypatch.setattr(checking, "_MOST_STEPS", 512)


def pendulum(limit=30):
    return gymnasium.make("Pendulum-v1", max_episode_steps=limit)


class Terminating(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated or truncated, False, info


class Unseeded(gymnasium.Wrapper):
    def reset(self, *, seed=None, options=None):
        return self.env.reset()


class Endless(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return action, float(action[0]), False, False, {}


BUGS = {
    "The observation is frozen": lambda: TransformObservation(cartpole(), np.zeros_like, None),
    "The action is ignored": lambda: TransformAction(cartpole(), lambda _: 0, None),
    "The reward never varies": lambda: TransformReward(cartpole(), lambda _: 0.0),
    "A time limit is reported as a termination": lambda: Terminating(pendulum()),
    "Seeding does not repeat": lambda: Unseeded(cartpole()),
    "The check raised OSError": lambda: Tamper(cartpole(), 9, crash),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_named_and_nothing_else(bug):
    (problem,) = check(BUGS[bug], seed=0).problems
    assert problem.startswith(bug)


def test_episodes_that_never_end_are_named(monkeypatch):
    monkeypatch.setattr(checking, "_MOST_STEPS", 5000)
    # A busy machine needs longer to take the steps that show it.
    monkeypatch.setattr(checking, "_PATIENT_SECONDS", 3)
    found = check(Endless, n_envs=1)
    assert [one[:18] for one in found.problems] == ["Episodes never end"]
    assert np.isnan(found.random_return)


@pytest.mark.parametrize(
    "env", ["CartPole-v1", pendulum, TAXI, "Blackjack-v1", "BipedalWalker-v3", Nim]
)
def test_a_sound_environment_has_no_problem(env, monkeypatch):
    # Taxi's reward is rare, so a slow machine needs longer to meet it.
    monkeypatch.setattr(checking, "_PATIENT_SECONDS", 20)
    assert check(env, seed=0).problems == []


def test_a_fixed_horizon_that_the_policy_can_see_is_no_time_limit():
    found = check(lambda: Dispatch(10, 10), sets={"choose_from": "observation"})
    assert found.problems == [] and found.steps_per_second > 0


def test_the_random_return_is_that_of_uniform_actions():
    found = check(lambda: Bandit(score=lambda _, action: abs(action[0])), seed=0)
    assert found.random_return == pytest.approx(0.5, abs=0.03)


def test_the_command_exits_with_1_for_a_problem(capsys):
    run("check --model.env CartPole-v1")
    assert "No problem was found." in capsys.readouterr().out
    with pytest.raises(SystemExit) as stop:
        run("check --model.env MountainCar-v0")
    assert stop.value.code == 1 and "it was -1 in all" in capsys.readouterr().out
