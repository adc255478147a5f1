"""A resumed run is the unbroken run."""

import functools
import shutil

import gymnasium
import numpy as np
import pytest
import torch
from lightning import Callback
from torch import nn

from ppo_lightning import PPOError, PPOModule
from tests.support.envs import Bandit, Counter, Recall, Rules, cartpole
from tests.support.processes import in_new_process
from tests.support.running import Watch, differences, fit, fit_and_save, small, watch, weights

TAXI = next(name for name in gymnasium.registry if name.startswith("Taxi-"))


def train(folder, settings, options):
    return fit_and_save(small(**{"total_timesteps": 768} | settings), folder, **options)


def with_dropout():
    return nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5))


def grid():
    return Bandit(gymnasium.spaces.Box(0, 9, (4, 4, 2), np.uint8), length=5)


class OwnLoss(PPOModule):
    def __init__(self, env, **settings):
        super().__init__(env, **settings)
        with self.seeded():
            self.head = nn.Linear(64, 1)

    def loss(self, minibatch, outputs):
        return super().loss(minibatch, outputs) | {
            "own": self.head(outputs.features).square().mean()
        }


BOTH = [
    {"env": "CartPole-v1", "evaluation": {"every": 300, "n_episodes": 2}},
    {"env": "Pendulum-v1", "clip_range": [0.3, 0.1], "ent_coef": [0.1, 0]},
    {"env": "Hopper-v5"},
    {"env": TAXI, "env_options": {"vectorization": "async", "frame_stack": 2}},
    {"env": "CartPole-v1", "env_options": {"whole_episodes": True}},
]
CASES = [case | {"engine": engine} for case in BOTH for engine in ("fused", "torch")] + [
    {"env": Recall, "network": {"memory": "lstm"}},
    {"env": "CartPole-v1", "network": {"actor": with_dropout}},
    {"env": Recall, "network": {"memory": "gru"}, "engine": "torch"},
    {"env": grid, "network": {"share_encoder": True}, "engine": "fused"},
    {"env": "CartPole-v1", "cls": OwnLoss, "engine": "fused"},
]


@pytest.mark.parametrize("settings", CASES)
def test_a_resume_in_a_new_process_is_exact(settings):
    whole, half = train("whole", settings, {}), train("parts", settings, {"max_epochs": 2})
    assert differences(whole, half)
    resumed = in_new_process(train, "parts", settings, {"ckpt_path": half})
    assert not differences(whole, resumed)


def test_the_logged_metrics_go_on_unbroken():
    unbroken = watch(small(total_timesteps=512)).metrics
    path = fit_and_save(small(total_timesteps=512), ".", max_epochs=2)
    resumed = watch(small(total_timesteps=512), ckpt_path=path).metrics
    for row in unbroken + resumed:
        del row["time/fps"], row["time/time_elapsed"]
    assert resumed == unbroken[2:]


@pytest.mark.parametrize(("first", "second"), [("fused", "torch"), ("torch", "fused")])
def test_a_checkpoint_resumes_under_the_other_engine(first, second):
    settings = {"env": "Pendulum-v1", "total_timesteps": 256}
    path = fit_and_save(small(engine=first, **settings), ".", max_epochs=1)
    switched, unbroken = (
        fit(small(engine=second, **settings), ckpt_path=path),
        fit(small(**settings)),
    )
    torch.testing.assert_close(weights(switched), weights(unbroken), rtol=0, atol=1e-5)


def test_a_loaded_module_goes_on_exactly(engine):
    settings = {"total_timesteps": 384, "engine": engine}
    loaded = PPOModule.load_from_checkpoint(fit_and_save(small(**settings), ".", max_epochs=1))
    fit(loaded, max_epochs=1)
    assert torch.equal(weights(fit(loaded)), weights(fit(small(**settings))))


def test_a_finished_run_collects_nothing_more(caplog):
    path = fit_and_save(small(Counter()), ".")
    assert fit(small(env := Counter()), ckpt_path=path).env_steps == 128
    assert env.steps_taken == 0 and "already spent" in caplog.text


def test_a_larger_budget_extends_a_run_at_the_new_learning_rate(caplog):
    path = fit_and_save(small(), ".")
    watcher = watch(module := small(total_timesteps=512, learning_rate=[1e-2, 0]), ckpt_path=path)
    assert watcher.series("train/learning_rate") == pytest.approx([75e-4, 50e-4, 25e-4])
    assert module.trainer.optimizers[1].param_groups[0]["lr"] == pytest.approx(25e-4)
    assert "from 128 to 512 steps; its schedules are stretched" in caplog.text


def unseeded():
    return gymnasium.wrappers.TransformObservation(
        cartpole(), lambda seen: seen + np.random.default_rng().random(4), None
    )


@pytest.mark.parametrize(
    ("env", "before", "after", "reason"),
    [
        (unseeded, {}, {}, "did not lead to the saved observations"),
        ("Pendulum-v1", {"env_options": {"replay_limit": 31}}, {}, "past replay_limit, 31"),
        ("Pendulum-v1", {}, {"n_envs": 2}, "number of environments has changed"),
        ("CartPole-v1", {"env_options": {"vectorization": "envpool"}}, {}, "cannot be replayed"),
    ],
)
def test_lost_episodes_are_announced_in_one_line(env, before, after, reason, caplog):
    path = fit_and_save(small(env, **before), ".")
    caplog.clear()
    assert fit(small(env, total_timesteps=250, **before | after), ckpt_path=path).env_steps >= 250
    (line,) = {message for message in caplog.messages if "new episodes" in message}
    assert reason in line


@pytest.mark.parametrize(("limit", "replayed"), [(100, 28), (27, 0), (0, 0)])
def test_replay_can_be_turned_off(limit, replayed):
    path = fit_and_save(small(Counter(50)), ".")
    env = Counter(50)
    fit(small(env, total_timesteps=160, env_options={"replay_limit": limit}), ckpt_path=path)
    assert env.steps_taken == 32 + replayed


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"network": {"hidden_sizes": [32]}}, "network.hidden_sizes cannot change"),
        ({"network": {"activation": "relu"}}, "network.activation cannot change"),
        ({"normalize": {"observations": False}}, "normalize.observations cannot change"),
        ({"env": "Acrobot-v1"}, "observation space of the checkpoint"),
    ],
)
def test_what_cannot_change_is_refused(changes, message):
    path = fit_and_save(small(), ".")
    before = path.read_bytes()
    with pytest.raises(PPOError, match=message):
        fit_and_save(small(total_timesteps=256, **changes), ".", ckpt_path=path)
    if "env" not in changes:
        with pytest.raises(PPOError, match=message.replace("network.hidden_sizes", "network")):
            small(init_from=path, **changes)
    assert path.read_bytes() == before


def test_init_from_starts_afresh_with_the_weights_and_statistics():
    path = fit_and_save(source := small(functools.partial(Counter, offset=1000)), ".")
    fresh = small(Rules, env_options={"kwargs": {"n": 2}}, init_from=path, seed=5)
    kept = source.state_dict() | {
        name: state for name, state in small().state_dict().items() if "return_statistics" in name
    }
    torch.testing.assert_close(fresh.state_dict(), kept, rtol=0, atol=0)
    fit(fresh, watcher := Watch())
    assert watcher.series("time/total_timesteps") == [128]
    assert {int(state["step"]) for state in fresh.trainer.optimizers[0].state.values()} == {8}


def test_a_checkpoint_that_a_users_callback_saves_resumes_exactly():
    class Saver(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            if module.env_steps == 256:
                trainer.save_checkpoint("mine.ckpt")

    whole = shutil.copy(fit_and_save(small(total_timesteps=512), "whole", Saver()), "whole.ckpt")
    resumed = fit_and_save(small(total_timesteps=512), "resumed", ckpt_path="mine.ckpt")
    assert not differences(whole, resumed)
