"""What a step may return, and what it must leave as it was."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import ClipReward, OrderEnforcing, RecordEpisodeStatistics, TimeLimit

from ppo_lightning import PPOError, PPOModule, check
from tests.envs.test_simulators import Plain
from tests.support.envs import Bandit, Counter, Tamper
from tests.support.games import Shifts
from tests.support.running import fit, small, watch

ASYNC = {"vectorization": "async"}


class Costly(Counter):
    """As in Safety-Gymnasium. Step t costs t, so an episode costs 15."""

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward, float(self.t), *rest


class SafeLimit(TimeLimit):
    def step(self, action):
        observation, reward, cost, terminated, truncated, info = self.env.step(action)
        return observation, reward, cost, terminated, truncated, info


SPEC = gymnasium.envs.registration.EnvSpec("Costly-v0", Costly, max_episode_steps=9)
COSTLY = {
    "class": (Costly, {}),
    "id": (SPEC.id, {}),
    "make": (lambda: gymnasium.make(SPEC, disable_env_checker=False), {}),
    "wrappers": (lambda: ClipReward(RecordEpisodeStatistics(Costly()), 0, 1), {}),
    "wrappers of six": (lambda: SafeLimit(OrderEnforcing(Costly()), 9), {"max_episode_steps": 8}),
    "our wrappers": (Costly, {"frame_stack": 2, "max_episode_steps": 9}),
    "whole episodes": (Costly, {"whole_episodes": True}),
    "workers": (SPEC.id, ASYNC),
    "vector": (lambda: SyncVectorEnv([Costly] * 2), {}),
    **{
        mode.name: (lambda m=mode: VectorWrapper(SyncVectorEnv([Costly] * 2, autoreset_mode=m)), {})
        for mode in AutoresetMode
    },
}


@pytest.mark.parametrize("kind", COSTLY)
def test_a_step_of_six_values_trains_with_its_cost(kind, monkeypatch):
    monkeypatch.setitem(gymnasium.registry, SPEC.id, SPEC)
    env, options = COSTLY[kind]
    settings = {"n_envs": 2, "total_timesteps": 256, "constraints": {"cost": 20}}
    module = small(env, env_options=options, **settings)
    assert set(watch(module).series("rollout/cost")) == {15}
    evaluation = module.evaluate(2)
    assert (evaluation.returns, evaluation.costs) == ([5, 5], {"cost": 15})


def test_a_batch_may_give_six_values():
    class CostlyBatch(Plain):
        def step(self, actions):
            observations, rewards, *rest = super().step(actions)
            return observations, rewards, 2 * rewards, *rest

        def info(self, final, over):
            return {"final_obs": final, "final_info": {}}

    assert fit(small(CostlyBatch(), constraints={"cost": 9})).evaluate(2).costs == {"cost": 6}


MISSHAPEN = {
    "three": lambda step: step[:3],
    "four": lambda step: step[:4],
    "seven": lambda step: (*step, 0, 0),
    "none": lambda step: None,
    "cost fifth": lambda step: (*step[:4], 1.0, step[4]),
    "many flags": lambda step: (*step[:2], np.zeros(2, bool), *step[3:]),
}


@pytest.mark.parametrize("options", [{}, {"max_episode_steps": 9, "max_restarts": 5}, ASYNC])
@pytest.mark.parametrize("kind", MISSHAPEN)
def test_a_result_of_the_wrong_shape_is_no_case_for_restarts(kind, options):
    with pytest.raises(PPOError, match="At step 2 .*step (must )?return") as refusal:
        fit(small(lambda: Tamper(Counter(), 2, MISSHAPEN[kind]), n_envs=1, env_options=options))
    assert "max_restarts" not in str(refusal.value)


def test_a_garbled_reply_inside_the_environment_still_is():
    def parse(_):
        _a, _b, _c, _d, _e = "1 2 3 4".split()  # noqa: SIM905

    module = small(lambda: Tamper(Counter(), 100, parse), n_envs=1, env_options={"max_restarts": 1})
    assert watch(module).metrics[-1]["rollout/restarts"] == 1


def replace(env):
    env.action_space = Discrete(1)


def resize(env):
    env.action_space.n = np.int64(1)


def narrow(env):
    env.action_space["speed"].high[0] = 0.5


def observe_more(env):
    env.observation_space = Discrete(9)


class Changing(gymnasium.Env):
    """Calls `change` at step `at`, or with 0 at each reset, and undoes it if `briefly`."""

    def __init__(self, change=replace, at=3, briefly=False):
        self.observation_space = Discrete(2)
        self.action_space = Dict(speed=Box(0, 1, (1,))) if change is narrow else Discrete(3)
        self._change, self._at, self._briefly, self._t = change, at, briefly, 0

    def reset(self, *, seed=None, options=None):
        if not self._at:
            self._change(self)
        return 0, {}

    def step(self, action):
        self._t += 1
        if self._t == self._at:
            self._change(self)
        elif self._briefly:
            self.action_space = Discrete(3)
        return 0, 0.0, False, False, {}


@pytest.mark.parametrize("at", [0, 3, 90])
@pytest.mark.parametrize("change", [replace, resize, narrow, observe_more])
def test_a_space_that_changes_is_refused(change, at):
    message = "observation_space has changed" if change is observe_more else "action_space.*mask"
    with pytest.raises(PPOError, match=message):
        fit(small(functools.partial(Changing, change, at), n_envs=1))


class Shrinking(Shifts):
    t = 0

    def action_space(self, agent):
        return Discrete(2 + self.t % 2)


@pytest.mark.parametrize(
    ("env", "options"),
    [
        (lambda: Changing(briefly=True), {"max_restarts": 9, "max_episode_steps": 8}),
        (Changing, ASYNC),
        (lambda: VectorWrapper(SyncVectorEnv([Changing] * 2)), {}),
        (Shrinking, {}),
    ],
)
def test_a_changed_space_is_found_wherever_the_environment_runs(env, options):
    with pytest.raises(PPOError, match="action_space has changed.*action mask"):
        fit(small(env, n_envs=2, env_options=options))
    (problem,) = check(env, n_envs=2, env_options=options).problems
    assert "action_space has changed" in problem


def test_an_equal_space_or_other_bounds_of_observations_change_nothing():
    class Redefining(Counter):
        def observe(self):
            self.action_space, self.observation_space = Discrete(2), Box(0, self.t + 1, (1,))
            return super().observe()

    assert fit(small(Redefining)).evaluate(1).returns == [5]


@pytest.mark.parametrize("vectorization", ["sync", "async"])
def test_copies_with_different_spaces_are_refused(vectorization):
    options = {"index_key": "index", "vectorization": vectorization}
    module = small(lambda index: Bandit(action_space=Box(0, index + 1)), env_options=options)
    with pytest.raises(PPOError, match="The action space of environment 1 is"):
        fit(module)


@pytest.mark.parametrize(
    ("info", "rate"),
    [
        ({"success": np.True_}, 1),
        ({"success": 0.0}, 0),
        ({"success": True, "is_success": False}, 0),
        *(({"success": other}, None) for other in (7, "1", {"a": 1}, np.ones(2))),
    ],
)
@pytest.mark.parametrize("options", [{}, ASYNC])
def test_success_gives_the_success_rate_if_it_is_a_flag(info, rate, options):
    def env():
        return Tamper(Counter(), 5, lambda step: (*step[:4], info))

    assert small(env, env_options=options).evaluate(1).success_rate == rate


@pytest.mark.skipif(gymnasium.__version__.startswith("1.1."), reason="it needs a later Gymnasium")
def test_gymnasium_robotics_has_a_success_rate():
    options = {"info_keys": ["success"], "max_episode_steps": 3}
    found = PPOModule("gymnasium_robotics:PointMaze_UMaze-v3", env_options=options).evaluate(1)
    assert found.success_rate == found.info["success"] == 0
