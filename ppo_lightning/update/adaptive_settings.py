"""Adapts the action noise, the advantages' scale and the actor's learning rate to a run."""

import math

import numpy as np
from torch import Tensor

from ppo_lightning.algorithm.adaptation import (
    FIRST_RATE_FACTOR,
    cost_of_noise,
    entropy_factor,
    noise_factor,
    rate_factor,
    sparsity,
)
from ppo_lightning.algorithm.advantages import standardize
from ppo_lightning.algorithm.schedules import ScheduledValues, max_log_std_at
from ppo_lightning.envs.values import to_numpy
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.processes import ProcessGroup
from ppo_lightning.rollout.rollout import Rollout
from ppo_lightning.rollout.state import RunState
from ppo_lightning.settings.options import Settings

# The latest rollout's weight in the running variance of the advantages.
_LATEST_WEIGHT = 0.02
# Below this standard deviation of the normalised advantages, `ent_coef` falls in proportion.
_SMALL_SIZE = 0.25


class AdaptiveSettings:
    """Adapts one policy's action noise, entropy coefficient and actor learning rate to the run.

    It implements `exploration.fit_noise`, `update.fit_actor_rate`, `network.max_std` and the
    running form of `normalize.advantages`. For each rollout, the learner calls `begin_rollout`,
    `measure`, `normalized`, and after the update `commit`.
    """

    def __init__(
        self,
        policy: Policy,
        group: int,
        settings: Settings,
        state: RunState,
        processes: ProcessGroup,
    ) -> None:
        self._policy, self._group, self._settings = policy, group, settings
        self._state, self._processes = state, processes

    @property
    def actor_rate(self) -> float:
        """The factor on the actor's learning rate, adapted to keep the KL near its target."""
        if not (self._settings.update.fit_actor_rate and self._settings.target_kl):
            return 1.0
        first = FIRST_RATE_FACTOR if self._state.arrived_trained else 1.0
        return self._state.actor_rates.get(self._group, first)

    def begin_rollout(self, coefficients: ScheduledValues) -> ScheduledValues:
        """Cap the policy's standard deviation, and return the scheduled values for the rollout.

        Their `ent_coef` is scaled to match any reduction that was made to the action noise.
        """
        self._noise_factor: float | None = None
        self._variance: Tensor | None = None
        self._advantage_size = 1.0
        self._limit_noise(max_log_std_at(self._settings, self._state.env_steps))
        factors = self._state.noise_factors if self._settings.exploration.fit_noise else {}
        ent_coef = coefficients.ent_coef * entropy_factor(factors.get(self._group, 1))
        return coefficients._replace(ent_coef=ent_coef)

    def _limit_noise(self, max_log_std: float) -> None:
        if math.isfinite(max_log_std) and not self._policy.is_frozen:
            self._policy.actor.log_std.detach().clamp_(max=max_log_std)

    def measure(self, rollout: Rollout, rewards: np.ndarray) -> None:
        """Measure what the adaptive settings need to know about the task from a rollout.

        It sets `rollout.sparsity`, which says how sparse the rewards are. On the first rollout, it
        also chooses how far to reduce the action noise, by how costly large random actions are.
        """
        settings = self._settings
        if settings.update.fit_horizon or settings.exploration.only_if_sparse:
            rollout.sparsity = sparsity(rewards, to_numpy(rollout.last))
        is_undecided = (
            settings.exploration.fit_noise and self._group not in self._state.noise_factors
        )
        if is_undecided and len(self._policy.actor.log_std):
            self._fit_noise(rollout, rewards)

    def _fit_noise(self, rollout: Rollout, rewards: np.ndarray) -> None:
        """Choose a factor on the policy's standard deviation, by how costly random actions were."""
        actions = self._policy.layout.actions
        continuous = actions.clipped_numbers(to_numpy(rollout.actions))
        noise_cost = cost_of_noise(
            continuous, rewards, to_numpy(rollout.last), to_numpy(rollout.terminated)
        )
        noise_cost = float(np.mean(self._processes.exchange(noise_cost)))
        self._noise_factor = noise_factor(actions.n_gaussian, noise_cost)

    def normalized(self, advantages: Tensor) -> Tensor:
        """Return a rollout's advantages, scaled if `normalize.advantages` is "running".

        They are centred, and divided by their standard deviation over the recent rollouts. So a
        rollout in which little was at stake gives small gradients. Standardised by itself, its
        noise would move the policy as far as a real lesson does.
        """
        if self._settings.normalize.advantages != "running":
            return advantages
        if self._variance is None:
            own = advantages.var(correction=0)
            before = self._state.advantage_variances.get(self._group, own)
            self._variance = before + _LATEST_WEIGHT * (own - before)
            self._advantage_size = float((own / (self._variance + 1e-16)).sqrt())
        # Each epoch's new estimates get the size that the first had.
        return standardize(advantages) * self._advantage_size

    def with_entropy_limited(self, coefficients: ScheduledValues) -> ScheduledValues:
        """Return the coefficients, with a lower `ent_coef` if the rollout's advantages are tiny.

        Otherwise the entropy bonus would outweigh them, and undo what the policy has learned.
        """
        share = min(self._advantage_size / _SMALL_SIZE, 1)
        return coefficients._replace(ent_coef=coefficients.ent_coef * share)

    def commit(self, kl: float, was_cut_short: bool) -> None:
        """Adapt the actor's learning rate to the `kl` of an update that has succeeded.

        This also applies any newly chosen reduction of the policy's standard deviation.
        `was_cut_short` says whether `target_kl` stopped the update early.
        """
        state, settings, group = self._state, self._settings, self._group
        if settings.update.fit_actor_rate and settings.target_kl:
            progress = state.env_steps / settings.total_timesteps
            outcome = kl, settings.target_kl, was_cut_short, progress
            state.actor_rates[group] = rate_factor(self.actor_rate, *outcome)
        if self._variance is not None:
            # A process that leaves the update to another one has advantages of 0.
            state.advantage_variances[group] = max(self._processes.exchange(float(self._variance)))
        if self._noise_factor:
            state.noise_factors[group] = self._noise_factor
            self._limit_noise(settings.network.log_std_init + math.log(self._noise_factor))
