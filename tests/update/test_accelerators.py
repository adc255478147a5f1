"""The torch engine's path for accelerators, as far as a CPU can show it."""

import contextlib
import functools

import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ppo_lightning import PPOModule
from ppo_lightning.extensions.cloning import fitting
from tests.support.device import CUDA, on_a_stand_in
from tests.support.envs import Bandit, Recall
from tests.support.games import Nim, Signal
from tests.support.running import fit, fit_and_save, small, watch, weights
from tests.support.sets import SETS, Everything

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def pictures():
    return Bandit(Box(0, 255, (40, 40, 3), "uint8"), Discrete(3))


class Predictive(PPOModule):
    devices = frozenset()

    def loss(self, minibatch, outputs):
        self.devices |= {minibatch.actions.device.type}
        following = tree_leaves(minibatch.next_observations)[0]
        return super().loss(minibatch, outputs) | {
            "own": (outputs.features.mean() - following.mean()) ** 2
        }


class HostReads(TorchDispatchMode):
    """The operations that would wait for a device."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags):
            # Indexing has a shape that depends on the data only if an index is a mask.
            indices = args[1] if function is torch.ops.aten.index.Tensor else None
            if indices is None or any(i is not None and i.dtype == torch.bool for i in indices):
                self.seen.append(function)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("env", "network"), [("Pendulum-v1", {}), (pictures, {}), (Recall, {"memory": "lstm"})]
)
def test_more_minibatches_read_no_more_values_on_the_host(env, network, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)

    def reads(**settings):
        class Listening(Predictive):
            def training_step(self, *args):
                with mode:
                    super().training_step(*args)

        mode = HostReads()
        fit(small(env, Listening, engine="torch", network=network, n_steps=8, **settings))
        return len(mode.seen)

    few, many = {"batch_size": 16, "n_epochs": 1}, {"batch_size": 8, "n_epochs": 2}
    assert reads(**few) == reads(**many) == reads(**many, target_kl=10)


def test_the_stand_in_has_cudas_rules():
    with on_a_stand_in():
        far, near = torch.ones(2, device=CUDA), torch.ones(2)
        for mistake in (lambda: far + near, lambda: near[far.long()], (2 * far).numpy):
            with pytest.raises((RuntimeError, TypeError), match="device"):
                mistake()


def costly():
    env = Bandit(length=5)
    step = env.step
    env.step = lambda action: (*step(action)[:4], {"cost": 1 + float(action[0])})
    return env


FEATURES = {
    "numbers": ("Pendulum-v1", {}),
    "images": (pictures, {}),
    "a KL stop": (
        "Pendulum-v1",
        {"target_kl": 1e-4, "learning_rate": 3e-3, "n_epochs": 3, "batch_size": 8},
    ),
    "memory and masks": (Recall, {"network": {"memory": "lstm"}}),
    "the preset, homing": ("MountainCarContinuous-v0", {"preset": "auto"}),
    "the preset, counts": ("FrozenLake-v1", {"preset": "auto"}),
    "the preset, images": (pictures, {"preset": "auto"}),
    "sets": (Everything, {"sets": SETS, "preset": "auto"}),
    "attention": (Everything, {"sets": SETS | {"attention_layers": 1}}),
    "a limit": (costly, {"constraints": {"cost": 1}}),
    "demonstrations": (Bandit, {"demonstrations": lambda seen: seen / 2}),
    "two groups": (Signal, {"agents": {"critic": "central"}, "network": {"memory": "gru"}}),
    "self-play": (Nim, {"agents": {"opponents": "pool"}}),
}


@pytest.fixture(params=["stand-in", pytest.param("gpu", marks=needs_gpu)])
def device(request, monkeypatch):
    """Within it, the Trainer's options."""
    monkeypatch.setattr(fitting, "_FEWEST_STEPS", 40)
    monkeypatch.setattr(fitting, "_MOST_STEPS", 40)
    # It rounds convolutions by far more than the CPU does.
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    on_a_gpu = functools.partial(contextlib.nullcontext, {"accelerator": "cuda", "devices": 1})
    return on_a_gpu if request.param == "gpu" else on_a_stand_in


@pytest.mark.parametrize("feature", FEATURES)
def test_a_run_on_a_device_resumes_and_learns_what_it_would_on_the_cpu(feature, device):
    env, own = FEATURES[feature]

    def module():
        settings = {"n_envs": 4, "n_steps": 8, "total_timesteps": 64, "n_epochs": 1}
        settings |= {"engine": "torch", "evaluation": {"every": 64, "n_episodes": 1}}
        settings |= {"env_options": {"max_episode_steps": 12}}
        return small(env, Predictive, **settings | own)

    first, far = module(), module()
    with device() as options:
        half = fit_and_save(first, "run", max_epochs=1, **options)
        fit(far, ckpt_path=half, **options)
    assert far.devices == {"cuda"}
    torch.testing.assert_close(weights(far), weights(fit(module())), rtol=0, atol=1e-4)


def test_cudnn_neither_rounds_the_built_in_memory_nor_meets_an_rnn_in_evaluation_mode(monkeypatch):
    class Reads(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = torch.nn.GRU(1, 4, 2, dropout=0.5, batch_first=True)

        def forward(self, features):
            assert self.rnn.training or not torch.is_grad_enabled(), "cuDNN cannot go backward"
            return self.rnn(features[:, :, None])[0][:, -1]

    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    monkeypatch.setattr(torch.nn.LSTM, "forward", lambda *_: pytest.fail("cuDNN would use TF32"))
    network = {"encoder": Reads, "memory": "lstm"}
    module = small(network=network, engine="torch", n_epochs=1, batch_size=None).eval()
    assert watch(module).metrics[0]["train/approx_kl"] < 1e-9


def test_convolutions_get_channels_last_images():
    module, layouts = small(pictures, n_steps=4, total_timesteps=1), set()
    module.actor.encoder.cnn[0][1].register_forward_pre_hook(
        lambda _, inputs: layouts.add(inputs[0].is_contiguous(memory_format=torch.channels_last))
    )
    fit(module)
    assert layouts == {True}


def test_a_compiled_loss_gives_the_same_weights(monkeypatch):
    graphs, compile = [], torch.compile

    # Tracing is this library's part. Generating C++ is PyTorch's, and takes half a minute.
    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()  # Past eight variants in one process, PyTorch compiles no more.
    monkeypatch.setattr(torch, "compile", lambda function: compile(function, backend=backend))
    settings = {"total_timesteps": 512, "clip_range": [0.2, 0.1], "engine": "torch"}
    compiled, eager = (fit(small(update={"compile": on}, **settings)) for on in (True, False))
    torch.testing.assert_close(weights(compiled), weights(eager))
    assert len(graphs) == 2


@needs_gpu
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize(
    ("env", "network"), [("Pendulum-v1", {}), (pictures, {}), (Recall, {"memory": "gru"})]
)
def test_on_a_gpu_the_first_ratio_is_one(env, network, precision):
    module = small(env, network=network, n_epochs=1, batch_size=None, total_timesteps=256)
    watcher = watch(module, accelerator="cuda", devices=1, precision=precision)
    assert max(watcher.series("train/approx_kl")) < 1e-5


@needs_gpu
def test_a_run_moves_from_the_gpu_to_the_cpu():
    path = fit_and_save(small(), "gpu", accelerator="cuda", devices=1)
    assert fit(small(total_timesteps=256), ckpt_path=path).env_steps == 256
