"""The critic of a constraint's cost, for Lagrangian PPO.

The advantage is A - multiplier x A_cost, where each of the two is standardised.
"""

import copy
import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from ppo_lightning.algorithm.advantages import generalized_advantages
from ppo_lightning.algorithm.randomness import seeded_globals
from ppo_lightning.algorithm.schedules import coefficients_at
from ppo_lightning.algorithm.seeds import Stream, one_seed
from ppo_lightning.learning.extras import Extra
from ppo_lightning.learning.learner import Learner
from ppo_lightning.learning.multipliers import is_noise_the_cost, multiplier_of
from ppo_lightning.learning.objective import Batch
from ppo_lightning.learning.plain_host import PlainHost
from ppo_lightning.policy.networks import hidden_sizes_of
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.collector import Seen
from ppo_lightning.rollout.processes import Processes
from ppo_lightning.rollout.record import Rollout
from ppo_lightning.rollout.state import SavedRun
from ppo_lightning.settings.options import NetworkOptions, Settings

# The cost of an action for each unit that it lies past its bound, in standard deviations.
_OVERSHOOT = 0.5
# While noise is what breaks a constraint, the log standard deviation falls at this rate per budget.
_NOISE_DECAY, _LEAST_LOG_STD = 8.0, -3.0


class CostCritic(Extra):
    """That of one constraint for one `policy`: a `Learner` of its own, whose actor is a dummy."""

    def __init__(
        self,
        key: str,
        policy: Policy,
        group: int,
        settings: Settings,
        state: SavedRun,
        processes: Processes,
    ) -> None:
        self._key, self._name, self._policy, self._state = key, f"{group}/{key}", policy, state
        self._fits_noise = settings.exploration.fit_noise and not policy.is_frozen
        self._settings = settings = _for_a_critic_alone(settings)
        number = 1 + group + 1000 * (1 + list(settings.constraints).index(key))
        with seeded_globals(one_seed(state.seed, Stream.COST_CRITICS, number)):
            self._own = own = Policy(policy.layout, settings).to(policy.device)
        own.actor.requires_grad_(False)
        self._host = PlainHost(own, settings, processes)
        self._parts: tuple[Any, ...] = own, *self._host.optimizers
        for part, stored in zip(self._parts, state.cost_critics.get(self._name, ()), strict=False):
            part.load_state_dict(copy.deepcopy(stored))
        self._learner = Learner(own, number, settings, state, self._host, processes, True)

    def shift(self, rollout: Rollout, undo: ExitStack) -> Tensor:
        learner, settings, costs = self._learner, self._settings, rollout.infos[self._key]
        for own, other in zip(self._own.all_statistics, self._policy.all_statistics, strict=True):
            own.assign(other.moments)
        coefficients = coefficients_at(settings, self._state.env_steps)
        self._host.optimizers[0].param_groups[0]["lr"] = coefficients.learning_rate
        learner.begin_rollout(coefficients)
        learner.begin_update(undo, None)
        # With these, the dummy's probability ratio stays finite.
        blank = {
            name: torch.zeros_like(getattr(rollout, name)) for name in ("actions", "log_probs")
        }
        own = rollout.replace(
            **blank, states=None, masks=None, reward_grid=rollout.reward_grid.blank()
        )
        batch = learner.prepare(own, costs)
        advantages = self._advantages(own, costs / learner.reward_scale)
        targets = learner.estimate_advantages(batch)
        for _ in range(settings.n_epochs):
            learner.run_pass(batch, targets)
        learner.conclude()
        self._multiplier = multiplier_of(self._state, self._key)
        advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
        weight = self._multiplier / self._indecision(rollout)
        return -weight * (advantages + _OVERSHOOT * self._overshoot(rollout.actions))

    def _indecision(self, rollout: Rollout) -> float:
        """Return how much a discrete policy's actions vary, where 1 is a toss of a coin.

        As that falls, so does the spread of the reward's advantages, which is the cost's unit. A
        policy that is sure of a costly action would then never give it up.
        """
        if self._policy.layout.actions.n_gaussian:
            return 1.0
        return math.sqrt(max(2 * (1 - float(rollout.log_probs.exp().mean())), 1e-3))

    def _overshoot(self, actions: Tensor) -> Tensor:
        """A mean far past a bound is always clipped, so no cost could ever draw it back."""
        low, high = torch.from_numpy(self._policy.layout.actions.bounds).to(actions)
        return (actions - actions.clamp(low, high)).abs().sum(1)

    @torch.no_grad()
    def _advantages(self, rollout: Rollout, costs: Tensor) -> Tensor:
        """Of this process's own samples, by the critic before it has learned from them."""
        inputs = self._own.normalize(rollout.observations)
        pieces = torch.arange(len(inputs.features)).split(512)
        values = torch.cat([self._own.values(inputs.take(rows.numpy()), None) for rows in pieces])
        pairs = Batch(rollout, inputs, costs, self._learner.terminal(rollout)).value_pairs(values)
        return generalized_advantages(
            costs, *pairs, rollout.last, rollout.gamma, rollout.gae_lambda
        )

    def conclude(self) -> dict[str, float]:
        found = {
            "multiplier": self._multiplier,
            "cost_value_loss": self._learner.diagnostics["value_loss"],
        }
        return {f"{name}/{self._key}": value for name, value in found.items()}

    def commit(self, seen: Sequence[Seen]) -> None:
        self._learner.commit(seen)
        limit = self._settings.constraints[self._key]
        if self._fits_noise and is_noise_the_cost(self._state, self._key, limit):
            self._lower_noise(sum(one.samples for one in seen))
        self._state.cost_critics[self._name] = [
            copy.deepcopy(part.state_dict()) for part in self._parts
        ]

    def _lower_noise(self, samples: int) -> None:
        """Noise near the edge of a constraint holds the mean action back from that edge."""
        log_std = self._policy.actor.log_std.detach()
        share = samples / self._settings.total_timesteps
        lowered = (log_std - _NOISE_DECAY * share).clamp(min=_LEAST_LOG_STD)
        log_std.copy_(log_std.minimum(lowered))


def _for_a_critic_alone(settings: Settings) -> Settings:
    network = settings.network
    plain = NetworkOptions(
        hidden_sizes=(),
        critic_hidden_sizes=hidden_sizes_of("critic", network),
        activation=network.activation,
        layer_norm=network.layer_norm,
        log_std_init=0.0,
    )
    changes = {
        "network": plain,
        "target_kl": None,
        "update.fit_horizon": False,
        "exploration.fit_noise": False,
        "engine": "torch" if settings.engine == "torch" else "auto",
    }
    return settings.changed(
        changes
        | {"normalize.rewards": True, "update.average_reward": False, "update.compile": False}
    )
