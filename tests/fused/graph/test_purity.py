"""However a network reads a value that changes, it learns as it does under autograd."""

import abc
import functools
import logging
import types
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.nn import functional

from ppo_lightning import PPOError
from tests.support.envs import Bandit
from tests.support.graphs import Through, assert_agrees_with_autograd, module_with
from tests.support.processes import on_two_ranks
from tests.support.running import fit, small, weights


class Dial:
    value = 0.0

    def read(self):
        return self.value

    __call__ = read

    def turn(self, value):
        self.value = value


def scaled_by(read, **parts):
    return Through(lambda own, x: x * read(own), 8, **parts)


# Each gives an actor, and a function that changes what it computes.


def a_bound_method():
    # A module has an attribute of the same name as the one that the method reads.
    return scaled_by(lambda own: own.mix(), mix=(dial := Dial()).read, value=0.0), dial.turn


def a_method_of_another_module():
    class Other(Dial, nn.Module): ...

    return scaled_by(lambda own: own.mix(), mix=(dial := Other()).read, value=0.0), dial.turn


def a_class_method():
    class Own(Dial):
        read = classmethod(Dial.read)

    actor = scaled_by(lambda own: own.mix(), mix=Own.read, value=0.0)
    return actor, functools.partial(setattr, Own, "value")


def a_callable():
    return scaled_by(lambda own: own.mix(), mix=(dial := Dial())), dial.turn


def a_partial():
    mix = functools.partial(Dial.read, dial := Dial())
    return scaled_by(lambda own: own.mix(), mix=mix), dial.turn


def a_method_of_a_dict():
    box = {"x": 0.0}
    return scaled_by(lambda own: own.get("x"), get=box.get), lambda value: box.update(x=value)


def a_closure():
    value = 0.0

    def turn(new):
        nonlocal value
        value = new

    return scaled_by(lambda _: value), turn


def a_keyword_default():
    dial = types.SimpleNamespace(value=0.0)

    def read(_, *, dial=dial):
        return dial.value

    return scaled_by(read, value=0.0), functools.partial(setattr, dial, "value")


def a_replaced_default():
    def read(_, value=0.0):
        return value

    return scaled_by(read), lambda value: setattr(read, "__defaults__", (value,))


def replaced_code():
    def read(_):
        return 0.0

    return scaled_by(read), lambda _: setattr(read, "__code__", (lambda _: 1.0).__code__)


def a_functions_attribute():
    def read(_):
        return read.value

    read.value = 0.0
    return scaled_by(read, value=0.0), functools.partial(setattr, read, "value")


def a_number_with_operators():
    class Scheduled(Dial, float):
        def __mul__(self, other):
            return self.value * other

    return scaled_by(lambda own: own.mix * 1, mix=(dial := Scheduled())), dial.turn


def a_named_tuple():
    class Config(NamedTuple):
        unused: int
        size = property(lambda _: dial.value)

    dial = Dial()
    return scaled_by(lambda own: own.config.size, config=Config(0)), dial.turn


def an_item_among_parameters():
    items = nn.ParameterDict({"mix": (box := [0.0])})
    return scaled_by(lambda own: own.items["mix"][0], items=items), lambda v: box.insert(0, v)


def a_class_attribute_that_is_added_later():
    class Base(Through):
        mix = 0.0

    class Own(Base): ...

    return Own(lambda own, x: x * own.mix, 8), functools.partial(setattr, Own, "mix")


def a_buffer_as_an_argument():
    actor = Through(lambda own, x: functional.leaky_relu(x, own.slope), 8)
    actor.register_buffer("slope", torch.tensor(0.0), persistent=False)
    return actor, actor.slope.fill_


def with_layer(layer):
    return Through(lambda own, x: own.layer(x), 8, layer=layer)


def a_tensor_in_a_stock_layer():
    return with_layer(nn.ELU(alpha := torch.tensor(0.0))), alpha.fill_


def a_property_that_a_stock_layer_reads():
    class Leaky(nn.LeakyReLU):
        negative_slope = property(lambda _: dial.value, lambda *_: None)

    dial = Dial()
    return with_layer(Leaky()), dial.turn


def a_special_method():
    class Growing(nn.Sequential):
        def __iter__(self):
            return iter([*self.children()][: int(dial.value)])

    dial = Dial()
    return with_layer(Growing(nn.Tanh())), dial.turn


def a_wrapped_forward():
    class Scaled(nn.Identity):
        @functools.wraps(nn.Identity.forward)
        def forward(self, x):
            return x * dial.value

    dial = Dial()
    return with_layer(Scaled()), dial.turn


def a_method_that_a_stock_layer_calls():
    class Scaled(nn.Conv2d):
        def _conv_forward(self, x, weight, bias):
            return functional.conv2d(x, weight, bias) * dial.value

    dial, layer = Dial(), Scaled(2, 2, 1)
    return Through(lambda own, x: own.layer(x.view(-1, 2, 2, 2)), 8, layer=layer), dial.turn


WAYS = [value for name, value in [*globals().items()] if name.startswith(("a_", "an_", "replaced"))]


@pytest.mark.parametrize("way", WAYS)
def test_a_change_is_followed(way):
    def train(engine):
        torch.manual_seed(0)
        actor, turn = way()
        module = small(network={"actor": actor}, engine=engine, total_timesteps=256)
        hook = LambdaCallback(on_train_batch_end=lambda *_: turn(1.0))
        return weights(fit(module, hook))

    torch.testing.assert_close(train("auto"), train("torch"), rtol=0, atol=2e-5)


def swaps(own, x):
    own.layers[0], own.layers[1] = own.layers[1], own.layers[0]
    return own.layers[0](x)


def counts_in_training(own, x):
    if own.training:
        steps = own.steps
        steps += 1
    return x


def matches(_, x):
    match x:
        case Through():
            return x
    return x.tanh()


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (swaps, "change their own layers"),
        (counts_in_training, "use the buffer steps"),
        (matches, "not known to be safe"),
        (lambda _, x: x if torch.rand(()) < 2 else -x, "uses rand"),
    ],
)
def test_other_state_is_refused(function, cause):
    actor = Through(function, 8, layers=nn.ModuleList([nn.Tanh(), nn.ReLU()]), rand=0)
    actor.register_buffer("steps", torch.zeros(1))
    with pytest.raises(PPOError, match=cause):
        fit(small(network={"actor": actor}, engine="fused"))


class Mixin:
    def squash(self, x, *, twice=True):
        return functional.tanh(torch.nn.functional.sigmoid(x)) if twice else x


class Ordinary(Mixin, nn.Linear, abc.ABC, Generic[TypeVar("T")]):
    gain = 2

    def __init__(self):
        super().__init__(8, 8)
        self.scale, self.act, self.bound, self.cuts = np.sqrt(2), torch.relu, self.squash, (2, 5)
        self.heads = nn.ModuleDict({f"h{k}": nn.Linear(8, 8) for k in range(2)})
        self.norm = nn.LayerNorm(8)

    def __repr__(self):
        return str(id(self))

    def values(self):
        print("This is not part of the forward pass.")

    @property
    def factor(self):
        return self.scale / self.gain

    @staticmethod
    def negate(x):
        return -x

    def forward(self, x):
        parts = {"first": super().forward(x), "second": nn.Linear.forward(self, x)}
        parts["sum"] = sum(self.heads[f"h{k}"](x) for k in range(2))
        start, stop = self.cuts
        found = [self.bound(self.norm(parts[key])) * self.factor for key in sorted(parts)]
        found.append(
            self.act(self.negate(functional.linear(x, self.weight.contiguous())))[:, start:stop]
        )
        return torch.cat(found, 1)


def test_ordinary_python_stays_on_the_kernels():
    assert_agrees_with_autograd(module_with(with_layer(Ordinary())), 5, 1)


def by_identity(_, x):
    """No rule catches this: a trace's stand-in is another object after `float`, a tensor is not."""
    return x.tanh() if x.float() is x else x


@pytest.mark.parametrize(("role", "name"), [("actor", "outputs"), ("critic", "values")])
def test_a_wrong_trace_is_caught_before_it_is_learned_with(role, name, caplog):
    network = {role: lambda: Through(by_identity, 8)}
    with caplog.at_level(logging.INFO, "lightning.pytorch"):
        auto = fit(small(network=network, total_timesteps=256))
    assert caplog.text.count("Engine: torch, because on this run's observations") == 1
    assert f"in the {role}'s {name}" in caplog.text
    if role == "critic":
        autograd = fit(small(network=network, total_timesteps=256, engine="torch"))
        torch.testing.assert_close(weights(auto), weights(autograd), rtol=0, atol=2e-5)
    with pytest.raises(PPOError, match="cannot serve.*kernels and PyTorch differ"):
        fit(small(network=network, engine="fused"))


def test_so_is_a_later_one():
    critic = Through(lambda own, x: by_identity(own, x) if own.is_late else x, 8, is_late=False)
    hook = LambdaCallback(on_train_batch_end=lambda *_: setattr(critic, "is_late", True))
    module = small(network={"critic": critic}, engine="fused", total_timesteps=256)
    with pytest.raises(PPOError, match="kernels and PyTorch differ"):
        fit(module, hook)
    assert module.env_steps == 128


def train_with_a_wrong_trace_on_rank_1(rank, engine):
    function = by_identity if rank else lambda _, x: x.tanh()
    module = small(network={"critic": lambda: Through(function, 8)}, engine=engine)
    return weights(fit(module, strategy="ddp", devices=2)).tolist()


def test_two_processes_leave_a_wrong_trace_together():
    first, second = on_two_ranks(train_with_a_wrong_trace_on_rank_1, "auto")
    assert first == second
    assert first == pytest.approx(
        on_two_ranks(train_with_a_wrong_trace_on_rank_1, "torch")[0], abs=2e-5
    )


def test_large_raw_observations_are_no_mismatch():
    env = lambda: Bandit(Box(-1e5, 1e5, (40,)), length=5)  # noqa: E731
    module = small(env, engine="fused", normalize={"observations": False})
    assert fit(module).env_steps == 128
