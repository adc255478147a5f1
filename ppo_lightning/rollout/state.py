"""What is saved of a run: all that a checkpoint needs beyond settings, weights and optimisers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ppo_lightning.envs.values import Episode
from ppo_lightning.torch_private import tree_map_only

# All that is needed to go on from the end of a rollout: plain values and arrays.
CollectorState = dict[str, Any]
# An attribute's name and its value in each environment, after the steps that each had taken when
# it was set. Below 0 is before the first reset.
AttributeChange = tuple[int, str, list[Any]]


@dataclass
class RunState:
    """How far the run has come. A checkpoint that lacks an entry gets its default."""

    seed: int
    env_steps: int = 0
    rollouts: int = 0
    passes: int = 0
    seconds: float = 0.0
    evaluated_at: int = 0
    # The step of the first evaluation, and its score.
    first_score: list[Any] = field(default_factory=list)
    # The steps of the evaluations that nobody asked for, by purpose, and the episodes in a score.
    unasked_steps: dict[str, int] = field(default_factory=dict)
    unasked_episodes: int | None = None
    # The class that has trained it so far, and the path that imports it if there is one.
    trained_by: str = ""
    class_path: str | None = None
    recent_episodes: list[Episode] = field(default_factory=list)
    # For the verdict: how many episodes have ended, the returns of each environment's first ones,
    # and the updates' KL.
    episodes: int = 0
    first_returns: list[list[float]] = field(default_factory=list)
    total_kl: float = 0.0
    # One for each process.
    collector_states: list[CollectorState] = field(default_factory=list)
    # What `module.envs` has done to attributes, as far as a resume needs it.
    changes: list[AttributeChange] = field(default_factory=list)
    # The attributes whose values could not be stored, and the methods that have been called.
    lost: list[str] = field(default_factory=list)
    called: list[str] = field(default_factory=list)
    # The feedback switches that the user turned on, as opposed to the preset.
    given_switches: list[str] = field(default_factory=list)
    # Each (optimiser, parameter group) whose learning rate the user has taken over.
    held_rates: list[tuple[int, int]] = field(default_factory=list)
    # The numbers of the groups of agents that have had an episode terminate.
    terminated_groups: list[int] = field(default_factory=list)
    # The environments that have been made anew, and the failures that have stopped the run.
    restarts: int = 0
    crashes: int = 0
    # Whether the policy was trained before this run, and whether that policy has been scored.
    arrived_trained: bool = False
    is_arrival_scored: bool = False
    # The constraints' keys that the training environment leaves out of some infos.
    sparse_costs: list[str] = field(default_factory=list)
    # By the group's number: the length that some episode has reached or will reach, and that of
    # the longest truncated one. If they are equal, that is the time limit.
    episode_lengths: dict[int, list[int]] = field(default_factory=dict)
    # By the group's number: the time limit, the discount and the share past the limit that last
    # scaled its critic's values.
    value_horizons: dict[int, list[float]] = field(default_factory=dict)
    # The rules that an earlier release trained it with and that are gone, until a resume says so.
    dropped_rules: list[str] = field(default_factory=list)
    # For `update.fit_actor_rate`, by the group's number: the factor on its actor's rate.
    actor_rates: dict[int, float] = field(default_factory=dict)
    # For `exploration.fit_noise`, by the group's number: the factor by which its noise was lowered.
    noise_factors: dict[int, float] = field(default_factory=dict)
    # The state of each optional feature under its name, in a form that only the feature knows.
    features: dict[str, dict[str, Any]] = field(default_factory=dict)

    def drop_episodes(self, rank: int, reason: str | None = None) -> None:
        """That process is to start new ones. With a `reason`, a resume says so."""
        for collector_state in self.collector_states[rank : rank + 1]:
            for key in collector_state.keys() - {"elapsed", "changes"}:
                del collector_state[key]
            collector_state |= {"lost_because": reason} if reason else {}

    def to_plain(self) -> dict[str, Any]:
        """An ndarray would save and then not load, so each becomes a tensor."""
        return vars(self) | {
            "collector_states": tree_map_only(np.ndarray, torch.tensor, self.collector_states),
            "changes": tree_map_only(
                (np.ndarray, np.generic), lambda array: torch.tensor(np.array(array)), self.changes
            ),
        }

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "RunState":
        changes = tree_map_only(torch.Tensor, lambda tensor: tensor.numpy()[()], plain["changes"])
        return cls(**{**plain, "changes": changes})
