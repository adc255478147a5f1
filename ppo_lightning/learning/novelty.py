"""A bonus for reaching states that the run has seldom visited."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ppo_lightning.algorithm.exploration import novelty
from ppo_lightning.algorithm.seeds import Stream, generator
from ppo_lightning.envs.observations import ObservationLayout, Observations
from ppo_lightning.envs.values import to_numpy
from ppo_lightning.rollout.record import Rollout

_KEPT, _COLUMNS = 1024, 64
# Where rewards hardly vary, the bonus is sized as if they varied by this, in the critic's units.
_LEAST_SPREAD = 0.01


class Novelty:
    """It compares sketches of observations with an even sample of those that the run has seen."""

    def __init__(self, layout: ObservationLayout, seed: int) -> None:
        self._layout, self._seed = layout, seed
        self._categorical = np.flatnonzero(layout.low == 0)
        self._numeric = np.flatnonzero(layout.low != 0)

    def sketch(self, observations: Observations) -> np.ndarray:
        """At most `_COLUMNS` numbers for each row, however wide it is."""
        features, rng = to_numpy(observations.features), generator(self._seed, Stream.NOVELTY)
        parts = [_folded(torch.from_numpy(features[:, self._numeric]), rng)]
        if len(self._categorical):
            # Each category of each column gets a code of its own, with no table to hold them.
            rates, phases = rng.uniform(0, 2 * np.pi, (2, len(self._categorical), 16))
            columns = zip(features[:, self._categorical].T, rates, phases, strict=True)
            codes = (np.cos(np.outer(x, rate) + phase) for x, rate, phase in columns)
            parts.append(functools.reduce(np.add, codes))
        parts += [_folded(image.flatten(1), rng) for image in observations.images]
        for layout, sets in zip(self._layout.sets, observations.sets, strict=True):
            sums = [[len(one), *one[:, layout.n_links :].sum(0)] for one in sets]
            parts.append(_folded(torch.tensor(sums), rng))
        return np.hstack(parts)

    def bonus(
        self, rollout: Rollout, sketches: np.ndarray, visited: np.ndarray, rewards: np.ndarray
    ) -> np.ndarray:
        """For each sample, by the state that it led to. It varies as much as the scaled `rewards`.

        Its mean is 0, and so is that of a termination: it favours neither living on nor ending.
        """
        goes_on = ~to_numpy(rollout.terminated)
        found = novelty(sketches, visited)[to_numpy(rollout.successor)[goes_on]]
        bonus = np.zeros(len(rewards))
        if len(found) and (spread := _spread(found)) > 0:
            bonus[goes_on] = (found - found.mean()) / spread
        return bonus * max(_spread(rewards), _LEAST_SPREAD)

    def newcomers(self, sketches: np.ndarray, rollouts: int, rank: int, count: int) -> np.ndarray:
        """Those that join the sample, from one of `count` processes."""
        rng = generator(self._seed, Stream.NOVELTY, rollouts, rank)
        return rng.choice(sketches, -(-_KEPT // (count * (rollouts + 1))))

    def joined(
        self, visited: Tensor | None, new: Sequence[np.ndarray], rollouts: int
    ) -> np.ndarray:
        """The sample after that many earlier `rollouts`, with each process's `newcomers`."""
        rng = generator(self._seed, Stream.NOVELTY, rollouts)
        older = [] if visited is None else [rng.permutation(to_numpy(visited))]
        return np.vstack([*new, *older])[:_KEPT]


def _spread(values: np.ndarray) -> float:
    """The mean absolute deviation, which one rare large reward does not blow up."""
    return float(abs(values - values.mean()).mean())


def _folded(rows: Tensor, rng: np.random.Generator) -> np.ndarray:
    """Wider rows become random sums of every `_COLUMNS`th number, which keep distances roughly."""
    if rows.shape[1] <= _COLUMNS:
        return to_numpy(rows)
    weights = torch.from_numpy(rng.standard_normal(rows.shape[1], np.float32)).to(rows.device)
    sums = torch.zeros(len(rows), _COLUMNS, device=rows.device)
    for part, weight in zip(rows.split(_COLUMNS, 1), weights.split(_COLUMNS), strict=True):
        sums[:, : len(weight)].addcmul_(part.float(), weight)
    return to_numpy(sums)
