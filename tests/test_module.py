"""The contracts of the methods that a subclass overrides or calls."""

import math
import random
import threading

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from lightning import Callback
from torch import nn

from ppo_lightning import PPOError, PPOModule
from tests.support.envs import UNIT, Bandit, Counter, Recall, Rules, cartpole
from tests.support.processes import on_two_ranks
from tests.support.running import differences, fit, fit_and_save, save, small, watch, weights


def overriding(**methods):
    return type("Mine", (PPOModule,), methods)


def test_rewards_are_scaled_as_if_the_environment_gave_them(engine):
    settings = {"total_timesteps": 384, "engine": engine}
    shaped = overriding(rewards=lambda self, rollout: 100 * rollout.rewards - 7)
    watcher = watch(module := small(lambda: Counter(50), shaped, **settings))
    twin = fit(small(lambda: Counter(50, reward=93.0), **settings))
    torch.testing.assert_close(module.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert watcher.metrics[-1]["rollout/ep_rew_mean"] == 50


def test_rewards_that_draw_at_random_resume_exactly(engine):
    def noisy(self, rollout):
        return torch.rand(rollout.n_samples) + np.random.random() + random.random()

    def train(folder, **options):
        module = small(cls=overriding(rewards=noisy), total_timesteps=384, engine=engine)
        return fit_and_save(module, folder, **options)

    half = train("parts", max_epochs=1)
    assert not differences(train("whole"), train("parts", ckpt_path=half))


def test_advantages_gets_next_values_that_end_as_the_episodes_do(engine):
    def keep(self, rollout, rewards, values, next_values):
        found.append((values, next_values, self.critic(rollout.next_inputs).flatten()))
        return torch.zeros_like(values)

    found = []
    env = SyncVectorEnv([lambda: Counter(3), lambda: Counter(3, terminates=True)])
    before = weights(module := small(env, overriding(advantages=keep), n_steps=3, engine=engine))
    fit(module, max_epochs=1)
    values, next_values, expected = found[0]
    torch.testing.assert_close(next_values, expected * torch.tensor([1, 1, 1, 1, 1, 0]))
    assert next_values[:2].tolist() == values[1:3].tolist() and expected[-1] != 0
    # No advantage, and targets that are the values.
    torch.testing.assert_close(weights(module), before, rtol=0, atol=1e-5)


def with_own_estimator(rank, engine):
    cls = overriding(
        rewards=lambda self, rollout: rollout.rewards + rollout.next_inputs[:, 0],
        advantages=lambda self, rollout, r, v, next_v: r + next_v - v + rollout.next_inputs[:, 1],
    )
    settings = {"batch_size": None, "normalize": {"advantages": False}, "total_timesteps": 512}
    return weights(
        fit(small(cls=cls, engine=engine, **settings), strategy="ddp", devices=2)
    ).tolist()


def test_rewards_and_advantages_reach_every_processs_samples():
    fused, autograd = (on_two_ranks(with_own_estimator, engine) for engine in ("fused", "torch"))
    assert fused[0] == fused[1] == pytest.approx(autograd[1], abs=1e-5)


def minibatches_of(env, **settings):
    def keep(self, minibatch, outputs):
        found.append((minibatch, outputs))
        return PPOModule.loss(self, minibatch, outputs)

    found = []
    return fit(small(env, overriding(loss=keep), learning_rate=0, **settings)), found


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
@pytest.mark.parametrize("terminates", [False, True])
def test_a_next_observation_is_the_true_one_at_any_end(terminates, mode):
    makers = [lambda: Counter(3, terminates), lambda: Counter(4, terminates)]
    env = VectorWrapper(SyncVectorEnv(makers, autoreset_mode=mode)) if mode else makers[0]
    for minibatch, _ in minibatches_of(env, normalize={"observations": False})[1]:
        assert torch.equal(minibatch.next_observations, minibatch.observations + 1)


@pytest.mark.parametrize("compiled", [False, True])
def test_outputs_are_those_of_the_networks(compiled, monkeypatch):
    compile = torch.compile
    torch.compiler.reset()  # Past eight variants in one process, PyTorch compiles no more.
    monkeypatch.setattr(torch, "compile", lambda function: compile(function, backend="eager"))
    settings = {"env_options": {"frame_stack": 2}, "update": {"compile": compiled}}
    module, found = minibatches_of("Pendulum-v1", **settings)
    for minibatch, outputs in (found[0], found[-1]):
        seen = minibatch.observations
        normal = torch.distributions.Normal(module.actor(seen), math.exp(-0.5))
        assert seen.shape == (32, 6) and outputs.features.requires_grad
        torch.testing.assert_close(outputs.features, module.actor.body[:-1](seen))
        torch.testing.assert_close(outputs.log_probs, normal.log_prob(minibatch.actions)[:, 0])
        torch.testing.assert_close(outputs.log_probs, minibatch.old_log_probs)
        torch.testing.assert_close(outputs.entropy, normal.entropy()[:, 0])
        torch.testing.assert_close(outputs.values, minibatch.old_values)


def test_observations_are_nested_like_the_space():
    space = Dict(cue=Discrete(3), image=Box(0, 255, (5, 6, 3), np.uint8))
    minibatch, _ = minibatches_of(lambda: Bandit(space), network={"channels": "last"})[1][0]
    shapes = {key: tuple(value.shape) for key, value in minibatch.next_observations.items()}
    assert shapes == {"cue": (32, 3), "image": (32, 3, 5, 6)}


@pytest.mark.parametrize(
    ("method", "result", "message"),
    [
        (
            "rewards",
            lambda rollout: rollout.rewards[:, None],
            r"shape \(128,\), not shape \(128, 1",
        ),
        ("rewards", lambda rollout: None, r"rewards\(\) must return one number for each.*None"),
        ("rewards", lambda rollout: rollout.rewards / 0, r"rewards\(\) returned inf"),
        ("advantages", lambda *args: args[1].mean(), r"advantages\(\) must return one number"),
        ("loss", lambda _, outputs: outputs.values.mean(), "must return a dict of named"),
        ("loss", lambda _, outputs: {"mine": outputs.values}, "one number for 'mine'"),
        ("loss", lambda _, outputs: {"mine": outputs.values.sum().item()}, "a tensor for 'mine'"),
        ("loss", lambda _, outputs: {"std": outputs.values.sum()}, "train/std is taken"),
        ("loss", lambda minibatch, _: {"mine": minibatch.targets.sum()}, "no term that has a grad"),
    ],
)
def test_a_wrong_result_is_named(method, result, message):
    with pytest.raises(PPOError, match=message):
        fit(small(cls=overriding(**{method: lambda self, *args: result(*args)})))


def test_an_interrupted_update_undoes_what_rewards_did(engine):
    class Counting(PPOModule):
        def __init__(self, *args, **settings):
            super().__init__(*args, **settings)
            self.register_buffer("calls", torch.tensor(0))

        def rewards(self, rollout):
            self.calls += 1
            return rollout.rewards / (self.calls < 3)

    with pytest.raises(PPOError, match="returned inf"):
        fit_and_save(small(cls=Counting, total_timesteps=512, engine=engine), ".")
    assert Counting.load_from_checkpoint("checkpoints/last.ckpt").calls == 2


def warm_up(progress):
    return 4e-3 * progress


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ([0, 2e-3, 0], [0, 1e-3, 2e-3, 1e-3]),
        (warm_up, [0, 1e-3, 2e-3, 3e-3]),
        (f"{__name__}.warm_up", [0, 1e-3, 2e-3, 3e-3]),
    ],
)
def test_schedules_of_points_and_functions(schedule, rates, engine):
    module = small(total_timesteps=512, learning_rate=schedule, clip_range=schedule, engine=engine)
    watcher = watch(module)
    assert watcher.series("train/learning_rate") == pytest.approx(rates)
    assert watcher.series("train/clip_range") == pytest.approx(rates)
    assert [kl > 1e-7 for kl in watcher.series("train/approx_kl")] == [False, True, True, True]


def test_a_stored_function_runs_only_if_allowed_and_a_lambda_is_asked_for_again():
    path = fit_and_save(small(total_timesteps=256, ent_coef=warm_up), "named", max_epochs=1)
    with pytest.raises(PPOError, match="allow_import"):
        fit(PPOModule.load_from_checkpoint(path))
    assert fit(PPOModule.load_from_checkpoint(path, allow_import=[__name__])).env_steps == 256

    path = fit_and_save(small(total_timesteps=256, learning_rate=lambda _: 1e-3), ".", max_epochs=1)
    loaded = PPOModule.load_from_checkpoint(path)
    assert loaded.evaluate(1).lengths[0] > 5
    with pytest.raises(PPOError, match="learning_rate held a Python object"):
        fit(loaded)
    with pytest.raises(PPOError, match=r"learning_rate\(0.5\) must be a number of 0 or more"):
        fit(small(total_timesteps=256, learning_rate=lambda progress: 0.1 - progress))


class Leveled(Counter):
    level = 0

    def observe(self):
        return np.float32([self.level])

    def add(self, a, b=0):
        return self.level + a + b


def wrapped_level():
    return gymnasium.wrappers.TimeLimit(Leveled(), 3)


@pytest.mark.parametrize("kind", ["sync", "async", "vector"])
def test_envs_are_reached_through_their_wrappers(kind, engine):
    class Reach(Callback):
        def on_train_start(self, trainer, module):
            module.envs.set_attr("level", [1, 2])
            assert module.envs.get_attr("level") == (1, 2)
            assert module.envs.call("add", 10, b=100) == (111, 112)
            with pytest.raises(PPOError, match="has an attribute 'levle'"):
                module.envs.set_attr("levle", 3)
            with pytest.raises(PPOError, match="each of the 2 environments, and got 3"):
                module.envs.set_attr("level", [1, 2, 3])

    if kind == "vector":
        module = small(VectorWrapper(SyncVectorEnv([wrapped_level] * 2)), engine=engine)
    else:
        module = small(wrapped_level, n_envs=2, engine=engine, env_options={"vectorization": kind})
    assert watch(module, Reach()).rollouts[0].observations.features.unique().tolist() == [1, 2]
    with pytest.raises(PPOError, match="only during a fit"):
        module.envs.get_attr("level")


def test_a_batched_simulator_has_one_attribute_for_all():
    env = gymnasium.make_vec("CartPole-v1", 4)
    fit(small(env, overriding(on_train_start=lambda self: self.envs.set_attr("gravity", 1.0))))
    assert env.unwrapped.gravity == 1


@pytest.mark.parametrize("whole_episodes", [False, True])
def test_a_value_set_once_is_back_after_a_resume(whole_episodes):
    def harder(self):
        if self.env_steps < 300:
            self.envs.set_attr("m", np.float64(self.envs.get_attr("m")[0] + 1))

    def train(folder, **options):
        settings = {"max_episode_steps": 70, "whole_episodes": whole_episodes}
        cls = overriding(on_train_epoch_end=harder)
        module = small("Pendulum-v1", cls, total_timesteps=1000, env_options=settings)
        return fit_and_save(module, folder, **options)

    half = train("parts", max_epochs=2)
    assert not differences(train("whole"), train("parts", ckpt_path=half))


class Headed(PPOModule):
    def __init__(self, *args, **settings):
        super().__init__(*args, **settings)
        with self.seeded():
            self.first, self.drawn = nn.Linear(3, 3), np.random.random()
        with self.seeded():
            self.second = nn.Linear(3, 3)


def test_seeded_layers_follow_the_seed_and_leave_the_generators():
    before = torch.get_rng_state()
    one, again, other = (small(cls=Headed, seed=seed) for seed in (1, 1, 2))
    assert torch.equal(torch.get_rng_state(), before)
    assert torch.equal(weights(one), weights(again)) and one.drawn == again.drawn != other.drawn
    assert not torch.equal(one.first.weight, other.first.weight)
    assert not torch.equal(one.first.weight, one.second.weight)


def test_modules_made_in_threads_get_their_seeds_weights():
    found = {}

    def make(seed):
        found[seed] = [weights(small(cls=Headed, seed=seed)) for _ in range(5)]

    threads = [threading.Thread(target=make, args=[seed]) for seed in range(4)]
    for method in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            method(thread)
    for seed in range(4):
        assert (torch.stack(found[seed]) == weights(small(cls=Headed, seed=seed))).all()


def test_evaluate_actions_reads_the_environments_own_units():
    actions = Dict(pick=Discrete(2, start=5), push=Box(10, 14, (1,)))
    module = small(lambda: Bandit(UNIT, actions))
    module.actor.body[-1].weight.data.zero_()
    outputs = module.evaluate_actions([[0.0], [1.0]], {"pick": [5, 6], "push": [[12], [14]]})
    # The mean is the middle of the bounds, and 14 is 1 in the policy's units.
    middle = -math.log(2) + 0.5 - math.log(2 * math.pi) / 2
    assert outputs.log_probs.tolist() == pytest.approx([middle, middle - math.e / 2])
    outputs.log_probs.sum().backward()
    assert module.actor.log_std.grad.item() == pytest.approx(math.e - 2)
    with pytest.raises(PPOError, match="action.pick holds 0, outside"):
        module.evaluate_actions([[0.0]], {"pick": [0], "push": [[12]]})
    with pytest.raises(PPOError, match=r"action.push has shape \(2, 1\)"):
        module.evaluate_actions([[0.0]], {"pick": [5], "push": [[12], [12]]})


@pytest.mark.parametrize(("env", "memory"), [(Rules, None), (Recall, "lstm")])
def test_evaluate_actions_gives_a_rollouts_own_log_probs(env, memory):
    settings = {"learning_rate": 0, "normalize": {"frozen": True}, "network": {"memory": memory}}
    module = small(env, **settings)
    module.actor.body[-1].weight.data *= 100
    (rollout,) = watch(module).rollouts
    seen = rollout.observations.features[:128]
    seen = dict(zip(Recall.observation_space, seen.T, strict=True)) if memory else seen
    outputs = module.evaluate_actions(seen, rollout.actions, rollout.masks, rollout.last.roll(1))
    torch.testing.assert_close(outputs.log_probs, rollout.log_probs)
    if memory:
        with pytest.raises(PPOError, match="episode_starts"):
            module.evaluate_actions(seen, rollout.actions, rollout.masks)


def test_frozen_statistics_are_those_of_the_data_for_good(engine):
    module = small(Counter, normalize={"frozen": True}, engine=engine)
    module.fit_statistics([[-2.0], [6.0]])
    (rollout,) = watch(module).rollouts
    assert rollout.inputs[:5, 0].tolist() == [-0.5, -0.25, 0, 0.25, 0.5]
    loaded = PPOModule.load_from_checkpoint(save(module))
    assert loaded.predict_value([3.0]) == module.predict_value([3.0])
    with pytest.raises(PPOError, match="two or more"):
        module.fit_statistics([1.0])


class Unbatched(torch.distributions.Normal):
    outputs_per_dimension = 1

    def __init__(self, outputs):
        super().__init__(outputs, 1.0)

    def entropy(self):
        return super().entropy().mean()


class Forgetful(nn.Linear):
    state_size = 2

    def __init__(self, width):
        super().__init__(width, 3)

    def forward(self, features, state):
        return features, super().forward(features)


@pytest.mark.parametrize(
    ("env", "network", "message"),
    [
        (cartpole, {"distribution": Unbatched}, "for continuous actions"),
        (Bandit, {"distribution": torch.distributions.Beta}, "class with outputs_per_dimension"),
        (Bandit, {"distribution": Unbatched}, r"entropy has shape \(\)"),
        (Bandit, {"distribution": Unbatched, "log_std_init": 0}, "describe the built-in Gaussian"),
        (Bandit, {"memory": nn.GRUCell(1, 2)}, "needs a state_size"),
        (Bandit, {"memory": Forgetful}, r"state_size of 2, but gives.*\['batch', 3\]"),
    ],
)
def test_a_part_that_breaks_its_protocol_is_explained(env, network, message):
    with pytest.raises(PPOError, match=message):
        small(env, network=network)
