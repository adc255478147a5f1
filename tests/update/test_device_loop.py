"""A simulator and a policy that share an accelerator: the same results, with no waits."""

import contextlib
import math

import lightning
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from ppo_lightning import PPOError, PPOModule
from ppo_lightning.algorithm.noise import DeviceGenerator
from ppo_lightning.envs.spaces.arrays import as_tensor
from tests.support.device import CUDA, CudasRules, is_far, on_a_stand_in
from tests.support.envs import Bandit
from tests.support.running import Watch, fit, small, watch, weights
from tests.support.simulators import Mjlab, RslRlEnv

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Legged(Mjlab):
    """Its robots fall at any step, and it reports costs, successes and perhaps final states."""

    def __init__(self, gives_finals=False, explodes=False, **kwargs):
        super().__init__(**kwargs)
        self._gives_finals, self._explodes, self._steps = gives_finals, explodes, 0

    def _restart(self, flags):
        # No random numbers, which differ between devices.
        self._final = self.observe()
        self.episode_length_buf *= ~flags
        self._place.masked_fill_(flags, 0)

    def falls(self):
        return self._place > 0.1

    def step(self, actions):
        assert actions.device.type == torch.device(self.device).type
        self._steps += 1
        if self._explodes and self._steps == 3:
            self._place[1:2].fill_(math.nan)
        observations, rewards, fallen, late, extras = super().step(actions)
        extras = extras | {"cost": actions[:, 0].abs(), "success": fallen}
        extras |= {"final_obs": self._final} if self._gives_finals else {}
        return observations, rewards - actions[:, 0] ** 2, fallen, late, extras


@pytest.fixture(params=["stand-in", pytest.param("gpu", marks=needs_gpu)])
def device(request):
    """A context in which "cuda" exists. It gives the Trainer's options."""
    options = {"accelerator": "cuda", "devices": 1}
    return (lambda: contextlib.nullcontext(options)) if request.param == "gpu" else on_a_stand_in


CASES = {
    "plain": ({}, {}),
    "final observations": ({"gives_finals": True}, {}),
    "no autoreset": ({"auto_reset": False}, {}),
    "memory": ({"gives_finals": True}, {"network": {"memory": "gru"}}),
    "the preset": ({}, {"preset": "auto"}),
    "a finite horizon": ({"is_finite_horizon": True}, {"preset": "auto"}),
    "a constraint": ({}, {"constraints": {"cost": 1}}),
    "a NaN": ({"explodes": True, "gives_finals": True}, {"env_options": {"max_restarts": 1}}),
    "a KL stop": ({}, {"target_kl": 1e-4, "learning_rate": 3e-3, "n_epochs": 3, "batch_size": 16}),
    "whole episodes": ({}, {"env_options": {"whole_episodes": True}}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_run_on_the_device_learns_and_logs_what_it_would_on_the_cpu(case, device, monkeypatch):
    def draws_on_the_host(name):
        def draw(self, *args):
            return as_tensor(getattr(self._rng, name)(*args), self._device)

        monkeypatch.setattr(DeviceGenerator, name, draw)

    for name in ("random", "standard_normal", "permutation"):
        draws_on_the_host(name)

    def run(place, **options):
        kwargs, own = CASES[case]
        settings = {"engine": "torch", "n_steps": 16, "evaluation": {"every": 128}} | own
        module = small(Legged(device=place, **kwargs), **settings)
        watcher = watch(module, **options)
        return module, watcher.rollouts[0], watcher.metrics[-1]

    with device() as options:
        far, rollout, logged = run("cuda", **options)
    near, _, expected = run("cpu")
    assert rollout.is_from_device and "env/Episode_Termination/time_out" in logged
    torch.testing.assert_close(weights(far), weights(near), rtol=0, atol=1e-4)
    for key in expected.keys() - {"time/fps", "time/time_elapsed"}:
        assert logged[key] == pytest.approx(expected[key], rel=1e-3, abs=1e-5), key
    if case == "a KL stop":
        assert logged["train/n_updates"] < 6


def test_a_nan_on_the_device_is_named_after_the_rollout_and_never_sent_as_an_action(device):
    class Picky(Legged):
        def step(self, actions):
            assert actions.isfinite().all()
            return super().step(actions)

    with device() as options, pytest.raises(PPOError, match="At step 3 of environment 1, .* nan"):
        fit(small(Picky(device="cuda", explodes=True), engine="torch"), **options)


def test_noise_and_shuffles_on_the_device_follow_the_seed(device):
    def run(seed):
        with device() as options:
            module = small(Legged(device="cuda"), engine="torch", seed=seed)
            return watch(module, **options).rollouts[0].actions.cpu(), weights(module)

    (actions, first), (_, again), (other_actions, _) = run(0), run(0), run(1)
    torch.testing.assert_close(first, again)
    assert actions.std() == pytest.approx(math.exp(-0.5), rel=0.2)
    assert (actions - other_actions).abs().mean() > 0.3


def waits_in_a_rollout(n_envs=4, limit=5, kwargs=None, **settings):
    """How often the third rollout, with its update and its logging, waits for the device."""

    class Count(lightning.Callback):
        def on_train_epoch_start(self, *_):
            rules.waits.clear()

        def on_train_epoch_end(self, *_):
            self.waits = len(rules.waits)

    with on_a_stand_in(rules := CudasRules()) as options:
        env = RslRlEnv(Legged(num_envs=n_envs, limit=limit, device="cuda", **kwargs or {}))
        sizes = {"n_steps": 8, "batch_size": 32, "n_epochs": 1, "total_timesteps": 10**6}
        fit(PPOModule(env, seed=0, **sizes | settings), count := Count(), max_epochs=3, **options)
    return count.waits


@pytest.mark.parametrize(
    "settings",
    [
        {"preset": None},
        {"preset": "auto"},
        {"preset": "auto", "kwargs": {"is_finite_horizon": True, "gives_finals": True}},
        {"preset": None, "network": {"memory": "lstm"}, "env_options": {"max_restarts": 1}},
        {"preset": None, "constraints": {"cost": 100}, "target_kl": 0.1},
    ],
)
def test_waits_grow_with_neither_steps_minibatches_environments_nor_episodes(settings):
    larger = [{"n_steps": 24}, {"batch_size": 8, "n_epochs": 3}, {"n_envs": 12}, {"limit": 2}]
    few = waits_in_a_rollout(**settings)
    assert 0 < few < 50
    assert max(waits_in_a_rollout(**settings | change) for change in larger) == few


def test_the_stand_in_counts_reads_and_blocking_copies():
    with on_a_stand_in(rules := CudasRules()):
        far = torch.ones(2, device=CUDA)
        _ = far + far, torch.ones(2).to(CUDA, non_blocking=True), far[far.long()[:0]], far[:1]
        assert not rules.waits
        _ = bool(far[0]), far.cpu(), far[far > 0], torch.ones(2).to(CUDA), far[torch.arange(1)]
        assert len(rules.waits) == 5


def test_each_image_crosses_to_the_device_once():
    class Bytes(CudasRules):
        sent = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs)
            if function.__name__ == "to" and is_far(result) and not is_far(args[0]):
                self.sent += args[0].nbytes * (args[0].shape[1:] == (40, 40, 3))
            return result

    with on_a_stand_in(rules := Bytes()) as options:
        pictures = small(lambda: Bandit(Box(0, 255, (40, 40, 3), "uint8"), Discrete(3), length=32))
        fit(pictures, **options)
    # 128 steps, and the observation that follows each of the four trajectories.
    assert rules.sent == (128 + 4) * 40 * 40 * 3


def test_the_captured_functions_have_no_graph_break_and_never_recompile(monkeypatch):
    graphs, compile = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda f: compile(f, backend=backend, fullgraph=True))
    # Everything that is scheduled changes, and the NaN leaves one minibatch short.
    settings = {"preset": "auto", "clip_range": [0.3, 0.1], "total_timesteps": 512, "n_steps": 16}
    settings |= {"env_options": {"max_restarts": 1}, "engine": "torch"}
    compiled, eager = (
        fit(small(Legged(explodes=True), update={"compile": on}, **settings))
        for on in (True, False)
    )
    torch.testing.assert_close(weights(compiled), weights(eager))
    assert len(graphs) == 2


@needs_gpu
def test_cuda_graphs_give_the_weights_of_plain_pytorch():
    captured, eager = (
        fit(
            small(
                Legged(device="cuda"), total_timesteps=1024, target_kl=0.01, update={"compile": on}
            ),
            accelerator="cuda",
            devices=1,
        )
        for on in (True, False)
    )
    torch.testing.assert_close(weights(captured), weights(eager), rtol=0, atol=1e-3)


class Devices(Watch):
    def on_train_start(self, trainer, module):
        self.used = module.device.type


@pytest.mark.parametrize(
    ("env", "settings", "expected"),
    [
        ("CartPole-v1", {}, "cpu"),
        ("CartPole-v1", {"engine": "torch"}, "cuda"),
        ("CartPole-v1", {"network": {"hidden_sizes": [512, 512]}}, "cuda"),
        (lambda: Bandit(Box(0, 255, (40, 40, 3), "uint8"), Discrete(3)), {}, "cuda"),
        (lambda: Legged(device="cuda"), {}, "cuda"),
    ],
)
def test_a_trainer_that_takes_a_gpu_trains_a_small_policy_on_the_cpu(
    env, settings, expected, device
):
    with device() as options:
        module = fit(small(env, **settings), seen := Devices(), **options)
    assert seen.used == expected and module.trainer.strategy.root_device.type == "cuda"


def test_the_factory_gets_the_trainers_device(device):
    with device() as options:
        module = small(Legged, engine="torch", env_options={"device_key": "device"})
        assert watch(module, **options).rollouts[0].is_from_device
