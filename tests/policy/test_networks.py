"""The user's own networks, and observations that the critic alone sees."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import nn

from ppo_lightning import PPOError, PPOModule
from tests.support.envs import UNIT, Bandit
from tests.support.running import fit, learn, save, small, weights


class Reader(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.layer, self.dropout = nn.Linear(3, width), nn.Dropout(0.1)

    def forward(self, observation):
        assert observation["image"].shape[1:] == (3, 5, 5) and observation["image"].max() <= 1
        return self.dropout(self.layer(observation["cue"]).tanh())


def cued():
    space = Dict(cue=Discrete(3), image=Box(0, 255, (5, 5, 3), np.uint8))
    return Bandit(space, Discrete(3), lambda seen, action: action == seen["cue"])


@pytest.mark.parametrize(
    "network",
    [
        lambda: {"actor": Reader(), "critic": Reader},
        lambda: {"encoder": Reader, "share_encoder": True, "actor": nn.Linear(8, 3)},
        lambda: {"encoder": {"class_path": f"{__name__}.Reader", "init_args": {"width": 5}}},
        lambda: {"encoder": Reader(), "memory": "gru"},
    ],
    ids=["bodies", "shared", "by path", "with memory"],
)
def test_custom_networks_learn(network):
    module = learn(cued, 2500, learning_rate=[0.007, 0], network=network())
    assert module.evaluate(20).mean_return == 1


def test_a_shared_encoder_belongs_to_the_actors_adam():
    module = fit(small(cued, network={"encoder": (encoder := Reader()), "share_encoder": True}))
    held = [set(o.param_groups[0]["params"]) for o in module.trainer.optimizers]
    assert [encoder.layer.weight in parameters for parameters in held] == [True, False]


def test_a_network_given_as_an_object_is_asked_for_again():
    path = save(module := fit(small(network={"actor": nn.Linear(4, 2)})))
    with pytest.raises(PPOError, match="network.actor held a Python object.*Give it again"):
        PPOModule.load_from_checkpoint(path)
    loaded = PPOModule.load_from_checkpoint(path, network={"actor": nn.Linear(4, 2)})
    assert torch.equal(weights(loaded), weights(module))


@pytest.mark.parametrize(
    ("network", "message"),
    [
        ({"actor": nn.Linear(9, 2)}, r"network.actor must turn its input, \['batch', 4\]"),
        ({"critic": "torch.nn.Linear"}, "network.critic cannot be made"),
        ({"encoder": "torch.nn.Nothing"}, "network.encoder: cannot import"),
        ({"critic_only_keys": ["secret"]}, "critic_only_keys names 'secret'"),
    ],
)
def test_a_network_that_does_not_fit_is_explained(network, message):
    with pytest.raises(PPOError, match=message):
        small(network=network)


def test_the_critic_alone_sees_privileged_keys(engine):
    def env():
        space = Dict(public=UNIT, secret=Discrete(2))
        return Bandit(space, UNIT, lambda seen, action: 10 * seen["secret"])

    module = learn(env, 3000, engine=engine, network={"critic_only_keys": ["secret"]})
    seen = [{"public": [0.5], "secret": secret} for secret in (0, 1)]
    assert [module.predict_value(one) for one in seen] == pytest.approx([0, 10], abs=0.5)
    assert len({module.predict(one)[0].item() for one in [*seen, {"public": [0.5]}]}) == 1


def test_the_default_networks_start_as_documented():
    module = small("Pendulum-v1")
    first, _, hidden, _, last = module.actor.body
    torch.testing.assert_close(hidden.weight @ hidden.weight.T, 2 * torch.eye(64))
    assert last.weight.norm().item() == pytest.approx(0.01) and not first.bias.any()
    assert module.actor.log_std.tolist() == [-0.5]
    assert not set(module.actor.parameters()) & set(module.critic.parameters())
