"""Each recipe of the manual, as it is printed there, has the effect that it is for."""

import math
import re
import warnings

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

from ppo_lightning import PPOError, PPOModule
from tests.support.envs import UNIT, Bandit, Counter, Recall
from tests.support.running import (
    QUICK,
    ROOT,
    Watch,
    differences,
    fit,
    fit_and_save,
    learn,
    small,
    watch,
)


def recipe(title):
    """What the first block under that heading defines."""
    section = (ROOT / "docs/recipes.md").read_text().partition(f"\n## {title}\n")[2]
    exec(re.search(r"```python\n(.*?)```", section, re.S)[1], names := {"__name__": "__main__"})
    return names


def require_exact_resume(make):
    whole = fit_and_save(make(), "whole")
    half = fit_and_save(make(), "parts", max_epochs=2)
    assert differences(whole, half)
    assert not differences(whole, fit_and_save(make(), "parts", ckpt_path=half))


def test_an_auxiliary_loss_is_learned_and_logged():
    cls = recipe("An auxiliary loss")["PredictivePPO"]
    watcher = watch(small(cls=cls, weight=2.0, total_timesteps=2500, learning_rate=3e-3))
    errors, last = watcher.series("train/prediction"), watcher.metrics[-1]
    assert errors[-1] < errors[1] / 5
    parts = [last[f"train/{name}"] for name in ("policy_gradient_loss", "value_loss", "prediction")]
    assert last["train/loss"] == pytest.approx(np.dot(parts, [1, 0.5, 1]), abs=1e-5)
    require_exact_resume(lambda: small(cls=cls, total_timesteps=512))


class SlipperyLadder(gymnasium.Env):
    """Up a rung, or down three. There is no reward, and chance does not get far."""

    observation_space, action_space = Discrete(24), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._rung = self._highest = self._t = 0
        return 0, {}

    def step(self, action):
        self._rung, self._t = max(self._rung + (1 if action else -3), 0), self._t + 1
        self._highest = max(self._highest, self._rung)
        return self._rung, 0.0, False, self._t == 23, {"highest": self._highest}


def test_curiosity_climbs_where_there_is_no_reward():
    settings = QUICK | {"total_timesteps": 6000, "env_options": {"info_keys": ["highest"]}}
    cls = recipe("An intrinsic reward")["CuriousPPO"]
    curious = watch(small(SlipperyLadder, cls, size=24, **settings)).metrics[-1]
    assert curious["rollout/highest"] > 15 and curious["rollout/ep_rew_mean"] == 0
    first = watch(small(SlipperyLadder, **settings | {"total_timesteps": 1024})).metrics[-1]
    assert first["rollout/highest"] < 8
    require_exact_resume(lambda: small(SlipperyLadder, cls, size=24, total_timesteps=512))


def test_five_step_advantages_are_what_the_critic_is_taught(engine):
    cls = recipe("Another advantage estimator")["FiveStepPPO"]
    settings = {"n_steps": 7, "total_timesteps": 7, "n_epochs": 1, "gamma": 0.5, "engine": engine}
    module = small(Counter(7, terminates=True), cls, normalize={"rewards": False}, **settings)
    module.critic.body[-1].weight.data.zero_()
    # The critic says 0, so each target is the next five rewards, or as many as are left.
    targets = np.array([1.9375, 1.9375, 1.9375, 1.875, 1.75, 1.5, 1])
    assert watch(module).metrics[0]["train/value_loss"] == pytest.approx(np.mean(targets**2))


def test_a_beta_policy_learns_within_its_bounds_and_ships():
    def env():
        actions = Dict(push=Box(0, 4, (1,)), side=Discrete(2))
        return Bandit(UNIT, actions, lambda _, done: done["side"] - abs(done["push"][0] - 3))

    network = {"distribution": recipe("A Beta policy")["Beta"]}
    module = learn(env, 4000, watcher := Watch(), network=network)
    assert max(rollout.actions.abs().max() for rollout in watcher.rollouts) <= 1
    action, _ = module.predict([0.3])
    assert action["side"] == 1 and action["push"][0] == pytest.approx(3, abs=0.2)
    module.export("beta.onnx")
    (push,) = onnxruntime.InferenceSession("beta.onnx").run(
        ["action.push"], {"observation": np.float32([[0.3]])}
    )
    assert push[0] == pytest.approx(action["push"])
    require_exact_resume(lambda: small("Pendulum-v1", network=network, total_timesteps=512))


def test_a_transformer_recalls_a_cue_under_masks_and_ships():
    network = {"memory": recipe("A transformer as memory")["Window"]}
    module = learn(Recall, 5000, n_envs=64, n_steps=2, network=network)
    assert module.evaluate(30).mean_return == 1

    module.export("window.pt2")
    seen, legal = {"cue": np.array([1, 2]), "clock": np.array([0, 0])}, np.ones((2, 3), bool)
    actions, state = module.predict(seen, action_masks=legal)
    shipped = torch.export.load("window.pt2").module()(
        {key: torch.tensor(seen[key]) for key in Recall.observation_space},
        torch.tensor(legal),
        torch.zeros(state.shape),
    )
    torch.testing.assert_close(shipped, (torch.tensor(actions), torch.tensor(state)))
    require_exact_resume(lambda: small(Recall, network=network, total_timesteps=512))


@pytest.mark.parametrize("vectorization", ["sync", "async"])
def test_a_curriculum_changes_the_physics_and_resumes(vectorization, engine):
    cls = recipe("A curriculum")["RisingGravity"]
    options = {"vectorization": vectorization, "max_episode_steps": 50}

    def make():
        return small("Pendulum-v1", cls, total_timesteps=512, engine=engine, env_options=options)

    for rollout, gravity in zip(watch(make()).rollouts, [2, 6, 10, 10], strict=True):
        seen = rollout.observations.features
        (_, sine, speed), after = seen[0].tolist(), seen[rollout.successor[0]].tolist()
        torque = 2 * rollout.actions[0, 0].clamp(-1, 1).item()
        assert after[2] - speed == pytest.approx((1.5 * gravity * sine + 3 * torque) / 20, abs=1e-5)
    require_exact_resume(make)


def test_a_cosine_schedule_owns_the_rate():
    cls = recipe("Another optimiser, with a cosine schedule")["CosinePPO"]
    watcher = watch(module := small(cls=cls, n_envs=4, total_timesteps=512))
    expected = [1e-3 * (1 + math.cos(math.pi * k / 4)) / 2 for k in range(4)]
    assert watcher.series("train/learning_rate") == pytest.approx(expected)
    assert [type(optimizer) for optimizer in module.trainer.optimizers] == [torch.optim.AdamW]
    require_exact_resume(lambda: small(cls=cls, n_envs=4, total_timesteps=512))


def test_a_cloned_expert_survives_a_run_only_with_frozen_statistics(engine):
    """It is cloned by hand, as with `evaluate_actions` and `fit_statistics`."""
    cloned = PPOModule("CartPole-v1", seed=0)
    seen = np.random.default_rng(0).normal(0, [0.5, 0.5, 0.05, 0.5], (2000, 4))
    actions = (seen @ [0.1, 0.5, 10, 2] > 0).astype(int)
    cloned.fit_statistics(seen)
    optimizer = torch.optim.Adam(cloned.actor.parameters(), 1e-2)
    for _ in range(60):
        optimizer.zero_grad()
        (-cloned.evaluate_actions(seen, actions).log_probs.mean()).backward()
        optimizer.step()
    settings = {"learning_rate": 0, "n_epochs": 1, "total_timesteps": 4096, "engine": engine}
    module = PPOModule("CartPole-v1", normalize={"frozen": True}, seed=0, **settings)
    module.load_state_dict(cloned.state_dict())
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert fit(module).evaluate(3).mean_return == 500

    careless = PPOModule("CartPole-v1", seed=0, **settings)
    careless.actor.load_state_dict(cloned.actor.state_dict())
    with pytest.raises(PPOError, match="normalize.frozen.*fit_statistics"):
        fit(careless)


def test_the_symmetry_loss_makes_the_policy_symmetric(engine):
    def asymmetry(cls):
        module = learn("Pendulum-v1", 2048, cls=cls, engine=engine)
        seen = np.random.default_rng(0).uniform(-1, 1, (200, 3))
        return abs(module.predict(seen)[0] + module.predict(seen * [1, -1, -1])[0]).mean()

    assert asymmetry(recipe("Mirror symmetry")["SymmetricPPO"]) < asymmetry(PPOModule) / 3


def test_a_transformation_is_applied_to_the_raw_observations():
    class Shifting(PPOModule):
        def loss(self, minibatch, outputs):
            moved = minibatch.transformed_observations(lambda seen: seen | {"x": seen["x"] + 1})
            assert torch.equal(moved["kind"], minibatch.observations["kind"])
            self.shift = (moved["x"] - minibatch.observations["x"]).mean()
            return super().loss(minibatch, outputs)

    space = Dict(x=Box(0, 12, (1,)), kind=Discrete(3, start=5))
    module = fit(small(lambda: Bandit(space), Shifting, total_timesteps=256))
    # A uniform number in [0, 12] has a standard deviation of the root of 12.
    assert module.shift == pytest.approx(12**-0.5, rel=0.15)
