"""Discounts each step by the time that it took, for `env_options.duration_key`."""

import numpy as np

from ppo_lightning.envs.spaces.arrays import like
from ppo_lightning.envs.values import to_numpy
from ppo_lightning.errors import PPOError
from ppo_lightning.rollout.processes import ProcessGroup
from ppo_lightning.rollout.rollout import Rollout
from ppo_lightning.rollout.state import RunState
from ppo_lightning.settings.options import Settings


def set_durations(
    rollout: Rollout, group: int, settings: Settings, state: RunState, processes: ProcessGroup
) -> None:
    """Set the rollout's `durations`, and its `discounts` to gamma to the power of each.

    With `update.fit_time_unit`, `settings.gamma` is for the mean step of the first rollout.
    """
    if (key := settings.env_options.duration_key) is None:
        return
    durations, unit = to_numpy(rollout.infos[key]).astype(np.float64), 1.0
    if settings.update.fit_time_unit:
        if not state.time_units.get(group):
            state.time_units[group] = float(np.mean(processes.exchange(durations.mean())))
        unit = state.time_units[group] or 1.0
    rollout.gamma, rollout.durations = settings.gamma ** (1 / unit), rollout.infos[key]
    discounts = settings.gamma ** (durations / unit)
    rollout.discounts = like(discounts.astype(np.float32), rollout.log_probs).to(rollout.log_probs)


def refuse_step_counts(settings: Settings) -> None:
    """Raise if a setting counts the time left in steps, which durations make meaningless."""
    update = settings.update
    is_counted = not update.bootstrap and (update.time_aware or update.fit_horizon)
    if settings.env_options.duration_key is not None and is_counted:
        raise PPOError(
            "update.time_aware and update.fit_horizon count an episode in steps, so they cannot be "
            "combined with env_options.duration_key. Leave them out."
        )
