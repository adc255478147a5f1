"""The engines against autograd, against each other and against Stable-Baselines3."""

import copy

import gymnasium
import numpy as np
import pytest
import stable_baselines3
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from lightning import Callback

from ppo_lightning import PPOModule
from ppo_lightning.update.adam import LeanAdam, clip_gradients
from tests.support.envs import Bandit
from tests.support.running import Watch, fit, small, watch, weights


class RandomMasks(gymnasium.Wrapper):
    def action_masks(self):
        sizes = self.action_space["pick"].nvec
        legal = [self.np_random.permutation(n) <= self.np_random.integers(n) for n in sizes]
        return np.concatenate(legal)


def random_problem(seed):
    rng = np.random.default_rng(seed)
    observations = {
        "box": Box(-2, 2, (int(rng.integers(1, 40)),)),
        "cell": Discrete(int(rng.integers(2, 30)), start=-1),
        "flags": MultiBinary(3),
        "hands": MultiDiscrete([3, 5]),
    }
    actions = {
        "pick": MultiDiscrete(rng.integers(2, 9, rng.integers(1, 4))),
        "push": Box(-3, 1, (int(rng.integers(1, 7)),)),
    }
    seen, done = (
        Dict({key: spaces[key] for key in rng.choice([*spaces], rng.integers(1, 4)).tolist()})
        for spaces in (observations, actions)
    )
    wrapper = RandomMasks if "pick" in done.keys() and seed % 2 else gymnasium.Wrapper  # noqa: SIM118

    def make():
        return gymnasium.wrappers.TimeLimit(wrapper(Bandit(seen, done, length=9)), 5 + seed % 8)

    return make, {
        "n_envs": int(rng.choice([1, 3, 70])),
        "n_steps": int(rng.integers(2, 9)),
        "total_timesteps": 1,
        "gamma": rng.uniform(0.5, 1),
        "gae_lambda": rng.uniform(),
        "clip_range": [None, 0.05, 0.3][seed % 3],
        "ent_coef": rng.choice([0, 0.3]),
        "vf_coef": rng.uniform(0.1, 2),
        "normalize": {"advantages": bool(rng.integers(2))},
        "update": {"bootstrap": bool(rng.integers(2))},
        "network": {
            "hidden_sizes": rng.integers(1, 90 if seed % 5 else 400, rng.integers(4)).tolist(),
            "activation": rng.choice(["tanh", "relu"]),
            "learn_std": bool(rng.integers(3)),
            "censor_actions": seed % 4 > 1,
            "critic_only_keys": [*seen][1:2] * int(rng.integers(2)),
        },
    }


class Shake(Callback):
    """Moves the weights after the rollout, so that ratios are far from 1 and some are clipped."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        generator = torch.Generator().manual_seed(0)
        for parameter in module.parameters():
            parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator)


def gradients(module):
    """After one step, Adam's first moment is a tenth of the gradient."""
    states = [o.state[p] for o in module.trainer.optimizers for p in o.param_groups[0]["params"]]
    return torch.cat([10 * state["exp_avg"].flatten() for state in states])


@pytest.mark.parametrize("seed", range(24))
def test_kernel_gradients_match_autograd(seed):
    make, settings = random_problem(seed)
    settings |= {"batch_size": None, "n_epochs": 1, "max_grad_norm": None}
    fused, autograd = (fit(small(make, engine=e, **settings), Shake()) for e in ("fused", "torch"))
    expected = gradients(autograd)
    assert expected.abs().max() > 0.01
    torch.testing.assert_close(gradients(fused), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("seed", range(100, 108))
def test_engines_reach_the_same_weights_and_metrics(seed):
    make, settings = random_problem(seed)
    settings |= {"n_envs": 5, "n_steps": 31, "batch_size": 70, "n_epochs": 3}
    settings |= {"learning_rate": 1e-3, "target_kl": [None, 1e-5][seed % 2]}
    fused, autograd = (small(make, engine=engine, **settings) for engine in ("fused", "torch"))
    before = weights(fused)
    found, expected = (watch(module).metrics[0] for module in (fused, autograd))
    assert (weights(fused) - before).abs().max() > 5e-4
    torch.testing.assert_close(weights(fused), weights(autograd), rtol=0, atol=2e-5)
    for key in expected.keys() - {"time/fps", "time/time_elapsed"}:
        assert found[key] == pytest.approx(expected[key], rel=1e-3, abs=1e-5), key


def layered_problem(seed):
    """Images in each layout beside other leaves, with or without memory and sharing."""
    rng = np.random.default_rng(seed)
    make, settings = random_problem(seed)
    height, width = rng.integers(4, 15, 2).tolist()
    shape = [(height, width, 3), (3, height, width), (2, height, width, 3), (17, 16)][seed % 4]
    leaves = {"grid": Box(0, 9, shape, np.uint8), "box": Box(-2, 2, (3,)), "cell": Discrete(4)}
    seen = Dict({key: leaves[key] for key in [["grid"], [*leaves], ["box", "cell"]][seed % 3]})
    settings["n_envs"], settings["n_steps"] = int(rng.choice([1, 5])), 14
    settings["network"] |= {
        "memory": [None, "lstm", "gru", "lstm", "gru"][seed % 5],
        "memory_size": int(rng.integers(1, 40)),
        "sequence_length": int(rng.integers(1, 9)),
        "share_encoder": seed % 7 < 3,
        "channels": "first" if seed % 4 == 1 else "last",
        "critic_only_keys": [*seen][-1:] * (len(seen) > 1 and seed % 2),
    }
    acts = make().action_space
    wrapper = RandomMasks if "pick" in acts.spaces else gymnasium.Wrapper
    return lambda: gymnasium.wrappers.TimeLimit(wrapper(Bandit(seen, acts, length=9)), 7), settings


class UsesEverything(PPOModule):
    def __init__(self, *args, **settings):
        super().__init__(*args, **settings)
        self.gain = torch.nn.Parameter(torch.tensor([0.5, 1.0]))

    def loss(self, minibatch, outputs):
        drawn = outputs.distribution
        terms = {
            "features": (self.gain[0] * outputs.features).square().mean(),
            "entropies": (outputs.entropy * minibatch.advantages).mean() * self.gain[1],
            "distribution": drawn.log_prob(minibatch.actions).tanh().mean(),
            "decay": 1e-3 * sum(parameter.square().sum() for parameter in self.parameters()),
        }
        return super().loss(minibatch, outputs) | terms


@pytest.mark.parametrize("seed", range(20))
def test_the_layers_gradients_match_autograd(seed):
    make, settings = layered_problem(seed)
    settings |= {"batch_size": None, "n_epochs": 1, "max_grad_norm": [None, 0.5][seed % 2]}
    cls = UsesEverything if seed % 6 > 2 else PPOModule
    fused, autograd = (small(make, cls, engine=e, **settings) for e in ("fused", "torch"))
    (found,), (expected,) = (watch(module, Shake()).rollouts for module in (fused, autograd))
    torch.testing.assert_close(found.log_probs, expected.log_probs)
    torch.testing.assert_close(found.states, expected.states)
    assert gradients(autograd).abs().max() > 0.01
    torch.testing.assert_close(gradients(fused), gradients(autograd), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("shared", [False, True])
def test_an_image_that_recurs_counts_each_time(shared):
    space = Box(0, 9, (5, 6, 3), np.uint8, seed=0)
    scenes = [space.sample() for _ in range(4)]

    def make():
        env = Bandit(Discrete(4), Discrete(3), length=9)
        return gymnasium.wrappers.TransformObservation(env, scenes.__getitem__, space)

    settings = {"batch_size": None, "n_epochs": 1, "n_steps": 30, "total_timesteps": 1}
    settings |= {"network": {"share_encoder": shared, "channels": "last"}}
    fused, autograd = (fit(small(make, engine=e, **settings), Shake()) for e in ("fused", "torch"))
    assert gradients(autograd).abs().max() > 0.01
    torch.testing.assert_close(gradients(fused), gradients(autograd), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("seed", range(100, 104))
def test_a_users_loss_learns_the_same_on_both_engines(seed):
    make, settings = random_problem(seed)
    settings |= {"n_envs": 5, "n_steps": 31, "batch_size": 70, "n_epochs": 3}
    settings |= {"learning_rate": 1e-3, "target_kl": [None, 1e-5][seed % 2]}
    fused, autograd = (
        small(make, UsesEverything, engine=e, **settings) for e in ("fused", "torch")
    )
    found, expected = (watch(module).metrics[0] for module in (fused, autograd))
    assert fused.gain[0] < 0.4995
    torch.testing.assert_close(weights(fused), weights(autograd), rtol=0, atol=2e-5)
    for key in expected.keys() - {"time/fps", "time/time_elapsed"}:
        assert found[key] == pytest.approx(expected[key], rel=1e-3, abs=1e-5), key


def twin_parameters(module, policy):
    ours = [*module.actor.body.parameters(), *module.critic.body.parameters()]
    extractor = policy.mlp_extractor
    parts = extractor.policy_net, policy.action_net, extractor.value_net, policy.value_net
    pairs = list(zip(ours, (p for part in parts for p in part.parameters()), strict=True))
    return pairs + ([(module.actor.log_std, policy.log_std)] if hasattr(policy, "log_std") else [])


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_an_update_matches_stable_baselines3(env, engine):
    shared = {"n_steps": 256, "batch_size": 256, "n_epochs": 8, "learning_rate": 3e-3}
    shared |= {"ent_coef": 0.01, "clip_range": 0.05, "seed": 0}
    module = PPOModule(
        env,
        preset=None,
        n_envs=1,
        total_timesteps=256,
        engine=engine,
        update={"recompute_advantages": False},
        normalize={"observations": False, "rewards": False},
        **shared,
    )
    model = stable_baselines3.PPO("MlpPolicy", env, device="cpu", **shared)
    model.set_logger(stable_baselines3.common.logger.Logger(None, []))
    for ours, theirs in twin_parameters(module, model.policy):
        theirs.data.copy_(ours)
    fit(module, watcher := Watch())

    # As their collector does: it scores each action, and adds a time limit's value to the reward.
    (rollout,), buffer = watcher.rollouts, model.rollout_buffer
    observations = rollout.observations.features
    with torch.no_grad():
        next_values = model.policy.predict_values(observations[rollout.successor]).flatten()
        actions = rollout.actions if env == "Pendulum-v1" else rollout.actions.flatten()
        values, log_probs, _ = model.policy.evaluate_actions(observations[:256], actions)
    rewards = rollout.rewards + 0.99 * next_values * (rollout.truncated & ~rollout.terminated)
    ended = (rollout.terminated | rollout.truncated).numpy()
    for t in range(256):
        row = observations[t].numpy(), actions[t].numpy(), rewards[t].item(), t == 0 or ended[t - 1]
        buffer.add(*row, values[t], log_probs[t])
    buffer.compute_returns_and_advantage(next_values[-1], ended[-1:])
    model.train()

    for ours, theirs in twin_parameters(module, model.policy):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)
    logged = model.logger.name_to_value
    assert logged["train/clip_fraction"] > 0.01
    for name in ("policy_gradient_loss", "value_loss", "entropy_loss", "approx_kl"):
        assert watcher.metrics[0][f"train/{name}"] == pytest.approx(logged[f"train/{name}"], 1e-2)
    for name in ("clip_fraction", "explained_variance"):
        found = watcher.metrics[0][f"train/{name}"]
        assert found == pytest.approx(logged[f"train/{name}"], abs=2e-3)


def test_lean_adam_and_clipping_match_pytorchs():
    torch.manual_seed(0)
    ours = torch.nn.Linear(5, 3)
    theirs = copy.deepcopy(ours)
    runs = [
        (ours, LeanAdam(ours.parameters(), 0.1, fused=True), clip_gradients),
        (theirs, torch.optim.Adam(theirs.parameters(), 0.1), torch.nn.utils.clip_grad_norm_),
    ]
    for inputs in torch.randn(6, 4, 5) * torch.tensor([9, 0.01] * 3).view(6, 1, 1):
        for network, optimizer, clip in runs:
            optimizer.zero_grad()
            network(inputs).square().mean().backward()
            clip([*network.parameters()], 0.5)
            optimizer.step()
    torch.testing.assert_close(weights(ours), weights(theirs))
