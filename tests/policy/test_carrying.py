"""`init_from`, where the spaces have grown or changed."""

import logging

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Sequence
from mpe2 import simple_spread_v4

from ppo_lightning import PPOError, PPOModule
from tests.support.command import CARTPOLE, RUN, run
from tests.support.envs import Bandit
from tests.support.running import fit, learn, small, watch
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
        assert ours["push"][0].clip(-1, 1) == pytest.approx(theirs["push"][0], abs=1e-4)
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
    assert "eval/return/agent_3" in watch(new).metrics[-1]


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
