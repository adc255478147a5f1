"""A penalty on how much the mean action changes from one step to the next."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppo_lightning.algorithm.advantages import discounted_sum
from ppo_lightning.envs.spaces.actions import UNBOUNDED
from ppo_lightning.envs.spaces.arrays import like
from ppo_lightning.policy.modes import evaluating
from ppo_lightning.policy.outputs import Outputs
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.collector import RolloutStatistics
from ppo_lightning.rollout.rollout import Rollout
from ppo_lightning.update.extension import SMOOTHNESS, Extension, ExtensionContext
from ppo_lightning.update.objective import Minibatch

# The advantages are standardised, so these weights suit any task. The least has no effect.
_FIRST_WEIGHT, _LEAST_WEIGHT, _LARGEST_WEIGHT = 0.05, 1e-3, 100.0
# The weight aims this share below the limit, since the rate wanders around its aim.
_MARGIN = 0.15
# How far the weight's logarithm can move over the whole run, and the most in one rollout.
_GAIN, _MOST_GAIN = 16.0, 0.7
# The weight of the latest deterministic episodes in the estimate of their rate.
_SMOOTHING = 0.4
_CHUNK_SIZE = 4096


class ActionRatePenalty(Extension):
    """Penalises |mu(s') - mu(s)|, with a weight that holds the deterministic policy's action rate.

    The rate on a rollout's states is known after every rollout, but overstates the deterministic
    policy's, since exploration noise shakes those states. `ActionRateProbe` measures the ratio.

    Attributes:
        ratio: The deterministic policy's rate, as a multiple of that on a rollout's states.
    """

    name = SMOOTHNESS

    def __init__(self, context: ExtensionContext) -> None:
        self._policies, self._settings = context.policies, context.settings
        self._state, self._processes = context.state, context.processes
        self._weights = [_FIRST_WEIGHT] * len(self._policies)
        # On the states of the last committed rollout, and of the one that is being learned from.
        self._rates, self._measured = [0.0] * len(self._policies), dict[int, float]()
        self._in_force = dict[int, float]()
        self.ratio, self.probed_at = 1.0, 0

    def shift(self, group: int, rollout: Rollout, undo: ExitStack) -> Tensor | None:
        """Measure the rate on the rollout's states, and charge each action for what follows it.

        The gradient of `loss` holds the states fixed, so it can only make the same motion weaker.
        This charge is the other half of the rate's gradient, which favours a calmer motion.
        """
        policy = self._policies[group]
        self._rollout, self._inputs = rollout, policy.normalize(rollout.observations)
        self._scales = like(_shares_of_range(policy), rollout.log_probs).to(rollout.log_probs)
        if not len(self._scales):
            return None
        chunks = torch.arange(rollout.n_samples, device=policy.device).split(_CHUNK_SIZE)
        with torch.no_grad(), evaluating(policy):
            changes = torch.cat([self._changes(policy, rows, is_clipped=True) for rows in chunks])
        rate = _mean_where(changes, ~rollout.terminated)
        self._measured[group] = float(np.mean(self._processes.exchange(float(rate))))
        self._in_force[group] = self._damped_weight(group)
        self._weight = rollout.log_probs.new_full((), self._in_force[group])
        excess = (changes - rate) * ~rollout.terminated
        decay = rollout.discounts * rollout.gae_lambda * ~rollout.last
        return -self._weight * discounted_sum(excess, decay.to(excess))

    def _changes(self, policy: Policy, rows: Tensor, is_clipped: bool) -> Tensor:
        """Return how far the most likely action changes from each of these samples to the next."""
        rollout, actions = self._rollout, policy.layout.actions
        both = torch.cat([rows, rollout.successor[rows]])
        states = None if rollout.states is None else rollout.states[both, : policy.actor.state_size]
        modes = policy.act(self._inputs.take(both), None, states)[0].mode()
        modes = modes[:, len(actions.segments) :]
        if is_clipped:
            modes = modes.clamp(*like(actions.gaussian_bounds, modes).to(modes))
        return (modes[len(rows) :] - modes[: len(rows)]).abs() @ self._scales

    def loss(self, group: int, minibatch: Minibatch, outputs: Outputs) -> dict[str, Tensor]:
        if not len(self._scales):
            return {}
        # Unclipped, or a jump from one bound to the other would have no gradient.
        changes = self._changes(self._policies[group], minibatch.rows, is_clipped=False)
        rate = _mean_where(changes, ~self._rollout.terminated[minibatch.rows])
        return {"smoothness_loss": self._weight * rate}

    def conclude(self, group: int) -> dict[str, float]:
        return {"smoothness_weight": self._in_force[group]} if group in self._in_force else {}

    def commit(self, group: int, seen: Sequence[RolloutStatistics]) -> None:
        """Raise the weight if the estimated rate is over its aim, and lower it if it is under."""
        if group not in self._measured:
            return
        self._rates[group], budget = self._measured[group], self._settings.total_timesteps
        share = sum(one.samples for one in seen) / budget
        # The weight moves slowly at first, when a large one would keep the task from being learned.
        gain = min(_GAIN * share * 2 * self._state.env_steps / budget, _MOST_GAIN)
        change = math.exp(gain * np.clip(self._log_excess(group), -0.5, 1))
        self._weights[group] = self._bounded(group, self._weights[group] * change)

    def _damped_weight(self, group: int) -> float:
        """Return the weight for this rollout, which also follows the latest rate at once.

        This is the proportional term of a PI controller. The integral alone would overshoot, and
        could still the policy altogether.
        """
        factor = min(math.exp(2 * self._log_excess(group)), 2)
        return self._bounded(group, self._weights[group] * factor)

    @property
    def _aim(self) -> float:
        return (1 - _MARGIN) * (self._settings.update.max_action_rate or math.inf)

    def _log_excess(self, group: int) -> float:
        """Return the logarithm of the deterministic policy's estimated rate over its aim."""
        return math.log(max(self.ratio * self._measured[group] / self._aim, 1e-12))

    def _bounded(self, group: int, weight: float) -> float:
        # Chatter sets in abruptly, and a few episodes can miss it. So the penalty goes away only if
        # the rate on the rollout's states, which is an upper bound, is low enough too.
        least = _FIRST_WEIGHT if self._measured[group] > self._aim else _LEAST_WEIGHT
        return float(np.clip(weight, least, _LARGEST_WEIGHT))

    def note_probe(self, action_rate: float) -> None:
        """Update `ratio` from the action rate of some deterministic episodes."""
        if sampled := max(self._rates):
            self.ratio += _SMOOTHING * (action_rate / sampled - self.ratio)

    def state_dict(self) -> dict[str, Any]:
        return {
            "weights": list(self._weights),
            "rates": list(self._rates),
            "ratio": self.ratio,
            "probed_at": self.probed_at,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._weights, self._rates = list(state["weights"]), list(state["rates"])
        self.ratio, self.probed_at = state["ratio"], state["probed_at"]


def _mean_where(values: Tensor, counts: Tensor) -> Tensor:
    return (values * counts).sum() / counts.sum().clamp(min=1)


def _shares_of_range(policy: Policy) -> np.ndarray:
    """Return the factors that turn changes of the continuous outputs into an action rate."""
    actions = policy.layout.actions
    scale, _, low, high = actions.mapping[:, len(actions.segments) :]
    ranges = np.where((low > -UNBOUNDED) & (high < UNBOUNDED), high - low, 1)
    return scale / np.where(ranges, ranges, np.inf) / max(len(scale), 1)
