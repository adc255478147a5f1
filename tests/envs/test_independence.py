"""Environments that share state are refused, and sound ones are left as they were."""

import functools
import itertools
import random

import gymnasium
import lightning
import numpy as np
import pytest
from gymnasium.spaces import Discrete
from gymnasium.vector import SyncVectorEnv

from ppo_lightning import PPOError, check
from ppo_lightning.tools import checking
from tests.support.envs import Counter, Rules
from tests.support.games import Nim, Signal
from tests.support.running import fit, small, weights

SHARED = "The environments share state"
BOARD = {}


class Guess(gymnasium.Env):
    """Name the number that is shown. It is kept in `board`."""

    observation_space = action_space = Discrete(4)

    def __init__(self, board=None):
        self.board = {} if board is None else board

    def draw(self):
        return int(self.np_random.integers(4))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.board["number"] = self.draw()
        return self.board["number"], {}

    def step(self, action):
        return 0, float(action == self.board["number"]), True, False, {}


class DefaultArgument(Guess):
    def __init__(self, board={}):  # noqa: B006
        super().__init__(board)


class ClassAttribute(Guess):
    board = {}

    def __init__(self):
        pass


class OwnGenerator(DefaultArgument):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng()

    def draw(self):
        return int(self.rng.integers(4))


class GlobalClock(Counter):
    """Only its observations show the sharing."""

    def observe(self):
        BOARD["clock"] = BOARD["clock"] + 1 if self.t else 0
        return np.float32([BOARD["clock"]])


class SharedRules(Rules):
    """A move that was legal raises, once a neighbour has dealt."""

    legal = property(lambda _: BOARD["legal"], lambda _, legal: BOARD.update(legal=legal))


class SharedSecret(Signal):
    _secret = property(lambda _: BOARD["secret"], lambda _, secret: BOARD.update(secret=secret))


class Stop(lightning.Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = True


def start(env, **settings):
    """Train for the first rollout of a long run."""
    return fit(small(env, **{"total_timesteps": 20_000, "n_envs": 2} | settings), Stop())


SHARING = [DefaultArgument, ClassAttribute, lambda: Guess(BOARD), OwnGenerator, GlobalClock]
SHARING += [SharedRules, SharedSecret]


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    for name, value in ("_SECONDS", 0.01), ("_PATIENT_SECONDS", 0.01), ("_MOST_STEPS", 32):
        monkeypatch.setattr(checking, name, value)


@pytest.mark.parametrize("env", SHARING)
def test_shared_state_is_refused_by_a_fit_and_named_by_check(env):
    with pytest.raises(PPOError, match=SHARED):
        start(env)
    assert [problem[: len(SHARED)] for problem in check(env, seed=0).problems] == [SHARED]


@pytest.mark.parametrize("env", [DefaultArgument, SharedSecret])
def test_environments_in_one_worker_are_tested_too(env):
    with pytest.raises(PPOError, match=SHARED):
        start(env, env_options={"vectorization": "async", "n_workers": 1})


def test_check_also_tests_those_that_a_fit_makes_no_more_of():
    indexed = check(lambda index: DefaultArgument(), env_options={"index_key": "index"})
    for found in indexed, check(SyncVectorEnv([DefaultArgument] * 3)):
        assert found.problems[0].startswith(SHARED)


def test_a_process_for_each_is_a_way_out():
    options = {"env_options": {"vectorization": "async"}}
    assert weights(start(DefaultArgument, **options)).equal(weights(start(Guess, **options)))


class Drawing(Guess):
    def __init__(self, draw):
        super().__init__()
        self.draw = draw


class Cached(Guess):
    """Only a miss of the shared cache draws a number."""

    cache = {}

    def draw(self):
        if (level := super().draw()) not in self.cache:
            self.cache[level] = super().draw()
        return (self.cache[level] + super().draw()) % 4


class Alternating(Guess):
    resets = 0

    def draw(self):
        self.resets += 1
        return self.resets % 2


class LateDraw(Counter):
    def reset(self, *, seed=None, options=None):
        random.seed(seed)
        return super().reset(seed=seed)

    def observe(self):
        return np.float32([random.random() if self.t > 40 else 0])


SOUND = {
    "unseeded": lambda: Drawing(lambda: random.SystemRandom().randrange(4)),
    "seldom random": lambda: Drawing(lambda: int(random.SystemRandom().random() < 0.1)),
    "global generator": lambda: Drawing(lambda: np.random.randint(4)),
    "one generator": functools.partial(Drawing, functools.partial(random.Random(0).randrange, 4)),
    "one list of levels": functools.partial(Drawing, itertools.cycle(range(3)).__next__),
    "cache": Cached,
    "alternating": Alternating,
    "late draw": lambda: LateDraw(60),
    "masks": Rules,
    "turns": Nim,
    "groups": Signal,
}


@pytest.mark.parametrize("kind", SOUND)
def test_a_sound_environment_is_not_accused(kind):
    assert start(SOUND[kind]).env_steps == 64


def made_by(**settings):
    made = []
    start(lambda index=0: made.append(Counter()) or made[-1], **settings)
    return [env.steps_taken for env in made]


def test_the_test_leaves_the_training_environments_alone_and_takes_few_steps():
    _, *training, first, second = made_by(total_timesteps=4000)
    assert training == [32, 32] and 0 < first + second <= 0.015 * 4000


def test_a_scarce_simulator_is_neither_started_nor_stepped_for_the_test():
    assert made_by(n_envs=1) == [32]
    assert made_by(env_options={"index_key": "index"}) == [32, 32]
    assert made_by(evaluation={"reuse_envs": True}) == [32, 32]


def test_a_factory_that_has_no_more_to_give_trains():
    assert start([Counter() for _ in range(3)].pop).env_steps == 64
