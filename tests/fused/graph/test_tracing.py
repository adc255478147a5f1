"""A user's network runs on the kernels only where its trace is sure to stand for it."""

import random
import types

import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.nn import functional

from ppo_lightning import PPOError, PPOModule
from tests.support.envs import Bandit
from tests.support.graphs import Through, assert_exports_agree, module_with
from tests.support.running import fit, small, weights

SETTINGS = {"total_timesteps": 384, "learning_rate": 1e-3}


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.drop, self.skips = nn.LayerNorm(width), nn.Dropout(0.1), True
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        h = self.down(self.drop(functional.gelu(self.up(self.norm(x)))))
        if self.skips:
            h += x
        return h


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.entry, self.blocks = nn.LazyLinear(16), nn.ModuleList(Block(16) for _ in range(2))

    def forward(self, seen):
        x = self.entry(self.joined(seen))
        for block in self.blocks:
            x = block(x)
        return x

    def joined(self, seen):
        return seen


class OfADict(Residual):
    def joined(self, seen):
        return torch.cat([part.flatten(1) for part in seen.values()], 1)


def nested():
    return Bandit(Dict(a=Box(-1, 1, (2, 3)), b=Discrete(4)), Discrete(3), length=5)


def assert_learns_as_autograd(make, *callbacks, engine="fused"):
    ours, theirs = (fit(make(engine=e, **SETTINGS), *callbacks) for e in (engine, "torch"))
    torch.testing.assert_close(weights(ours), weights(theirs), rtol=0, atol=5e-5)
    return ours, theirs


@pytest.mark.parametrize(
    ("env", "network"),
    [
        ("Pendulum-v1", {"actor": Residual, "critic": Residual}),
        (nested, {"actor": OfADict}),
        (nested, {"encoder": OfADict, "share_encoder": True, "memory": "gru"}),
    ],
)
def test_a_residual_block_trains_on_the_fused_engine(env, network):
    assert_learns_as_autograd(lambda **settings: small(env, network=network, **settings))


def test_it_exports_to_numpy_and_c():
    assert_exports_agree(fit(module_with(Residual, normalize={"frozen": True}), max_epochs=1))


SCALE, CALLS, CONFIG = 1.0, [], types.SimpleNamespace(scale=2.0)


def counts(network, x):
    network.calls = network.calls + 1
    return x


def records(network, x):
    CALLS.append(1)
    return x


def counts_in_a_buffer(network, x):
    network.steps[0] += 1
    return x


def without_gradients(network, x):
    with torch.no_grad():
        held = x.tanh()
    return x + held


def overwrites(network, x):
    kept = x
    x += x.tanh()
    return x + kept


def divides_in_place(network, x):
    kept = x
    x /= 2
    return x + kept


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (counts, "sets calls, which is a side effect"),
        (counts_in_a_buffer, "does not support item assignment"),
        (lambda network, x: x if network.steps else x.tanh(), "control flow"),
        (records, "reads CALLS, which may change"),
        (lambda _, x: x * CONFIG.scale, "reads CONFIG, which may change"),
        (lambda _, x: x if random.random() < 2 else x.tanh(), "reads random"),
        (lambda _, x: x if torch.rand(()) < 2 else x.tanh(), "uses rand"),
        (lambda _, x: x.tanh() if isinstance(x, torch.Tensor) else x, "calls isinstance"),
        (lambda _, x: x if x.shape[0] > 0 else x.tanh(), "control flow"),
        (lambda _, x: x.tanh() if x[0, 0] > 1e9 else x, "control flow"),
        (without_gradients, "uses no_grad"),
        (overwrites, "after changing it in place"),
        (divides_in_place, "after changing it in place"),
        (lambda _, x: x.sin(), "uses sin"),
        (lambda _, x: x + x[:, :1], "do not know add as it is used"),
        (lambda network, x: network.other(x), "do not know softsign|do not know abs"),
    ],
)
def test_what_a_trace_would_freeze_or_skip_goes_through_autograd(function, cause):
    def make(**settings):
        actor = Through(function, 8, calls=0, other=nn.Softsign())
        actor.register_buffer("steps", torch.zeros(1))
        return small(network={"actor": actor}, **settings)

    with pytest.raises(PPOError, match=f"'fused' cannot serve.*({cause})"):
        fit(make(engine="fused"))
    with pytest.raises(PPOError, match=f"cannot hold this policy.*({cause}).*.onnx"):
        make().export("policy.py")


def test_a_side_effect_happens_at_every_call():
    def calls(engine):
        actor = Through(counts, 8, calls=0)
        fit(small(network={"actor": actor}, engine=engine))
        return actor.calls

    assert calls("auto") == calls("torch") > 32 + 8


@pytest.mark.parametrize("change", ["attribute", "global"])
def test_what_changes_between_updates_is_followed(change, monkeypatch):
    def act(trainer, module, *_):
        is_late = module.env_steps > 0
        if change == "attribute":
            module.actor.body.block.skips = not is_late
        else:
            monkeypatch.setitem(globals(), "SCALE", 1.0 - 2 * is_late)

    def actor():
        return Through(lambda own, x: own.block(x) * SCALE, 8, block=Block(8))

    hook = LambdaCallback(on_train_start=act, on_train_batch_start=act)
    assert_learns_as_autograd(lambda **settings: small(network={"actor": actor}, **settings), hook)


def test_so_is_what_a_loss_changes_within_one():
    class Flips(PPOModule):
        def loss(self, minibatch, outputs):
            self.actor.body[0].blocks[0].skips ^= True
            return super().loss(minibatch, outputs)

    network = {"actor": Residual}
    assert_learns_as_autograd(lambda **own: small(cls=Flips, network=network, **own), engine="auto")


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adam])
def test_frozen_layers_weight_decay_and_parameter_groups_stay_on_the_fused_engine(kind):
    class Own(PPOModule):
        def configure_optimizers(self):
            self.actor.body[2].requires_grad_(False)
            first = {"params": self.actor.parameters(), "lr": 3e-3, "betas": (0.8, 0.9)}
            groups = [first, {"params": self.critic.body[2:].parameters()}]
            return kind(groups, eps=1e-5, weight_decay=0.5)

    ours, _ = assert_learns_as_autograd(lambda **settings: small("Pendulum-v1", Own, **settings))
    assert torch.equal(weights(ours.actor.body[2]), weights(small("Pendulum-v1").actor.body[2]))
