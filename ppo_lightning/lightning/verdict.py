"""The line that ends a fit: whether the return has risen, and if not, the likely cause."""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_only

from ppo_lightning.algorithm.losses import ENTROPY_LOSS
from ppo_lightning.algorithm.moments import varies
from ppo_lightning.lightning.loop import TrainingLoop
from ppo_lightning.policy.policy import Policy
from ppo_lightning.run.examiner import Examiner
from ppo_lightning.run.live import LiveRun

_FEW_UPDATES = 10
# Episodes are played only to check a policy that is still random, for a small share of the run.
_EPISODES, _SHARE, _LEAST_STEPS, _QUICK_SECONDS = 10, 0.05, 10_000, 1e-3
_RANDOM_ENTROPY, _RANDOM_STD = 0.2, 0.2


class Verdict(Callback):
    def __init__(self, run: LiveRun) -> None:
        self._run = run

    @rank_zero_only
    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        if "time/iterations" in self._run.row:
            rank_zero_info(" ".join([self._verdict(module), *self._broken_limits()]))

    def _broken_limits(self) -> Iterator[str]:
        run = self._run
        for key, limit in run.settings.constraints.items():
            if (cost := run.row.get(f"eval/{key}", run.row.get(f"rollout/{key}", limit))) > limit:
                yield (
                    f"The limit of {limit:g} on {key} was not met: the final policy's mean is "
                    f"{cost:.4g}. It may be out of reach, or need more steps."
                )

    def _verdict(self, module: Any) -> str:
        state, policies = self._run.state, list(module.group_policies.values())
        if not state.recent_episodes:
            return (
                f"No episode has ended in {state.env_steps:,} steps, so there is no return to "
                "judge by. If none ever does, set env_options.max_episode_steps."
            )
        if state.are_rivals:
            return "The agents are rivals, so their return says nothing: see eval/against_random."
        latest = [episode["return"] for episode in state.recent_episodes]
        # A tenth of the episodes at either end, or where they are few, a half.
        count = max(state.episodes // 10, min(state.episodes // 2, 10), 1)
        earliest, latest = state.first_returns[:count], latest[-count:]
        if not earliest:
            return f"The return is {statistics.fmean(latest):.5g} at the end."
        start, end = statistics.fmean(earliest), statistics.fmean(latest)
        span = f"{start:.5g} at the start to {end:.5g} at the end"
        has_risen = _is_clearly_above(latest, earliest)
        line = (
            f"The return rose from {span}."
            if has_risen
            else f"The return did not clearly rise, from {span}."
        )
        played = self._deterministic_returns(module, policies)
        if played and _is_clearly_above(latest, played):
            mean = statistics.fmean(played)
            if end - mean > 0.25 * max(abs(end - start), abs(end) / 2):
                return (
                    f"{line} Deterministic play scores only {mean:.5g}, far below sampled play, so "
                    "the policy relies on its noise. Act with deterministic=False, or if the "
                    "observation hides part of the state, set network.memory."
                )
        return line if has_risen else f"{line} {self._cause(policies, {*earliest, *latest})}"

    def _deterministic_returns(self, module: Any, policies: Sequence[Policy]) -> list[float]:
        run, state, found = self._run, self._run.state, self._run.diagnostics
        if run.evaluation and state.evaluated_at == state.env_steps:
            options = run.settings.evaluation
            is_alike = options.deterministic and options.env is None and not options.kwargs
            return run.evaluation.returns if is_alike else []
        if "std" in found:
            is_random = found["std"] > _RANDOM_STD
        else:
            is_random = -found.get(ENTROPY_LOSS, 0) > _RANDOM_ENTROPY
        longest = 2 * int(max(episode["length"] for episode in state.recent_episodes))
        count = min(int(_SHARE * state.env_steps) // longest, _EPISODES)
        is_cheap = (
            state.env_steps >= _LEAST_STEPS and state.seconds < _QUICK_SECONDS * state.env_steps
        )
        if not (
            is_random and is_cheap and count > 1 and run.budget_is_spent and run.source.is_plentiful
        ):
            return []
        experience = TrainingLoop.of(module).experience
        try:
            return Examiner(run).evaluate(policies, count, None, True, experience, longest).returns
        except Exception:
            # The run is saved, and no remark on it is worth an error.
            return []

    def _cause(self, policies: Sequence[Policy], returns: set[float]) -> str:
        run, found = self._run, self._run.diagnostics
        seen = [policy.observation_statistics.moments for policy in policies]
        layouts = [policy.layout.observations for policy in policies]
        is_flat = not any(layout.images or layout.sets for layout in layouts)
        if is_flat and all(one.samples and not varies(one, True).any() for one in seen):
            return "The observation never changed."
        if len(returns) == 1 and run.state.episodes > 1:
            return (
                "Every episode had the same return, so the reward never varies, or is too rare "
                "for this budget, or the policy was at its best already."
            )
        if run.state.rollouts < _FEW_UPDATES:
            return f"It had only {run.state.rollouts} update(s): raise total_timesteps."
        if run.state.total_kl < 1e-4 * run.state.rollouts:
            return "The policy hardly moved: raise learning_rate."
        if run.state.total_kl > 0.5 * run.state.rollouts:
            return "The updates were too large: lower learning_rate, or set target_kl."
        if found.get("explained_variance", 1) < 0.1:
            return (
                "The critic cannot predict the return, so the observation may lack what decides "
                "it: try network.memory, or run ppo-lightning check."
            )
        return (
            "The action may have no effect, which ppo-lightning check would show, or the task "
            "needs more steps."
        )


def _is_clearly_above(higher: Sequence[float], lower: Sequence[float]) -> bool:
    """By over two standard errors."""
    error = math.sqrt(sum(statistics.pvariance(one) / len(one) for one in (higher, lower)))
    return statistics.fmean(higher) - statistics.fmean(lower) > 2 * error
