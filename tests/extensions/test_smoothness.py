"""`update.max_action_rate` keeps the deterministic policy's actions smooth."""

import itertools
import logging

import numpy as np
import pytest
from gymnasium.spaces import Box

from ppo_lightning import PPOError, PPOModule
from tests.support.envs import Bandit
from tests.support.games import Shifts
from tests.support.running import differences, fit, fit_and_save, learn, small, watch

LIMITED = {"update": {"max_action_rate": 0.1}}


def chasing():
    """Pays for matching a random target, which takes an action rate of a third."""
    return Bandit(score=lambda seen, action: -abs(seen[0] - action[0]), length=8)


def test_the_limit_is_kept_where_the_reward_asks_for_more_and_the_fit_says_so(caplog):
    with caplog.at_level(logging.INFO):
        limited = learn(chasing, 10_000, evaluation={"every": 10_000}, **LIMITED).evaluate(200)
    assert "within update.max_action_rate" in caplog.text
    free = learn(chasing, 5000).evaluate(200)
    assert 0.03 < limited.action_rate <= 0.1 < 0.25 < free.action_rate


def test_the_penalty_is_the_change_of_the_predicted_action_as_a_share_of_its_range(engine):
    space = Box(np.float32([0, -5]), np.float32([1, 5]))
    settings = {"n_envs": 1, "n_epochs": 1, "learning_rate": 1e-12, "engine": engine}
    settings |= {"normalize": {"observations": False}} | LIMITED
    module = small(lambda: Bandit(action_space=space, length=8), **settings)
    seen = watch(module, max_epochs=1)
    episodes = seen.rollouts[0].observations.features[:32].reshape(4, 8, 1).numpy()
    changes = [
        abs(after - before) / [1, 10]
        for episode in episodes
        for before, after in itertools.pairwise(module.predict(episode)[0])
    ]
    (row,) = seen.metrics
    rate = row["train/smoothness_loss"] / row["train/smoothness_weight"]
    assert rate == pytest.approx(np.mean(changes), rel=0.01)


def test_an_advantage_pays_for_the_changes_that_follow_it_in_its_episode():
    settings = {"n_envs": 1, "n_epochs": 1, "learning_rate": 1e-12, "gamma": 0.5, "gae_lambda": 1}
    module = small(chasing, normalize={"observations": False}, **settings, **LIMITED)
    seen = watch(module, max_epochs=1)
    rollout, weight = seen.rollouts[0], seen.metrics[0]["train/smoothness_weight"]
    episodes = rollout.observations.features[:32].reshape(4, 8, 1).numpy()
    span = np.ptp([chasing().action_space.low, chasing().action_space.high])
    changes = np.stack([abs(np.diff(module.predict(one)[0][:, 0])) / span for one in episodes])
    excess = changes - changes.mean()
    expected = [[-weight * one[t:] @ 0.5 ** np.arange(7 - t) for t in range(8)] for one in excess]
    found = rollout.advantage_shift.reshape(4, 8).numpy()
    assert found == pytest.approx(np.array(expected), abs=np.abs(expected).max() / 100)


@pytest.mark.parametrize("network", [{}, {"memory": "gru"}])
def test_a_resume_is_exact(network):
    def module():
        return small(chasing, total_timesteps=1024, network=network, **LIMITED)

    whole, half = fit_and_save(module(), "whole"), fit_and_save(module(), "parts", max_epochs=4)
    assert differences(whole, fit_and_save(module(), "parts", ckpt_path=half)) == []


def test_a_loss_of_your_own_keeps_its_terms():
    class Own(PPOModule):
        def loss(self, minibatch, outputs):
            return super().loss(minibatch, outputs) | {"own": outputs.values.mean() * 0}

    (row,) = watch(small(chasing, Own, **LIMITED)).metrics
    assert {"train/own", "train/smoothness_loss"} <= row.keys()


@pytest.mark.parametrize("env", ["CartPole-v1", Shifts])
def test_discrete_actions_are_refused(env):
    with pytest.raises(PPOError, match="is for continuous actions"):
        fit(small(env, **LIMITED))
