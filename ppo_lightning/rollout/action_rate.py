"""Measures how much a policy's continuous actions change from one step to the next."""

import numpy as np
from gymnasium.spaces import Box

from ppo_lightning.envs.spaces.actions import UNBOUNDED, ActionLayout
from ppo_lightning.envs.values import Episode

# An evaluation episode's keys for the sum of its actions' changes, and for how many it had.
ACTION_CHANGE, N_ACTION_CHANGES = "action_change", "n_action_changes"


def as_shares_of_range(layout: ActionLayout, env_actions: np.ndarray) -> np.ndarray:
    """Return the continuous columns of `env_actions`, [steps, width], each divided by its range.

    A column without two bounds keeps its own units. An integer `Box` is rounded, as it is for the
    environment.
    """
    values, bounds = env_actions.astype(np.float64), layout.mapping[2:]
    for leaf, columns in layout.columns.items():
        if isinstance(leaf.space, Box) and leaf.space.dtype.kind != "f":
            values[:, columns] = values[:, columns].round()
    has_range = (abs(bounds) < UNBOUNDED).all(0) & (bounds[1] > bounds[0])
    low, high = np.where(has_range, bounds, [[0], [1]])
    return (values / (high - low))[:, len(layout.segments) :]


def action_changes(layout: ActionLayout, env_actions: np.ndarray) -> Episode:
    """Return the totals behind the action rate of one agent's consecutive actions in an episode.

    The result is empty if no action is continuous.
    """
    if not layout.n_gaussian:
        return {}
    changes = abs(np.diff(as_shares_of_range(layout, env_actions), axis=0)).mean(1)
    return {ACTION_CHANGE: float(changes.sum()), N_ACTION_CHANGES: len(changes)}
