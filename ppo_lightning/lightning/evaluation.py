"""Evaluation during training."""

import math
import statistics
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

# Evaluations for the constraints' sake: how many at most, and their steps against the run's.
_MOST_LOOKS, _SHARE_OF_LOOKS = 20, 0.1


class Evaluator(Callback):
    """Evaluates each time the run passes a multiple of `evaluation.every`, and at the budget.

    In any case, a policy that arrives trained is evaluated at the start and at the budget, and one
    with constraints now and then, since deterministic play is what must keep them.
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

    def _limits_need_a_look(self) -> bool:
        settings, state = self._run.settings, self._run.state
        if not (settings.constraints and state.recent_episodes):
            return False
        length = statistics.fmean(episode["length"] for episode in state.recent_episodes)
        played = settings.evaluation.n_episodes * length
        wait = max(settings.total_timesteps / _MOST_LOOKS, played / _SHARE_OF_LOOKS)
        return state.env_steps - state.evaluated_at >= wait

    def _evaluate_if_due(self, trainer: Trainer, evaluate: Callable[[], Evaluation]) -> None:
        run, state, options = self._run, self._run.state, self._run.settings.evaluation
        every = options.every or math.inf
        is_due = state.env_steps // every > state.evaluated_at // every
        is_due |= run.budget_is_spent and bool(options.every or run.is_scored_unasked)
        is_due |= not options.every and self._limits_need_a_look()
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
