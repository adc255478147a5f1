"""The settings that change over the budget."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ppo_lightning.config import Schedule, Settings


class Coefficients(NamedTuple):
    """The schedules' values for one rollout. Without clipping, `clip_range` is infinite."""

    learning_rate: float
    clip_range: float
    ent_coef: float


def linear(schedule: Schedule, fraction: float) -> float:
    """A constant, or the point `fraction` of the way from start to end, and never past the end."""
    if not isinstance(schedule, Sequence):
        return schedule
    start, end = schedule
    return start + (end - start) * fraction if fraction < 1 else end


def coefficients_at(settings: Settings, env_steps: int) -> Coefficients:
    fraction = env_steps / settings.total_timesteps
    return Coefficients(
        linear(settings.learning_rate, fraction),
        math.inf if settings.clip_range is None else linear(settings.clip_range, fraction),
        linear(settings.ent_coef, fraction),
    )
