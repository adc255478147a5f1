"""Prints the summary that ends a fit: what was measured, with the held-out score first."""

import contextlib
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_only

from ppo_lightning.algorithm.moments import varies
from ppo_lightning.callbacks import private
from ppo_lightning.callbacks.averaging import averaged_weights
from ppo_lightning.callbacks.loop import TrainingLoop
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.episodes import opening_returns
from ppo_lightning.rollout.evaluation import Evaluation
from ppo_lightning.run.live import LiveRun
from ppo_lightning.run.unasked import AutomaticEvaluator

# A run is evaluated just for the summary only if it has this many steps, and they are this quick.
_LEAST_STEPS, _QUICK_SECONDS = 10_000, 1e-3


class FitSummary(Callback):
    """Prints the final policy's score, the state of its constraints, and how training went."""

    def __init__(self, run: LiveRun) -> None:
        self._run = run

    @rank_zero_only
    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        if "time/iterations" not in self._run.row:
            return
        policies, final = list(module.group_policies.values()), self._held_out(trainer, module)
        sentences = [
            *self._score(final),
            *self._constraints(),
            *self._action_rate(final),
            *self._training(policies, final),
        ]
        rank_zero_info(" ".join(sentences))

    @property
    def _is_evaluated(self) -> bool:
        """Whether the run's latest evaluation is of the final policy."""
        run = self._run
        return run.evaluation is not None and run.state.evaluated_at == run.state.env_steps

    @property
    def _has_own_evaluation_env(self) -> bool:
        options = self._run.settings.evaluation
        return options.env is not None or bool(options.kwargs)

    def _held_out(self, trainer: Trainer, module: Any) -> Evaluation | None:
        """Return an unbiased evaluation of the final policy, for the summary printed after a fit.

        An evaluation that decided when the run stopped is biased, so new episodes are run if they
        are needed and worth their cost. Returns None if there is no unbiased evaluation.
        """
        run, state = self._run, self._run.state
        if self._is_evaluated and run.budget_is_spent:
            return run.evaluation
        is_quick = state.seconds < _QUICK_SECONDS * state.env_steps
        is_cheap = is_quick and state.env_steps >= _LEAST_STEPS and run.source.can_make_extra_envs
        is_worth_it = self._has_own_evaluation_env or is_cheap
        if not (self._is_evaluated or (run.budget_is_spent and is_worth_it)):
            return None
        policies = list(module.group_policies.values())
        unasked = AutomaticEvaluator(run, policies, TrainingLoop.of(module).rollout_source)
        if unasked.would_end_training_episodes:
            return None
        # The run is already saved, so a failed evaluation must not turn it into an error.
        with (
            contextlib.suppress(Exception),
            averaged_weights(trainer, private.callbacks_of(trainer)),
        ):
            return unasked.estimate()
        return None

    def _score(self, final: Evaluation | None) -> Iterator[str]:
        """Yield the sentences about the final policy's score."""
        state = self._run.state
        if final is None:
            if self._has_own_evaluation_env:
                yield "The final policy has no held-out score: run ppo-lightning test."
            return
        if final.against_random is not None:
            yield f"The final policy scores {final.against_random:.5g} against a random player."
            return
        where = " in the evaluation environment" * self._has_own_evaluation_env
        yield f"The final policy scores {final.describe('.5g')}{where}."
        if state.first_score and state.first_score[0] < state.env_steps:
            step, score = state.first_score
            yield f"The first evaluation, at step {step:,}, scored {score:.5g}."

    def _constraints(self) -> Iterator[str]:
        """Yield a sentence for each constraint, on whether the final policy satisfies it."""
        run = self._run
        for key, threshold in run.settings.constraints.items():
            subject = f"constraint on {key} (threshold {threshold:g})"
            if not self._is_evaluated:
                sampled = run.row.get(f"rollout/{key}")
                yield (
                    f"It is not known whether the {subject} is satisfied, since the final policy "
                    "was not evaluated"
                    + ("." if sampled is None else f"; in training it cost {sampled:.4g}.")
                )
                continue
            found = run.cost_estimates[key]
            mean = f"the final policy's mean is {found.mean:.4g} in {len(found.costs):,} episode(s)"
            if found.is_broken:
                yield f"The {subject} is not satisfied: {mean}."
            elif found.is_kept:
                yield f"The {subject} is satisfied: {mean}."
            else:
                yield (
                    f"It is not known whether the {subject} is satisfied: {mean}, too few to tell."
                )

    def _action_rate(self, final: Evaluation | None) -> Iterator[str]:
        """Yield a sentence on whether the final policy keeps `update.max_action_rate`."""
        if not (limit := self._run.settings.update.max_action_rate):
            return
        if final is None or final.action_rate is None:
            yield "Its action rate has not been measured: run ppo-lightning test."
            return
        rate, side = final.action_rate, "within" if final.action_rate <= limit else "over"
        yield f"Its action rate is {rate:.3g}, {side} update.max_action_rate, {limit:g}."

    def _training(self, policies: Sequence[Policy], final: Evaluation | None) -> Iterator[str]:
        """Yield the sentences on how the training return changed from start to end."""
        state = self._run.state
        if not state.recent_episodes:
            yield (
                f"No episode has ended in {state.env_steps:,} steps of training. If none ever "
                "does, set env_options.max_episode_steps."
            )
            return
        if self._run.are_rivals:
            yield "The agents are rivals, so their return says nothing: see eval/against_random."
            return
        earliest = opening_returns(state.first_returns)
        # The latest tenth of the episodes, and none of the earliest.
        count = min(max(state.episodes // 10, 10), state.episodes - len(earliest))
        latest = [one["return"] for one in state.recent_episodes[-count:]]
        end = statistics.fmean(latest)
        if len(earliest) < 2 or count < 2:
            yield f"The training return is {end:.5g}; too few episodes have ended to show a trend."
            yield from self._facts(policies, set(latest))
            return
        start = statistics.fmean(earliest)
        has_risen = _is_clearly_above(latest, earliest)
        change = "rose" if has_risen else "did not clearly rise,"
        yield f"The training return {change} from {start:.5g} at the start to {end:.5g} at the end."
        is_alike = self._run.settings.evaluation.deterministic and not self._has_own_evaluation_env
        is_lower = final and is_alike and _is_clearly_above(latest, final.returns)
        if final and is_lower and end - final.mean_return > max(abs(end - start), abs(end) / 2) / 4:
            yield "Deterministic actions score far below sampled ones (deterministic=False)."
        if not has_risen:
            yield from self._facts(policies, {*earliest, *latest})

    def _facts(self, policies: Sequence[Policy], returns: set[float]) -> Iterator[str]:
        """Yield sentences for the end-of-fit summary that help diagnose a return that did not rise.

        They state measurements, such as the mean KL or a constant observation, and name no cause.
        """
        state = self._run.state
        seen = [policy.observation_statistics.moments for policy in policies]
        layouts = [policy.layout.observations for policy in policies]
        is_flat = not any(layout.images or layout.sets for layout in layouts)
        if is_flat and all(one.samples and not varies(one, True).any() for one in seen):
            yield "The observation never changed."
        if len(returns) == 1 and state.episodes > 1:
            yield "Those episodes all had the same return."
        yield (
            f"The run made {state.rollouts:,} update(s), with a mean KL of "
            f"{state.total_kl / state.rollouts:.2g}."
        )


def _is_clearly_above(higher: Sequence[float], lower: Sequence[float]) -> bool:
    """Return whether a one-sided t-test finds the first mean higher, at a level of 0.5%."""
    from scipy.special import stdtrit

    if (fewest := min(len(higher), len(lower))) < 2:
        return False
    error = math.sqrt(sum(statistics.variance(one) / len(one) for one in (higher, lower)))
    return statistics.fmean(higher) - statistics.fmean(lower) > stdtrit(fewest - 1, 0.995) * error
