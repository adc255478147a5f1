"""Limits the environment steps that a run spends on evaluations that the user did not ask for."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass

from ppo_lightning.rollout.evaluation import Evaluation
from ppo_lightning.run.live import LiveRun

SHARE_OF_BUDGET = 0.1


@dataclass
class StepAllowance:
    """Keeps the evaluations that the user did not ask for within a tenth of `total_timesteps`.

    Attributes:
        run: The run, whose state counts the steps taken so far for each purpose.
        together: How many environments step together, whether or not all their episodes count.
    """

    run: LiveRun
    together: int = 1

    @property
    def left(self) -> float:
        """The environment steps still available to evaluations that the user did not ask for."""
        spent = sum(self.run.state.unasked_steps.values())
        return SHARE_OF_BUDGET * self.run.settings.total_timesteps - spent

    @property
    def _repeats(self) -> int:
        """How often each episode is run: rivals also meet a random player, and earlier policies."""
        return 3 if self.run.are_rivals else 1

    def accrued(self, purpose: str, share: float) -> float:
        """Return how many environment steps one kind of automatic evaluation may take now.

        The kind named `purpose` may use the fraction `share` of the steps trained so far, less what
        it has already used, and no more than is left for all kinds together.
        """
        state = self.run.state
        return min(share * state.env_steps - state.unasked_steps.get(purpose, 0), self.left)

    def training_length(self) -> float:
        """Return the mean length of recent training episodes, to predict an evaluation's cost.

        If no episode has ended yet, it is the longest that an episode may be.
        """
        lengths = [episode["length"] for episode in self.run.state.recent_episodes]
        longest = self.run.source.time_limit or self.run.settings.env_options.episode_cutoff
        return statistics.fmean(lengths or [longest])

    def episodes_within(self, steps: float, length: float) -> int:
        """Return how many evaluation episodes of `length` steps fit into a budget of `steps`.

        The count is rounded down to a multiple of the number of environments that step together.
        """
        return self.together * max(math.floor(steps / (self.together * length * self._repeats)), 0)

    def spend(
        self, purpose: str, n_episodes: int, run_episodes: Callable[[int], Evaluation]
    ) -> Evaluation | None:
        """Run an evaluation that the user did not ask for, within the step budget for those.

        Its steps are counted under the name `purpose`. `run_episodes` gets the most steps that an
        episode may take. Returns None if no steps are left, or if that limit truncated an episode,
        whose return and costs are then not known.
        """
        episode_slots = self.together * math.ceil(n_episodes / self.together)
        if (max_steps := int(self.left // (episode_slots * self._repeats))) < 1:
            return None
        evaluation, spent = run_episodes(max_steps), self.run.state.unasked_steps
        steps = (
            episode_slots * max(evaluation.lengths)
            if self.together > 1
            else sum(evaluation.lengths)
        )
        spent[purpose] = spent.get(purpose, 0) + steps * self._repeats
        return None if evaluation.n_cut and max_steps in evaluation.lengths else evaluation
