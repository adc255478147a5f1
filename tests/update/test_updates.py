"""Episodes and updates, through `Trainer.fit`."""

import math

import gymnasium
import numpy as np
import pytest
import torch
import yaml
from gymnasium.vector import SyncVectorEnv

from ppo_lightning import PPOError, PPOModule
from tests.support.envs import Counter, Recall, Rules, Tamper, cartpole
from tests.support.running import ROOT, Spy, fit, learn, small, watch, weights


@pytest.mark.parametrize(
    ("terminates", "bootstrap", "value"),
    # Without a bootstrap, the five steps' returns average (1 + 1.9 + 2.71 + 3.439 + 4.095) / 5.
    [(False, True, 10), (True, True, 2.63), (False, False, 2.63)],
)
def test_only_a_time_limit_bootstraps(engine, terminates, bootstrap, value):
    module = learn(
        lambda: Counter(terminates=terminates, pace=0),
        4000,
        n_envs=4,
        n_steps=25,
        gae_lambda=1,
        learning_rate=[0.05, 0],
        engine=engine,
        update={"bootstrap": bootstrap},
    )
    assert module.predict_value(np.zeros(1)) == pytest.approx(value, rel=0.03)


@pytest.mark.parametrize("terminates", [False, True])
def test_later_rewards_leave_an_earlier_episodes_advantages(engine, terminates):
    def advantages(bonus):
        env = Tamper(Counter(terminates=terminates), 7, lambda o: (o[0], bonus, *o[2:]))
        settings = {"n_steps": 10, "total_timesteps": 10, "normalize": {"rewards": False}}
        return fit(small(env, Spy, engine=engine, **settings)).estimates[0]

    assert (advantages(1) != advantages(50)).tolist() == [False] * 5 + [True] * 2 + [False] * 3


class Sloppy(gymnasium.Wrapper):
    """Returns one array again and again, and spoils the action that it is given."""

    def __init__(self, env):
        super().__init__(env)
        self._buffer = np.zeros(env.observation_space.shape, np.float32)

    def reset(self, **kwargs):
        self._buffer[:], info = self.env.reset(**kwargs)
        return self._buffer, info

    def step(self, action):
        self._buffer[:], *rest = self.env.step(action)
        action *= 0
        return self._buffer, *rest


@pytest.mark.parametrize("vectorization", ["sync", "async"])
def test_a_sloppy_environment_trains_as_its_tidy_twin(engine, vectorization):
    def train(*wrappers):
        options = {"wrappers": wrappers, "max_episode_steps": 9, "vectorization": vectorization}
        return weights(fit(small("Pendulum-v1", n_envs=2, engine=engine, env_options=options)))

    assert torch.equal(train(Sloppy), train())


@pytest.mark.parametrize(
    ("options", "n_steps"),
    [({}, 65), ({"reward": 0.0}, 64), ({"reward": 3}, 64), ({"length": 10**6}, 64), ({}, 1)],
)
def test_awkward_rollouts_stay_finite(engine, options, n_steps):
    settings = {"n_steps": n_steps, "total_timesteps": 3 * n_steps, "batch_size": 64}
    module = small(Counter(**options), engine=engine, **settings)
    rows = watch(module).metrics
    assert len(rows) == 3 and weights(module).isfinite().all()
    assert all(math.isfinite(value) for row in rows for value in row.values())


@pytest.mark.parametrize(
    ("env", "settings", "precision"),
    [
        *[(env, {"engine": e}, 32) for env in ("Pendulum-v1", Rules) for e in ("fused", "torch")],
        (Recall, {"network": {"memory": "lstm"}}, 32),
        ("CartPole-v1", {"network": {"memory": "gru", "sequence_length": 5}}, 32),
        ("Pendulum-v1", {}, "bf16-mixed"),
        (Recall, {"network": {"memory": "lstm"}}, "bf16-mixed"),
        ("Pendulum-v1", {}, "64-true"),
    ],
)
def test_the_first_ratio_is_one(env, settings, precision):
    # With one step a rollout, any ratio but 1 is clipped, and a stale policy would be far off.
    one_step = {"n_epochs": 1, "batch_size": None, "learning_rate": 0.03, "clip_range": 1e-4}
    watcher = watch(small(env, total_timesteps=512, **one_step, **settings), precision=precision)
    assert watcher.series("train/clip_fraction") == [0] * 4


@pytest.mark.parametrize("memory", [None, "gru"])
def test_each_sample_is_used_k_times_in_k_orders(memory):
    class Listing(PPOModule):
        def loss(self, minibatch, outputs):
            rows.append(minibatch.rows)
            return super().loss(minibatch, outputs)

    rows = []
    fit(small(cls=Listing, n_epochs=5, batch_size=50, network={"memory": memory}))
    orders = {tuple(order.tolist()) for order in torch.cat(rows).split(128)}
    assert [sorted(order) for order in orders] == [list(range(128))] * 5
    assert [len(minibatch) for minibatch in rows] == [50, 50, 28] * 5


@pytest.mark.parametrize("recompute", [False, True])
def test_advantages_are_recomputed_on_request(engine, recompute):
    module = fit(small(cls=Spy, engine=engine, update={"recompute_advantages": recompute}))
    assert len({tuple(estimate.tolist()) for estimate in module.estimates}) == 1 + recompute


def test_no_schedule_passes_its_end(engine):
    schedules = {"learning_rate": [3e-3, 0], "clip_range": [0.4, 0.1], "ent_coef": [0.3, 0]}
    module = small(total_timesteps=300, engine=engine, **schedules)
    watcher, left = watch(module), np.array([300, 172, 44]) / 300
    assert (module.env_steps, module.trainer.global_step) == (384, 3)
    assert watcher.series("train/learning_rate") == pytest.approx(3e-3 * left)
    assert watcher.series("train/clip_range") == pytest.approx(0.1 + 0.3 * left)
    total, policy, value, entropy = (
        np.array(watcher.series(f"train/{name}loss"))
        for name in ("", "policy_gradient_", "value_", "entropy_")
    )
    assert (total - policy - 0.5 * value) / entropy == pytest.approx(0.3 * left, rel=1e-4)
    assert [o.param_groups[0]["lr"] for o in module.trainer.optimizers] == pytest.approx(
        [44e-5] * 2
    )


@pytest.mark.parametrize("vectorization", ["sync", "vector"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda o: (o[0], np.nan, *o[2:]), "the reward is nan"),
        (lambda o: (o[0], -np.inf, *o[2:]), "the reward is -inf"),
        (lambda o: (o[0] * np.nan, *o[1:]), "observation holds nan"),
        (lambda o: (o[0] + np.inf, o[1], False, True, {}), "observation holds inf"),
    ],
)
def test_a_nan_is_named_and_spoils_nothing(engine, vectorization, change, message):
    makers = [cartpole, cartpole, lambda: Tamper(cartpole(), 3, change), cartpole]
    env = SyncVectorEnv(makers)
    module = small(
        env if vectorization == "sync" else gymnasium.vector.VectorWrapper(env), engine=engine
    )
    with pytest.raises(PPOError, match=f"At step 3 of environment 2, {message}"):
        fit(module)
    torch.testing.assert_close(module.state_dict(), small().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda o: (o[0][:3], *o[1:]), r"observation has shape \(3,\), but its space needs \(4,\)"),
        (lambda o: (o[0][:1], *o[1:]), r"observation has shape \(1,\)"),
        (lambda o: (None, *o[1:]), "observation must hold numbers"),
        (lambda o: (o[0], [1, 2], *o[2:]), "the reward must be one number"),
        (lambda o: (o[0], None, *o[2:]), "the reward "),
    ],
)
def test_a_wrong_shape_is_named(engine, change, message):
    with pytest.raises(PPOError, match=f"At step 40 of environment 0, {message}"):
        fit(small(Tamper(cartpole(), 40, change), engine=engine))


def test_one_seed_gives_the_same_weights_twice(engine):
    first, again, other = (
        weights(fit(small("Pendulum-v1", seed=seed, total_timesteps=256, engine=engine)))
        for seed in (7, 7, 8)
    )
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_a_kl_target_ends_the_update(engine):
    def passes(target):
        module = small(n_epochs=10, learning_rate=0.01, target_kl=target, engine=engine)
        return watch(module).metrics[0]["train/n_updates"]

    assert passes(1e-6) == 1 and passes(100) == 10


def test_the_textbook_config_is_the_textbook_recipe(engine):
    """The recipe, written out from its definition, makes the same update."""
    settings = yaml.safe_load((ROOT / "configs/textbook.yaml").read_text())["model"]
    settings |= {"total_timesteps": 1, "n_steps": 500, "seed": 0}
    module, twin = PPOModule(**settings, engine=engine), PPOModule(**settings)
    (rollout,) = watch(module).rollouts
    assert rollout.lengths.tolist() == [200, 200, 200]

    states, returns = rollout.observations.features[:600], rollout.rewards.view(3, 200).clone()
    for t in reversed(range(199)):
        returns[:, t] += 0.95 * returns[:, t + 1]

    def log_probs():
        policy = torch.distributions.MultivariateNormal(twin.actor(states), 0.5 * torch.eye(1))
        return policy.log_prob(rollout.actions)

    old, advantages = log_probs().detach(), returns.flatten() - twin.critic(states).detach()[:, 0]
    optimizers = [
        torch.optim.Adam(n.parameters(), 3e-3, eps=1e-5) for n in (twin.actor, twin.critic)
    ]
    for _ in range(10):
        ratio = (log_probs() - old).exp()
        actor_loss = -torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
        critic_loss = (twin.critic(states)[:, 0] - returns.flatten()).square().mean()
        for optimizer, loss in zip(optimizers, (actor_loss, critic_loss), strict=True):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    torch.testing.assert_close(weights(module), weights(twin), rtol=0, atol=2e-4)


def test_whole_episodes_cuts_an_endless_one_and_says_so(caplog):
    options = {"whole_episodes": True, "episode_cutoff": 50}
    watcher = watch(small(Counter(length=-1), n_steps=60, total_timesteps=1, env_options=options))
    assert watcher.rollouts[0].lengths.tolist() == [50, 50]
    assert "cuts an episode at 50 steps" in caplog.text


def test_the_defaults_solve_cartpole():
    module = fit(PPOModule("CartPole-v1", total_timesteps=100_000, seed=0))
    assert module.evaluate(10).mean_return >= 475
