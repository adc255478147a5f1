"""Lagrangian PPO with PID control (arXiv 2007.03964): a critic and a multiplier for each cost.

The advantage is A - multiplier x A_cost, where each of the two is standardised, and the error that
moves the multiplier is relative to the limit. So the gains suit any units.
"""

import copy
import statistics
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from ppo_lightning.algorithm.advantages import generalized_advantages
from ppo_lightning.algorithm.randomness import seeded_globals
from ppo_lightning.algorithm.schedules import coefficients_at
from ppo_lightning.algorithm.seeds import Stream, one_seed
from ppo_lightning.envs.values import COST
from ppo_lightning.learning.extras import Extra
from ppo_lightning.learning.learner import Learner
from ppo_lightning.learning.plain_host import PlainHost
from ppo_lightning.policy.networks import hidden_sizes_of
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.collector import Seen, Summary
from ppo_lightning.rollout.processes import Processes
from ppo_lightning.rollout.record import Rollout
from ppo_lightning.rollout.state import SavedRun
from ppo_lightning.settings.options import NetworkOptions, Settings

# All three gains are in proportion to the multiplier once that is large.
_PROPORTIONAL, _DERIVATIVE = 3.0, 2.0
# The integral's gain over the whole budget, and the least and the most of it for one rollout.
_INTEGRAL, _LEAST_GAIN, _MOST_GAIN = 25.0, 0.05, 0.5
_LARGEST = 100.0
# The weight of the latest rollout in the estimate of the cost.
_SMOOTHING = 0.3
# It aims this share of the limit below it, since the cost wanders around its aim.
_MARGIN = 0.1
_FEW_EPISODES = 10
_OVERSHOOT = 0.5
_START = {"multiplier": 0.0, "integral": 0.0, "error": 0.0, "gap": 0.0}


def steer(state: SavedRun, settings: Settings, summaries: Sequence[Summary], agents: int) -> None:
    """Move each multiplier by a rollout, which `state` has counted in.

    The cost of an episode is that of a step times the episodes' length, which is known sooner.
    """
    if not (limits := settings.constraints):
        return
    count = max(sum(len(summary.episodes) for summary in summaries), _FEW_EPISODES)
    lengths = [episode["length"] for episode in state.recent_episodes[-count:]]
    length = statistics.fmean(lengths or [state.bookmarks[0]["elapsed"]])
    steps = agents * sum(summary.env_steps for summary in summaries)
    gain = min(max(_INTEGRAL * steps / agents / settings.total_timesteps, _LEAST_GAIN), _MOST_GAIN)
    for key, limit in limits.items():
        cost = length * sum(seen.costs[key] for one in summaries for seen in one.groups) / steps
        before = state.controllers.get(key, _START)
        cost += (1 - _SMOOTHING) * (before.get("cost", cost) - cost)
        shipped, aim = cost + before["gap"], limit - _MARGIN * abs(limit)
        error = (shipped - aim) / (max(abs(shipped), abs(aim)) or 1)
        integral = before["integral"] + gain * error * max(before["integral"], 1)
        integral, rise = min(max(integral, 0), _LARGEST), error - before["error"]
        reaction = max(integral, 1) * (_PROPORTIONAL * error + _DERIVATIVE * rise)
        multiplier = max(integral + reaction, 0)
        now = {"multiplier": multiplier, "integral": integral, "error": error, "cost": cost}
        state.controllers[key] = before | now


def note_evaluation(state: SavedRun, costs: Mapping[str, float]) -> None:
    """The policy that ships must keep the limit, and it may cost more than the one that samples."""
    for key, cost in costs.items():
        sampled = [
            one[COST + key] for one in state.recent_episodes[-_FEW_EPISODES:] if COST + key in one
        ]
        if sampled and key in state.controllers:
            gap = (state.controllers[key]["gap"] + cost - statistics.fmean(sampled)) / 2
            state.controllers[key]["gap"] = max(gap, 0.0)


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
        self._settings = settings = _for_a_critic_alone(settings)
        number = 1 + group + 1000 * (1 + list(settings.constraints).index(key))
        with seeded_globals(one_seed(state.seed, Stream.COST_CRITICS, number)):
            self._own = own = Policy(policy.layout, settings).to(policy.device)
        own.actor.requires_grad_(False)
        self._host = PlainHost(own, settings, processes)
        self._parts: tuple[Any, ...] = own, *self._host.optimizers
        for part, stored in zip(self._parts, state.cost_critics.get(self._name, ()), strict=False):
            part.load_state_dict(copy.deepcopy(stored))
        self._learner = Learner(own, number, settings, state, self._host, processes)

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
        self._multiplier = self._state.controllers.get(self._key, _START)["multiplier"]
        advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
        return -self._multiplier * (advantages + _OVERSHOOT * self._overshoot(rollout.actions))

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
        following = values[rollout.successor] * ~self._learner.terminal(rollout)
        return generalized_advantages(
            costs, values[: len(costs)], following, rollout.last, rollout.gamma, rollout.gae_lambda
        )

    def conclude(self) -> dict[str, float]:
        found = {
            "multiplier": self._multiplier,
            "cost_value_loss": self._learner.diagnostics["value_loss"],
        }
        return {f"{name}/{self._key}": value for name, value in found.items()}

    def commit(self, seen: Sequence[Seen]) -> None:
        self._learner.commit(seen)
        self._state.cost_critics[self._name] = [
            copy.deepcopy(part.state_dict()) for part in self._parts
        ]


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
        "exploration.fit_noise": False,
        "engine": "torch" if settings.engine == "torch" else "auto",
    }
    return settings.changed(
        changes
        | {"normalize.rewards": True, "update.average_reward": False, "update.compile": False}
    )
