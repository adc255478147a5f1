"""Models that Stable-Baselines3 has trained."""

import pickle
import sys
import warnings
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from torch import nn

from ppo_lightning import PPOError, PPOModule
from tests.support.envs import UNIT, Bandit, Rules
from tests.support.running import fit, save
from tests.support.spaces import samples, stack

PICTURE = Box(0, 255, (40, 36, 3), np.uint8)
MIXED = Dict(
    a=Discrete(3), b=PICTURE, c=Box(-5, 5, (2, 2)), d=MultiDiscrete([2, 3]), e=MultiBinary(2)
)


def saved(env, policy="MlpPolicy", algorithm=PPO, **arguments):
    """With weights far enough from their start that each of them matters."""
    model = algorithm(policy, env, seed=0, **arguments)
    for parameter in model.policy.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    model.save("model.zip")
    return model


def values_of(model, observations):
    tensors, _ = model.policy.obs_to_tensor(observations)
    return model.policy.predict_values(tensors).detach().numpy().ravel()


@pytest.mark.parametrize(
    ("policy", "seen", "done", "kwargs"),
    [
        ("MlpPolicy", Box(-9, 9, (3,)), Box(-0.1, 0.3, (2,)), {"net_arch": []}),
        ("MlpPolicy", Discrete(9), MultiBinary(3), {"net_arch": {"pi": [8], "vf": [5, 6, 7]}}),
        ("MlpPolicy", MultiDiscrete([3, 4]), MultiDiscrete([2, 5]), {"activation_fn": nn.ReLU}),
        ("CnnPolicy", PICTURE, UNIT, {}),
        ("CnnPolicy", PICTURE, UNIT, {"share_features_extractor": False, "net_arch": [8]}),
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
    monkeypatch.setitem(sys.modules, "stable_baselines3", None)
    monkeypatch.setattr(pickle, "loads", None)
    module = PPOModule.from_sb3("model", lambda: Bandit(seen, done), total_timesteps=1, n_steps=8)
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
    with pytest.warns(UserWarning, match="statistics="):
        PPOModule.from_sb3("model.zip", "Pendulum-v1")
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
        ({"policy_kwargs": {"activation_fn": nn.ELU}}, "activation_fn is ELU"),
        ({"algorithm": A2C}, r"another algorithm \(A2C\)"),
        ({"algorithm": DQN, "env": "CartPole-v1", "buffer_size": 1}, r"another algorithm \(DQN\)"),
        ({"algorithm": RecurrentPPO, "policy": "MlpLstmPolicy"}, "RecurrentPPO"),
        ({"env": "CartPole-v1"}, "action space is a Discrete"),
        ({"env": Bandit(Box(-1, 1, (2,)), Box(-2, 2, (1,)))}, "takes 2 features"),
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


def test_keys_are_matched_by_name_and_frames_by_their_layout():
    parts = [("z", Box(-1, 1, (2, 3))), ("a", Box(-1, 1, (2,)))]
    stacked = VecFrameStack(make_vec_env(lambda: Bandit(Dict(parts), length=9)), 2)
    model = saved(stacked, "MultiInputPolicy")
    with pytest.warns(UserWarning, match=r"first 1 action\(s\)"):
        module = PPOModule.from_sb3(
            "model.zip", lambda: Bandit(Dict(parts[::-1])), env_options={"frame_stack": 2}
        )
    old, new = samples(Dict(parts), 2)
    theirs = {key: np.concatenate([old[key], new[key]], -1) for key in old}
    ours = {key: np.stack([old[key], new[key]]) for key in old}
    expected, _ = model.predict(theirs, deterministic=True)
    np.testing.assert_allclose(module.predict(ours)[0], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("theirs", "ours", "field"),
    [(MultiDiscrete([2, 3]), MultiDiscrete([3, 2]), "nvec"), (UNIT, Box(-5, 5, (1,)), "low")],
)
def test_other_actions_of_the_same_size_are_refused(theirs, ours, field):
    saved(Bandit(UNIT, theirs))
    with pytest.raises(PPOError, match=f"action space has the {field}"):
        PPOModule.from_sb3("model.zip", lambda: Bandit(UNIT, ours))
