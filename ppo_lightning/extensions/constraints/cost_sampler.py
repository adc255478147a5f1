"""Runs the extra episodes that steer the Lagrange multipliers and check the constraints."""

import math
import statistics
from collections.abc import Sequence

from ppo_lightning.algorithm.cost_bounds import CostEstimate
from ppo_lightning.extensions.constraints.multipliers import LagrangeMultipliers
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.dataset import RolloutSource
from ppo_lightning.rollout.evaluation import Evaluation
from ppo_lightning.run.live import LiveRun
from ppo_lightning.run.unasked import AutomaticEvaluator
from ppo_lightning.update.learner import Learner

# The shares of the run's steps for the probes that steer the multipliers, and for judging policies
# before the final one. The final policy may use all that is left of the `StepAllowance`.
_SHARE_FOR_PROBES, _SHARE_FOR_JUDGING = 0.04, 0.02
# More episodes than this would hardly narrow a bound, or steer a multiplier any better.
_MOST_JUDGED, _MOST_PROBED = 10_000, 1_000


class CostSampler(AutomaticEvaluator):
    """Measures the costs of the policy as it would be deployed, by running extra episodes.

    A probe is a few such episodes whose costs steer the Lagrange multipliers. All steps come out of
    the run's `StepAllowance`.
    """

    def __init__(
        self,
        run: LiveRun,
        policies: Sequence[Policy],
        rollout_source: RolloutSource,
        multipliers: LagrangeMultipliers,
    ) -> None:
        super().__init__(run, policies, rollout_source)
        self._multipliers = multipliers

    def check_cost_keys(self) -> None:
        """Take one step in the evaluation's environment, which raises if it lacks a cost."""
        allowance, run_episodes = self._allowance(), self._player(1, self._fresh_seed(0))
        allowance.spend("checks", 1, lambda _: run_episodes(1))

    def episodes_for_a_probe(self) -> int:
        """Return how many episodes the step budget allows for the next measurement of costs.

        Such a measurement (a probe) runs the policy as it would be deployed. The result may be 0.
        """
        return self.episodes_accrued("probes", _SHARE_FOR_PROBES, _MOST_PROBED)

    def probe(self, n_episodes: int, learners: Sequence[Learner]) -> dict[str, CostEstimate]:
        """Run the policy as it would be deployed, and return an estimate of each cost, by its name.

        The episodes run in the training environment, and serve to steer the Lagrange multipliers.
        The `learners` choose the actions with their own engines, which may be quicker than PyTorch.
        """
        behaviours = [learner.deterministic_behaviour() for learner in learners]
        result = self.sample("probes", n_episodes, key=1, substitute=lambda _: behaviours)
        return self._multipliers.estimate_costs(result.episode_costs) if result else {}

    def judge(self, evaluation: Evaluation, matters: bool) -> dict[str, CostEstimate]:
        """Return an estimate of each constraint's cost, starting from an evaluation's episodes.

        If `matters` is True, fresh episodes are added until they show whether the constraints hold,
        or the step budget allows no more.
        """
        run, allowance = self._run, self._allowance()
        costs = {key: list(values) for key, values in evaluation.episode_costs.items()}
        length, count = statistics.fmean(evaluation.lengths), len(evaluation.lengths)
        while True:
            estimates = self._multipliers.estimate_costs(costs)
            if not matters or any(one.is_broken for one in estimates.values()):
                return estimates
            # The evaluation's episodes have chosen this policy, so they do not settle it alone.
            is_first = count == len(evaluation.lengths)
            if all(one.is_kept for one in estimates.values()) and not is_first:
                return estimates
            needed = max(one.episodes_needed for one in estimates.values()) - count
            steps = allowance.left
            if not run.budget_is_spent:
                steps = allowance.accrued("judging", _SHARE_FOR_JUDGING)
            affordable = min(allowance.episodes_within(steps, length), _MOST_JUDGED - count)
            # Steps that cannot settle it are kept for a later policy.
            if affordable < (1 if run.budget_is_spent else max(needed, 1)):
                return estimates
            more = min(affordable, max(count, math.ceil(min(needed, 3 * count))))
            run_episodes = self._player(more, self._fresh_seed(3, count))
            if not (result := allowance.spend("judging", more, run_episodes)):
                return estimates
            for key, values in result.episode_costs.items():
                costs[key] += values
            count += more
