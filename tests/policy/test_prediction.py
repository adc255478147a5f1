"""`predict` and its siblings give in NumPy what PyTorch gives, whatever has been changed."""

import copy
import pickle
import threading

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from torch import nn

from ppo_lightning import PPOError
from ppo_lightning.fused import numpy_networks
from ppo_lightning.fused.graph import tracing
from ppo_lightning.policy.shortcut import NumpyShortcut
from tests.export.test_checking import differs_when_traced
from tests.support.envs import Bandit
from tests.support.graphs import Through, module_with
from tests.support.processes import output_of, python
from tests.support.running import ROOT, fit, small
from tests.support.spaces import samples, stack

SEEN = np.random.default_rng(0).normal(size=(6, 3)).astype(np.float32)


def shaken(module):
    for parameter in module.parameters():
        parameter.data += 0.1 * torch.randn(parameter.shape)
    return module


def pendulum():
    module = shaken(small("Pendulum-v1", network={"hidden_sizes": [8, 8]}, engine="torch"))
    module.predict(SEEN), module.predict_value(SEEN)
    return module


def in_pytorch(function, *args, **kwargs):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(NumpyShortcut, "network_for", lambda *_: None)
        return function(*args, **kwargs)


def in_numpy(function, *args, **kwargs):
    """For networks that have been traced. Calling any module fails."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nn.Module, "_call_impl", None)
        return function(*args, **kwargs)


def assert_same(found, expected):
    if isinstance(expected, np.ndarray):
        assert found.flags.c_contiguous
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4)


def assert_current(module):
    for function in module.predict, module.predict_value:
        assert_same(function(SEEN), in_pytorch(function, SEEN))


@pytest.mark.parametrize(
    "network",
    [
        {},
        {"memory": "lstm", "share_encoder": True, "critic_only_keys": ["secret"]},
        {"memory": "gru", "activation": "elu"},
        {"layer_norm": True, "activation": "relu"},
    ],
)
def test_numpy_agrees_with_pytorch_on_keys_masks_memory_and_mixed_actions(network):
    space = Dict(cell=Discrete(3, start=4), place=Box(-9, 9, (2, 2)), secret=Box(0, 1, (1,)))
    actions = Dict(pick=MultiDiscrete([2, 4], start=[1, -1]), push=Box(-1, 3, (2,)))
    module = shaken(small(lambda: Bandit(space, actions), network=network))
    module.fit_statistics(batch := stack(space, samples(space, 20)))
    masks = np.random.default_rng(0).random((20, 6)) < 0.5
    masks[:, [1, 3]] = True
    one, starts = {key: rows[0] for key, rows in batch.items()}, np.arange(20) % 3 == 0
    for seen, mask, start in (batch, masks, starts), (one, masks[0], False), (one, None, None):
        given = {"state": module.predict(seen)[1], "episode_start": start, "action_masks": mask}
        module.predict_value(seen)
        for function in module.predict, module.action_probabilities:
            assert_same(in_numpy(function, seen, **given), in_pytorch(function, seen, **given))
        assert_same(in_numpy(module.predict_value, seen), in_pytorch(module.predict_value, seen))
        twin, given = copy.deepcopy(module), given | {"deterministic": False}
        assert_same(module.predict(seen, **given), in_pytorch(twin.predict, seen, **given))


@pytest.mark.parametrize("rows", [1, 700, 4097])
@pytest.mark.parametrize("activation", ["tanh", "relu", "silu"])
def test_a_batch_of_any_size_gets_what_the_layers_give(activation, rows):
    module = shaken(small("Pendulum-v1", network={"activation": activation}))
    seen = np.random.default_rng(0).normal(size=(rows, 3)).astype(np.float32)
    expected = 2 * module.actor.body(torch.from_numpy(seen)).detach().clamp(-1, 1)
    assert_same(module.predict(seen)[0], expected.numpy())


def narrow(body):
    body[2].weight.data, body[2].bias.data = body[2].weight.data[:4], body[2].bias.data[:4]
    body[4].weight.data = body[4].weight.data[:, :4]


def swap_in_an_equal_bias(body):
    body[4].bias = nn.Parameter(body[4].bias.detach().clone())


CHANGES = {
    "in place": lambda body: body[0].weight.data.mul_(2),
    "new data": lambda body: setattr(body[0].weight, "data", torch.randn(8, 3)),
    "transposed": lambda body: setattr(body[2].weight, "data", body[2].weight.data.T),
    "narrowed": narrow,
    "shared memory": nn.Module.share_memory,
    "new parameter": swap_in_an_equal_bias,
    "no bias": lambda body: setattr(body[0], "bias", None),
    "new layer": lambda body: body.__setitem__(1, nn.ReLU()),
    "further layer": lambda body: body.append(nn.Sigmoid()),
    "unknown layer": lambda body: body.append(nn.Softsign()),
    "lazy layer": lambda body: body.append(nn.LazyLinear(1)),
    "new class": lambda body: setattr(body[1], "__class__", nn.Sigmoid),
    "own forward": lambda body: setattr(body[1], "forward", torch.sin),
    "hook": lambda body: body[2].register_forward_hook(lambda _, x, y: -y),
    "parametrised": lambda body: nn.utils.parametrizations.weight_norm(body[2]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_the_layers_counts_at_once_and_so_do_later_weights(change):
    module = pendulum()
    for network in module.actor, module.critic:
        CHANGES[change](network.body)
    assert_current(module)
    assert_current(shaken(module))


def test_training_loading_statistics_and_precision_count_at_once():
    module = pendulum()
    assert_current(fit(module))
    module.load_state_dict(pendulum().state_dict())
    assert_current(module)
    module.load_state_dict(pendulum().state_dict(), assign=True)
    assert_current(module)
    module.fit_statistics(3 * SEEN + 1)
    assert_current(module)
    with torch.autocast("cpu"):
        assert_current(module)
    assert_current(shaken(module.double()))
    assert_current(shaken(module.float()))
    in_numpy(module.predict, SEEN)


def test_a_copy_follows_its_own_weights():
    module = pendulum()
    for other in copy.deepcopy(module), pickle.loads(pickle.dumps(module)):
        assert_current(shaken(other))
    assert_current(module)


def test_hooks_and_replaced_methods_of_the_policy_are_run():
    module, calls = pendulum(), []
    for register in (
        nn.modules.module.register_module_forward_hook,
        module.policy.head.register_forward_hook,
    ):
        with register(lambda *_: calls.append(None)):
            module.predict(SEEN)
        assert calls
        calls.clear()
        module.predict(SEEN), in_numpy(module.predict, SEEN)
    module.policy.observation_statistics.forward = lambda raw: np.float32(-raw)
    assert_current(module)
    act = module.policy.act
    module.policy.act = lambda *args: calls.append(None) or act(*args)
    module.predict(SEEN)
    assert calls


class Scaled(nn.Linear):
    factor = 1.0

    def forward(self, x):
        return self.factor * super().forward(x)


def test_a_setting_that_keeps_changing_is_followed_and_is_seldom_traced(monkeypatch):
    module, traces = module_with(Scaled(3, 2), Box(-9, 9, (3,))), []
    monkeypatch.setattr(
        numpy_networks, "trace", lambda *args: traces.append(None) or tracing.trace(*args)
    )
    first = module.predict(SEEN)[0]
    for factor in range(2, 50):
        module.actor.body.factor = float(factor)
        assert_same(module.predict(SEEN)[0], factor * first)
    assert len(traces) < 10
    for _ in range(100):
        module.predict(SEEN)
    in_numpy(module.predict, SEEN)


def test_a_trace_that_computes_another_function_is_not_used():
    assert_current(module_with(Through(differs_when_traced, 8), Box(-9, 9, (3,))))


def test_another_thread_can_run_its_modules_during_a_trace(monkeypatch):
    layer, results, create_arg = nn.Linear(3, 1), [], tracing._Tracer.create_arg

    def meanwhile(*args):
        thread = threading.Thread(target=lambda: results.append(layer(torch.zeros(3))))
        thread.start(), thread.join()
        return create_arg(*args)

    monkeypatch.setattr(tracing._Tracer, "create_arg", meanwhile)
    in_numpy(pendulum().predict, SEEN)
    assert results
    assert all(torch.equal(one, layer.bias) for one in results)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e300])
def test_a_number_that_float32_cannot_hold_is_refused(value):
    with pytest.raises(PPOError, match="Cannot predict: observation holds"):
        pendulum().predict(np.array([0, value, 0]))


def test_a_mask_is_needed_as_soon_as_the_policy_has_been_trained_with_one():
    (module := small()).predict(np.zeros(4))
    module.policy.trained_with_masks.fill_(True)
    with pytest.raises(PPOError, match="trained with action masks"):
        module.predict(np.zeros(4))


def test_loading_and_predicting_compiles_nothing():
    script = f"""
import numba, numpy
from ppo_lightning import PPOModule

compiled = []
numba.core.dispatcher.Dispatcher.compile = lambda *args: compiled.append(args)
module = PPOModule.load_from_checkpoint({str(ROOT / "tests/checkpoint/formats/1-pendulum.ckpt")!r})
module.predict(numpy.zeros(3)), module.predict_value(numpy.zeros(3))
print(compiled, bool(module.policy.actor_shortcut.network_for(module.policy)))
"""
    assert output_of(python("-c", script)).endswith("[] True\n")
