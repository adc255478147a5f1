"""The schedules of Stable-Baselines3 and of its Zoo, as a number or as (start, end)."""

import pickletools
from typing import Any

from ppo_lightning.checkpoint.pickled import PickledObject, read_pickle

Line = float | tuple[float, float]
_ZOO_MODULES = {"rl_zoo3.utils", "utils.utils"}
_PASSES_ON = "get_schedule_fn.<locals>.<lambda>"


def read_schedule(content: bytes) -> Line | None:
    """None for one that only running it could tell from another."""
    parts = [argument for _, argument, _ in pickletools.genops(content)]
    return _closure(parts) if "CodeType" in parts else _instance(read_pickle(content))


def _instance(schedule: Any) -> Line | None:
    match schedule:
        case float() | int():
            return float(schedule)
        case PickledObject(class_name="FloatSchedule", value_schedule=inner):
            return _instance(inner)
        case PickledObject(class_name="ConstantSchedule", val=value):
            return float(value)
        case PickledObject(class_name="SimpleLinearSchedule", initial_value=start):
            return float(start), 0.0
        case PickledObject(class_name="LinearSchedule", start=start, end=end, end_fraction=1):
            return float(start), float(end)
    return None


def _closure(parts: list[Any]) -> Line | None:
    """Older versions made closures, each over one number. They are known by their names."""
    texts = {part for part in parts if isinstance(part, str)}
    names = {text for text in texts if ".<locals>." in text} - {_PASSES_ON}
    numbers = [part for part in parts if isinstance(part, float)]
    # A function of the user's script may do anything with one of them.
    if len(numbers) != 1 or "__main__" in texts:
        return None
    if names == {"constant_fn.<locals>.func"}:
        return numbers[0]
    if names == {"linear_schedule.<locals>.func"} and _ZOO_MODULES & texts:
        return numbers[0], 0.0
    return None
