"""Evaluates a run that has constraints, and falls back on a safe policy if the last is not."""

import copy
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info

from ppo_lightning.callbacks import private
from ppo_lightning.callbacks.averaging import averages_weights
from ppo_lightning.callbacks.evaluation import EvaluationCallback
from ppo_lightning.callbacks.loop import TrainingLoop
from ppo_lightning.extensions.constraints.cost_sampler import CostSampler
from ppo_lightning.extensions.constraints.lagrangian import Lagrangian
from ppo_lightning.update.extension import CONSTRAINTS

# Each probe makes its environments anew, so their number is limited.
_MOST_PROBES = 50
# Without `evaluation.every`, a run is evaluated past these shares of `total_timesteps`, so that
# best.ckpt has a policy to fall back on if the last one breaks a constraint.
_FALLBACKS = 0.6, 0.8


class ConstraintEvaluator(EvaluationCallback):
    """The evaluation callback of a run with constraints.

    It also measures the deterministic policy's costs with a few extra episodes (a probe), which
    steer the Lagrange multipliers, and judges whether each policy that could be the best satisfies
    the constraints.
    """

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        loop, options = TrainingLoop.of(module), self._run.settings.evaluation
        lagrangian = loop.extensions[CONSTRAINTS]
        assert isinstance(lagrangian, Lagrangian)
        self._multipliers, self._saved_state = lagrangian.multipliers, lagrangian.evaluator_state
        self._policies, self._learners = list(module.group_policies.values()), loop.learners
        self._sampler = CostSampler(
            self._run, self._policies, loop.rollout_source, self._multipliers
        )
        self._are_keys_checked = options.env is None and not options.kwargs
        self._probe_if_due(trainer)
        super().on_train_start(trainer, module)

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: object) -> None:
        if not self._are_keys_checked:
            self._on_rank_0(trainer, self._sampler.check_cost_keys)
            self._are_keys_checked = True
        self._probe_if_due(trainer)
        super().on_train_batch_end(trainer, module)

    def _probe_if_due(self, trainer: Trainer) -> None:
        """Measure the deterministic policy's costs, and remember its weights if they are safe."""
        settings, multipliers, now = (
            self._run.settings,
            self._multipliers,
            self._run.state.env_steps,
        )
        if not settings.evaluation.deterministic or self._run.budget_is_spent:
            return
        # A constraint that a resume has added has no controller before its first rollout.
        if settings.constraints.keys() - multipliers.controllers.keys():
            return
        if now - self._saved_state.get("probed_at", 0) < settings.total_timesteps / _MOST_PROBES:
            return
        if count := self._sampler.episodes_for_a_probe():
            probes = self._on_rank_0(trainer, lambda: self._sampler.probe(count, self._learners))
            multipliers.note_probe(probes)
            self._saved_state["probed_at"] = now
            if probes and all(multipliers.is_within_threshold(*probe) for probe in probes.items()):
                weights = [copy.deepcopy(policy.state_dict()) for policy in self._policies]
                self._saved_state["safe_policies"] = [now, weights]

    def _is_due(self) -> bool:
        """Return whether to evaluate now: on the usual schedule, or to find a safe policy.

        The latter happens at fixed shares of the run, if the policy seems to meet its cost
        constraints, so that there is one to fall back on.
        """
        settings, state = self._run.settings, self._run.state
        if (is_due := super()._is_due()) or settings.evaluation.every:
            return is_due
        steps = [share * settings.total_timesteps for share in _FALLBACKS]
        thresholds = settings.constraints.items()
        seems_safe = all(
            self._multipliers.deployed_cost(key) <= threshold for key, threshold in thresholds
        )
        return seems_safe and any(state.evaluated_at < step <= state.env_steps for step in steps)

    def _evaluate(self, trainer: Trainer, module: Any, seed: int | None) -> dict[str, float]:
        """Evaluate the policy, and add each constraint's estimated mean cost to the metrics."""
        run, metrics = self._run, super()._evaluate(trainer, module, seed)
        run.cost_estimates = {}
        if (evaluation := run.evaluation) is None:
            return metrics
        could_be_best = self._saver is not None and self._saver.is_the_best(metrics, excess=0)
        matters = could_be_best or run.budget_is_spent or self._has_reached_target(metrics)
        run.cost_estimates = self._on_rank_0(
            trainer, lambda: self._sampler.judge(evaluation, matters)
        )
        if self._fall_back(trainer):
            return self._evaluate(trainer, module, seed)
        self._saved_state["judged_costs"] = {
            key: one.mean for key, one in run.cost_estimates.items()
        }
        return metrics | {f"eval/{key}": one.mean for key, one in run.cost_estimates.items()}

    def _fall_back(self, trainer: Trainer) -> bool:
        """Restore the latest policy that met the cost constraints, if the final policy does not.

        It returns whether it did so.
        """
        is_broken = any(one.is_broken for one in self._run.cost_estimates.values())
        is_averaged = any(map(averages_weights, private.callbacks_of(trainer)))
        can_go_back = "safe_policies" in self._saved_state and not is_averaged
        if not (self._run.budget_is_spent and is_broken and can_go_back):
            return False
        step, weights = self._saved_state.pop("safe_policies")
        for policy, own in zip(self._policies, weights, strict=True):
            policy.load_state_dict(own)
        rank_zero_info(
            f"The last policy broke a constraint, so the run ends with that of step {step:,}."
        )
        return True


def judged_costs(module: Any) -> dict[str, float]:
    """Return each constrained cost's mean per episode, as measured at a run's latest evaluation.

    The mean includes any episodes that were added to settle whether the constraints hold.
    """
    stored = module.live_run.state.features.get(CONSTRAINTS, {})
    return dict(stored.get("evaluator", {}).get("judged_costs", {}))
