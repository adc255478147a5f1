"""Runs the evaluations that the library needs even though the user did not ask for them."""

import functools
import statistics
from collections.abc import Callable, Sequence

from ppo_lightning.algorithm.seeds import RandomStream, one_seed
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.dataset import RolloutSource
from ppo_lightning.rollout.evaluation import Evaluation, Substitution
from ppo_lightning.run.allowance import StepAllowance
from ppo_lightning.run.evaluator import PolicyEvaluator
from ppo_lightning.run.live import LiveRun

# With constraints, the share of `total_timesteps` that each call of `score` aims to take.
_SHARE_FOR_A_SCORE = 0.007


class AutomaticEvaluator:
    """Runs the evaluations that the user did not ask for, within a tenth of `total_timesteps`.

    They score a policy that was trained before the run or that has cost constraints, and the final
    policy for the summary printed after a fit.
    """

    def __init__(
        self, run: LiveRun, policies: Sequence[Policy], rollout_source: RolloutSource
    ) -> None:
        self._run, self._policies, self._rollout_source = run, policies, rollout_source
        self._evaluator = PolicyEvaluator(run)

    @property
    def would_end_training_episodes(self) -> bool:
        """Whether an evaluation would borrow the training environments, ending their episodes."""
        return self._evaluator.borrows_training_envs(as_in_training=False)

    def _allowance(self, as_in_training: bool = False) -> StepAllowance:
        return StepAllowance(self._run, self._evaluator.stepping_together(as_in_training))

    def _player(
        self,
        n_episodes: int,
        seed: int | None,
        as_in_training: bool = False,
        substitute: Substitution = list,
    ) -> Callable[[int], Evaluation]:
        """Return a function that runs an evaluation, given the most steps an episode may take."""
        how = self._policies, n_episodes, seed, None, self._rollout_source
        evaluate = functools.partial(self._evaluator.evaluate, substitute=substitute)
        return lambda max_steps: evaluate(*how, max_steps, as_in_training)

    def _fresh_seed(self, *key: int) -> int:
        """Return a seed for evaluation episodes that the run has not seen before.

        It changes with the number of rollouts, the number of failures that have stopped the run,
        and `key`, which tells callers apart.
        """
        state = self._run.state
        return one_seed(
            state.seed, RandomStream.FRESH_EPISODES, state.rollouts, state.crashes, *key
        )

    def episodes_accrued(self, purpose: str, share: float, most: int) -> int:
        """Return how many episodes in the training environment a `purpose` can afford by now.

        It may use that `share` of the steps trained so far, and gets at `most` about that many.
        """
        allowance = self._allowance(as_in_training=True)
        count = allowance.episodes_within(
            allowance.accrued(purpose, share), allowance.training_length()
        )
        return min(count, max(most, allowance.together))

    def sample(
        self, purpose: str, n_episodes: int, key: int, substitute: Substitution = list
    ) -> Evaluation | None:
        """Run fresh episodes in the training environment, as the policy would be deployed.

        `key` tells the callers' seeds apart. Returns None if the step budget is too low.
        """
        run_episodes = self._player(n_episodes, self._fresh_seed(key), True, substitute)
        return self._allowance(as_in_training=True).spend(purpose, n_episodes, run_episodes)

    def score(self, seed: int | None) -> Evaluation | None:
        """Evaluate the policy on the same number of episodes each time, to compare its scores.

        Returns None if the step budget for evaluations that the user did not ask for is too low.
        """
        state = self._run.state
        if state.unasked_episodes is None:
            state.unasked_episodes = self._episodes_for_a_score()
        if not (count := state.unasked_episodes):
            return None
        return self._allowance().spend("scores", count, self._player(count, seed))

    def _episodes_for_a_score(self) -> int:
        """Return how many episodes each automatic evaluation can afford within their step budget.

        If the length of an episode is not known, one is run to measure it.
        """
        run, allowance = self._run, self._allowance()
        length = run.source.time_limit or allowance.training_length()
        if not (run.source.time_limit or run.state.recent_episodes):
            if not (pilot := allowance.spend("scores", 1, self._player(1, None))):
                return 0
            length = pilot.lengths[0]
        most = allowance.episodes_within(allowance.left / (1 + run.state.arrived_trained), length)
        if run.settings.constraints:
            steps = _SHARE_FOR_A_SCORE * run.settings.total_timesteps
            most = min(most, max(allowance.episodes_within(steps, length), 2, allowance.together))
        return min(most, run.settings.evaluation.n_episodes)

    def estimate(self) -> Evaluation | None:
        """Evaluate the policy on newly seeded episodes, for an unbiased estimate of its return.

        Returns None if the step budget for evaluations that the user did not ask for is too low.
        """
        allowance, run = self._allowance(), self._run
        length = statistics.fmean(
            run.evaluation.lengths if run.evaluation else [allowance.training_length()]
        )
        # Half, in case these episodes last longer.
        most = allowance.episodes_within(allowance.left / 2, length)
        if not (count := min(most, run.settings.evaluation.n_episodes)):
            return None
        return allowance.spend("estimate", count, self._player(count, self._fresh_seed(2)))
