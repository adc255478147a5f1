"""`auto` never bypasses anything of the user's."""

import errno
import logging
import os

import numba
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from lightning import Callback
from llvmlite import binding
from numba.core.caching import IndexDataCacheFile

from ppo_lightning import PPOError, PPOModule
from ppo_lightning.fused.kernels import jit
from tests.support.envs import Bandit
from tests.support.processes import in_new_process, output_of, python
from tests.support.running import fit, save, small, weights


class NoPolicyLoss(PPOModule):
    def policy_loss(self, log_ratio, advantage, clip_range):
        return 0 * log_ratio.sum()


class NoValueLoss(PPOModule):
    def value_loss(self, value, target, old_value):
        return 0 * value.sum()


class PlainDescent(PPOModule):
    def configure_optimizers(self):
        return torch.optim.SGD(self.actor.parameters(), 0.1)


class CountSteps(Callback):
    count = 0

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.count += 1


def announced(caplog, module, *callbacks, **options):
    with caplog.at_level(logging.INFO, "lightning.pytorch"):
        fit(module, *callbacks, **options)
    (line,) = {message for message in caplog.messages if message.startswith("Engine:")}
    return line


def test_a_plain_mlp_gets_the_fused_engine(caplog):
    assert announced(caplog, small()).startswith("Engine: fused")


@pytest.mark.parametrize(
    ("cls", "line", "idle", "busy"),
    [
        (NoPolicyLoss, "Engine: fused", "actor", "critic"),
        (NoValueLoss, "Engine: fused", "critic", "actor"),
        (PlainDescent, "torch, because PlainDescent overrides configure_opt", "critic", "actor"),
    ],
)
def test_an_overridden_method_is_used(caplog, cls, line, idle, busy):
    module, fresh = small(cls=cls), small()
    assert line in announced(caplog, module)
    assert torch.equal(weights(getattr(module, idle)), weights(getattr(fresh, idle)))
    assert not torch.equal(weights(getattr(module, busy)), weights(getattr(fresh, busy)))


class GradientPenalty(PPOModule):
    def loss(self, minibatch, outputs):
        slopes = torch.autograd.grad(
            outputs.values.mean(), self.critic.parameters(), create_graph=True, allow_unused=True
        )
        penalty = sum(slope.square().sum() for slope in slopes if slope is not None)
        return super().loss(minibatch, outputs) | {"penalty": torch.as_tensor(penalty)}


def test_a_loss_that_takes_derivatives_moves_the_run_to_the_torch_engine(caplog):
    with caplog.at_level(logging.INFO, "lightning.pytorch"):
        auto = fit(small(cls=GradientPenalty))
    assert "Engine: torch, because the loss takes or hooks derivatives." in caplog.messages
    autograd = fit(small(cls=GradientPenalty, engine="torch"))
    assert auto.trainer.callback_metrics["train/penalty"] > 1
    torch.testing.assert_close(weights(auto), weights(autograd))


def test_the_fused_engine_refuses_a_loss_that_takes_derivatives():
    before = weights(module := small(cls=GradientPenalty, engine="fused"))
    with pytest.raises(PPOError, match="cannot serve this run, because the loss takes or hooks"):
        fit(module)
    assert torch.equal(weights(module), before)


def test_a_run_that_its_loss_has_moved_resumes_exactly():
    def module(steps):
        return small(cls=GradientPenalty, total_timesteps=steps, learning_rate=1e-3)

    resumed = fit(module(256), ckpt_path=save(fit(module(128))))
    assert torch.equal(weights(resumed), weights(fit(module(256))))


def test_a_changed_convolution_is_noticed(caplog):
    grid = Box(0, 1, (5, 5, 3), np.uint8)
    module = small(lambda: Bandit(grid, Discrete(2)))
    module.actor.encoder.cnn[0][1].padding_mode = "circular"
    assert "do not know pad" in announced(caplog, module)


def test_a_callbacks_hook_sees_every_step(caplog):
    assert "CountSteps" in announced(caplog, module := small(), counter := CountSteps())
    # Two optimisers, two passes, four minibatches; and still one global step for the rollout.
    assert (counter.count, module.trainer.global_step) == (16, 1)


def test_an_optimisers_hook_is_called(caplog):
    class Hook(Callback):
        def on_train_start(self, trainer, module):
            trainer.optimizers[1].register_step_post_hook(lambda *_: calls.append(1))

    calls = []
    assert "step hook" in announced(caplog, small(), Hook())
    assert len(calls) == 8


def test_a_forward_hook_is_called(caplog):
    module, calls = small(), []
    module.actor.body[0].register_forward_hook(lambda *_: calls.append(1))
    assert "forward hooks" in announced(caplog, module)
    assert len(calls) == 32 + 8


def test_a_frozen_layer_stays_as_it_is(caplog):
    module = small()
    before = weights(module.actor.body[0].requires_grad_(False))
    assert "Engine: fused" in announced(caplog, module)
    assert torch.equal(weights(module.actor.body[0]), before)


def test_a_replaced_layer_is_noticed(caplog):
    module = small()
    module.critic.body[1] = torch.nn.Hardswish()
    assert "do not know hardswish" in announced(caplog, module)


@pytest.mark.parametrize("precision", ["bf16-mixed", "64-true"])
def test_another_precision_is_obeyed(caplog, precision):
    assert f"precision is {precision}" in announced(caplog, small(), precision=precision)


def pendulum_weights():
    return weights(fit(small("Pendulum-v1", engine="fused"))).tolist()


def test_kernels_that_cannot_be_cached_give_the_cached_ones_weights():
    script = """
import numba.core.caching
def read_only(self): raise PermissionError
numba.core.caching._CacheLocator.ensure_cache_path = read_only
from tests.support.running import fit, small, weights
print(weights(fit(small("Pendulum-v1", engine="fused"))).tolist())
"""
    expected = in_new_process(pendulum_weights)
    os.environ["XDG_CACHE_HOME"] = "cache"
    assert str(expected) in output_of(python("-c", script))


def train_without_compiling():
    numba.config.DISABLE_JIT = 1
    with pytest.raises(PPOError, match="cannot serve this run, because NUMBA_DISABLE_JIT"):
        fit(small(engine="fused"))
    return weights(fit(small())).tolist()


def test_with_numbas_compiler_off_the_torch_engine_serves():
    assert in_new_process(train_without_compiling) == weights(fit(small(engine="torch"))).tolist()


def double(x):
    return 2 * x


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(jit, "_cache_folder", jit._cache_folder.__wrapped__)
    return tmp_path


def test_a_cache_that_is_full_or_cut_short_costs_only_a_compilation(cache, monkeypatch):
    def over_quota(*_):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    with monkeypatch.context() as patch:
        patch.setattr(IndexDataCacheFile, "_open_for_write", over_quota)
        assert jit.kernel(double)(2) == 4
    assert jit.kernel(double)(3) == 6
    (index,) = cache.rglob("*.nbi")
    index.write_bytes(b"")
    assert jit.kernel(double)(4) == 8


def test_unlike_processors_have_their_own_caches(cache, monkeypatch):
    folders = [jit.kernel(double).stats.cache_path for _ in range(2)]
    monkeypatch.setattr(binding, "get_host_cpu_name", lambda: "another")
    assert folders[0] == folders[1] != jit.kernel(double).stats.cache_path
