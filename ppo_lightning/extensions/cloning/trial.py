"""Try a clone in the environment, to find how far a run should rely on its demonstrations."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppo_lightning.algorithm.moments import Moments, pool
from ppo_lightning.envs.stepping.base import EnvRunner
from ppo_lightning.envs.stepping.buffer import RolloutBuffer
from ppo_lightning.envs.values import to_numpy
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.evaluation import evaluate, playing

# At most five trials of this many episodes each share a tenth of the budget.
_TRIALS, EPISODES, _SHARE_OF_BUDGET = 5, 8, 0.1
# With fewer steps than this for each episode, the run is too short to gain from a comparison.
_FEWEST_STEPS = 10
# Statistics are too narrow if the environment's observations widen them by this factor.
_TOO_NARROW = 3


class CloneTrial:
    """A few episodes of a policy with the given noise. One seed gives the same episodes.

    Attributes:
        returns: Each episode's, or None if the budget is too small to finish them.
        steps: The environment steps that it took.
    """

    def __init__(
        self, policy: Policy, log_std: Tensor, envs: EnvRunner, seed: int, budget: int
    ) -> None:
        self._policy, self._moments = policy, dict[int, Moments]()
        limit = max(int(_SHARE_OF_BUDGET * budget / (_TRIALS * EPISODES)), 1)

        @contextlib.contextmanager
        def begin(steps: RolloutBuffer) -> Iterator[Any]:
            with behaviour.begin(steps) as acting:
                yield acting
            self._note(steps)

        own = policy.actor.log_std.detach()
        kept = own.clone()
        own.copy_(log_std)
        try:
            with playing([policy], seed, deterministic=False) as ((behaviour,), _):
                played = evaluate(
                    envs, [behaviour._replace(begin=begin)], EPISODES, seed, limit, limit
                )
        finally:
            own.copy_(kept)
        self.steps = sum(played.lengths)
        is_whole = limit >= _FEWEST_STEPS and max(played.lengths) < limit
        self.returns = np.array(played.returns) if is_whole else None

    def _note(self, steps: RolloutBuffer) -> None:
        if len(rows := np.flatnonzero(to_numpy(steps.grid(steps.valid)))):
            for k, own in enumerate(self._policy.moments_of(steps.observations.take(rows))):
                if own:
                    self._moments[k] = pool(self._moments[k], own) if k in self._moments else own

    @torch.no_grad()
    def widen_statistics(self) -> bool:
        """Add what was seen to each of the statistics that it far exceeds, and say if any was."""
        widened = False
        for k, seen in self._moments.items():
            statistics = self._policy.all_statistics[k]
            # With equal weights, however long the logs are.
            both = pool(statistics.moments._replace(samples=seen.samples), seen)
            if (_TOO_NARROW * statistics.transform_under(both)[1] < statistics.transform[1]).any():
                statistics.assign(both)
                widened = True
        return widened
