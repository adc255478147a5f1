import logging

import pytest
from gymnasium.spaces import Discrete

from tests.support.envs import Bandit, Counter
from tests.support.running import learn


def last_line(caplog, env, steps, **settings):
    with caplog.at_level(logging.INFO):
        learn(env, steps, **settings)
    return caplog.messages[-1]


def choosing():
    return Bandit(action_space=Discrete(2), score=lambda _, action: float(action))


@pytest.mark.parametrize(
    ("env", "steps", "settings", "words"),
    [
        (choosing, 3000, {}, "The return rose from 0."),
        (choosing, 3000, {"learning_rate": 0}, "hardly moved"),
        (Bandit, 256, {}, "only 1 update"),
        (Counter, 512, {}, "Every episode had the same return"),
        (lambda: Counter(pace=0), 512, {}, "observation never changed"),
        (lambda: Counter(length=10**6), 512, {}, "No episode has ended"),
    ],
)
def test_a_fit_ends_by_saying_how_it_went(caplog, env, steps, settings, words):
    assert words in last_line(caplog, env, steps, **settings)


class Changeable(Bandit):
    """It pays for another action than the last, and shows nothing."""

    def __init__(self):
        super().__init__(Discrete(1), Discrete(2), self._differs, length=20)
        self._last = 0

    def _differs(self, _, action):
        differs, self._last = action != self._last, action
        return float(differs)


def test_it_says_when_the_policy_relies_on_its_noise(caplog):
    assert "far below sampled play" in last_line(caplog, Changeable, 10_000)
