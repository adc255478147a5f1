"""`update.average_reward`, and its end once an episode terminates."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete

from tests.support.envs import Counter
from tests.support.games import Shifts
from tests.support.processes import on_two_ranks
from tests.support.running import differences, fit, fit_and_save, learn, small, watch, weights

AVERAGE = {"update": {"average_reward": True}}


class Rounds(gymnasium.Env):
    """At home, take 1 now, or go on a round of four steps that pays 8 at its end."""

    observation_space, action_space = Discrete(4), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 0
        return 0, {}

    def step(self, action):
        if self.place == 0 and action == 0:
            return 0, 1.0, False, False, {}
        self.place = (self.place + 1) % 4
        return self.place, 8.0 * (self.place == 0), False, False, {}


def ends_late():
    """In the third rollout of 32 steps, and not in the fourth."""
    return Counter(length=70, terminates=True, truncates=False)


def test_it_waits_for_what_a_discount_would_pass_over(engine):
    # With gamma 0.3, staying is worth 1.43 and a round 0.22. On average, they pay 1 and 2.
    settings = {"gamma": 0.3, "gae_lambda": 0.5, "engine": engine}
    assert learn(Rounds, 4000, **settings).predict(0)[0] == 0
    module = learn(Rounds, 8000, **settings, **AVERAGE)
    assert module.predict(0)[0] == 1
    # Each step of the round earns 2 less than the average, until the last.
    assert np.diff(module.predict_value(np.arange(4))) == pytest.approx([2, 2, 2], abs=0.3)


def test_one_termination_brings_the_discount_back_for_good(engine, caplog):
    rollouts = watch(small(ends_late, total_timesteps=512, engine=engine, **AVERAGE)).rollouts
    assert [bool(rollout.terminated.any()) for rollout in rollouts] == [False, False, True, False]
    assert [rollout.is_endless for rollout in rollouts] == [True, True, False, False]
    assert caplog.text.count("takes the place of gamma") == 1
    assert caplog.text.count("discounted by gamma, 0.99") == 1


@pytest.mark.parametrize("stop", [1, 3])
def test_it_resumes_exactly_on_either_side_of_that(stop):
    def module():
        return small(ends_late, total_timesteps=512, **AVERAGE)

    part = fit_and_save(module(), "parts", max_epochs=stop)
    resumed = fit_and_save(module(), "parts", ckpt_path=part)
    assert not differences(fit_and_save(module(), "whole"), resumed)


@pytest.mark.parametrize(("env", "bootstrap"), [("CartPole-v1", True), (Counter, False)])
def test_it_changes_nothing_where_episodes_terminate(env, bootstrap):
    off, on = (
        weights(fit(small(env, update={"average_reward": average, "bootstrap": bootstrap})))
        for average in (False, True)
    )
    assert torch.equal(off, on)


def test_each_group_of_agents_goes_by_its_own_episodes(engine):
    groups = {"stays": ["a"], "leaves": ["b", "c"]}
    seen = watch(small(Shifts, agents={"groups": groups}, engine=engine, **AVERAGE))
    found = {name: rollout.is_endless for name, rollout in seen.rollouts[-1].groups.items()}
    assert found == {"stays": True, "leaves": False}


def on_a_rank(rank, engine):
    module = small(ends_late if rank else Counter, total_timesteps=1024, engine=engine, **AVERAGE)
    rollouts = watch(module, strategy="ddp", devices=2).rollouts
    return [rollout.is_endless for rollout in rollouts], weights(module).tolist()


def test_a_termination_in_one_process_counts_for_all(engine):
    first, second = on_two_ranks(on_a_rank, engine)
    assert first == second and first[0] == [True, True, False, False]
