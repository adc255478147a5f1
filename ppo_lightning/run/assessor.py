"""Measures a run's policy while it trains: its score, and whether it keeps its constraints."""

import math
import statistics
from collections.abc import Callable, Sequence

from ppo_lightning.algorithm.cost_bounds import CostEstimate
from ppo_lightning.algorithm.seeds import Stream, one_seed
from ppo_lightning.learning.multipliers import estimate_costs
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.evaluation import Evaluation
from ppo_lightning.rollout.experience import Experience
from ppo_lightning.run.allowance import Allowance
from ppo_lightning.run.examiner import Examiner
from ppo_lightning.run.live import LiveRun

# With constraints, the shares of the run's steps for the probes that steer the multipliers, and for
# judging policies before the last. The last may take all that is left of the tenth.
_SHARE_FOR_PROBES, _SHARE_FOR_JUDGING = 0.04, 0.02
# With constraints, the share of the budget for each unasked score.
_SHARE_FOR_A_SCORE = 0.007
# More episodes than this would hardly narrow a bound, or steer a multiplier any better.
_MOST_JUDGED, _MOST_PROBED = 10_000, 1_000


class Assessor:
    """Plays the episodes that nobody has asked for, within the run's `Allowance`."""

    def __init__(self, run: LiveRun, policies: Sequence[Policy], experience: Experience) -> None:
        self._run, self._policies, self._experience = run, policies, experience
        self._examiner = Examiner(run)

    @property
    def would_end_training_episodes(self) -> bool:
        return self._examiner.borrows_training_envs(as_in_training=False)

    def _allowance(self, as_in_training: bool = False) -> Allowance:
        return Allowance(self._run, self._examiner.stepping_together(as_in_training))

    def _player(
        self, n_episodes: int, seed: int | None, as_in_training: bool = False
    ) -> Callable[[int], Evaluation]:
        how = self._policies, n_episodes, seed, None, self._experience
        return lambda max_steps: self._examiner.evaluate(*how, max_steps, as_in_training)

    def _fresh_seed(self, *place: int) -> int:
        state = self._run.state
        return one_seed(state.seed, Stream.FRESH_EPISODES, state.rollouts, state.crashes, *place)

    def check_cost_keys(self) -> None:
        """Take one step in the evaluation's environment, which raises if it lacks a cost."""
        allowance, play = self._allowance(), self._player(1, self._fresh_seed(0))
        allowance.spend("checks", 1, lambda _: play(1))

    def episodes_for_a_probe(self) -> int:
        allowance = self._allowance(as_in_training=True)
        steps = allowance.accrued("probes", _SHARE_FOR_PROBES)
        count = allowance.episodes_within(steps, allowance.training_length())
        return min(count, max(_MOST_PROBED, allowance.together))

    def probe(self, n_episodes: int) -> dict[str, CostEstimate]:
        """Return the mean costs of the policy that ships, in the environment that it trains in."""
        play = self._player(n_episodes, self._fresh_seed(1), as_in_training=True)
        played = self._allowance(as_in_training=True).spend("probes", n_episodes, play)
        limits = self._run.settings.constraints
        return estimate_costs(self._run.state, limits, played.episode_costs) if played else {}

    def score(self, seed: int | None) -> Evaluation | None:
        """Return an evaluation on as many of the run's episodes as it can afford each time."""
        state = self._run.state
        if state.unasked_episodes is None:
            state.unasked_episodes = self._episodes_for_a_score()
        if not (count := state.unasked_episodes):
            return None
        return self._allowance().spend("scores", count, self._player(count, seed))

    def _episodes_for_a_score(self) -> int:
        """Every score has the same episodes, so that they can be compared."""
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
        """Return an evaluation on episodes that have played no part in the run."""
        allowance, run = self._allowance(), self._run
        length = statistics.fmean(
            run.evaluation.lengths if run.evaluation else [allowance.training_length()]
        )
        # Half, in case these episodes last longer.
        most = allowance.episodes_within(allowance.left / 2, length)
        if not (count := min(most, run.settings.evaluation.n_episodes)):
            return None
        return allowance.spend("estimate", count, self._player(count, self._fresh_seed(2)))

    def judge(self, evaluation: Evaluation, matters: bool) -> dict[str, CostEstimate]:
        """Estimate each cost. If the result `matters`, add fresh episodes until they can tell."""
        run, allowance = self._run, self._allowance()
        costs = {key: list(values) for key, values in evaluation.episode_costs.items()}
        length, count = statistics.fmean(evaluation.lengths), len(evaluation.lengths)
        while True:
            estimates = estimate_costs(run.state, run.settings.constraints, costs)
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
            play = self._player(more, self._fresh_seed(3, count))
            if not (played := allowance.spend("judging", more, play)):
                return estimates
            for key, values in played.episode_costs.items():
                costs[key] += values
            count += more
