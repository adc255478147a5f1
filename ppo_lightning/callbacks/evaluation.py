"""Evaluates the policy during training."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities import rank_zero_info

from ppo_lightning.callbacks import private
from ppo_lightning.callbacks.averaging import averaged_weights
from ppo_lightning.callbacks.loop import TrainingLoop
from ppo_lightning.callbacks.metrics import evaluation_metrics, publish, score_in
from ppo_lightning.callbacks.saving import RunCheckpoints
from ppo_lightning.callbacks.signals import StopSignals
from ppo_lightning.run.live import LiveRun
from ppo_lightning.run.unasked import AutomaticEvaluator

Result = TypeVar("Result")


class EvaluationCallback(Callback):
    """Evaluates the policy every `evaluation.every` steps, and at `total_timesteps`.

    Without that setting, a policy that was trained before this run is still evaluated at the start
    and at `total_timesteps`.
    """

    def __init__(self, run: LiveRun, signals: StopSignals, saver: RunCheckpoints | None) -> None:
        self._run, self._signals, self._saver = run, signals, saver

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        policies, state = list(module.group_policies.values()), self._run.state
        self._unasked = AutomaticEvaluator(
            self._run, policies, TrainingLoop.of(module).rollout_source
        )
        # The run may have stopped during an evaluation, whose episodes could crash it again.
        seed = state.seed + state.crashes if state.crashes else None
        self._evaluate_if_due(trainer, module, seed)

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: object) -> None:
        self._evaluate_if_due(trainer, module, None)

    def _on_rank_0(self, trainer: Trainer, run_episodes: Callable[[], Result]) -> Result:
        """Call `run_episodes` on rank 0, with any averaged weights, and broadcast its result."""
        run, state = self._run, self._run.state
        result: Any = None
        if trainer.is_global_zero:
            with (
                averaged_weights(trainer, private.callbacks_of(trainer)),
                self._signals.allowed(run.processes.count == 1),
            ):
                try:
                    result = run_episodes()
                except Exception:
                    state.crashes += 1
                    raise
        shared = result, state.unasked_steps, state.unasked_episodes
        shared_result, state.unasked_steps, state.unasked_episodes = run.processes.broadcast(shared)
        return shared_result

    def _is_due(self) -> bool:
        """Return whether the policy should be evaluated now."""
        run, state, every = self._run, self._run.state, self._run.settings.evaluation.every
        if state.arrived_trained and not state.is_arrival_scored:
            # So that best.ckpt is never worse than the policy that the run was given.
            return True
        if run.budget_is_spent:
            return bool(every or run.is_scored_unasked)
        return bool(every and state.env_steps // every > state.evaluated_at // every)

    def _evaluate_if_due(self, trainer: Trainer, module: Any, seed: int | None) -> None:
        """Run and log an evaluation if one is due, and stop at `evaluation.target_return`."""
        run, state = self._run, self._run.state
        if not self._is_due():
            return
        metrics = self._evaluate(trainer, module, seed)
        state.evaluated_at, state.is_arrival_scored = state.env_steps, state.arrived_trained
        if not metrics:
            return
        state.first_score = state.first_score or [state.env_steps, score_in(metrics)]
        run.row |= metrics
        publish(trainer, metrics, state.env_steps)
        if self._has_reached_target(metrics) and not run.excess:
            rank_zero_info("Stopping: an evaluation has reached evaluation.target_return.")
            trainer.should_stop = True

    def _evaluate(self, trainer: Trainer, module: Any, seed: int | None) -> dict[str, float]:
        """Evaluate the policy and return the `eval/` metrics.

        An evaluation that the user did not ask for has a limited budget of environment steps. If
        too few are left, no metrics are returned.
        """
        is_asked = self._run.settings.evaluation.every
        self._run.evaluation = evaluation = self._on_rank_0(
            trainer, lambda: module.evaluate(seed=seed) if is_asked else self._unasked.score(seed)
        )
        return evaluation_metrics(evaluation) if evaluation else {}

    def _has_reached_target(self, metrics: Mapping[str, float]) -> bool:
        score, target = score_in(metrics), self._run.settings.evaluation.target_return
        return score is not None and target is not None and score >= target


def evaluators_for(
    run: LiveRun, signals: StopSignals, saver: RunCheckpoints | None
) -> Iterator[EvaluationCallback]:
    """Yield the run's evaluation callbacks. An extension's are imported only if it is used."""
    if run.settings.update.max_action_rate:
        from ppo_lightning.extensions.smoothness.probe import ActionRateProbe

        yield ActionRateProbe(run, signals, saver)
    if run.settings.constraints:
        from ppo_lightning.extensions.constraints.evaluator import ConstraintEvaluator

        yield ConstraintEvaluator(run, signals, saver)
    else:
        yield EvaluationCallback(run, signals, saver)
