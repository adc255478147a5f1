"""Evaluation during training."""

from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities import rank_zero_info

from ppo_lightning.training.metrics import evaluation_metrics, publish
from ppo_lightning.training.run import Run


class Evaluator(Callback):
    """Evaluates each time the run passes a multiple of `evaluation.every`, and at the budget."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        # The run may have been stopped in the middle of one.
        self._evaluate_if_due(trainer, module)

    def on_train_batch_end(
        self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._evaluate_if_due(trainer, module)

    def _evaluate_if_due(self, trainer: Trainer, module: Any) -> None:
        run, state, options = self._run, module._state, module.settings.evaluation
        is_due = state.env_steps // options.every > state.evaluated_at // options.every
        if not (is_due or state.env_steps >= module.settings.total_timesteps):
            return
        metrics = {}
        if trainer.is_global_zero:
            with run.signals.allowed(run.processes.count == 1):
                metrics = evaluation_metrics(module.evaluate())
        metrics = run.processes.broadcast(metrics)
        state.evaluated_at = state.env_steps
        run.metrics |= metrics
        publish(trainer, metrics, state.env_steps)
        if (
            options.target_return is not None
            and metrics["eval/mean_reward"] >= options.target_return
        ):
            rank_zero_info(
                f"Stopping: the mean return of {metrics['eval/mean_reward']:,.2f} has reached "
                "evaluation.target_return."
            )
            trainer.should_stop = True
