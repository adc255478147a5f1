"""The ways to give an environment."""

import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import RecordEpisodeStatistics, TransformReward
from stable_baselines3.common.env_util import make_vec_env

from ppo_lightning import PPOError, PPOModule
from tests.support.envs import Counter, Tamper, cartpole
from tests.support.running import fit, small, watch


def test_an_instance_is_used_as_it_is():
    env = Counter()
    env.close = env.__deepcopy__ = pytest.fail
    assert fit(small(env)).env_steps == env.steps_taken == 128


@pytest.mark.parametrize("env", ["tests.support.envs:cartpole", "minigrid:CartPole-v1", cartpole])
def test_ids_and_factories_make_four(env):
    assert fit(small(env, total_timesteps=1)).env_steps == 4 * 32


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Counter(), {"n_envs": 3}, "n_envs is 3, but env holds 1"),
        (gymnasium.make_vec("CartPole-v1", 2), {"n_envs": 3}, "n_envs is 3, but env holds 2"),
        (Counter(), {"evaluation": {"every": 10}}, "evaluation.env"),
        (Counter(), {"env_options": {"kwargs": {"length": 3}}}, "is an instance"),
        (lambda env=Counter(): env, {}, "returns the same environment"),  # noqa: B008
        ("CartPol-v1", {}, "env 'CartPol-v1' is not a usable.*CartPole"),
        ("nowhere:Env-v0", {}, "No module named 'nowhere'"),
        ("CartPole-v1", {"env_options": {"kwargs": {"colour": 1}}}, "env_options.*colour"),
        ("Nope-v0", {"env_options": {"vectorization": "envpool"}}, "EnvPool has no"),
        (cartpole, {"evaluation": {"target_return": 9}}, "set evaluation.every as well"),
        (7, {}, "must be a Gymnasium id, a factory"),
        (cartpole, {"evaluation": {"every": 9, "env": Counter}}, "space of evaluation.env"),
    ],
)
def test_what_cannot_work_is_refused(env, settings, message):
    with pytest.raises(PPOError, match=message):
        fit(small(env, **settings))


@pytest.mark.parametrize(
    ("env", "package", "extra"),
    [("HalfCheetah-v5", "mujoco", "mujoco"), ("ALE/Pong-v5", "ale_py", "atari")],
)
def test_a_missing_extra_gives_its_line(env, package, extra, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("gymnasium.envs.mujoco")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(PPOError, match=rf'pip install "\.\[{extra}\]"'):
        PPOModule(env)


@pytest.mark.skipif(gymnasium.__version__.startswith("1.1."), reason="it has not moved there")
@pytest.mark.filterwarnings("ignore:.*out of date")
def test_an_id_that_has_moved_is_not_blamed_on_an_extra():
    with pytest.raises(PPOError, match="cannot be made: .* moved to the gymnasium-robotics"):
        PPOModule("Reacher-v2")


class FourValues(Counter):
    def step(self, action):
        return self.observe(), 0.0, False, {}


class BareReset(Counter):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0]


class NoSeed(Counter):
    def reset(self):
        return super().reset()


class NotGymnasium:
    def step(self, action): ...


@pytest.mark.parametrize("limit", [None, 5])
@pytest.mark.parametrize("env", [FourValues, BareReset, NoSeed, NotGymnasium])
def test_an_old_gym_environment_is_told_what_to_do(env, limit, engine):
    with pytest.raises(PPOError, match="old gym interface. Port it"):
        fit(small(env, engine=engine, env_options={"max_episode_steps": limit}))


def test_wrappers_and_stacking_apply_in_order():
    rescale = {"class_path": "gymnasium.wrappers.ClipReward", "init_args": {"max_reward": 0.5}}
    wrappers = [lambda env: TransformReward(env, lambda r: 9 * r), rescale]
    options = {"wrappers": wrappers, "frame_stack": 3, "kwargs": {"length": 9}}
    rollout = watch(small(Counter, env_options=options)).rollouts[0]
    assert rollout.rewards.eq(0.5).all() and rollout.observations.features[8].tolist() == [6, 7, 8]


@pytest.mark.parametrize("vectorization", ["sync", "async"])
def test_the_score_before_clipping_and_the_last_info_are_logged(vectorization):
    def env():
        info = {"is_success": True, "distance": np.float32(8), "unasked": 1}
        reporting = Tamper(Counter(16, reward=7), 16, lambda outcome: (*outcome[:4], info))
        return TransformReward(RecordEpisodeStatistics(reporting), np.sign)

    options = {"info_keys": ["distance"], "vectorization": vectorization}
    row = watch(small(env, env_options=options)).metrics[0]
    expected = {"ep_rew_mean": 112, "ep_len_mean": 16, "success_rate": 1, "distance": 8}
    assert {k[8:]: v for k, v in row.items() if k.startswith("rollout/")} == expected


@pytest.mark.parametrize(
    "env",
    [
        lambda: gymnasium.wrappers.NormalizeObservation(cartpole()),
        gymnasium.wrappers.vector.NormalizeReward(gymnasium.make_vec("CartPole-v1", 2)),
        gymnasium.make_vec("CartPole-v1", 2, "sync", wrappers=[gymnasium.wrappers.NormalizeReward]),
        lambda: type("Mine", (gymnasium.wrappers.NormalizeReward,), {})(cartpole()),
        lambda: gymnasium.make_vec(
            "CartPole-v1", 2, "async", wrappers=[gymnasium.wrappers.NormalizeObservation]
        ),
    ],
)
def test_a_wrapper_whose_statistics_would_be_lost_is_refused(env):
    with pytest.raises(PPOError, match="Remove the Normalize"):
        PPOModule(env)


def test_one_whose_statistics_are_fixed_is_a_function_like_any_other():
    (env := gymnasium.wrappers.NormalizeObservation(Counter())).update_running_mean = False
    assert fit(small(env)).evaluate(1).returns == [5]


def test_a_key_that_never_comes_gets_a_warning():
    with pytest.warns(UserWarning, match="info_keys names 'distnce'"):
        fit(small(Counter, env_options={"info_keys": ["distnce"]}))


def test_stable_baselines3s_vector_environment_is_told_what_to_give():
    with pytest.raises(PPOError, match="Give the id or the factory of one environment"):
        PPOModule(make_vec_env("CartPole-v1", 2))
