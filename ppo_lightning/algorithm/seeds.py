"""Derives independent streams of random numbers from the run's one seed.

A stream depends only on its purpose and its place in the run, such as the rank and the rollout's
number. So no generator has state to save, and neighbouring seeds share nothing.
"""

import enum
import os
import secrets

import numpy as np


class RandomStream(enum.IntEnum):
    """The purposes for which a run draws random numbers. Each has an independent stream."""

    WEIGHTS = 0
    ENVIRONMENTS = 1
    ACTIONS = 2
    MINIBATCHES = 3
    EVALUATION = 4
    # Dropout, and whatever else a user's networks and methods draw during an update.
    UPDATES = 5
    PREDICTION = 6
    SUBCLASS = 7
    OPPONENTS = 8
    GLOBALS = 9
    NOVELTY = 10
    RESTARTS = 11
    FIXED = 12
    CLONING = 13
    COST_CRITICS = 14
    # Episodes that are run only once, during a fit, and those of a test.
    FRESH_EPISODES = 15
    TEST = 16
    STAGGERING = 17
    AUDIT = 24


def fresh_seed() -> int:
    """Return the seed of Lightning's `seed_everything` if it was called, or else a random one."""
    return int(os.environ.get("PL_GLOBAL_SEED", secrets.randbits(31)))


def generator(seed: int, stream: RandomStream, *place: int) -> np.random.Generator:
    """Return a random number generator derived from the run's `seed` for one purpose, `stream`.

    `place` holds numbers that tell its uses apart, such as the process's rank and the rollout's.
    """
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, *place)))


def spawn_seeds(count: int, seed: int, stream: RandomStream, *place: int) -> list[int]:
    """Derive `count` seeds from the run's `seed`, for the purpose that `stream` names.

    They have 31 bits, which every simulator accepts.
    """
    return [int(drawn) for drawn in generator(seed, stream, *place).integers(2**31, size=count)]


def one_seed(seed: int, stream: RandomStream, *place: int) -> int:
    """Derive one seed from the run's `seed`, for the purpose that `stream` names."""
    return spawn_seeds(1, seed, stream, *place)[0]
