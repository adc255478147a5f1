"""What is learned from, and what is reported, is what the environment did."""

import random
import sys

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import RecordEpisodeStatistics, TransformObservation
from stable_baselines3.common.monitor import Monitor

from ppo_lightning import PPOError
from tests.support.envs import Bandit, Counter, Tamper, cartpole
from tests.support.running import differences, fit, fit_and_save, small, watch, weights

BOTH = pytest.mark.parametrize("vectorization", ["sync", "async"])


class Reusing(Counter):
    def observe(self):
        self.array = getattr(self, "array", np.zeros(1, np.float32))
        self.array[:] = self.t
        return self.array


@BOTH
@pytest.mark.parametrize(
    "stacking",
    [
        {"frame_stack": 3},
        {
            "wrappers": [
                {
                    "class_path": "gymnasium.wrappers.FrameStackObservation",
                    "init_args": {"stack_size": 3},
                }
            ]
        },
    ],
)
def test_frames_of_a_reused_array_stay_apart(stacking, vectorization):
    rollout = watch(
        small(Reusing, env_options=stacking | {"vectorization": vectorization})
    ).rollouts[0]
    assert rollout.observations.features[3].tolist() == [1, 2, 3]


def pictures(value):
    env = Bandit(Box(0, 255, (4, 4, 3), np.uint8))
    return TransformObservation(env, lambda _: np.full((4, 4, 3), value, np.float32), None)


@BOTH
@pytest.mark.parametrize("frame_stack", [1, 2])
def test_floats_that_a_space_of_bytes_would_ruin_are_refused(frame_stack, vectorization):
    options = {"frame_stack": frame_stack, "vectorization": vectorization}
    for value in (0.5, -3):
        with pytest.raises(PPOError, match=f"float32 values from {value} to .*dtype, uint8"):
            fit(small(pictures, env_options=options | {"kwargs": {"value": value}}))
    watcher = watch(small(pictures, env_options=options | {"kwargs": {"value": 200}}))
    assert watcher.rollouts[0].observations.images[0].unique().tolist() == [200]


def test_a_category_that_is_no_whole_number_is_refused():
    env = Tamper(Bandit(Discrete(4), length=9), 3, lambda outcome: (1.5, *outcome[1:]))
    with pytest.raises(PPOError, match="observation holds 1.5, outside Discrete"):
        fit(small(env))


@pytest.mark.parametrize("kind", ["vector", "wrapped", "later ones", "evaluation"])
def test_one_object_never_serves_twice(kind):
    env, settings = cartpole(), {}
    if kind == "evaluation":
        given, settings = lambda: env, {"n_envs": 1, "evaluation": {"every": 32, "n_episodes": 1}}
    elif kind == "later ones":
        given = iter([cartpole(), cartpole(), env, env, env]).__next__
    else:
        given = SyncVectorEnv([lambda: env] * 4)
        given = VectorWrapper(given) if kind == "wrapped" else given
    with pytest.raises(PPOError, match="returns the same environment"):
        fit(small(given, **settings))


class Lives(gymnasium.Wrapper):
    """Ends an episode every fourth step, and really resets only when the game is over."""

    game_is_over = True

    def step(self, action):
        seen, reward, self.game_is_over, truncated, info = self.env.step(action)
        return seen, np.sign(reward), self.unwrapped.t % 4 == 0, truncated, info

    def reset(self, **kwargs):
        return self.env.reset(**kwargs) if self.game_is_over else (self.unwrapped.observe(), {})


def game(recorder=RecordEpisodeStatistics):
    return Lives(recorder(Counter(12, terminates=True, truncates=False)))


def batch_of(make, mode):
    return lambda: VectorWrapper(SyncVectorEnv([make] * 2, autoreset_mode=mode))


@pytest.mark.parametrize(
    ("env", "options"),
    [
        (game, {}),
        (game, {"vectorization": "async"}),
        (game, {"max_episode_steps": 5}),
        (game, {"whole_episodes": True}),
        (lambda: game(Monitor), {}),
        *[(batch_of(game, mode), {}) for mode in AutoresetMode],
    ],
)
def test_a_lost_life_does_not_end_the_game_that_is_scored(env, options):
    watcher = watch(module := small(env, env_options=options))
    assert set(watcher.rollouts[0].lengths[:3]) == {4}
    row = watcher.metrics[0]
    assert (row["rollout/ep_rew_mean"], row["rollout/ep_len_mean"]) == (12, 12)
    assert module.evaluate(3).returns == [12] * 3


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_an_end_from_outside_the_recorder_is_an_end_if_the_game_is_reset(mode):
    def env():
        return gymnasium.wrappers.TimeLimit(RecordEpisodeStatistics(Counter(12)), 5)

    module = small(batch_of(env, mode) if mode else env)
    assert watch(module).metrics[0]["rollout/ep_rew_mean"] == module.evaluate(3).mean_return == 5


def test_a_game_of_several_lives_resumes_exactly():
    def train(folder, **options):
        return fit_and_save(small(game, total_timesteps=512), folder, **options)

    half = train("parts", max_epochs=1)
    assert not differences(train("whole"), train("parts", ckpt_path=half))


@pytest.mark.skipif(gymnasium.__version__.startswith("1.1."), reason="its recorder miscounts there")
def test_a_recorder_around_a_batch_is_believed_under_same_step_reset():
    vector = gymnasium.wrappers.vector
    batch = SyncVectorEnv([lambda: Counter(reward=7)] * 2, autoreset_mode=AutoresetMode.SAME_STEP)
    module = small(vector.TransformReward(vector.RecordEpisodeStatistics(batch), np.sign))
    assert watch(module).metrics[0]["rollout/ep_rew_mean"] == module.evaluate(2).mean_return == 35


def test_envpools_games_are_scored_whole_and_in_their_own_points():
    def invaders(**kwargs):
        options = {"vectorization": "envpool", "kwargs": {"img_height": 8, "img_width": 8} | kwargs}
        return small(
            "SpaceInvaders-v5",
            n_envs=1,
            n_steps=1200,
            n_epochs=1,
            batch_size=None,
            env_options=options,
        )

    module = invaders(reward_clip=True, episodic_life=True)
    expected = invaders().evaluate(1, deterministic=False)
    assert module.evaluate(1, deterministic=False) == expected and expected.returns[0] >= 5
    watcher = watch(module)
    (rollout,), row = watcher.rollouts, watcher.metrics[0]
    # A game is three lives, and every hit is worth five points or more.
    assert rollout.rewards.max() == 1 and row["rollout/ep_len_mean"] > rollout.lengths[:2].sum()
    assert row["rollout/ep_rew_mean"] > 2 * rollout.rewards.sum() / len(rollout.lengths) * 3


class Careless(Counter):
    def __init__(self):
        super().__init__(length=20)
        self._own = np.random.random()

    def observe(self):
        return np.float32([np.random.normal() + random.random() + torch.rand(()).item()])


def test_an_environment_that_draws_from_global_generators_follows_the_seed():
    def train(folder, vectorization="sync", **options):
        module = small(Careless, total_timesteps=384, env_options={"vectorization": vectorization})
        return fit_and_save(module, folder, **options)

    half = train("parts", max_epochs=1)
    for other in (train("again"), train("async", "async"), train("parts", ckpt_path=half)):
        assert not differences(train("whole"), other)
    seen = watch(small(Careless)).rollouts[0].observations.features[:128]
    assert len(seen.unique()) == 128


def test_a_batch_that_draws_from_global_generators_follows_the_seed():
    first, again = (fit(small(batch_of(Careless, AutoresetMode.NEXT_STEP))) for _ in range(2))
    assert torch.equal(weights(first), weights(again))


def test_a_rare_draw_from_a_global_generator_follows_the_seed():
    def rewards():
        env = Tamper(Counter(-1), 99, lambda step: (step[0], np.random.random(), *step[2:]))
        return watch(small(env)).rollouts[-1].rewards

    assert torch.equal(first := rewards(), rewards()) and first.min() < 1


def test_a_simulators_round_off_is_not_magnified():
    scales = fit(small("Humanoid-v5")).policy.observation_statistics.transform[1]
    assert scales.min() == 0 and scales.max() < 1e5


def test_a_time_limit_that_could_not_apply_is_refused():
    with pytest.raises(PPOError, match="is 300, but the environment comes with a TimeLimit of 200"):
        small(lambda: gymnasium.make("Pendulum-v1"), env_options={"max_episode_steps": 300})


@BOTH
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda outcome: (*outcome[:4], None),
            "the info that step returns must be a dict, not None",
        ),
        (lambda _: sys.exit(0), r"the environment called sys.exit\(0\)"),
    ],
)
def test_a_step_that_breaks_the_contract_is_named(change, message, vectorization):
    module = small(
        lambda: Tamper(Counter(), 3, change), env_options={"vectorization": vectorization}
    )
    # Of subprocesses, any may get there first.
    first = "0" if vectorization == "sync" else r"\d"
    with pytest.raises(PPOError, match=f"At step 3 of environment {first}, {message}"):
        fit(module)
