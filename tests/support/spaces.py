"""Random nested spaces, and their values in batches."""

import inspect

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

# In Gymnasium 1.1, a Discrete has no dtype to choose.
BYTES = {"dtype": np.uint8} if "dtype" in inspect.signature(Discrete).parameters else {}


def random_space(rng, depth=2):
    if depth and rng.random() < 0.6:
        children = [random_space(rng, depth - 1) for _ in range(rng.integers(1, 4))]
        return (
            Tuple(children) if rng.random() < 0.5 else Dict([*zip("zam", children, strict=False)])
        )
    shape = tuple(rng.integers(1, 3, rng.integers(1, 4)).tolist())
    leaves = [
        Discrete(rng.integers(1, 6), start=rng.integers(-9, 9)),
        Discrete(3, start=100, **BYTES),
        MultiDiscrete(rng.integers(1, 5, shape), start=rng.integers(-9, 9, shape)),
        MultiBinary(shape),
        Box(-0.1, 0.1, shape, np.float64),
        Box(-np.inf, np.inf, shape),
        Box(2, np.inf, shape),
        Box(-3, 4, (), np.float32),
        Box(-3, 4, shape, np.int32),
        Box(0, 1, shape, np.float16),
    ]
    return leaves[rng.integers(len(leaves))]


def stack(space, values):
    return concatenate(space, values, create_empty_array(space, len(values)))


def unstack(space, batch):
    return list(iterate(batch_space(space, 1), batch))


def samples(space, count):
    space.seed(0)
    return [space.sample() for _ in range(count)]
