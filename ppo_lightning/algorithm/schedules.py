"""Evaluates the settings that follow a schedule during training, such as the learning rate."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ppo_lightning.settings.options import Schedule, Settings
from ppo_lightning.settings.references import resolve
from ppo_lightning.settings.rules import number


class ScheduledValues(NamedTuple):
    """The schedules' values for one rollout. Without clipping, `clip_range` is infinite."""

    learning_rate: float
    clip_range: float
    ent_coef: float
    noise_exponent: float
    novelty: float


def linear(points: float | Sequence[float], progress: float) -> float:
    """Interpolate between evenly spaced `points` at a `progress` from 0 to 1.

    A single number is a constant, and past the end the last point holds.
    """
    if not isinstance(points, Sequence):
        return points
    if progress >= 1:
        return points[-1]
    segment, along = divmod(progress * (len(points) - 1), 1)
    start, end = points[int(segment) : int(segment) + 2]
    return start + (end - start) * along


def value_at(schedule: Schedule, progress: float, setting: str, positive: bool = False) -> float:
    """Return a schedule's value at `progress`, the share of training that is done.

    If the schedule is a function, its result is validated, and an error names `setting`.
    """
    if isinstance(schedule, float | Sequence):
        return linear(schedule, progress)
    progress = min(progress, 1.0)
    rule = number(positive=True) if positive else number(0)
    return rule.apply(f"{setting}({progress:g})", resolve(schedule, setting)(progress))


def base_rate(schedule: Schedule) -> float:
    """Return the learning rate that the optimisers are made with.

    That is the schedule's highest point, or for a function its start if that is not 0.
    """
    if isinstance(schedule, Sequence):
        return max(schedule)
    return value_at(schedule, 0.0, "learning_rate") or max(
        value_at(schedule, percent / 100, "learning_rate") for percent in range(101)
    )


def coefficients_at(settings: Settings, env_steps: int) -> ScheduledValues:
    """Return the learning rate and the other scheduled values after `env_steps` steps."""
    progress, clip_range = env_steps / settings.total_timesteps, settings.clip_range
    return ScheduledValues(
        value_at(settings.learning_rate, progress, "learning_rate"),
        math.inf if clip_range is None else value_at(clip_range, progress, "clip_range"),
        value_at(settings.ent_coef, progress, "ent_coef"),
        value_at(settings.exploration.noise_exponent, progress, "exploration.noise_exponent"),
        value_at(settings.exploration.novelty, progress, "exploration.novelty"),
    )


def max_log_std_at(settings: Settings, env_steps: int) -> float:
    """Return the cap on the policy's log standard deviation after `env_steps`, or infinity."""
    if (limit := settings.network.max_std) is None:
        return math.inf
    progress = env_steps / settings.total_timesteps
    return math.log(value_at(limit, progress, "network.max_std", positive=True))
