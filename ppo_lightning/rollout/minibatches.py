"""The order in which one pass visits a rollout: every sample exactly once."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppo_lightning.config import Settings
from ppo_lightning.policy.memory import Sequences
from ppo_lightning.rollout.record import Rollout


class Minibatches(NamedTuple):
    """Minibatch k is `order[bounds[k] : bounds[k + 1]]`.

    With memory, `opens` marks the places in `order` where a sequence begins.
    """

    order: np.ndarray
    bounds: np.ndarray
    opens: np.ndarray | None = None

    def on(self, device: torch.device) -> Iterator[tuple[Tensor, Sequences | None]]:
        """Each minibatch's rows and sequences. All sizes are worked out on the host."""

        def send(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(device, non_blocking=device.type == "cuda")

        order = send(self.order)
        for start, stop in itertools.pairwise(self.bounds.tolist()):
            sequences = None
            if self.opens is not None:
                heads = np.flatnonzero(self.opens[start:stop])
                sequence = np.cumsum(self.opens[start:stop]) - 1
                depth = np.arange(stop - start) - heads[sequence]
                slots = depth * len(heads) + sequence
                sequences = Sequences(send(heads), send(slots), int(depth.max()) + 1)
            yield order[start:stop], sequences


def draw_minibatches(rollout: Rollout, settings: Settings, rng: np.random.Generator) -> Minibatches:
    bounds = _bounds(rollout.n_samples, rollout.shares, settings.batch_size)
    if rollout.states is None:
        return Minibatches(rng.permutation(rollout.n_samples), bounds)
    # Cut the trajectories into sequences, at a new phase in each pass, and shuffle those whole.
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
    return Minibatches(order, bounds, opens)


def _bounds(samples: int, shares: tuple[int, ...], batch_size: int | None) -> np.ndarray:
    batch_size = min(batch_size or sum(shares), sum(shares))
    if len(shares) == 1:
        return np.append(np.arange(0, samples, batch_size), samples)
    # Every process must take the same number of steps, and have a sample for each.
    count = min(math.ceil(sum(shares) / batch_size), *shares)
    return np.arange(count + 1) * samples // count
