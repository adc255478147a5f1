"""Acting and updating compute the same function, and both engines make the same update."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import nn
from torch.utils.checkpoint import checkpoint

from ppo_lightning import PPOError, PPOModule
from ppo_lightning.policy import encoders
from tests.support.envs import UNIT, Bandit
from tests.support.running import fit, learn, small, watch, weights


def with_layer(layer):
    return lambda: nn.Sequential(nn.LazyLinear(16), layer(), nn.Tanh(), nn.LazyLinear(1))


LAYERS = [lambda: nn.BatchNorm1d(16), lambda: nn.Dropout(0.2)]


@pytest.mark.parametrize("engine", ["auto", "torch"])
@pytest.mark.parametrize("layer", LAYERS)
def test_the_first_ratio_is_one_with_batch_norm_or_dropout(layer, engine):
    network, once = {"actor": with_layer(layer)}, {"n_epochs": 1, "batch_size": None}
    module = small("Pendulum-v1", network=network, engine=engine, total_timesteps=384, **once)
    assert max(watch(module).series("train/approx_kl")) < 1e-7
    assert all(part.training for part in module.modules())


@pytest.mark.parametrize("layer", LAYERS)
def test_they_learn_under_a_kl_limit(layer):
    env = lambda: Bandit(score=lambda seen, action: -abs(action[0] - 0.8 * seen[0]))  # noqa: E731
    module = learn(env, 5000, network={"actor": with_layer(layer)}, target_kl=0.02)
    # Doing nothing scores -0.4.
    assert module.evaluate(50).mean_return > -0.15


class Tally(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.register_buffer("rows", torch.tensor(0))

    def forward(self, features):
        self.rows += len(features) * self.training
        return super().forward(features)


def test_a_layers_own_estimate_takes_in_each_rollout_once_unless_it_is_frozen():
    layers = Tally(), Tally().eval(), Tally().requires_grad_(False)
    network = {"actor": nn.Sequential(*layers, norm := nn.BatchNorm1d(1))}
    fit(small(Bandit, network=network, total_timesteps=384, batch_size=127))
    assert [int(layer.rows) for layer in layers] == [384, 0, 0]
    assert norm.running_var == 1 != norm.weight


class AlwaysDrops(nn.Module):
    def forward(self, features):
        return nn.functional.dropout(features, 0.2)


@pytest.mark.parametrize(
    "layer", [AlwaysDrops, lambda: nn.BatchNorm1d(16, track_running_stats=False)]
)
def test_an_actor_that_is_no_function_of_the_observation_is_refused(layer):
    with pytest.raises(PPOError, match="other outputs for the same observation"):
        fit(small("Pendulum-v1", network={"actor": with_layer(layer)}))


def test_a_trained_network_is_not_spoiled_by_the_first_statistics():
    def actor(trained):
        layer = nn.Sequential(nn.Linear(1, 2), nn.Linear(2, 1))
        layer[0].weight.data *= 1 + 9 * trained
        return {"actor": layer}

    far = lambda: Bandit(Box(2, 3, (1,)))  # noqa: E731
    assert fit(small(far, network=actor(trained=False))).env_steps == 128
    with pytest.raises(PPOError, match="trained before this run.*normalize.frozen"):
        fit(small(far, network=actor(trained=True)))
    assert fit(small(far, network=actor(True), normalize={"frozen": False})).env_steps == 128


def penalty(module, outputs):
    slopes = torch.autograd.grad(
        outputs.log_probs.sum() + outputs.values.sum(),
        [p for p in module.parameters() if p.requires_grad],
        create_graph=True,
        allow_unused=True,
    )
    return 1e-3 * sum(slope.square().sum() for slope in slopes if slope is not None)


def slope_at_the_features(module, outputs):
    (slope,) = torch.autograd.grad(outputs.log_probs.sum(), outputs.features, create_graph=True)
    return 100 * slope.square().sum()


def hooked_features(module, outputs):
    outputs.features.register_hook(lambda gradient: -gradient)
    return outputs.features.square().mean()


def hooked_distribution(module, outputs):
    outputs.distribution.categoricals.log_probs.register_hook(torch.zeros_like)
    return outputs.distribution.continuous.mean.square().mean()


def measured_by_backward(module, outputs):
    module.zero_grad()
    outputs.values.sum().backward(retain_graph=True)
    return module.critic.body[0].weight.grad.norm().item() * outputs.entropy.mean() / 100


def slope_that_may_be_missing(module, outputs):
    mean = outputs.distribution.continuous.mean
    (slope,) = torch.autograd.grad(
        outputs.log_probs.sum(), mean, create_graph=True, materialize_grads=True
    )
    return slope.square().mean()


def with_errors_swallowed(module, outputs):
    try:
        return penalty(module, outputs)
    except Exception:
        return torch.zeros(())


def grid():
    actions = Dict(pick=Discrete(3), push=UNIT)
    return Bandit(Box(0, 9, (4, 4, 2), np.uint8), actions, length=4)


def assert_the_same_update(cls, env, first_engine, **settings):
    fused, autograd = (
        small(env, cls, engine=engine, learning_rate=1e-3, total_timesteps=256, **settings)
        for engine in (first_engine, "torch")
    )
    before = weights(fused)
    ours, theirs = weights(fit(fused)) - before, weights(fit(autograd)) - before
    assert (ours - theirs).norm() < 2e-3 * theirs.norm()
    return fused.calls, autograd.calls


@pytest.mark.parametrize(
    "term",
    [
        penalty,
        slope_at_the_features,
        hooked_features,
        hooked_distribution,
        measured_by_backward,
        slope_that_may_be_missing,
        with_errors_swallowed,
    ],
)
@pytest.mark.parametrize("trusted_after", [256, 1])
def test_a_loss_may_do_anything_in_any_minibatch(term, trusted_after, monkeypatch):
    monkeypatch.setattr("ppo_lightning.fused.derivative_guard.TRUSTED_AFTER", trusted_after)

    class Sometimes(PPOModule):
        calls = 0

        def loss(self, minibatch, outputs):
            self.calls, terms = self.calls + 1, super().loss(minibatch, outputs)
            # The third minibatch of each pass, however often it is shown.
            is_due = seen.setdefault((self, *minibatch.rows.tolist()), len(seen)) % 4 == 2
            return terms | ({"own": term(self, outputs)} if is_due else {})

    seen, actions = {}, grid().action_space
    calls = assert_the_same_update(Sometimes, lambda: Bandit(UNIT, actions), "auto")
    # A trusted loss may be called once more, if its first derivative is only noticed afterwards.
    assert calls in {(17, 16), (17 + (trusted_after == 1), 16)}


def weight_penalty(module, outputs):
    return module.critic.body[0].weight.square().sum()


def checkpointed(module, outputs):
    def scaled(values):
        return values.mean() * weight_penalty(module, outputs)

    return checkpoint(scaled, outputs.values, use_reentrant=True)


def slope_of_its_own_term(module, outputs):
    (slope,) = torch.autograd.grad(outputs.values.pow(3).sum(), outputs.values, create_graph=True)
    return slope.mean()


def hooked_values(module, outputs):
    outputs.values.register_hook(lambda gradient: -gradient)
    return outputs.values.mean()


@pytest.mark.parametrize(
    "term", [weight_penalty, checkpointed, slope_of_its_own_term, hooked_values]
)
@pytest.mark.parametrize("trusted_after", [256, 1])
def test_a_loss_that_leaves_the_networks_derivatives_alone_stays_fused(
    term, trusted_after, monkeypatch
):
    monkeypatch.setattr("ppo_lightning.fused.derivative_guard.TRUSTED_AFTER", trusted_after)

    class WithTerm(PPOModule):
        calls = 0

        def loss(self, minibatch, outputs):
            self.calls += 1
            return super().loss(minibatch, outputs) | {"own": term(self, outputs)}

    calls = assert_the_same_update(WithTerm, "Pendulum-v1", "fused")
    assert calls in {(16, 16), (16 + (trusted_after == 1), 16)}


@pytest.mark.parametrize("env", [grid, "Pendulum-v1"])
def test_only_what_a_loss_reaches_takes_a_step(env):
    class InTurn(PPOModule):
        calls = 0

        def loss(self, minibatch, outputs):
            self.calls += 1
            own = {"entropy": outputs.entropy.mean(), "features": outputs.features.square().mean()}
            terms = [*[*super().loss(minibatch, outputs).items()][:2], *own.items()]
            return dict([terms[self.calls % 4]])

    calls = assert_the_same_update(InTurn, env, "fused", network={"share_encoder": True})
    assert calls == (16, 16)


def test_a_layer_that_the_kernels_do_not_know_is_never_skipped(monkeypatch):
    stock = encoders.cnn

    def with_one_more(*args):
        cnn, width = stock(*args)
        return cnn.append(nn.Softsign()), width

    monkeypatch.setattr(encoders, "cnn", with_one_more)
    auto, autograd = (fit(small(grid, engine=engine)) for engine in ("auto", "torch"))
    torch.testing.assert_close(weights(auto), weights(autograd), rtol=0, atol=2e-5)
