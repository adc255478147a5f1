"""Entries of the RL Zoo's form."""

from pathlib import Path

import pytest
import yaml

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
