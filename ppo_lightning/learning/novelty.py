"""A bonus for reaching states that the run has seldom visited."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ppo_lightning.algorithm.exploration import novelty
from ppo_lightning.algorithm.schedules import coefficients_at
from ppo_lightning.algorithm.seeds import Stream, generator
from ppo_lightning.envs.observations import ObservationLayout, Observations
from ppo_lightning.envs.values import to_numpy
from ppo_lightning.learning.extras import Extra
from ppo_lightning.rollout.collector import Seen
from ppo_lightning.rollout.processes import Processes
from ppo_lightning.rollout.record import Rollout
from ppo_lightning.rollout.state import SavedRun
from ppo_lightning.settings.options import Settings

_KEPT, _COLUMNS = 1024, 64
# Where rewards hardly vary, the bonus is sized as if they varied by this, in the critic's units.
_LEAST_SPREAD = 0.01


class Novelty(Extra):
    """It compares sketches of observations with an even sample of those that the run has seen."""

    def __init__(
        self,
        layout: ObservationLayout,
        group: int,
        settings: Settings,
        state: SavedRun,
        processes: Processes,
    ) -> None:
        self._layout, self._group, self._settings = layout, group, settings
        self._state, self._seed, self._processes = state, state.seed, processes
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

    def bonus(self, rollout: Rollout, rewards: np.ndarray) -> np.ndarray | None:
        """For each sample, by the state that it led to, in units of the spread of `rewards`.

        Its mean is 0, and so is that of a termination: it favours neither living on nor ending.
        """
        self._visited = None
        state = self._state
        returns = {*state.first_returns, *(episode["return"] for episode in state.recent_episodes)}
        # Until a return has differed from another, there is nothing else to learn from.
        waits = (
            self._settings.exploration.only_if_sparse and len(returns) < 2 and not np.ptp(rewards)
        )
        if not (weight := coefficients_at(self._settings, 0 if waits else state.env_steps).novelty):
            return None
        if self._settings.exploration.only_if_sparse:
            weight *= rollout.sparsity**2
        sketches, goes_on = self.sketch(rollout.observations), ~to_numpy(rollout.terminated)
        self._visited = self._sample_with(sketches)
        found = novelty(sketches, self._visited)[to_numpy(rollout.successor)[goes_on]]
        bonus = np.zeros(len(rewards))
        if len(found) and (spread := _spread(found)) > 0:
            bonus[goes_on] = (found - found.mean()) / spread
        return bonus * weight * max(_spread(rewards), _LEAST_SPREAD)

    def _sample_with(self, sketches: np.ndarray) -> np.ndarray:
        """Each rollout so far has an equal share of it, and so has each process."""
        rollouts, processes = self._state.rollouts, self._processes
        older = self._state.visited.get(self._group)
        share = processes.count * (1 if older is None else rollouts + 1)
        rng = generator(self._seed, Stream.NOVELTY, rollouts, processes.rank)
        parts = processes.exchange(rng.choice(sketches, -(-_KEPT // share)))
        if older is not None:
            parts.append(
                generator(self._seed, Stream.NOVELTY, rollouts).permutation(to_numpy(older))
            )
        return np.vstack(parts)[:_KEPT]

    def commit(self, seen: Sequence[Seen]) -> None:
        if self._visited is not None:
            self._state.visited[self._group] = torch.from_numpy(self._visited)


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
