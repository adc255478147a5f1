"""The preset fills in what was left out, and a run keeps what it chose."""

import itertools
import math
from operator import attrgetter

import gymnasium
import numpy as np
import pytest
import torch
import yaml
from gymnasium.spaces import Box

from ppo_lightning import NetworkOptions, PPOModule
from ppo_lightning.settings.options import Settings
from ppo_lightning.update import preset
from tests.support.command import RUN, run, settings_of
from tests.support.envs import Bandit
from tests.support.running import differences, fit, fit_and_save, small, watch, weights

SHORT = {"preset": "auto", "total_timesteps": 256, "n_steps": 16, "n_epochs": 1, "seed": 0}


def test_a_given_setting_wins_even_at_its_default():
    chosen = PPOModule("Pendulum-v1", preset="auto").settings
    assert (chosen.batch_size, chosen.target_kl) == (256, 0.2)
    assert chosen.network.hidden_sizes == (128, 128)
    for network in ({"hidden_sizes": [64, 64]}, NetworkOptions(hidden_sizes=[64, 64])):
        given = PPOModule(
            "Pendulum-v1", preset="auto", batch_size=64, target_kl=None, network=network
        )
        assert (given.settings.batch_size, given.settings.target_kl) == (64, None)
        assert given.actor.body[0].out_features == 64
        assert given.settings.ent_coef == chosen.ent_coef != 0
    assert PPOModule("Pendulum-v1", preset=None).settings.batch_size == 64


def test_it_follows_the_spaces_and_an_instances_count():
    by_id = PPOModule("CartPole-v1", preset="auto").settings
    assert PPOModule(lambda: gymnasium.make("CartPole-v1"), preset="auto").settings == by_id
    alone = PPOModule(gymnasium.make("CartPole-v1"), preset="auto").settings
    assert alone.n_envs is None and alone.n_steps == by_id.n_envs * by_id.n_steps


@pytest.mark.parametrize(("steps", "gae_lambda"), [(10_000, 0.9), (250_000, 0.825), (10**7, 0.65)])
def test_a_board_gets_longer_traces_in_a_shorter_run(steps, gae_lambda):
    board = gymnasium.spaces.Box(0, 255, (7, 7, 3), "uint8")
    module = PPOModule(lambda: Bandit(board, gymnasium.spaces.Discrete(3)), total_timesteps=steps)
    assert module.settings.gae_lambda == gae_lambda


def test_more_dimensions_get_shorter_traces_and_less_entropy_in_each():
    few, many = (
        PPOModule(lambda n=n: Bandit(action_space=Box(-1, 1, (n,)))).settings for n in (2, 8)
    )
    for name in "gae_lambda", "gamma", "ent_coef":
        assert attrgetter(name)(few) > attrgetter(name)(many)


@pytest.mark.parametrize("env", ["Pendulum-v1", "CartPole-v1"])
def test_no_choice_jumps_with_the_budget(env):
    layouts = PPOModule(env).live_run.layouts
    budgets = np.geomspace(1e3, 1e9, 700).astype(int)
    recipes = [preset.choose(Settings(total_timesteps=n), layouts, None) for n in budgets]
    named = [name for name, value in recipes[0].items() if isinstance(value, str)]
    for before, after in itertools.pairwise(recipes):
        # Sizes go in whole blocks of 64 samples.
        for name in before.keys() - {"batch_size", "n_steps", *named}:
            assert after[name] == pytest.approx(before[name], rel=0.11)
        assert after["batch_size"] - before["batch_size"] in (0, 64)


def test_feedback_never_overrules_a_given_setting():
    given = PPOModule("Pendulum-v1", gamma=0.999, exploration={"novelty": 1}).settings
    assert not (given.update.fit_horizon or given.exploration.only_if_sparse)
    assert given.exploration.fit_noise
    for own in {"ent_coef": 0.1}, {"network": {"log_std_init": 0}}:
        assert not PPOModule("Pendulum-v1", **own).settings.exploration.fit_noise


@pytest.mark.parametrize(
    ("bound", "given", "is_limited"),
    [
        (5, {}, True),
        (math.inf, {}, False),
        (5, {"network": {"learn_std": False}}, False),
        (5, {"network": {"log_std_init": 1}}, False),
        (5, {"network": {"rescale_actions": False}}, False),
    ],
)
def test_it_limits_only_noise_whose_size_it_chose(bound, given, is_limited):
    module = PPOModule(lambda: Bandit(action_space=Box(-5, bound)), preset="auto", **given)
    assert (module.settings.network.max_std is not None) is is_limited


@pytest.fixture
def improved(monkeypatch):
    """Makes the preset choose otherwise from then on."""
    other = {"gamma": 0.5, "vf_coef": 2.0, "network.hidden_sizes": (8,)}

    def choose(settings, *_):
        return {name: other[name] for name in other.keys() & preset.left_open(settings)}

    return lambda: monkeypatch.setattr(preset, "choose", choose)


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


def test_a_run_that_had_no_preset_resumes_without_one():
    plain = SHORT | {"preset": None}
    whole = fit_and_save(PPOModule("Pendulum-v1", **plain), "whole")
    part = fit_and_save(PPOModule("Pendulum-v1", **plain), "parts", max_epochs=1)
    resumed = fit_and_save(PPOModule("Pendulum-v1", **SHORT), "parts", ckpt_path=part)
    assert not differences(whole, resumed)


def test_a_run_says_what_was_chosen(caplog):
    module = fit(PPOModule("Pendulum-v1", **SHORT))
    assert (
        "The preset chose n_envs 8, batch_size 128, " in caplog.text
        and "n_epochs" not in caplog.text
    )
    fit(PPOModule(**module.hparams))
    assert (
        caplog.text.count("The preset chose") == 1
        and "All settings are in module.settings" in caplog.text
    )


def test_the_command_stores_the_choices_and_prints_none(capsys):
    line = "fit --model.env CartPole-v1 --model.preset auto --model.gamma 0.99"
    with pytest.raises(SystemExit):
        run(f"{line} --print_config")
    printed = yaml.safe_load(capsys.readouterr().out)["model"]
    assert printed["gamma"] == 0.99 and "batch_size" not in printed
    run(f"{line} --model.total_timesteps 1")
    assert (settings_of(RUN)["gamma"], settings_of(RUN)["n_envs"]) == (0.99, 8)


def test_a_layer_norm_does_not_erase_the_size_of_an_observation():
    module = PPOModule(lambda: Bandit(action_space=Box(-1, 1, (4,))), seed=0)
    assert isinstance(module.critic.body[1], torch.nn.LayerNorm)
    near, far = module.critic(torch.tensor([[1.0], [3.0]]))
    assert abs(near - far) > 0.01


def chosen_for(n_envs, budget, **given):
    env = Bandit(Box(-np.inf, np.inf, (48,)), Box(-np.inf, np.inf, (12,)))
    layouts = PPOModule(env).live_run.layouts
    return preset.choose(Settings(total_timesteps=budget, **given), layouts, n_envs)


def test_advantages_are_scaled_by_recent_rollouts_only_in_continuous_control_from_scratch():
    assert chosen_for(8, 10**6)["normalize.advantages"] == "running"
    assert PPOModule("CartPole-v1").settings.normalize.advantages is True
    for other in chosen_for(4096, 10**6), chosen_for(8, 10**6, init_from="last.ckpt"):
        assert not {"normalize.advantages", "max_grad_norm", "clip_range"} & other.keys()


def test_thousands_of_environments_get_the_recipe_of_robot_learning():
    expected = {"n_steps": 24, "batch_size": 24_576, "n_epochs": 5, "learning_rate": (1e-3, 0)}
    expected |= {"gamma": 0.99, "gae_lambda": 0.95, "network.hidden_sizes": (512, 256, 128)}
    expected |= {"network.log_std_init": 0, "update.fit_actor_rate": True, "exploration.novelty": 0}
    assert expected.items() <= chosen_for(4096, 150_000_000).items()
    assert chosen_for(4096, 150_000_000, n_steps=48)["batch_size"] == 49_152
    assert not chosen_for(4096, 150_000_000, learning_rate=1e-3)["update.fit_actor_rate"]


@pytest.mark.parametrize("budget", [10**6, 10**8])
def test_no_number_jumps_with_the_environments(budget):
    recipes = [chosen_for(n_envs, budget) for n_envs in range(24, 104)]
    recipes += [chosen_for(int(n_envs), budget) for n_envs in np.geomspace(104, 8192, 80)]
    for before, after in itertools.pairwise(recipes):
        for name in ("n_steps", "batch_size", "learning_rate", "gamma", "gae_lambda", "target_kl"):
            assert after[name] == pytest.approx(before[name], rel=0.35), name


@pytest.mark.parametrize(("first_rate", "direction"), [(1e-4, 1), (1e-2, -1)])
def test_the_actors_rate_is_raised_or_lowered_toward_the_kl_target(first_rate, direction, engine):
    settings = {"learning_rate": first_rate, "target_kl": 0.01, "update": {"fit_actor_rate": True}}
    module = small("Pendulum-v1", total_timesteps=64_000, engine=engine, **settings)
    rates = watch(module, max_epochs=10).series("train/learning_rate")
    assert rates[0] == first_rate and direction * math.log(rates[-1] / first_rate) > math.log(2)


def test_late_in_a_run_the_actors_rate_is_never_above_its_schedule():
    settings = {"learning_rate": 1e-5, "target_kl": 0.01, "update": {"fit_actor_rate": True}}
    module = small("Pendulum-v1", total_timesteps=1280, **settings)
    rates = watch(module, max_epochs=-1).series("train/learning_rate")
    assert max(rates) > 2e-5 and rates[len(rates) // 2 :] == pytest.approx(
        [1e-5] * (len(rates) // 2)
    )
