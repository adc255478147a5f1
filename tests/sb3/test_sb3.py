"""Models that Stable-Baselines3 has trained."""

import pickle
import re
import sys
import warnings
import zipfile
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common import utils
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from ppo_lightning import PPOError, PPOModule
from tests.sb3.models import saved, values_of
from tests.support.envs import UNIT, Bandit, Rules
from tests.support.running import fit, save
from tests.support.spaces import samples, stack

PICTURE = Box(0, 255, (40, 36, 3), np.uint8)
MIXED = Dict(
    a=Discrete(3), b=PICTURE, c=Box(-5, 5, (2, 2)), d=MultiDiscrete([2, 3]), e=MultiBinary(2)
)


@pytest.mark.parametrize(
    ("policy", "seen", "done", "kwargs"),
    [
        ("MlpPolicy", Box(-9, 9, (3,)), Box(-0.1, 0.3, (2,)), {"net_arch": []}),
        ("MlpPolicy", Discrete(9), MultiBinary(3), {"net_arch": {"pi": [8], "vf": [5, 6, 7]}}),
        ("MlpPolicy", MultiDiscrete([3, 4]), MultiDiscrete([2, 5]), {"activation_fn": nn.ReLU}),
        ("CnnPolicy", PICTURE, UNIT, {}),
        ("CnnPolicy", PICTURE, UNIT, {"share_features_extractor": False, "net_arch": [8]}),
        ("CnnPolicy", Box(0, 255, (2, 36, 40), np.uint8), UNIT, {}),
        ("CnnPolicy", Box(0, 1, (2, 36, 40)), UNIT, {"normalize_images": False}),
        ("MultiInputPolicy", MIXED, UNIT, {}),
    ],
)
def test_the_same_actions_and_values(policy, seen, done, kwargs, monkeypatch):
    model = saved(Bandit(seen, done), policy, policy_kwargs=kwargs)
    observations = stack(seen, samples(seen, 50))
    expected, values = (
        model.predict(observations, deterministic=True)[0],
        values_of(model, observations),
    )
    assert len(np.unique(expected)) > 1
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "stable_baselines3", None)
        patch.setattr(pickle, "loads", None)
        module = PPOModule.from_sb3(
            "model", lambda: Bandit(seen, done), total_timesteps=1, n_steps=8
        )
    np.testing.assert_allclose(module.predict(observations)[0], expected, atol=1e-5)
    np.testing.assert_allclose(module.predict_value(observations), values, atol=1e-4)
    loaded = PPOModule.load_from_checkpoint(save(fit(module)))
    np.testing.assert_array_equal(loaded.predict(observations)[0], module.predict(observations)[0])


def test_masks_are_obeyed_and_stay_an_input():
    def make():
        env = Rules("observation")
        env.action_masks = lambda: env.legal
        return env

    model, module = (
        saved(make(), "MultiInputPolicy", MaskablePPO),
        PPOModule.from_sb3("model.zip", make),
    )
    for seed in range(30):
        observation, _ = make().reset(seed=seed)
        masks = observation["action_mask"]
        expected, _ = model.predict(observation, deterministic=True, action_masks=masks)
        assert module.predict(observation)[0] == expected


def test_statistics_and_settings_come_along():
    env = VecNormalize(make_vec_env("Pendulum-v1", 2, seed=0), gamma=0.9)
    arguments = {
        "n_steps": 64,
        "n_epochs": 1,
        "gamma": 0.9,
        "learning_rate": 1e-3,
        "clip_range": 0.3,
    }
    model = PPO("MlpPolicy", env, seed=0, **arguments).learn(256)
    model.policy.action_net.weight.data *= 100
    model.save("model.zip")
    with warnings.catch_warnings(action="error"):
        module = PPOModule.from_sb3("model.zip", "Pendulum-v1", statistics=env, n_epochs=3)
    seen = np.random.default_rng(0).normal(0, 3, (1000, 3)).astype(np.float32)
    expected, _ = model.predict(env.normalize_obs(seen), deterministic=True)
    np.testing.assert_allclose(module.predict(seen)[0], expected, atol=1e-5)
    values = env.unnormalize_reward(values_of(model, env.normalize_obs(seen)))
    np.testing.assert_allclose(module.predict_value(seen), values, atol=1e-3)
    assert {name: module.hparams[name] for name in arguments} == arguments | {"n_epochs": 3}
    assert module.settings.n_envs == 2
    with pytest.raises(PPOError, match="statistics="):
        PPOModule.from_sb3("model.zip", "Pendulum-v1")
    bare = PPOModule.from_sb3("model.zip", "Pendulum-v1", statistics=False)
    np.testing.assert_allclose(bare.predict(env.normalize_obs(seen))[0], expected, atol=1e-5)
    env.clip_obs = 5
    with pytest.raises(PPOError, match="clip_obs is 5"):
        PPOModule.from_sb3("model.zip", "Pendulum-v1", statistics=env)


class Doubled(FlattenExtractor):
    def forward(self, observations):
        return 2 * super().forward(observations)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"use_sde": True}, "gSDE"),
        (
            {"policy_kwargs": {"features_extractor_class": Doubled}},
            "custom features extractor.*Doubled",
        ),
        ({"policy_kwargs": {"activation_fn": nn.Softplus}}, "activation_fn is Softplus"),
        ({"algorithm": A2C}, r"another algorithm \(A2C\)"),
        ({"algorithm": DQN, "env": "CartPole-v1", "buffer_size": 1}, r"another algorithm \(DQN\)"),
        ({"algorithm": RecurrentPPO, "policy": "MlpLstmPolicy"}, "RecurrentPPO"),
        ({"env": "CartPole-v1"}, "action space is a Discrete"),
        ({"env": Bandit(Box(-1, 1, (2,)), Box(-2, 2, (1,)))}, r"has the shape \(2,\)"),
    ],
)
def test_what_cannot_be_carried_over_is_named(arguments, message):
    saved(**{"env": "Pendulum-v1"} | arguments)
    with pytest.raises(PPOError, match=message):
        PPOModule.from_sb3("model.zip", "Pendulum-v1")


def test_what_only_training_needs_gets_a_warning():
    saved("CartPole-v1", learning_rate=lambda left: left * 1e-3, clip_range_vf=0.2)
    with pytest.warns(UserWarning, match="learning_rate, clip_range_vf cannot be carried over"):
        PPOModule.from_sb3("model.zip", gymnasium.make("CartPole-v1"))
    with pytest.raises(PPOError, match="network.activation must be 'tanh'"):
        PPOModule.from_sb3("model.zip", "CartPole-v1", network={"activation": "relu"})


def test_a_zip_in_the_wrong_place_or_a_damaged_one_is_explained(refusal):
    saved("CartPole-v1")
    assert "from_sb3" in refusal("test --ckpt_path model.zip")
    assert "from_sb3" in refusal("fit --config model.zip")
    with pytest.raises(PPOError, match="from_sb3"):
        PPOModule("CartPole-v1", init_from="model.zip")
    whole = Path("model.zip").read_bytes()
    for damaged in (whole[:5000], b"", whole.replace(b"ActorCritic", b"ActorCritix")):
        Path("model.zip").write_bytes(damaged)
        with pytest.raises(PPOError, match="truncated or damaged"):
            PPOModule.from_sb3("model.zip", "CartPole-v1")


@pytest.mark.parametrize(
    ("theirs", "ours", "message"),
    [
        (MultiDiscrete([2, 3]), MultiDiscrete([3, 2]), "action space has the nvec"),
        (UNIT, Box(-5, 5, (1,)), "action space has the low"),
        (Box(-1, 1, (1200,)), Box(-1, 2, (1200,)), "action space has the high"),
        (Discrete(3, start=-1), None, "ignores start"),
        (Discrete(3), Discrete(3, start=1), "ignores start"),
        (MultiDiscrete([2, 3], start=[0, 1]), None, "ignores start"),
        (Box(-3, 3, (1,), np.int64), None, "rounded here"),
    ],
)
def test_actions_that_would_mean_something_else_are_refused(theirs, ours, message):
    saved(Bandit(UNIT, theirs))
    with pytest.raises(PPOError, match=message):
        PPOModule.from_sb3("model.zip", lambda: Bandit(UNIT, ours or theirs))


def boxes(**shapes):
    return Dict({key: Box(-1, 1, shape) for key, shape in shapes.items()})


@pytest.mark.parametrize(
    ("theirs", "ours", "message"),
    [
        (boxes(a=(2,), b=(3,)), boxes(a=(3,), b=(2,)), r"observation.a space has the shape \(2,"),
        (boxes(a=(2,), b=(3,)), boxes(a=(5,)), "has observation.a, observation.b, but"),
        (Dict(a=Discrete(2), b=Discrete(3)), Dict(a=Discrete(3), b=Discrete(2)), "has the n 2"),
        (Dict(a=Discrete(2)), boxes(a=(2,)), "observation.a space is a Discrete"),
        (Box(-1, 1, (2, 3)), Box(-1, 1, (3, 2)), r"has the shape \(2, 3\)"),
        (Discrete(3, start=1), None, "ignores start"),
    ],
)
def test_observations_that_would_mean_something_else_are_refused(theirs, ours, message):
    saved(Bandit(theirs), "MultiInputPolicy" if isinstance(theirs, Dict) else "MlpPolicy")
    with pytest.raises(PPOError, match=message):
        PPOModule.from_sb3("model.zip", lambda: Bandit(ours or theirs))


@pytest.mark.parametrize(
    "shapes", [[(36, 36, 36)], [(36, 36, 38)], [(37, 36, 38)], [(36, 36, 38), (3, 36, 36)]]
)
def test_channels_are_where_the_model_took_them_to_be(shapes):
    space = Dict({f"view{k}": Box(0, 255, shape, np.uint8) for k, shape in enumerate(shapes)})
    model = saved(Bandit(space), "MultiInputPolicy", n_steps=64)
    seen = stack(space, samples(space, 4))
    module = PPOModule.from_sb3("model.zip", lambda: Bandit(space))
    np.testing.assert_allclose(module.predict_value(seen), values_of(model, seen), atol=1e-4)


def test_other_channels_than_the_models_are_refused():
    saved(Bandit(cube := Box(0, 255, (36, 36, 36), np.uint8)), "CnnPolicy", n_steps=64)
    with pytest.raises(PPOError, match=r"for the channels.*network\.channels"):
        PPOModule.from_sb3("model.zip", lambda: Bandit(cube), network={"channels": "last"})


def test_a_cnn_over_what_is_no_image_here_is_named():
    space = Box(-1, 1, (1, 36, 36))
    saved(Bandit(space), "CnnPolicy", policy_kwargs={"normalize_images": False})
    with pytest.raises(PPOError, match=r"only an image within \[0, 255\]"):
        PPOModule.from_sb3("model.zip", lambda: Bandit(space))


@pytest.mark.parametrize(("policy", "seen"), [("CnnPolicy", PICTURE), ("MultiInputPolicy", MIXED)])
def test_a_model_from_before_version_1_7(policy, seen):
    """It stores its extractor once, and its networks may share their first layers."""
    model = saved(Bandit(seen), policy, policy_kwargs={"net_arch": [8, 6]})
    networks = model.policy.mlp_extractor
    networks.value_net[0] = networks.policy_net[0]
    model.save("new.zip")
    weights = {}
    for name, weight in model.policy.state_dict().items():
        if not name.startswith(("pi_", "vf_")):
            shared = re.sub(r"(policy|value)_net\.0", "shared_net.0", name)
            weights[shared.replace("_net.2", "_net.0")] = weight
    with zipfile.ZipFile("new.zip") as new, zipfile.ZipFile("old.zip", "w") as old:
        old.writestr("data", new.read("data"))
        with old.open("policy.pth", "w") as file:
            torch.save(weights, file)
    module, batch = PPOModule.from_sb3("old", lambda: Bandit(seen)), stack(seen, samples(seen, 9))
    expected, _ = model.predict(batch, deterministic=True)
    np.testing.assert_allclose(module.predict(batch)[0], expected, atol=1e-5)
    np.testing.assert_allclose(module.predict_value(batch), values_of(model, batch), atol=1e-4)


class SimpleLinearSchedule:
    """With the name and the attribute of the Zoo's."""

    def __init__(self, initial_value):
        self.initial_value = initial_value

    def __call__(self, left):
        return self.initial_value * left


def linear_schedule(start, module="rl_zoo3.utils", power=1):
    def func(left):
        return start * left**power

    func.__module__ = module
    return func


@pytest.mark.filterwarnings("ignore:.*is deprecated, please use")
@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (utils.ConstantSchedule, 0.125),
        (SimpleLinearSchedule, (0.125, 0)),
        (lambda start: utils.LinearSchedule(start, 0.5, 1), (0.125, 0.5)),
        (utils.get_schedule_fn, 0.125),
        (linear_schedule, (0.125, 0)),
    ],
)
def test_schedules_come_along(make, expected):
    saved("CartPole-v1", learning_rate=make(0.125), clip_range=make(0.125), gamma=np.float32(0.5))
    with warnings.catch_warnings(action="error"):
        settings = PPOModule.from_sb3("model.zip", "CartPole-v1").settings
    assert (settings.learning_rate, settings.clip_range, settings.gamma) == (*[expected] * 2, 0.5)


@pytest.mark.parametrize(
    "schedule", [linear_schedule(0.1, "mine", power=2), utils.LinearSchedule(0.1, 0.0, 0.5)]
)
def test_another_schedule_is_not_taken_for_a_known_one(schedule):
    saved("CartPole-v1", learning_rate=schedule)
    with pytest.warns(UserWarning, match="learning_rate cannot be carried over"):
        PPOModule.from_sb3("model.zip", "CartPole-v1")
