"""Models that were trained under VecNormalize or VecFrameStack."""

import pickle
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict
from gymnasium.wrappers import FrameStackObservation
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from ppo_lightning import PPOError, PPOModule
from ppo_lightning.envs.making.recipe import EnvRecipe
from tests.sb3.models import saved, values_of
from tests.support.envs import Bandit
from tests.support.running import fit, save

SEEN = np.random.default_rng(0).normal(0, 2, (50, 3)).astype(np.float32)


def warmed(env):
    env.action_space.seed(0)
    env.reset()
    for _ in range(60):
        env.step(env.action_space.sample()[None])
    return env


def pendulum(**options):
    """The statistics, and the model's values of `SEEN` in the environment's rewards."""
    env = warmed(VecNormalize(make_vec_env("Pendulum-v1", seed=0), **options))
    return env, env.unnormalize_reward(values_of(saved(env), env.normalize_obs(SEEN)))


def imported_values(statistics):
    return PPOModule.from_sb3("model.zip", "Pendulum-v1", statistics=statistics).predict_value(SEEN)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_a_file_of_statistics_is_read_whatever_modules_it_names(protocol):
    env, values = pendulum(epsilon=0.01)
    content = pickle.dumps(env, protocol)
    if protocol < 4:
        # In these, a module's name has no length before it.
        content = content.replace(b"gymnasium.", b"gym.").replace(b"numpy._core", b"numpy.core")
        assert b"gym.spaces" in content
    Path("vecnormalize.pkl").write_bytes(content)
    np.testing.assert_allclose(imported_values("vecnormalize.pkl"), values, atol=1e-3)


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


def test_no_code_in_it_is_run_and_another_file_is_refused():
    env, values = pendulum()
    env.extra = Trap()
    env.save("statistics.pkl")
    np.testing.assert_allclose(imported_values(Path("statistics.pkl")), values, atol=1e-3)
    for content, message in [
        (Path("statistics.pkl").read_bytes()[:-40], "truncated or damaged"),
        (pickle.dumps(Trap()), "is neither"),
    ]:
        Path("statistics.pkl").write_bytes(content)
        with pytest.raises(PPOError, match=message):
            imported_values("statistics.pkl")
    with pytest.raises(PPOError, match="Cannot read absent.pkl"):
        imported_values("absent.pkl")
    assert not Path("sprung").exists()


@pytest.mark.parametrize("was_scaled", [True, False])
@pytest.mark.parametrize(
    ("file", "training"),
    [("statistics.pkl", False), ("statistics.pkl", True), ("Pendulum-v1/vecnormalize.pkl", False)],
)
def test_values_keep_their_unit_after_the_recipe_for_loading(was_scaled, file, training):
    env, values = pendulum(norm_reward=was_scaled)
    Path(file).parent.mkdir(exist_ok=True)
    env.save(file)
    VecNormalize(make_vec_env("Pendulum-v1"), norm_reward=not was_scaled).save("another.pkl")
    loaded = VecNormalize.load(file, make_vec_env("Pendulum-v1"))
    loaded.training, loaded.norm_reward = training, False
    np.testing.assert_allclose(imported_values(loaded), values, atol=1e-3)


def test_the_unit_is_not_guessed_where_no_file_remembers_it():
    env, values = pendulum(norm_reward=False)
    np.testing.assert_allclose(imported_values(env), values, atol=1e-3)
    env.training = False
    with pytest.raises(PPOError, match="Pass the path"):
        imported_values(env)


def normalized_then_stacked(env):
    return VecFrameStack(VecNormalize(env, norm_reward=False), 3)


def stacked_then_normalized(env):
    return VecNormalize(VecFrameStack(env, 3), norm_reward=False)


TABLE = Box(-1, 5, (2, 3))
PARTS = Dict([("z", TABLE), ("a", Box(1, 2, (2,)))])


@pytest.mark.filterwarnings("ignore:.*Casting input x")
@pytest.mark.parametrize(
    ("policy", "space", "wrap"),
    [
        ("MlpPolicy", TABLE, lambda env: VecFrameStack(env, 3)),
        ("MlpPolicy", TABLE, lambda env: VecFrameStack(env, 3, "first")),
        ("MlpPolicy", TABLE, stacked_then_normalized),
        ("MlpPolicy", TABLE, normalized_then_stacked),
        ("MultiInputPolicy", PARTS, normalized_then_stacked),
        ("CnnPolicy", Box(0, 255, (36, 40, 2), np.uint8), lambda env: VecFrameStack(env, 3)),
        ("CnnPolicy", Box(0, 255, (2, 36, 40), np.uint8), lambda env: VecFrameStack(env, 3)),
    ],
)
def test_a_stack_acts_the_same_from_an_episodes_first_step(policy, space, wrap):
    def make():
        return Bandit(space, length=9)

    theirs = warmed(wrap(make_vec_env(make, seed=0)))
    model = saved(theirs, policy, n_steps=64)
    if (statistics := model.get_vec_normalize_env()) is not None:
        statistics.save("statistics.pkl")
        statistics.training = False
    module = PPOModule.from_sb3(
        "model.zip",
        make,
        statistics=statistics and "statistics.pkl",
        env_options={"frame_stack": 3},
    )
    ours, _ = EnvRecipe(make, module.settings.env_options, "env").make(0, 0)
    theirs.seed(1)
    seen, (own, _) = theirs.reset(), ours.reset(seed=1)
    for _ in range(4):
        action, _ = model.predict(seen, deterministic=True)
        np.testing.assert_allclose(module.predict(own)[0], action[0], atol=1e-5)
        np.testing.assert_allclose(module.predict_value(own), values_of(model, seen), atol=1e-4)
        seen, own = theirs.step(action)[0], ours.step(action[0])[0]


@pytest.mark.filterwarnings("ignore:.*Casting input x")
def test_a_model_that_was_normalized_and_then_stacked_trains_on():
    env = warmed(normalized_then_stacked(make_vec_env("Pendulum-v1", seed=0)))
    saved(env, n_steps=64)
    module = PPOModule.from_sb3(
        "model.zip",
        "Pendulum-v1",
        statistics=env,
        env_options={"frame_stack": 3},
        total_timesteps=64,
    )
    before = module.evaluate(1).mean_return
    loaded = PPOModule.load_from_checkpoint(save(fit(module)))
    assert loaded.evaluate(1).mean_return == module.evaluate(1).mean_return != before


def test_gymnasiums_own_stack_keeps_repeating_the_first_frame():
    saved(FrameStackObservation(gymnasium.make("CartPole-v1"), 2))
    module = PPOModule.from_sb3("model.zip", "CartPole-v1", env_options={"frame_stack": 2})
    assert module.settings.env_options.frame_stack == 2


@pytest.mark.parametrize(
    ("space", "wrap", "message"),
    [
        (Box(1, 2, (2,)), stacked_then_normalized, "bounds that include them"),
        (Box(0, 9, (2,), np.int64), normalized_then_stacked, "whole numbers"),
    ],
)
def test_a_stack_whose_start_cannot_be_matched_is_refused(space, wrap, message):
    saved(env := wrap(make_vec_env(lambda: Bandit(space))))
    with pytest.raises(PPOError, match=message):
        PPOModule.from_sb3(
            "model.zip", lambda: Bandit(space), statistics=env, env_options={"frame_stack": 3}
        )
