import random

import gymnasium
import numpy as np
import pytest
import scipy.stats
import torch
from gymnasium.spaces import Dict, Text
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from ppo_lightning import PPOError, PPOModule
from ppo_lightning.run.evaluator import PolicyEvaluator
from tests.support.envs import UNIT, Bandit, Counter, cartpole
from tests.support.running import Watch, fit, fit_and_save, save, small, trainer, watch, weights


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_short_episodes_are_not_favoured(mode):
    makers = [lambda: Counter(1), lambda: Counter(100)]
    env = (
        VectorWrapper(SyncVectorEnv(makers, autoreset_mode=mode)) if mode else SyncVectorEnv(makers)
    )
    result = small(env).evaluate(10)
    assert np.mean(result.lengths) == result.mean_return == 50.5


def test_a_score_depends_on_the_seed_alone():
    module = small("Pendulum-v1")
    many, few, other = module.evaluate(12, 1), module.evaluate(3, 1), module.evaluate(3, 2)
    assert few.returns == pytest.approx(many.returns[:3]) and len(set(many.returns)) == 12
    assert other.returns != few.returns
    expected = scipy.stats.ttest_1samp(many.returns, 0).confidence_interval()
    assert many.confidence_interval == pytest.approx(tuple(expected))


def test_an_endless_episode_is_cut_with_a_warning():
    with pytest.warns(UserWarning, match="cut at 250 steps"):
        result = small(lambda: Counter(-1), env_options={"episode_cutoff": 250}).evaluate(2)
    assert result.lengths == result.returns == [250, 250]


def test_evaluation_leaves_training_unchanged(engine):
    def noisy():
        return gymnasium.wrappers.TransformReward(cartpole(), lambda _: np.random.random())

    def train(every):
        np.random.seed(0)
        return weights(
            fit(small(noisy, total_timesteps=512, engine=engine, evaluation={"every": every}))
        )

    assert torch.equal(train(100), train(None))


def test_the_global_generators_are_left_alone(engine):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    module = fit(small(engine=engine, evaluation={"every": 100}))
    PPOModule.load_from_checkpoint(save(module)).predict(np.zeros(4), deterministic=False)
    assert states() == before


class Drifting(Bandit):
    def __init__(self, pace):
        super().__init__(Counter.observation_space, UNIT, lambda seen, action: action[0], 5)
        self._centre, self._pace = 0, pace

    def observe(self):
        self._centre += self._pace
        return self.np_random.normal(self._centre, 1, 1).astype(np.float32)


def test_each_checkpoint_reproduces_its_logged_score(engine):
    evaluation = {"every": 128, "env": lambda: Drifting(0)}
    module = small(lambda: Drifting(0.1), total_timesteps=512, engine=engine, evaluation=evaluation)
    saver = ModelCheckpoint("all", "{step}", monitor="eval/mean_reward", save_top_k=-1)
    last = fit_and_save(module, ".", saver, watcher := Watch())
    logged = watcher.series("eval/mean_reward")

    def score(path):
        return PPOModule.load_from_checkpoint(path, evaluation=evaluation).evaluate().mean_return

    assert [score(f"all/step={step}.ckpt") for step in (1, 2, 3, 4)] == logged
    assert len(set(logged)) == 4 and score("all/best.ckpt") == max(logged)
    assert score("all/last.ckpt") == logged[-1] and last


def test_evaluations_follow_environment_steps():
    watcher = watch(
        small("Pendulum-v1", total_timesteps=800, evaluation={"every": 300, "n_episodes": 1})
    )
    scores = [row.get("eval/mean_reward") for row in watcher.metrics]
    fresh = [128 * (i + 1) for i, score in enumerate(scores) if score not in [None, *scores[:i]]]
    assert fresh == [384, 640, 896]


def test_a_target_return_stops_the_run():
    evaluation = {"every": 256, "target_return": 5}
    assert fit(small(Counter, total_timesteps=10**6, evaluation=evaluation)).env_steps == 256


def test_early_stopping_counts_evaluations():
    module = small(Counter, total_timesteps=10**6, evaluation={"every": 384})
    assert (
        fit(module, EarlyStopping("eval/mean_reward", mode="max", patience=2)).env_steps == 3 * 384
    )


def test_trainer_test_gives_the_score():
    (row,) = trainer().test(small(Counter), verbose=False)
    assert row["eval/mean_reward"] == 5


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        ([0, 0, np.nan, 0], "holds nan"),
        (np.zeros(3), r"shape \(3,\)"),
        ((np.zeros(4), {}), "without the info"),
    ],
)
def test_predict_refuses_a_bad_observation(observation, message):
    with pytest.raises(PPOError, match=message):
        small().predict(observation)


class Tagged(Counter):
    """Its observation has a text beside the number, and its last info the reward that it pays."""

    observation_space = Dict(inner=Dict(words=Text(5), x=Counter.observation_space))

    def observe(self):
        return {"inner": {"words": "hello", "x": super().observe()}}

    def step(self, action):
        observation, reward, terminated, truncated, _ = super().step(action)
        return observation, reward, terminated, truncated, {"pay": reward, "action": action}


@pytest.mark.parametrize("options", [{}, {"vectorization": "async", "frame_stack": 2}])
def test_evaluations_have_their_own_kwargs_and_report_info_keys(options):
    with pytest.raises(PPOError, match=r'env_options.ignore_keys to \["inner.words"\]'):
        small(Tagged)
    options |= {"ignore_keys": ["inner.words"], "info_keys": ["pay"], "kwargs": {"length": 3}}
    evaluation = {"every": 128, "n_episodes": 2, "kwargs": {"reward": 7.0}}
    (row,) = watch(small(Tagged, env_options=options, evaluation=evaluation)).metrics
    assert (row["rollout/ep_rew_mean"], row["rollout/pay"]) == (3, 1)
    assert (row["eval/mean_reward"], row["eval/pay"]) == (21, 7)


def test_evaluations_can_sample_their_actions():
    options = {"ignore_keys": ["inner.words"], "info_keys": ["action"]}
    module = small(Tagged, env_options=options, evaluation={"deterministic": False})
    assert 0.3 < module.evaluate(100).info["action"] < 0.7
    assert module.evaluate(100, deterministic=True).info["action"] in (0, 1)
    with pytest.raises(PPOError, match="ignore_keys names 'words', which is no key"):
        small(Tagged, env_options={"ignore_keys": ["words"]})


@pytest.mark.parametrize(("n_envs", "most"), [(1, 1), (3, 3), (None, 4)])
def test_no_more_copies_play_at_once_than_train(n_envs, most):
    alive = set()

    class OneWorld(Counter):
        def __init__(self):
            super().__init__(length=1)
            alive.add(self)

        def step(self, action):
            return self.observe(), len(alive), True, False, {}

        def close(self):
            alive.discard(self)

    assert small(OneWorld, n_envs=n_envs).evaluate(20).returns == [most] * 20


def test_a_seed_that_is_given_on_loading_chooses_the_episodes():
    path = save(module := fit(small()))
    loaded = PPOModule.load_from_checkpoint(path, seed=7)
    assert loaded.evaluate().returns == module.evaluate(seed=7).returns != module.evaluate().returns


def test_a_rule_sees_the_raw_observation_and_is_held_to_the_action_space():
    module, seen = small(Tagged, env_options={"ignore_keys": ["inner.words"]}), []

    def rule(observation):
        seen.append((observation["inner"]["words"], observation["inner"]["x"].item()))
        return 1

    assert PolicyEvaluator(module.live_run).score_rule(rule).returns == module.evaluate().returns
    assert seen[:6] == [("hello", x) for x in (0, 1, 2, 3, 4, 0)]
    with pytest.raises(PPOError, match=r"action holds 2, outside Discrete\(2\)"):
        PolicyEvaluator(module.live_run).score_rule(lambda _: 2)


def test_env_and_kwargs_take_the_place_of_the_evaluation_settings_for_one_call():
    options = {"kwargs": {"length": 3, "reward": 2}}
    module = small(Counter, env_options=options, evaluation={"kwargs": {"length": 4}})

    def score(**arguments):
        return module.evaluate(1, **arguments).mean_return

    assert score(kwargs={"reward": 5}) == 15
    assert score(kwargs={}) == 6
    assert score(env=lambda length, reward: Counter(10 * length, reward=reward)) == 60
    assert score() == 8
    assert small(Counter).evaluate(1, env=Counter(7)).mean_return == 7
    with pytest.raises(PPOError, match="unexpected keyword argument 'size'"):
        score(kwargs={"size": 1})
    with pytest.raises(PPOError, match="CartPole"):
        small(Counter).evaluate(env="CartPole-v1")
    with pytest.raises(PPOError, match="kwargs must be"):
        score(kwargs=[1])
