"""`16-mixed`, with a scaler on the CPU."""

import contextlib

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision

from ppo_lightning import PPOModule
from tests.support.games import Shifts
from tests.support.running import fit, small, weights


class OnlyScaled(MixedPrecision):
    """In float32 a scale of a power of 2 is exact, so the run must equal one without it."""

    def __init__(self, **options):
        super().__init__("16-mixed", "cpu", torch.amp.GradScaler("cpu", **options))

    def forward_context(self):
        return contextlib.nullcontext()


@pytest.mark.parametrize(
    "settings",
    [
        {"max_grad_norm": None},
        {"max_grad_norm": 0.01},
        {"env": Shifts, "agents": {"groups": {"one": ["a"], "other": ["b", "c"]}}},
    ],
)
def test_a_scale_that_changes_leaves_the_update_as_it_is(settings):
    plugin = OnlyScaled(init_scale=4, growth_interval=1)
    scaled = fit(small(**settings), plugins=[plugin])
    plain = fit(small(engine="torch", **settings))
    torch.testing.assert_close(weights(scaled), weights(plain), rtol=0, atol=1e-6)
    assert plugin.scaler.get_scale() > 4


def test_an_overflow_in_one_network_skips_both_steps_and_halves_the_scale_once():
    class Overflowing(PPOModule):
        def on_after_backward(self):
            self.actor.body[0].weight.grad[0, 0] = torch.nan

    before = weights(module := small(cls=Overflowing, n_epochs=1, batch_size=None))
    fit(module, plugins=[plugin := OnlyScaled(init_scale=1024)])
    assert torch.equal(weights(module), before) and plugin.scaler.get_scale() == 512


def test_a_frozen_critic_trains_in_half_precision():
    module = small()
    before = weights(module.actor), weights(module.critic.requires_grad_(False))
    scaler = torch.amp.GradScaler("cpu", init_scale=16)
    fit(module, plugins=[MixedPrecision("16-mixed", "cpu", scaler)])
    assert not torch.equal(weights(module.actor), before[0])
    assert torch.equal(weights(module.critic), before[1])
