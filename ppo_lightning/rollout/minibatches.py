"""Shuffles a rollout into the minibatches of one epoch, which use every sample exactly once."""

import math
from typing import NamedTuple

import numpy as np
import torch

from ppo_lightning.algorithm.noise import DeviceGenerator
from ppo_lightning.envs.spaces.arrays import Array
from ppo_lightning.policy.memory import SequenceIndex
from ppo_lightning.rollout.rollout import Rollout
from ppo_lightning.settings.options import Settings


class MinibatchOrder(NamedTuple):
    """The samples of each minibatch of an epoch: number k is `order[bounds[k] : bounds[k + 1]]`.

    For a recurrent policy, `opens` marks the places in `order` where a sequence begins.
    """

    order: Array
    bounds: np.ndarray
    opens: np.ndarray | None = None

    def sequences_on(self, device: torch.device, k: int) -> SequenceIndex | None:
        """Return the index of minibatch `k`'s sequences on `device`, or None if not recurrent."""
        if self.opens is None:
            return None
        return SequenceIndex.from_starts(self.opens[self.bounds[k] : self.bounds[k + 1]], device)


def draw_minibatches(
    rollout: Rollout, settings: Settings, rng: np.random.Generator
) -> MinibatchOrder:
    """Shuffle a rollout's samples into minibatches. A recurrent policy's stay in sequences."""
    bounds = _bounds(rollout.n_samples, rollout.shares, settings.batch_size)
    if rollout.states is None:
        source = DeviceGenerator(rng, rollout.actions.device) if rollout.is_from_device else rng
        return MinibatchOrder(source.permutation(rollout.n_samples), bounds)
    # Cut the trajectories into sequences, at a new offset in each epoch, and shuffle those whole.
    length = settings.network.sequence_length
    trajectory_starts = np.repeat(np.cumsum(rollout.lengths) - rollout.lengths, rollout.lengths)
    depth = np.arange(rollout.n_samples) - trajectory_starts
    phase = rng.integers(length, size=len(rollout.lengths)) * (rollout.lengths > length)
    opens = (depth == 0) | (depth % length == np.repeat(phase, rollout.lengths))
    sequence = np.cumsum(opens) - 1
    order = np.argsort(rng.permutation(sequence[-1] + 1)[sequence], kind="stable")
    opens = opens[order]
    # A sequence that straddles two minibatches goes on from the state stored with its sample.
    opens[bounds[:-1]] = True
    return MinibatchOrder(order, bounds, opens)


def _bounds(samples: int, shares: tuple[int, ...], batch_size: int | None) -> np.ndarray:
    """Return the minibatches' boundaries, given the number of samples that each process has."""
    batch_size = min(batch_size or sum(shares), sum(shares))
    if len(shares) == 1:
        return np.array([*range(0, samples, batch_size), samples])
    # Every process must take the same number of steps, and have a sample for each.
    count = min(math.ceil(sum(shares) / batch_size), *shares)
    return np.arange(count + 1) * samples // count
