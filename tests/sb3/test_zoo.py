"""Entries of the RL Zoo's form."""

import errno
import inspect
import os
from pathlib import Path

import pytest
import yaml
from sb3_contrib import RecurrentPPO

from ppo_lightning import PPOModule
from tests.support.command import run, settings_of

ZOO = Path(__file__).with_name("zoo.yml")
# For each id: some of the settings that it must give, and what must be named as missing.
EXPECTED = {
    "CartPole-v1": (
        {
            "total_timesteps": 1_000_000,
            "learning_rate": [3e-4, 0],
            "clip_range": [0.25, 0],
            "normalize": {"observations": False, "rewards": False, "advantages": True},
            "update": {"recompute_advantages": False},
        },
        [],
    ),
    "Acrobot-v1": (
        {
            "n_envs": 3,
            "n_steps": 96,
            "learning_rate": 2e-4,
            "network": {
                "hidden_sizes": [32],
                "critic_hidden_sizes": [48, 48],
                "activation": "relu",
            },
            "normalize": {"observations": True, "rewards": True},
        },
        [],
    ),
    "MountainCar-v0": (
        {"normalize": {"observations": True, "rewards": False}, "network": {"hidden_sizes": [16]}},
        [],
    ),
    "FrozenLake-v1": ({"env_options": {"kwargs": {"is_slippery": False}}}, []),
    "Pendulum-v1": ({"network": {"rescale_actions": False}}, ["gSDE", "ortho_init", "nn.GELU"]),
    "MountainCarContinuous-v0": (
        {"network": {"memory": "lstm", "memory_size": 24, "log_std_init": -1}},
        ["absent_package.wrappers", "MlpLstmPolicy", "clip_obs", "callback"],
    ),
    "PongNoFrameskip-v4": (
        {"network": {"hidden_sizes": [], "share_encoder": True}, "env_options": {"frame_stack": 4}},
        ["AtariWrapper"],
    ),
}


@pytest.mark.parametrize("env", EXPECTED)
def test_an_entry_converts_and_starts_and_names_what_is_missing(env, capsys):
    run(f"convert {ZOO} --env {env} --out converted.yaml")
    (wanted, missing), text = EXPECTED[env], Path("converted.yaml").read_text()
    lines, model = capsys.readouterr().err.splitlines(), yaml.safe_load(text)["model"]
    for name, value in wanted.items():
        assert model[name] == (model[name] | value if isinstance(value, dict) else value)
    assert len(lines) == len(missing) and all(f"# {line}\n" in text for line in lines)
    assert [word for word in missing if word not in "".join(lines)] == []
    run("fit --config converted.yaml --model.n_steps 4 --model.n_epochs 1 --trainer.max_epochs 1")
    assert settings_of(next(Path("runs").iterdir()))["n_envs"] == model["n_envs"]


@pytest.mark.parametrize(
    "text", ["__import__('pathlib').Path('sprung').touch()", "dict(a=open('sprung', 'w'))", "dict("]
)
def test_python_text_is_never_run(text, refusal):
    Path("ppo.yml").write_text(yaml.dump({"A-v0": {"n_timesteps": 1, "policy_kwargs": text}}))
    assert "policy_kwargs cannot be read" in refusal("convert ppo.yml --env A-v0")
    assert not Path("sprung").exists() and not Path("converted.yaml").exists()


def test_mistakes_are_explained(refusal):
    assert f"ppo-lightning convert {ZOO} --env" in refusal(f"fit --config {ZOO}")
    assert "It has CartPole-v1" in refusal(f"convert {ZOO} --env CartPole-v0")
    Path("ppo.yml").write_bytes(ZOO.read_bytes())
    assert "would overwrite" in refusal("convert ppo.yml --env CartPole-v1 --out ./ppo.yml")


def converted(entries, env, file="ppo.yml"):
    Path(file).write_text(yaml.safe_dump(entries))
    run(f"convert {file} --env {env}")
    return yaml.safe_load(Path("converted.yaml").read_text())["model"]


@pytest.mark.parametrize(
    ("env", "found"),
    [
        ("ale_py:ALE/Breakout-v5", "ALE/Breakout-v5"),
        ("PongDeterministic-v4", "PongNoFrameskip-v4"),
        ("Pong-v0", "Pong-v0"),
    ],
)
def test_every_form_of_atari_id_takes_the_atari_entry(env, found):
    model = converted(yaml.safe_load(ZOO.read_text()) | {"default": {"n_timesteps": 1}}, env)
    assert (model["env"], model["total_timesteps"]) == (f"ale_py:{found}", 5_000_000)
    assert PPOModule(**model).policy.layout.spaces.observation.shape == (4, 84, 84)


@pytest.mark.parametrize(
    "wrapper", ["minigrid.wrappers.FlatObsWrapper", "gym_minigrid.wrappers.FlatObsWrapper", None]
)
def test_a_minigrid_id_names_its_package_and_is_flattened(wrapper):
    env = "MiniGrid-Empty-5x5-v0"
    model = converted({"default": {"n_timesteps": 4, "env_wrapper": wrapper}}, env)
    assert model["env"] == f"minigrid:{env}"
    assert model["env_options"] == {"wrappers": ["minigrid.wrappers.FlatObsWrapper"]}
    run("fit --config converted.yaml --model.n_steps 4")


def test_an_id_that_fit_will_not_find_is_named(capsys):
    assert converted({"default": {"n_timesteps": 4}}, "Mine-v0")["env"] == "Mine-v0"
    assert "MODULE:Mine-v0" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("file", "policy"), [("mine.yml", "MlpLstmPolicy"), ("ppo_lstm.yml", "MlpPolicy")]
)
def test_a_recurrent_entry_takes_the_defaults_of_recurrent_ppo(file, policy, capsys):
    entry = {"n_timesteps": 4, "policy": policy, "policy_kwargs": "dict(enable_critic_lstm=True)"}
    settings = PPOModule(**converted({"default": entry}, "CartPole-v1", file)).settings
    theirs = inspect.signature(RecurrentPPO).parameters
    for name in (theirs.keys() & vars(settings).keys()) - {"seed"}:
        assert getattr(settings, name) == theirs[name].default, name
    assert (settings.network.memory, settings.network.sequence_length) == ("lstm", 128)
    assert "enable_critic_lstm" not in capsys.readouterr().err


def test_another_algorithms_file_is_refused(refusal):
    Path("a2c.yml").write_bytes(ZOO.read_bytes())
    assert "settings of A2C" in refusal("convert a2c.yml --env CartPole-v1")


def test_an_entrys_text_stays_in_its_comment():
    model = converted({"default": {"n_timesteps": 4, "a\x07\nmodel: 1": 2}}, "CartPole-v1")
    assert model["total_timesteps"] == 4


def test_a_failed_write_leaves_the_earlier_config(refusal, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("converted.yaml").write_text("earlier")
    monkeypatch.setattr(os, "fsync", fail)
    assert "No space left" in refusal(f"convert {ZOO} --env CartPole-v1")
    assert Path("converted.yaml").read_text() == "earlier"
