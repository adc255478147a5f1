"""A user's change takes effect or is refused, whenever it is made and whichever engine runs."""

import copy
import logging
import warnings

import pytest
import torch
from lightning import Callback
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from ppo_lightning import PPOError, PPOModule
from tests.support.processes import on_two_ranks
from tests.support.running import differences, fit, fit_and_save, small, watch, weights


class At(Callback):
    """Calls `changes[n](module)` in `hook`, once the run has taken n steps."""

    def __init__(self, changes, hook="on_train_epoch_start"):
        self._changes = changes
        setattr(self, hook, self._change)

    def _change(self, trainer, module, *_):
        self._changes.get(module.env_steps, lambda _: None)(module)


def halve_the_actor(module):
    vector = parameters_to_vector(module.actor.parameters())
    vector_to_parameters(vector / 2, module.actor.parameters())


def damp_adam(module):
    for optimizer in module.trainer.optimizers:
        stored = copy.deepcopy(optimizer.state_dict())
        for state in stored["state"].values():
            state["exp_avg_sq"] += 1
        optimizer.load_state_dict(stored)


def replace_a_layer(module):
    with module.seeded():
        module.critic.body[-1] = nn.Linear(64, 1)


def tie_two_layers(module):
    module.critic.body[2] = module.actor.body[2]


def set_option(name, value):
    return lambda module: module.trainer.optimizers[0].param_groups[0].update({name: value})


def double_gradient(module):
    module.actor.body[0].weight.register_hook(lambda gradient: -gradient)


CHANGES = {
    "freeze": lambda module: module.actor.requires_grad_(False),
    "freeze the spread": lambda module: module.actor.log_std.requires_grad_(False),
    "vector_to_parameters": halve_the_actor,
    "load_state_dict": damp_adam,
    "clear Adam": lambda module: module.trainer.optimizers[1].state.clear(),
    "assign": lambda module: module.load_state_dict(
        small("Pendulum-v1", seed=1).state_dict(), assign=True
    ),
    "replace a layer": replace_a_layer,
    "tie two layers": tie_two_layers,
    "weight decay": set_option("weight_decay", 1.0),
    "betas": set_option("betas", (0.1, 0.5)),
    "forward hook": lambda module: module.critic.register_forward_hook(lambda _, __, out: -out),
    "gradient hook": double_gradient,
    "a method": lambda module: setattr(module, "value_loss", lambda value, *_: value.mean()),
}
SETTINGS = {"env": "Pendulum-v1", "total_timesteps": 384, "learning_rate": 1e-3}


@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_train_batch_start"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_first_rollout_acts_as_on_the_torch_engine(change, hook):
    auto, autograd = (
        weights(fit(small(engine=engine, **SETTINGS), At({128: CHANGES[change]}, hook)))
        for engine in ("auto", "torch")
    )
    torch.testing.assert_close(auto, autograd, rtol=0, atol=3e-5)
    unchanged = weights(fit(small(**SETTINGS)))
    assert len(auto) != len(unchanged) or (auto - unchanged).abs().max() > 5e-4


def test_the_fused_engine_refuses_what_it_would_bypass_and_saves():
    with pytest.raises(PPOError, match="cannot serve.*forward hooks"):
        fit_and_save(small(engine="fused", **SETTINGS), ".", At({128: CHANGES["forward hook"]}))
    assert PPOModule.load_from_checkpoint("checkpoints/last.ckpt").env_steps == 128


def test_a_change_in_the_middle_of_a_fused_update_is_refused():
    class Meddling(PPOModule):
        def advantages(self, *args):
            halve_the_actor(self)
            return super().advantages(*args)

    with pytest.raises(PPOError, match="middle of a fused update"):
        fit(small(cls=Meddling))


def unfreeze(module):
    module.actor.requires_grad_(True)


@pytest.mark.parametrize("engine", ["auto", "torch"])
def test_an_actor_that_starts_frozen_takes_a_clean_first_step(engine, caplog):
    """Adam's first step moves each weight by the rate, and its first moment is 0.1 gradients."""
    settings = SETTINGS | {"batch_size": None, "n_epochs": 1, "engine": engine}
    before = weights((module := small(**settings)).actor.requires_grad_(False))
    for parameter in module.actor.parameters():
        parameter.grad = torch.full_like(parameter, 99)
    with caplog.at_level(logging.INFO, "lightning.pytorch"):
        fit(module, At({256: unfreeze}))
    states = module.trainer.optimizers[0].state.values()
    assert (weights(module.actor) - before).abs().max() == pytest.approx(1e-3, rel=0.01)
    assert torch.cat([10 * state["exp_avg"].flatten() for state in states]).norm() <= 0.5
    assert ("Engine: fused" in caplog.text) == (engine == "auto")


def test_freezing_for_a_while_resumes_exactly():
    class Thaw(PPOModule):
        def on_train_epoch_start(self):
            self.actor.body[0].requires_grad_(self.env_steps != 128)

    def train(folder, **options):
        return fit_and_save(small(cls=Thaw, **SETTINGS), folder, **options)

    half = train("parts", max_epochs=2)
    assert not differences(train("whole"), train("parts", ckpt_path=half))


def test_a_replaced_layer_learns_or_the_user_is_told():
    class OwnAdam(PPOModule):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    def fresh_layer(module):
        replace_a_layer(module)
        fresh.append(weights(module.critic.body[-1]))

    fresh = []
    module = fit(small(**SETTINGS), At({128: fresh_layer}))
    assert not torch.equal(weights(module.critic.body[-1]), fresh[0])
    with pytest.warns(UserWarning, match="body.4.weight has become trainable, but no optimiser"):
        fit(small(cls=OwnAdam, **SETTINGS), At({128: replace_a_layer}))


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_a_parameter_added_to_the_actor_is_left_alone(env, engine):
    module = small(env, engine=engine)
    module.actor.extra = nn.Parameter(torch.ones(1))
    assert fit(module).actor.extra.item() == 1
    del module.actor.extra
    assert torch.equal(weights(module), weights(fit(small(env, engine=engine))))


def test_a_parameter_added_to_the_actor_is_trained_by_the_users_loss():
    class Pulling(PPOModule):
        def loss(self, minibatch, outputs):
            return super().loss(minibatch, outputs) | {"pull": self.actor.extra.sum()}

    module = small(cls=Pulling, learning_rate=0.01, max_grad_norm=None)
    module.actor.extra = nn.Parameter(torch.ones(1))
    assert fit(module).actor.extra.item() == pytest.approx(1 - 8 * 0.01, abs=1e-4)


def train_with_a_change(rank, engine, changes):
    changes = {steps: CHANGES.get(name, unfreeze) for steps, name in changes.items()}
    if rank == 0:
        # As `wandb.watch` does, on one rank alone.
        changes[768] = lambda module: module.actor.register_forward_hook(lambda *_: None)
    settings = SETTINGS | {"batch_size": None, "normalize": {"advantages": False}}
    module = small(engine=engine, **settings | {"total_timesteps": 1024})
    return weights(fit(module, At(changes), strategy="ddp", devices=2)).tolist()


@pytest.mark.parametrize("changes", [{256: "freeze", 512: "thaw"}, {256: "replace a layer"}])
def test_two_processes_change_engines_together(changes):
    first, second = on_two_ranks(train_with_a_change, "auto", changes)
    assert first == second
    assert first == pytest.approx(on_two_ranks(train_with_a_change, "torch", changes)[1], abs=3e-5)


def set_rate(module):
    for optimizer in module.trainer.optimizers:
        optimizer.param_groups[0]["lr"] = 0.0


@pytest.mark.parametrize(
    ("hook", "steps", "rates"),
    [
        ("on_train_start", 0, [0, 0, 0]),
        ("on_train_epoch_end", 128, [3e-3, 0, 0]),
        ("on_train_epoch_start", 128, [3e-3, 0, 1e-3]),
        ("on_train_batch_start", 128, [3e-3, 0, 1e-3]),
    ],
)
def test_a_rate_set_in_a_hook_is_used_and_logged(hook, steps, rates, engine):
    module = small(total_timesteps=384, learning_rate=[3e-3, 0], engine=engine)
    seen = [weights(module)]
    keep = At(
        dict.fromkeys([128, 256, 384], lambda m: seen.append(weights(m))), "on_train_batch_end"
    )
    watcher = watch(module, At({steps: set_rate}, hook), keep)
    assert watcher.series("train/learning_rate") == pytest.approx(rates)
    assert [torch.equal(*seen[k : k + 2]) for k in range(3)] == [rate == 0 for rate in rates]


def test_a_rate_that_the_user_holds_survives_a_resume_but_not_a_new_schedule():
    hold = At({128: set_rate}, "on_train_epoch_end")
    path = fit_and_save(small(total_timesteps=256), ".", hold, max_epochs=1)
    for settings, rate in [({}, 0), ({"learning_rate": 0.01}, 0.01)]:
        watcher = watch(small(total_timesteps=256, **settings), ckpt_path=path)
        assert watcher.series("train/learning_rate") == [rate]


@pytest.mark.parametrize(("schedule", "rates"), [([3e-4, 0], [0.02, 0.01]), (0, [0.02, 0.02])])
def test_an_optimisers_own_rate_is_used_and_logged(schedule, rates, engine):
    class OwnRate(PPOModule):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.02)

    settings = {"batch_size": None, "n_epochs": 1, "learning_rate": schedule, "engine": engine}
    watcher = watch(small(cls=OwnRate, total_timesteps=256, **settings))
    assert watcher.series("train/learning_rate") == pytest.approx(rates)
    before = weights(module := small(cls=OwnRate, **settings))
    assert (weights(fit(module)) - before).abs().max() == pytest.approx(0.02, rel=0.01)


class Halving(PPOModule):
    def configure_optimizers(self):
        optimizers = super().configure_optimizers()
        return optimizers, [torch.optim.lr_scheduler.ExponentialLR(o, 0.5) for o in optimizers]


def test_a_scheduler_owns_the_rate_on_either_engine(engine):
    settings = {"total_timesteps": 384, "engine": engine}
    with warnings.catch_warnings(action="error", category=UserWarning):
        watcher = watch(module := small(cls=Halving, learning_rate=[4e-3, 0], **settings))
    assert watcher.series("train/learning_rate") == pytest.approx([4e-3, 2e-3, 1e-3])
    twin = fit(small(learning_rate=[4e-3, 2e-3, 1e-3, 0], **settings))
    torch.testing.assert_close(weights(module), weights(twin))


@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_train_epoch_end"])
def test_a_scheduler_that_is_also_stepped_by_hand_is_refused(hook):
    class ByHand(Halving):
        def lr_scheduler_step(self, *_): ...

    step = At(dict.fromkeys([128, 256], lambda module: module.lr_schedulers()[0].step()), hook)
    with pytest.raises(PPOError, match="ExponentialLR steps once.*override lr_scheduler_step"):
        fit(small(cls=Halving, total_timesteps=384), step)
    watcher = watch(small(cls=ByHand, total_timesteps=384, learning_rate=4e-3), step)
    assert watcher.series("train/learning_rate") == pytest.approx([4e-3, 2e-3, 1e-3])


def test_a_scheduler_that_nothing_could_step_is_refused():
    class Plateau(PPOModule):
        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 4e-3)
            return [optimizer], [torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)]

    with pytest.raises(PPOError, match="ReduceLROnPlateau needs a metric"):
        fit(small(cls=Plateau))
    step = At(dict.fromkeys([128, 256], lambda module: module.lr_schedulers().step(1.0)))
    watcher = watch(small(cls=Plateau, total_timesteps=384), step)
    assert watcher.series("train/learning_rate") == pytest.approx([4e-3, 4e-3, 4e-4])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda module: setattr(module, "policy", small().policy), "policy cannot be replaced"),
        (lambda module: setattr(module, "settings", small(n_steps=9).settings), "are fixed"),
    ],
)
def test_what_cannot_change_during_a_fit_is_refused(change, message):
    with pytest.raises(PPOError, match=message):
        fit(small(), At({0: change}))


def test_what_nothing_would_read_is_refused():
    class Clipping(PPOModule):
        def configure_gradient_clipping(self, *_): ...

    with pytest.raises(PPOError, match="configure_gradient_clipping would never be called"):
        fit(small(cls=Clipping))
    with pytest.raises(PPOError, match="Nothing reads hparams.gamma"):
        fit(small(), At({0: lambda module: module.hparams.update(gamma=0.5)}))
    with warnings.catch_warnings(action="error"):
        small().best = float("nan")


def test_a_training_step_of_ones_own_still_spends_the_budget():
    class Idle(PPOModule):
        def training_step(self, rollout, batch_idx):
            self.optimizers()[0].step()

    module = fit(small(cls=Idle, total_timesteps=384))
    assert (module.env_steps, module.trainer.global_step) == (384, 3)
