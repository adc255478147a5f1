"""`init_from`, where the spaces have grown or changed."""

import logging
import runpy

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Sequence
from gymnasium.wrappers import FlattenObservation, FrameStackObservation
from mpe2 import simple_spread_v4

from ppo_lightning import PPOError, PPOModule
from tests.support.command import CARTPOLE, RUN, run
from tests.support.envs import Bandit
from tests.support.running import differences, fit, fit_and_save, learn, small, watch
from tests.support.spaces import samples

PICTURE = Box(0, 255, (5, 5, 3), np.uint8)


def numbers(*shape):
    return Box(90, 110, shape)


BEFORE = Dict(b=numbers(2, 2), c=Discrete(3), s=Sequence(numbers(2), stack=True), p=PICTURE)
AFTER = Dict(
    a=numbers(1),
    b=numbers(2, 3),
    c=Discrete(5),
    s=Sequence(numbers(3), stack=True),
    p=PICTURE,
    o=PICTURE,
    t=Sequence(numbers(1)),
)
ACTIONS = (
    Dict(pick=Discrete(3), push=Box(-1, 1, (1,))),
    Dict(pick=Discrete(6), push=Box(-2, 6, (2,))),
)


def stirred(module):
    fit(module)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
    module.save("old.ckpt")
    return module


@pytest.mark.parametrize(
    "network", [{}, {"memory": "gru", "activation": "relu"}, {"share_encoder": True}]
)
def test_in_wider_spaces_and_layers_it_acts_exactly_as_before(network, caplog):
    old = stirred(small(lambda: Bandit(BEFORE, ACTIONS[0]), network=network, engine="torch"))
    with caplog.at_level(logging.INFO):
        settings = {
            "init_from": "old.ckpt",
            "network": {"hidden_sizes": [80, 70]},
            "engine": "torch",
        }
        new = small(lambda: Bandit(AFTER, ACTIONS[1]), **settings)
    assert "observation.a is new, and starts with no effect" in caplog.text
    for seen in samples(AFTER, 10):
        seen["c"] %= 3
        narrow = {"b": seen["b"][:, :2], "c": seen["c"], "s": seen["s"][:, :2], "p": seen["p"]}
        ours, theirs = new.predict(seen)[0], old.predict(narrow)[0]
        assert ours["pick"] == theirs["pick"]
        assert ours["push"][0] == pytest.approx(theirs["push"][0], abs=1e-4)
    statistics = fit(new).policy.observation_statistics.moments
    assert statistics.mean[:7] == pytest.approx(100, abs=3) and statistics.variance.min() > 0


def test_layers_with_a_norm_grow_exactly_and_their_new_units_learn():
    def env():
        return Bandit(numbers(2), score=lambda _, action: action[0])

    old = stirred(small(env, network={"layer_norm": True, "activation": "relu"}))
    new = small(env, init_from="old.ckpt", network={"hidden_sizes": [80, 70]})
    seen = torch.randn(10, 2)
    for role in ("actor", "critic"):
        expected = getattr(old, role)(seen)
        assert torch.allclose(getattr(new, role)(seen), expected, atol=1e-4)
    added = fit(new).critic.body[0].weight[old.critic.body[0].out_features :]
    assert len(added.unique(dim=0)) > 1


def test_a_missing_key_is_dropped_and_the_architecture_is_the_checkpoints():
    old = stirred(PPOModule(lambda: Bandit(Dict(a=numbers(1), b=numbers(1))), total_timesteps=1))
    new = small(lambda: Bandit(Dict(b=numbers(1))), init_from="old.ckpt")
    typical = old.policy.observation_statistics.moments.mean[:1]
    assert new.predict({"b": [95]})[0] == pytest.approx(old.predict({"a": typical, "b": [95]})[0])


def within(low, high, score=None):
    return lambda: Bandit(action_space=Box(low, high, (1,)), score=score)


def saturating(**settings):
    """Its mean goes far past both bounds."""
    module = fit(small(within(-1, 1), **settings))
    with torch.no_grad():
        module.actor.body[-1].weight.copy_(torch.randn_like(module.actor.body[-1].weight))
        module.actor.body[-1].weight *= 4 / module.actor(torch.ones(1, 1)).abs()
    module.save("old.ckpt")
    return module


SEEN = np.linspace(-1, 1, 41, dtype=np.float32)[:, None]


@pytest.mark.parametrize("network", [{}, {"rescale_actions": False}, {"hidden_sizes": []}])
def test_a_saturated_policy_gives_the_same_values_in_wider_bounds(network):
    expected = saturating(network=network).predict(SEEN)[0]
    assert (expected.min(), expected.max()) == (-1, 1)
    for bounds in (-10, 10), (-0.5, 30), (-np.inf, np.inf):
        small(within(*bounds), init_from="old.ckpt").save("old.ckpt")
        expected = expected.clip(*bounds)
        loaded = PPOModule.load_from_checkpoint("old.ckpt")
        assert loaded.predict(SEEN)[0] == pytest.approx(expected, abs=1e-4)


def test_it_then_learns_to_use_the_wider_bounds_and_resumes_and_exports(engine):
    saturating()
    env = within(-10, 10, lambda _, action: -abs(action[0] - 5))
    settings = {"engine": engine, "total_timesteps": 1024, "learning_rate": 3e-3}
    whole = fit_and_save(module := small(env, init_from="old.ckpt", **settings), "whole")
    assert module.predict(SEEN)[0].max() > 2
    half = fit_and_save(small(env, init_from="old.ckpt", **settings), "parts", max_epochs=2)
    assert not differences(whole, fit_and_save(small(env, **settings), "parts", ckpt_path=half))
    module.export("exported.py")
    actions = runpy.run_path("exported.py")["predict"](SEEN)[0]
    assert actions == pytest.approx(module.predict(SEEN)[0], abs=1e-3)


def stacked(frames, by_wrapper=False):
    if by_wrapper:
        return {"env": lambda: FrameStackObservation(gymnasium.make("CartPole-v1"), frames)}
    return {"env_options": {"frame_stack": frames}}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (stacked(2), stacked(4)),
        (stacked(1), stacked(4)),
        (stacked(2, by_wrapper=True), stacked(4)),
        (stacked(2, by_wrapper=True), stacked(4, by_wrapper=True)),
    ],
)
def test_in_a_longer_stack_the_weights_read_the_newest_frames(before, after):
    old, new = stirred(small(**before)), small(**after, init_from="old.ckpt")
    seen = np.random.default_rng(0).normal(0, 0.1, (20, 4, 4))
    newest = seen[:, -1] if before == stacked(1) else seen[:, -2:]
    expected = old.action_probabilities(newest)
    assert new.action_probabilities(seen) == pytest.approx(expected, abs=1e-6)


def test_frames_that_a_wrapper_has_flattened_are_refused():
    def env(frames):
        return lambda: FlattenObservation(stacked(frames, by_wrapper=True)["env"]())

    small(env(2)).save("old.ckpt")
    with pytest.raises(PPOError, match="cannot tell which are the newest"):
        small(env(4), init_from="old.ckpt")


def two_keys():
    return Bandit(Dict(a=numbers(1), b=numbers(1)))


@pytest.mark.parametrize(
    ("before", "after", "lost"),
    [
        ({"env": two_keys}, {"network": {"critic_only_keys": ["a"]}}, "observation.a"),
        (stacked(4), stacked(2), "8 of the 16 numbers of observation"),
    ],
)
def test_an_input_that_the_actor_loses_is_named(before, after, lost, caplog):
    stirred(small(**before))
    with caplog.at_level(logging.INFO):
        small(**before | after, init_from="old.ckpt")
    assert f"the actor no longer sees {lost}; its actions differ on" in caplog.text
    assert "differ on 0 " not in caplog.text


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ({"env": two_keys}, {"normalize": {"observations": ["a"]}}, "normalize.observations has"),
        (
            {"env": lambda: Bandit(Box(0, 1, (16, 16, 1)))},
            {"env": lambda: Bandit(Box(0, 9, (16, 16, 1)))},
            "observation has gone from",
        ),
    ],
)
def test_any_other_change_of_the_actions_is_found_and_refused(before, after, message):
    stirred(small(**before, engine="torch"))
    with pytest.raises(PPOError, match=f"{message}.*actions differ on"):
        small(**before | after, init_from="old.ckpt")


def test_an_agent_keeps_its_policy_at_another_place_in_its_group():
    old = stirred(small(simple_spread_v4.parallel_env, engine="torch"))
    groups = {"first": ["agent_0"], "rest": ["agent_2", "agent_1"]}
    new = small(simple_spread_v4.parallel_env, agents={"groups": groups}, init_from="old.ckpt")
    seen = np.random.default_rng(0).random(18)
    expected = old.action_probabilities(seen, agent="agent_2")
    assert new.action_probabilities(seen, agent="agent_2") == pytest.approx(expected, abs=1e-6)


def test_saving_is_silent(caplog):
    module = fit(small())
    caplog.clear()
    with caplog.at_level(logging.INFO):
        module.save("new.ckpt")
    assert not caplog.text and "optimizer_states" in torch.load("new.ckpt")


def test_rewards_in_other_units_are_learned_as_before():
    learn(lambda: Bandit(score=lambda _, action: action[0]), 512).save("old.ckpt")

    def moved(factor):
        env = lambda: Bandit(score=lambda _, action: -factor * action[0])  # noqa: E731
        return learn(env, 1024, init_from="old.ckpt").predict([0.0])[0]

    assert moved(1e-4) == pytest.approx(moved(1), abs=1e-3)


def test_a_team_grows():
    old = stirred(
        small(simple_spread_v4.parallel_env, agents={"critic": "central"}, engine="torch")
    )
    new = small(
        simple_spread_v4.parallel_env,
        env_options={"kwargs": {"N": 4}},
        init_from="old.ckpt",
        engine="torch",
    )
    seen = np.random.default_rng(0).random(24)
    expected = old.action_probabilities(seen[:18], agent="agent_1")
    assert new.action_probabilities(seen, agent="agent_1") == pytest.approx(expected, abs=1e-6)
    assert "rollout/return/agent_3" in watch(new).metrics[-1]


def test_a_module_is_saved_without_a_trainer():
    (module := small()).save("new.ckpt")
    seen = np.random.default_rng(0).random((5, 4))
    loaded = PPOModule.load_from_checkpoint("new.ckpt")
    assert loaded.action_probabilities(seen).tolist() == module.action_probabilities(seen).tolist()


def test_the_commands_take_a_runs_folder(capsys):
    run(CARTPOLE)
    run(f"fit --ckpt_path {RUN} --model.total_timesteps 512")
    assert PPOModule.load_from_checkpoint(RUN).env_steps == 512
    run(f"{CARTPOLE} --model.init_from {RUN}")
    run(f"play --ckpt_path {RUN} --n_episodes 1 --model.env_options.max_episode_steps 3")
    assert "Episode 1: return 3.00 in 3 steps" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("env", "network", "message"),
    [
        (Bandit, {"activation": "relu"}, "network.activation cannot change"),
        (Bandit, {"hidden_sizes": [64]}, "The network cannot change"),
        (Bandit, {"hidden_sizes": [8, 8]}, "narrower"),
        (lambda: Bandit(Dict(other=numbers(1))), {}, "nothing of its policy would be kept"),
        (lambda: Bandit(action_space=Discrete(2)), {}, "action space cannot go from"),
    ],
)
def test_what_cannot_be_carried_is_refused(env, network, message):
    small(Bandit).save("old.ckpt")
    with pytest.raises(PPOError, match=message):
        small(env, init_from="old.ckpt", network=network)
