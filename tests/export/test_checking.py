"""A file is written only after it has given the same actions as `predict`."""

import copy
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

from ppo_lightning import PPOError
from ppo_lightning.fused.graph.operations.tanh import Tanh
from tests.support.envs import Bandit
from tests.support.graphs import Through, compiled, module_with
from tests.support.running import small

ENDINGS = [".py", ".c", ".pt2", ".onnx"]


def differs_when_traced(_, x):
    is_traced = x.float() is not x
    return -x if is_traced else x


class DiffersWhenExported(nn.Linear):
    def forward(self, x):
        return super().forward(-x if torch.compiler.is_exporting() else x)


def wrong_module(ending, actions=None):
    actor = (
        Through(differs_when_traced, 8) if ending in (".py", ".c") else DiffersWhenExported(3, 2)
    )
    actions = actions or Box(-9, 9, (2,))
    module = small(lambda: Bandit(Box(990, 1010, (3,)), actions), network={"actor": actor})
    module.fit_statistics(np.random.default_rng(0).normal(1000, 2, (50, 3)))
    return module


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_file_that_computes_another_function_is_not_written(ending):
    (path := Path(f"policy{ending}")).write_text("earlier")
    with pytest.raises(PPOError, match="another function than predict, since action is"):
        wrong_module(ending).export(path)
    assert path.read_text() == "earlier"


@pytest.mark.parametrize("ending", [".py", ".c", ".pt2"])
def test_nor_is_one_that_picks_other_categories(ending):
    with pytest.raises(PPOError, match="another function than predict"):
        wrong_module(ending, Discrete(2)).export(f"policy{ending}")


def test_the_c_itself_is_run(monkeypatch):
    monkeypatch.setattr(Tanh, "c", Tanh.c.replace("tanhf", "sinf"))
    with pytest.raises(PPOError, match="another function than predict"):
        small("Pendulum-v1").export("policy.c")


def test_an_actor_that_draws_noise_is_refused():
    module = module_with(Through(lambda _, x: x + torch.randn_like(x), 8))
    with pytest.raises(PPOError, match="predict itself does not repeat"):
        module.export("policy.pt2")


@pytest.mark.parametrize(
    ("ending", "said"),
    [(".c", "no cc, gcc or clang.*Only the graph"), (".onnx", "not installed. Only the torch")],
)
def test_without_its_runtime_what_can_be_checked_is_and_the_rest_is_said(ending, said, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.warns(UserWarning, match=f"written but not run.*{said}"):
        small().export(path := Path(f"policy{ending}"))
    assert path.exists()
    with pytest.raises(PPOError, match="another function than predict"):
        wrong_module(ending).export(path)


def test_ties_and_rounding_are_no_difference_and_no_generator_moves():
    tied, far = small(), small(lambda: Bandit(Box(-np.inf, np.inf, (30,))))
    tied.actor.body[-1].weight.data *= 1e-6
    far.fit_statistics(np.random.default_rng(0).normal(1e5, 0.1, (50, 30)))
    before = copy.deepcopy((torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()))
    for ending in ".py", ".c", ".pt2":
        with warnings.catch_warnings(action="error", category=UserWarning):
            tied.export(f"tied{ending}")
            far.export(f"far{ending}")
    assert before == (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist())


def test_c_standardises_a_large_mean_as_predict_does():
    module = module_with(nn.Linear(3, 2), Box(-np.inf, np.inf, (3,)))
    module.fit_statistics(seen := np.random.default_rng(0).normal(1e5, 0.1, (50, 3)).astype("f"))
    compiled(module)(seen[0], action := np.zeros(2, np.float32))
    np.testing.assert_allclose(action, module.predict(seen[0])[0], atol=1e-5)
