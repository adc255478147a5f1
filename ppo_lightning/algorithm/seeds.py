"""Independent random streams from one seed.

A stream depends only on its purpose and its place in the run, such as the rank and the rollout's
number. So no generator has state to save, and neighbouring seeds share nothing.
"""

import enum
import os
import secrets

import numpy as np


class RandomStream(enum.IntEnum):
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
    # Episodes that are played once, during a fit, and those of a test.
    FRESH_EPISODES = 15
    TEST = 16


def fresh_seed() -> int:
    """The seed of Lightning's `seed_everything` if it was called, or else a random one."""
    return int(os.environ.get("PL_GLOBAL_SEED", secrets.randbits(31)))


def generator(seed: int, stream: RandomStream, *place: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, *place)))


def spawn_seeds(count: int, seed: int, stream: RandomStream, *place: int) -> list[int]:
    """Seeds of 31 bits, which every simulator accepts."""
    return [int(drawn) for drawn in generator(seed, stream, *place).integers(2**31, size=count)]


def one_seed(seed: int, stream: RandomStream, *place: int) -> int:
    return spawn_seeds(1, seed, stream, *place)[0]
