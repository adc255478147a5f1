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
        (choosing, 3000, {}, "The training return rose from 0."),
        (choosing, 3000, {"learning_rate": 0}, "12 update(s), with a mean KL of"),
        (Bandit, 256, {}, "made 1 update"),
        (Counter, 512, {}, "all had the same return"),
        (lambda: Counter(pace=0), 512, {}, "observation never changed"),
        (lambda: Counter(length=10**6), 512, {}, "No episode has ended"),
    ],
)
def test_a_fit_ends_by_saying_how_it_went(caplog, env, steps, settings, words):
    assert words in last_line(caplog, env, steps, **settings)


def test_it_names_no_cause_that_it_has_not_tested(caplog):
    line = last_line(caplog, Bandit, 4000)
    assert "did not clearly rise" in line
    assert not any(guess in line for guess in ("may", "memory", "raise", "lower"))


def test_the_shortest_episodes_ending_first_is_no_rise(caplog):
    settings = {"n_envs": 256, "learning_rate": 1e-12, "n_epochs": 1, "batch_size": None}
    assert "did not clearly rise" in last_line(caplog, "CartPole-v1", 40_000, **settings)


def prices(side=1):
    """The action that pays on the training dates loses on the held-out ones."""
    return Bandit(action_space=Discrete(2), score=lambda _, action: side * float(action))


@pytest.mark.parametrize("every", [None, 1000])
def test_it_leads_with_the_held_out_score(caplog, every):
    line = last_line(caplog, prices, 3000, evaluation={"kwargs": {"side": -1}, "every": every})
    assert line.startswith("The final policy scores -1 over 10 episodes")
    assert "in the evaluation environment" in line and "The training return rose" in line


class Changeable(Bandit):
    """It pays for another action than the last, and shows nothing."""

    def __init__(self):
        super().__init__(Discrete(1), Discrete(2), self._differs, length=20)
        self._last = 0

    def _differs(self, _, action):
        differs, self._last = action != self._last, action
        return float(differs)


def test_it_says_when_the_policy_relies_on_its_noise(caplog):
    assert "far below sampled ones" in last_line(caplog, Changeable, 10_000)
