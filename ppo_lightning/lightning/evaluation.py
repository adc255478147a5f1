"""Evaluation during training."""

import math
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities import rank_zero_info

from ppo_lightning.learning.constraints import note_evaluation
from ppo_lightning.lightning import private
from ppo_lightning.lightning.averaging import averaged_weights
from ppo_lightning.lightning.metrics import evaluation_metrics, publish, score_in
from ppo_lightning.lightning.signals import StopSignals
from ppo_lightning.rollout.evaluation import Evaluation, excess_of
from ppo_lightning.run.live import LiveRun


class Evaluator(Callback):
    """Evaluates each time the run passes a multiple of `evaluation.every`, and at the budget.

    A policy that arrives trained is evaluated at the start and at the budget in any case.
    """

    def __init__(self, run: LiveRun, signals: StopSignals) -> None:
        self._run, self._signals = run, signals

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        # The run may have stopped in the middle of one, whose episodes could crash it again.
        state = self._run.state
        seed = state.seed + state.crashes if state.crashes else None
        self._evaluate_if_due(trainer, lambda: module.evaluate(seed=seed))

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: object) -> None:
        self._evaluate_if_due(trainer, module.evaluate)

    def _evaluate_if_due(self, trainer: Trainer, evaluate: Callable[[], Evaluation]) -> None:
        run, state, options = self._run, self._run.state, self._run.settings.evaluation
        every = options.every or math.inf
        is_due = state.env_steps // every > state.evaluated_at // every
        is_due |= run.budget_is_spent and bool(options.every or state.arrived_trained)
        # So that best.ckpt is never worse than the policy that the run was given.
        is_arrival = state.arrived_trained and not state.is_arrival_scored
        if not (is_due or is_arrival):
            return
        metrics = {}
        if trainer.is_global_zero:
            with (
                averaged_weights(trainer, private.callbacks_of(trainer)),
                self._signals.allowed(run.processes.count == 1),
            ):
                try:
                    run.evaluation = evaluate()
                except Exception:
                    state.crashes += 1
                    raise
            metrics = evaluation_metrics(run.evaluation)
        metrics = run.processes.broadcast(metrics)
        state.evaluated_at, state.is_arrival_scored = state.env_steps, state.arrived_trained
        costs = {key: metrics[f"eval/{key}"] for key in run.settings.constraints}
        note_evaluation(state, costs)
        run.row |= metrics
        publish(trainer, metrics, state.env_steps)
        score, target = score_in(metrics), options.target_return
        if (
            score is not None
            and target is not None
            and score >= target
            and not excess_of(costs, run.settings.constraints)
        ):
            rank_zero_info(
                f"Stopping: the mean return of {score:,.2f} has reached evaluation.target_return."
            )
            trainer.should_stop = True
