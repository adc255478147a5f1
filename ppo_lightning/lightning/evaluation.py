"""Evaluation during training."""

import copy
import math
import operator
from collections.abc import Callable
from typing import Any, TypeVar

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities import rank_zero_info

from ppo_lightning.learning.multipliers import is_within_limit, note_probe
from ppo_lightning.lightning import private
from ppo_lightning.lightning.averaging import averaged_weights, averages_weights
from ppo_lightning.lightning.loop import TrainingLoop
from ppo_lightning.lightning.metrics import evaluation_metrics, publish, score_in
from ppo_lightning.lightning.saving import RunCheckpoints
from ppo_lightning.lightning.signals import StopSignals
from ppo_lightning.run.assessor import Assessor
from ppo_lightning.run.live import LiveRun

Result = TypeVar("Result")
# Each probe makes its environments anew, so their number is limited.
_MOST_PROBES = 50
# With constraints, a run is scored unasked past these shares of its budget, so that best.ckpt has a
# policy to fall back on if the last one breaks a constraint.
_FALLBACKS = 0.6, 0.8


class Evaluator(Callback):
    """Evaluates each time the run passes a multiple of `evaluation.every`, and at the budget.

    Without that setting, a policy that arrives trained is still scored at the start and at the
    budget. With constraints, it also probes the costs of the policy that ships, and judges whether
    each policy that could be the best keeps them.
    """

    def __init__(self, run: LiveRun, signals: StopSignals, saver: RunCheckpoints | None) -> None:
        self._run, self._signals, self._saver = run, signals, saver

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._policies, run = list(module.group_policies.values()), self._run
        self._assessor = Assessor(run, self._policies, TrainingLoop.of(module).experience)
        options = run.settings.evaluation
        self._are_keys_checked = options.env is None and not options.kwargs
        self._probe_if_due(trainer)
        # The run may have stopped in the middle of one, whose episodes could crash it again.
        seed = run.state.seed + run.state.crashes if run.state.crashes else None
        self._evaluate_if_due(trainer, module, seed)

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: object) -> None:
        if self._run.settings.constraints and not self._are_keys_checked:
            self._on_rank_0(trainer, self._assessor.check_cost_keys)
            self._are_keys_checked = True
        self._probe_if_due(trainer)
        self._evaluate_if_due(trainer, module, None)

    def _on_rank_0(self, trainer: Trainer, play: Callable[[], Result]) -> Result:
        """Let the first process play episodes, and give every process the result."""
        run, state = self._run, self._run.state
        result: Any = None
        if trainer.is_global_zero:
            with (
                averaged_weights(trainer, private.callbacks_of(trainer)),
                self._signals.allowed(run.processes.count == 1),
            ):
                try:
                    result = play()
                except Exception:
                    state.crashes += 1
                    raise
        shared = result, state.unasked_steps, state.unasked_episodes
        shared_result, state.unasked_steps, state.unasked_episodes = run.processes.broadcast(shared)
        return shared_result

    def _probe_if_due(self, trainer: Trainer) -> None:
        run, state, settings = self._run, self._run.state, self._run.settings
        if not (settings.constraints and settings.evaluation.deterministic) or run.budget_is_spent:
            return
        # A constraint that a resume has added has no controller before its first rollout.
        if settings.constraints.keys() - state.controllers.keys():
            return
        if state.env_steps - state.probed_at < settings.total_timesteps / _MOST_PROBES:
            return
        if count := self._assessor.episodes_for_a_probe():
            probes = self._on_rank_0(trainer, lambda: self._assessor.probe(count))
            note_probe(state, probes)
            state.probed_at = state.env_steps
            if probes and all(is_within_limit(state, key, one) for key, one in probes.items()):
                weights = [copy.deepcopy(one.state_dict()) for one in self._policies]
                state.safe_policies = [state.env_steps, weights]

    def _fall_back(self, trainer: Trainer) -> bool:
        """Go back to the latest weights that a probe found safe, if the last ones are not."""
        run, state = self._run, self._run.state
        is_broken = any(one.is_broken for one in run.cost_estimates.values())
        is_averaged = any(map(averages_weights, private.callbacks_of(trainer)))
        if not (run.budget_is_spent and is_broken and state.safe_policies) or is_averaged:
            return False
        (step, weights), state.safe_policies = state.safe_policies, []
        for policy, own in zip(self._policies, weights, strict=True):
            policy.load_state_dict(own)
        rank_zero_info(
            f"The last update's policy broke a constraint, so the run ends with that of step {step:,}."
        )
        return True

    def _is_due(self) -> bool:
        run, state, every = self._run, self._run.state, self._run.settings.evaluation.every
        if state.arrived_trained and not state.is_arrival_scored:
            # So that best.ckpt is never worse than the policy that the run was given.
            return True
        if run.budget_is_spent:
            return bool(every or run.is_scored_unasked)
        if every:
            return state.env_steps // every > state.evaluated_at // every
        limits, budget = run.settings.constraints, run.settings.total_timesteps
        passed = any(state.evaluated_at < at * budget <= state.env_steps for at in _FALLBACKS)
        costs = [state.controllers.get(key, {}).get("shipped", math.inf) for key in limits]
        return passed and bool(limits) and all(map(operator.le, costs, limits.values()))

    def _evaluate_if_due(self, trainer: Trainer, module: Any, seed: int | None) -> None:
        run, state, options = self._run, self._run.state, self._run.settings.evaluation
        if not self._is_due():
            return
        evaluation = self._on_rank_0(
            trainer,
            lambda: module.evaluate(seed=seed) if options.every else self._assessor.score(seed),
        )
        metrics = evaluation_metrics(evaluation) if evaluation else {}
        score, target = score_in(metrics), options.target_return
        has_reached = score is not None and target is not None and score >= target
        run.evaluation, run.cost_estimates = evaluation, {}
        if evaluation and run.settings.constraints:
            could_be_best = self._saver is not None and self._saver.is_the_best(metrics, excess=0)
            matters = has_reached or could_be_best or run.budget_is_spent
            run.cost_estimates = self._on_rank_0(
                trainer, lambda: self._assessor.judge(evaluation, matters)
            )
            metrics |= {f"eval/{key}": one.mean for key, one in run.cost_estimates.items()}
        if self._fall_back(trainer):
            self._evaluate_if_due(trainer, module, seed)
            return
        state.evaluated_at, state.is_arrival_scored = state.env_steps, state.arrived_trained
        if not evaluation:
            return
        state.first_score = state.first_score or [state.env_steps, score]
        state.judged_costs = {key: one.mean for key, one in run.cost_estimates.items()}
        run.row |= metrics
        publish(trainer, metrics, state.env_steps)
        if has_reached and not run.excess:
            rank_zero_info("Stopping: an evaluation has reached evaluation.target_return.")
            trainer.should_stop = True
