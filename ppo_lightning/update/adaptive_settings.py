"""The settings that follow what a run measures: its noise and its actor's rate."""

import math

import numpy as np

from ppo_lightning.algorithm.adaptation import (
    FIRST_RATE_FACTOR,
    cost_of_noise,
    entropy_factor,
    noise_factor,
    rate_factor,
    sparsity,
)
from ppo_lightning.algorithm.schedules import ScheduledValues, max_log_std_at
from ppo_lightning.envs.values import to_numpy
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.processes import ProcessGroup
from ppo_lightning.rollout.rollout import Rollout
from ppo_lightning.rollout.state import RunState
from ppo_lightning.settings.options import Settings


class AdaptiveSettings:
    """One group's. For each rollout: `begin_rollout`, `listen_to`, the update, `commit`."""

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
        """The factor on the actor's learning rate."""
        if not (self._settings.update.fit_actor_rate and self._settings.target_kl):
            return 1.0
        return self._state.actor_rates.get(self._group, FIRST_RATE_FACTOR)

    def begin_rollout(self, coefficients: ScheduledValues) -> ScheduledValues:
        """Limit the noise, and give the group's own coefficients."""
        self._noise_factor: float | None = None
        self._limit_noise(max_log_std_at(self._settings, self._state.env_steps))
        factors = self._state.noise_factors if self._settings.exploration.fit_noise else {}
        ent_coef = coefficients.ent_coef * entropy_factor(factors.get(self._group, 1))
        return coefficients._replace(ent_coef=ent_coef)

    def _limit_noise(self, max_log_std: float) -> None:
        if math.isfinite(max_log_std) and not self._policy.is_frozen:
            self._policy.actor.log_std.detach().clamp_(max=max_log_std)

    def listen_to(self, rollout: Rollout, rewards: np.ndarray) -> None:
        """Give the rollout its `sparsity`, and measure what noise costs in the first one."""
        settings = self._settings
        if settings.update.fit_horizon or settings.exploration.only_if_sparse:
            rollout.sparsity = sparsity(rewards, to_numpy(rollout.last))
        is_open = settings.exploration.fit_noise and self._group not in self._state.noise_factors
        if is_open and len(self._policy.actor.log_std):
            self._fit_noise(rollout, rewards)

    def _fit_noise(self, rollout: Rollout, rewards: np.ndarray) -> None:
        actions = self._policy.layout.actions
        numbers = actions.clipped_numbers(to_numpy(rollout.actions))
        price = cost_of_noise(
            numbers, rewards, to_numpy(rollout.last), to_numpy(rollout.terminated)
        )
        price = float(np.mean(self._processes.exchange(price)))
        self._noise_factor = noise_factor(actions.n_gaussian, price)

    def commit(self, kl: float, was_cut_short: bool) -> None:
        state, settings, group = self._state, self._settings, self._group
        if settings.update.fit_actor_rate and settings.target_kl:
            how = kl, settings.target_kl, was_cut_short
            state.actor_rates[group] = rate_factor(self.actor_rate, *how)
        if self._noise_factor:
            state.noise_factors[group] = self._noise_factor
            self._limit_noise(settings.network.log_std_init + math.log(self._noise_factor))
