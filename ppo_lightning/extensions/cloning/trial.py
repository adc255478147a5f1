"""Evaluates a clone in the environment, to find how far a run should rely on it."""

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
from ppo_lightning.rollout.evaluation import as_behaviour_policies, evaluate

# At most five trials of this many episodes each share a tenth of `total_timesteps`.
_TRIALS, EPISODES, _SHARE_OF_BUDGET = 5, 8, 0.1
# With fewer steps than this for each episode, the run is too short to gain from a comparison.
_FEWEST_STEPS = 10
# Statistics are too narrow if the environment's observations widen them by this factor.
_TOO_NARROW = 3


class CloneTrial:
    """Runs a few episodes of a policy with a given `log_std`, and keeps the results.

    Trials with the same seed have the same episodes, so their returns can be compared.

    Attributes:
        returns: Each episode's return, or None if the step budget is too small to finish them.
        steps: The environment steps that the trial took.
    """

    def __init__(
        self, policy: Policy, log_std: Tensor, envs: EnvRunner, seed: int, budget: int
    ) -> None:
        self._policy, self._moments = policy, dict[int, Moments]()
        max_steps = max(int(_SHARE_OF_BUDGET * budget / (_TRIALS * EPISODES)), 1)

        @contextlib.contextmanager
        def begin(steps: RolloutBuffer) -> Iterator[Any]:
            with behaviour.begin(steps) as acting:
                yield acting
            self._record_moments(steps)

        own = policy.actor.log_std.detach()
        kept = own.clone()
        own.copy_(log_std)
        try:
            with as_behaviour_policies([policy], seed, deterministic=False) as ((behaviour,), _):
                evaluation = evaluate(
                    envs, [behaviour._replace(begin=begin)], EPISODES, seed, max_steps, max_steps
                )
        finally:
            own.copy_(kept)
        self.steps = sum(evaluation.lengths)
        is_whole = max_steps >= _FEWEST_STEPS and max(evaluation.lengths) < max_steps
        self.returns = np.array(evaluation.returns) if is_whole else None

    def _record_moments(self, steps: RolloutBuffer) -> None:
        """Add the buffer's observations to the trial's running means and variances."""
        if len(rows := np.flatnonzero(to_numpy(steps.grid(steps.valid)))):
            for k, own in enumerate(self._policy.moments_of(steps.observations.take(rows))):
                if own:
                    self._moments[k] = pool(self._moments[k], own) if k in self._moments else own

    @torch.no_grad()
    def widen_statistics(self) -> bool:
        """Widen the policy's observation statistics where the trial's observations far exceed them.

        It returns whether any were widened.
        """
        widened = False
        for k, seen in self._moments.items():
            statistics = self._policy.all_statistics[k]
            # With equal weights, however long the logs are.
            both = pool(statistics.moments._replace(samples=seen.samples), seen)
            if (_TOO_NARROW * statistics.transform_under(both)[1] < statistics.transform[1]).any():
                statistics.assign(both)
                widened = True
        return widened
