"""Each fault gets its finding, and its nearest sound case gets none."""

import functools
import re

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from ppo_lightning import audit
from tests.support.controllers import Follow, acting_by, follower


def findings_of(module, *args, **kwargs):
    return audit(module, *args, n_episodes=20, **kwargs).findings


def assert_only(findings, *patterns):
    assert len(findings) == len(patterns), findings
    for finding, pattern in zip(findings, patterns, strict=True):
        assert re.search(pattern, finding), finding


def test_a_sound_policy_gets_no_finding():
    kwargs = {"length": 40}
    module = follower(kwargs, constraints={"cost": 40}, evaluation={"kwargs": {"length": 10}})
    result = audit(module, {"shown": [1.02]}, {"idle": lambda _: [0]}, n_episodes=20)
    assert result.findings == [] and "evaluation" in result.returns
    assert str(result).endswith("There are no findings.")


def test_an_alternating_action_chatters_and_fails_under_an_odd_delay():
    assert_only(
        findings_of(follower({"turn": -1})),
        r"chatters.* is 0\.(49|50)\d.*undoes 100%.*update\.max_action_rate",
        r"^With an action delay of 1 step, the mean return falls from \S+ to -(19|20)\.",
    )


def test_a_rate_over_the_limit_that_was_set_is_reported():
    """The action falls smoothly from about 0.5 to 0.25, by 0.0033 of its range in a step."""
    kwargs = {"turn": 0.982, "length": 40}
    assert findings_of(follower(kwargs, update={"max_action_rate": 0.004})) == []
    over = findings_of(follower(kwargs, update={"max_action_rate": 0.002}))
    assert_only(over, r"rate is 0\.003\d*, which is over update\.max_action_rate, 0\.002")


def test_chatter_without_bounds_is_judged_against_the_range_that_is_used():
    env = type("Free", (Follow,), {"action_space": Box(-np.inf, np.inf, (1,))})

    def chatters(ripple):
        module = acting_by(lambda x: 1000 * x[:, :1] + ripple * x[:, 1:], env)
        return any("chatters" in one for one in findings_of(module))

    assert chatters(100) and not chatters(1)


def test_a_policy_that_amplifies_an_input_fails_under_noise():
    class Twins(Follow):
        """The target is the small difference of two large numbers."""

        def observe(self):
            return np.float32([self._value, 0]) + np.float32(self.np_random.normal(0, 3))

    module = acting_by(lambda x: x[:, :1] - x[:, 1:], functools.partial(Twins, length=40))
    assert_only(findings_of(module), "^With sensor noise")


def test_a_varied_value_is_reported_beside_random_actions_there():
    assert_only(
        findings_of(follower({"length": 40}), {"shown": [1.05, 1.5, -1]}),
        r"^With shown=1\.5, the mean return falls from \S+ to -(9|10)\..*random actions earn -3",
        r"^With shown=-1, .*no better than random",
    )


def test_a_useless_policy_and_a_better_baseline_are_reported():
    module = acting_by(lambda x: -x[:, :1], Follow)
    assert_only(
        findings_of(module, baselines={"copy": lambda x: x[:1], "worse": lambda _: [-1]}),
        "^The policy is no better than random",
        r"^The baseline copy beats the policy by (19|20)\..*demonstrations",
    )


def test_a_constraint_is_reported_where_it_is_broken():
    """The policy's cost is about 20, and so is that of random actions."""
    broken = findings_of(follower({"length": 40}, constraints={"cost": 15}))
    assert_only(broken, r"threshold is 15, and its mean cost per episode is (19|20)\..* nominal")
    module = follower({"length": 40}, constraints={"cost": 25})
    assert_only(findings_of(module, {"length": [45, 80]}), r"is (39|40)\.[^;]* row length=80\.")


def test_what_wins_by_breaking_a_constraint_is_no_reproach():
    env = functools.partial(Follow, shown=2)
    module = acting_by(lambda x: 0 * x[:, :1], env, constraints={"cost": 1})
    assert findings_of(module, baselines={"bold": lambda _: [1]}) == []


class Prices(gymnasium.Env):
    """Bet on each day's change of a price. The observation is the day."""

    observation_space, action_space = Box(0, 100, (1,)), Discrete(2)

    def __init__(self, series=0):
        self.changes = np.random.default_rng(series).normal(size=100)

    def reset(self, *, seed=None, options=None):
        self.day = 0
        return np.float32([0]), {}

    def step(self, action):
        reward, self.day = (2 * action - 1) * self.changes[self.day], self.day + 1
        return np.float32([self.day]), reward, self.day == 100, False, {}


def test_a_memorised_series_is_no_better_than_random_on_another_even_with_luck():
    changes = torch.tensor(Prices().changes, dtype=torch.float32)

    def recall(day):
        return changes[day.round().long().clamp(0, 99)] * torch.tensor([-1, 1])

    earned = {series: np.sign(changes.numpy()) @ Prices(series).changes for series in range(1, 50)}
    lucky = next(series for series, total in earned.items() if 7 < total < 10)
    for series, words in ((min(earned, key=earned.get), ", as far as"), (lucky, " often are")):
        result = audit(
            acting_by(recall, Prices, evaluation={"kwargs": {"series": series}}), n_episodes=40
        )
        assert result.returns["evaluation"].mean_return == pytest.approx(earned[series])
        (held_out,) = (one for one in result.findings if "evaluation environment" in one)
        assert f"no better than random actions{words}" in held_out
    # Its actions are discrete, so its fall under delay is only noted.
    assert "action delay of 1 step" in result.notes[-1]
    assert not any("delay" in one for one in result.findings)


def test_a_policy_that_loses_half_its_gain_on_held_out_episodes_is_reported():
    """With the target at 0.2, it loses 0.3 a step, and random actions 0.52. Its gain was 0.63."""
    module = follower({"length": 40}, evaluation={"kwargs": {"shown": 0.4}})
    assert_only(findings_of(module), r"evaluation environment, the policy keeps only 3\d%")


def test_an_evaluation_environment_that_is_the_same_gets_no_row():
    module = follower({"fee": 1}, evaluation={"env": Follow, "kwargs": {"fee": 1}})
    assert "evaluation" not in audit(module, n_episodes=2).returns
