"""The critic of a constraint's cost, for Lagrangian PPO."""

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
from ppo_lightning.algorithm.seeds import RandomStream, one_seed
from ppo_lightning.extensions.constraints.critic_adapter import CriticAdapter
from ppo_lightning.policy.networks import hidden_sizes_of
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.collector import RolloutStatistics
from ppo_lightning.rollout.rollout import Rollout
from ppo_lightning.settings.options import NetworkOptions, Settings
from ppo_lightning.update.engine import copied_states
from ppo_lightning.update.extension import ExtensionContext
from ppo_lightning.update.learner import Learner
from ppo_lightning.update.objective import PreparedRollout


class CostCritic:
    """Learns the value function of one constraint's cost for one policy, to give cost advantages.

    It reuses `Learner` on a separate `Policy`, whose actor is a frozen dummy.
    """

    def __init__(self, key: str, group: int, context: ExtensionContext) -> None:
        policy, settings, state = context.policies[group], context.settings, context.state
        self._key, self._policy, self._state, processes = key, policy, state, context.processes
        self._is_distributed = processes.count > 1
        self._settings = settings = _for_a_critic_alone(settings)
        number = 1 + group + 1000 * (1 + list(settings.constraints).index(key))
        with seeded_globals(one_seed(state.seed, RandomStream.COST_CRITICS, number)):
            self._own = own = Policy(policy.layout, settings).to(policy.device)
        own.actor.requires_grad_(False)
        self._adapter = CriticAdapter(own, settings, processes)
        self._parts: tuple[Any, ...] = own, *self._adapter.optimizers
        self._learner = Learner(own, number, settings, state, self._adapter, processes, True)

    def state_dicts(self) -> list[dict[str, Any]]:
        """Return copies of the state dicts of the critic's network and optimiser."""
        return copied_states(self._parts)

    def load_state_dicts(self, states: Sequence[dict[str, Any]]) -> None:
        """Restore the network and the optimiser from what `state_dicts` returned."""
        for part, stored in zip(self._parts, states, strict=True):
            part.load_state_dict(copy.deepcopy(stored))

    def learn(self, rollout: Rollout, undo: ExitStack) -> Tensor:
        """Fit the critic to a rollout, and return standardised cost advantages from before."""
        learner, settings, costs = self._learner, self._settings, rollout.infos[self._key]
        for own, other in zip(self._own.all_statistics, self._policy.all_statistics, strict=True):
            own.assign(other.moments)
        coefficients = coefficients_at(settings, self._state.env_steps)
        self._adapter.optimizers[0].param_groups[0]["lr"] = coefficients.learning_rate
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
        targets = learner.estimate_advantages(batch)
        advantages = targets.advantages
        if self._is_distributed:
            # One process may have estimated the advantages of all.
            advantages = self._advantages(own, costs / learner.reward_scale)
        for _ in range(settings.n_epochs):
            learner.run_pass(batch, targets)
        learner.conclude()
        return (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)

    @torch.no_grad()
    def _advantages(self, rollout: Rollout, costs: Tensor) -> Tensor:
        """Return the GAE cost advantages of this process's samples, under the current critic."""
        inputs = self._own.normalize(rollout.observations)
        pieces = torch.arange(len(inputs.features)).split(512)
        values = torch.cat([self._own.values(inputs.take(rows.numpy()), None) for rows in pieces])
        pairs = PreparedRollout(
            rollout, inputs, costs, self._learner.terminal(rollout)
        ).value_pairs(values)
        return generalized_advantages(
            costs, *pairs, rollout.last, rollout.discounts, rollout.gae_lambda
        )

    @property
    def value_loss(self) -> float:
        return self._learner.diagnostics["value_loss"]

    def commit(self, seen: Sequence[RolloutStatistics]) -> None:
        """Update the learner's running statistics, now that the policy's update has succeeded."""
        self._learner.commit(seen)


def _for_a_critic_alone(settings: Settings) -> Settings:
    """Return the settings for a critic that learns a constraint's cost: a plain network.

    Options meant for the policy's training, such as `target_kl`, are turned off. It takes as many
    gradient steps as the policy, on minibatches of half the size, which fits as well in less time.
    """
    network = settings.network
    plain = NetworkOptions(
        hidden_sizes=(),
        critic_hidden_sizes=hidden_sizes_of("critic", network),
        activation=network.activation,
        layer_norm=network.layer_norm,
        log_std_init=0.0,
    )
    changes: dict[str, Any] = {
        "network": plain,
        "target_kl": None,
        "update.fit_horizon": False,
        "exploration.fit_noise": False,
        "normalize.advantages": False,
        "engine": "torch" if settings.engine == "torch" else "auto",
    }
    if settings.batch_size and settings.n_epochs > 1:
        changes["batch_size"] = math.ceil(settings.batch_size / 2)
        changes["n_epochs"] = math.ceil(settings.n_epochs / 2)
    return settings.changed(
        changes
        | {"normalize.rewards": True, "update.average_reward": False, "update.compile": False}
    )
