"""Defines `RunState`: what a checkpoint holds beyond settings, weights and optimisers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ppo_lightning.envs.values import Episode
from ppo_lightning.torch_private import tree_map_only

# What one process needs to go on from the end of a rollout, as plain values and arrays.
CollectorState = dict[str, Any]
# The steps that each environment had taken when an attribute was set, the attribute's name, and its
# value in each environment. A step below 0 is before the first reset.
AttributeChange = tuple[int, str, list[Any]]


@dataclass
class RunState:
    """The counters and other progress of a run, which a checkpoint stores for a resume.

    An entry that a checkpoint lacks gets its default.
    """

    seed: int
    env_steps: int = 0
    rollouts: int = 0
    # The PPO epochs run so far, which are logged as `train/n_updates`.
    passes: int = 0
    seconds: float = 0.0
    # The step of the latest evaluation.
    evaluated_at: int = 0
    # The step of the first evaluation, and its score.
    first_score: list[Any] = field(default_factory=list)
    # For evaluations that the user did not ask for: the steps by purpose, and episodes per score.
    unasked_steps: dict[str, int] = field(default_factory=dict)
    unasked_episodes: int | None = None
    # The class that has trained the run so far, and the path that imports it if there is one.
    trained_by: str = ""
    class_path: str | None = None
    recent_episodes: list[Episode] = field(default_factory=list)
    # For the summary at the end of a fit: how many episodes have ended, the returns of each
    # environment's first ones, and the sum of the updates' KL.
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
    # The adaptive settings that the user turned on, as opposed to the preset.
    given_switches: list[str] = field(default_factory=list)
    # Each (optimiser, parameter group) whose learning rate the user has taken over.
    held_rates: list[tuple[int, int]] = field(default_factory=list)
    # The numbers of the groups of agents that have had an episode terminate.
    terminated_groups: list[int] = field(default_factory=list)
    # How often an environment has been restarted, and how often a failure has stopped the run.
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
    # Training rules of an earlier release that no longer exist, kept until a resume reports them.
    dropped_rules: list[str] = field(default_factory=list)
    # For `update.fit_actor_rate`, by the group's number: the factor on its actor's rate.
    actor_rates: dict[int, float] = field(default_factory=dict)
    # For `exploration.fit_noise`, by the group's number: the factor by which its noise was lowered.
    noise_factors: dict[int, float] = field(default_factory=dict)
    # For running `normalize.advantages`, by the group's number: its advantages' recent variance.
    advantage_variances: dict[int, float] = field(default_factory=dict)
    # For `update.fit_time_unit`, by the group's number: the mean duration of its first steps.
    time_units: dict[int, float] = field(default_factory=dict)
    # The state of each optional feature under its name, in a form that only the feature knows.
    features: dict[str, dict[str, Any]] = field(default_factory=dict)

    def drop_episodes(self, rank: int, reason: str | None = None) -> None:
        """Discard what was saved of one process's unfinished episodes, so a resume starts new ones.

        The resume shows the user any `reason` given.
        """
        for collector_state in self.collector_states[rank : rank + 1]:
            for key in collector_state.keys() - {"elapsed", "changes"}:
                del collector_state[key]
            collector_state |= {"lost_because": reason} if reason else {}

    def to_plain(self) -> dict[str, Any]:
        """Return the state as a dict for a checkpoint.

        Each NumPy array becomes a tensor, because an array would save and then not load.
        """
        return vars(self) | {
            "collector_states": tree_map_only(np.ndarray, torch.tensor, self.collector_states),
            "changes": tree_map_only(
                (np.ndarray, np.generic), lambda array: torch.tensor(np.array(array)), self.changes
            ),
        }

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "RunState":
        """Rebuild the state from the dict that `to_plain` returned."""
        changes = tree_map_only(torch.Tensor, lambda tensor: tensor.numpy()[()], plain["changes"])
        return cls(**{**plain, "changes": changes})
