"""The preset fills in what was left out, and a run keeps what it chose."""

import gymnasium
import pytest
import torch
import yaml

from ppo_lightning import NetworkOptions, PPOModule
from ppo_lightning.learning import preset
from tests.support.command import RUN, run, settings_of
from tests.support.running import differences, fit, fit_and_save, weights

SHORT = {"preset": "auto", "total_timesteps": 256, "n_steps": 16, "n_epochs": 1, "seed": 0}


def test_a_given_setting_wins_even_at_its_default():
    chosen = PPOModule("Pendulum-v1", preset="auto").settings
    assert (chosen.batch_size, chosen.target_kl, chosen.network.hidden_sizes) == (
        256,
        0.04,
        (128, 128),
    )
    for network in ({"hidden_sizes": [64, 64]}, NetworkOptions(hidden_sizes=[64, 64])):
        given = PPOModule(
            "Pendulum-v1", preset="auto", batch_size=64, target_kl=None, network=network
        )
        assert (given.settings.batch_size, given.settings.target_kl) == (64, None)
        assert given.actor.body[0].out_features == 64
        assert given.settings.network.log_std_init == chosen.network.log_std_init != -0.5
    assert PPOModule("Pendulum-v1").settings.batch_size == 64


def test_it_follows_the_spaces_and_an_instances_count():
    by_id = PPOModule("CartPole-v1", preset="auto").settings
    assert PPOModule(lambda: gymnasium.make("CartPole-v1"), preset="auto").settings == by_id
    alone = PPOModule(gymnasium.make("CartPole-v1"), preset="auto").settings
    assert alone.n_envs is None and alone.n_steps == by_id.n_envs * by_id.n_steps


@pytest.fixture
def improved(monkeypatch):
    """Makes the preset choose otherwise from then on."""
    other = {"gamma": 0.5, "vf_coef": 2.0, "network.hidden_sizes": (8,)}
    return lambda: monkeypatch.setattr(preset, "choose", lambda *_: dict(other))


def test_an_old_run_resumes_unchanged_when_the_preset_improves(improved):
    whole = fit_and_save(PPOModule("Pendulum-v1", **SHORT), "whole")
    part = fit_and_save(first := PPOModule("Pendulum-v1", **SHORT), "parts", max_epochs=1)
    improved()
    assert PPOModule.load_from_checkpoint(part).settings == first.settings
    started = PPOModule("Pendulum-v1", **SHORT, init_from=part)
    assert torch.equal(weights(started), weights(first)) and started.settings.gamma == 0.5
    module = PPOModule("Pendulum-v1", **SHORT)
    assert module.actor.body[0].out_features == 8
    assert not differences(whole, fit_and_save(module, "parts", ckpt_path=part))


def test_a_run_says_what_was_chosen(caplog):
    module = fit(PPOModule("Pendulum-v1", **SHORT))
    assert "The preset chose batch_size 256, " in caplog.text and "n_epochs" not in caplog.text
    fit(PPOModule(**module.hparams))
    assert "The preset chose nothing" in caplog.text


def test_the_command_stores_the_choices_and_prints_none(capsys):
    line = "fit --model.env CartPole-v1 --model.preset auto --model.gamma 0.99"
    with pytest.raises(SystemExit):
        run(f"{line} --print_config")
    printed = yaml.safe_load(capsys.readouterr().out)["model"]
    assert printed == {"env": "CartPole-v1", "preset": "auto", "gamma": 0.99}
    run(f"{line} --model.total_timesteps 1")
    assert (settings_of(RUN)["gamma"], settings_of(RUN)["batch_size"]) == (0.99, 256)
