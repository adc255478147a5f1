"""Lagrangian PPO: the extension that makes a policy satisfy the constraints on its costs."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from ppo_lightning.extensions.constraints.cost_critic import CostCritic
from ppo_lightning.extensions.constraints.multipliers import LagrangeMultipliers
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.collector import RolloutStatistics, RolloutSummary
from ppo_lightning.rollout.rollout import Rollout
from ppo_lightning.update.extension import CONSTRAINTS, Extension, ExtensionContext

# The cost of an action for each unit that it lies past its bound, in standard deviations.
_OVERSHOOT = 0.5
# While action noise is what breaks a constraint, `log_std` falls by this much per whole run.
_NOISE_DECAY, _LEAST_LOG_STD = 8.0, -3.0


class Lagrangian(Extension):
    """Subtracts each cost's advantage, times its Lagrange multiplier, from the reward's advantage.

    Both advantages are standardised, so that a multiplier has no unit.

    Attributes:
        multipliers: The controllers of the multipliers.
        evaluator_state: What `ConstraintEvaluator` keeps from one evaluation to the next.
    """

    name = CONSTRAINTS

    def __init__(self, context: ExtensionContext) -> None:
        self._policies, self._settings = context.policies, context.settings
        self._thresholds = context.settings.constraints
        self.multipliers = LagrangeMultipliers(context)
        self.evaluator_state: dict[str, Any] = {}
        self._critics = {
            (group, key): CostCritic(key, group, context)
            for group in range(len(context.policies))
            for key in self._thresholds
        }
        # As of the last update that succeeded, by "group/key".
        self._critic_states: dict[str, list[dict[str, Any]]] = {}

    @property
    def is_binding(self) -> bool:
        """Whether any multiplier is above 0."""
        return any(map(self.multipliers.value, self._thresholds))

    def shift(self, group: int, rollout: Rollout, undo: ExitStack) -> Tensor:
        """Train the cost critics, and return the constraints' penalty to add to the advantages.

        The penalty is minus the cost advantages times their Lagrange multipliers.
        """
        policy = self._policies[group]
        overshoot = _OVERSHOOT * _overshoot(policy, rollout.actions)
        shifts = [
            -self.multipliers.value(key)
            / _action_variability(policy, rollout)
            * (self._critics[group, key].learn(rollout, undo) + overshoot)
            for key in self._thresholds
        ]
        return sum(shifts[1:], shifts[0])

    def conclude(self, group: int) -> dict[str, float]:
        found = {}
        for key in self._thresholds:
            found[f"multiplier/{key}"] = self.multipliers.value(key)
            found[f"cost_value_loss/{key}"] = self._critics[group, key].value_loss
        return found

    def commit(self, group: int, seen: Sequence[RolloutStatistics]) -> None:
        """Save the cost critics' states, and lower the action noise if it causes the cost."""
        policy = self._policies[group]
        fits_noise = self._settings.exploration.fit_noise and not policy.is_frozen
        for key in self._thresholds:
            self._critics[group, key].commit(seen)
            self._critic_states[f"{group}/{key}"] = self._critics[group, key].state_dicts()
            if fits_noise and self.multipliers.is_noise_the_cost(key):
                samples = sum(one.samples for one in seen)
                _lower_noise(policy, samples / self._settings.total_timesteps)

    def end_rollout(self, summaries: Sequence[RolloutSummary]) -> None:
        self.multipliers.update(summaries)

    def state_dict(self) -> dict[str, Any]:
        return {
            "controllers": self.multipliers.controllers,
            "critics": self._critic_states,
            "evaluator": self.evaluator_state,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.multipliers.controllers = state["controllers"]
        self._critic_states, self.evaluator_state = state["critics"], state["evaluator"]
        for (group, key), critic in self._critics.items():
            if stored := self._critic_states.get(f"{group}/{key}"):
                critic.load_state_dicts(stored)


def _action_variability(policy: Policy, rollout: Rollout) -> float:
    """Return how much a discrete policy's actions vary: 1 for a coin toss, or if continuous.

    A constraint's penalty is divided by it. The penalty is measured in the spread of the reward's
    advantages, which shrinks as the policy grows sure. Without the division, a policy that is sure
    of a costly action would never give it up.
    """
    if policy.layout.actions.n_gaussian:
        return 1.0
    return math.sqrt(max(2 * (1 - float(rollout.log_probs.exp().mean())), 1e-3))


def _overshoot(policy: Policy, actions: Tensor) -> Tensor:
    """Return how far each action lies past its bounds.

    A mean far past a bound is always clipped, so no cost of the environment could draw it back.
    """
    low, high = torch.from_numpy(policy.layout.actions.bounds).to(actions)
    return (actions - actions.clamp(low, high)).abs().sum(1)


def _lower_noise(policy: Policy, share_of_budget: float) -> None:
    """Lower a Gaussian policy's `log_std`, so that its mean action can come nearer a cost limit.

    The decrease is proportional to `share_of_budget`, a share of the run's total steps.
    """
    log_std = policy.actor.log_std.detach()
    lowered = (log_std - _NOISE_DECAY * share_of_budget).clamp(min=_LEAST_LOG_STD)
    log_std.copy_(log_std.minimum(lowered))
