"""Reads the pickled schedules of Stable-Baselines3 and its Zoo as a number or as (start, end)."""

import pickletools
from typing import Any

from ppo_lightning.checkpoint.pickled import PickledObject, read_pickle

ConstantOrLinear = float | tuple[float, float]
_ZOO_MODULES = {"rl_zoo3.utils", "utils.utils"}
_PASSES_ON = "get_schedule_fn.<locals>.<lambda>"


def read_schedule(content: bytes) -> ConstantOrLinear | None:
    """Return a pickled schedule as a constant or as (start, end), without running its code.

    Return None for a schedule that could be identified only by running it.
    """
    parts = [argument for _, argument, _ in pickletools.genops(content)]
    return _closure(parts) if "CodeType" in parts else _instance(read_pickle(content))


def _instance(schedule: Any) -> ConstantOrLinear | None:
    """Convert an unpickled SB3 schedule, or a number, into a constant or a linear (start, end).

    Return None for a schedule of an unknown kind.
    """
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


def _closure(parts: list[Any]) -> ConstantOrLinear | None:
    """Return the value of a schedule that was pickled as a closure, or None if it is unknown.

    Older versions made closures, each over one number. They are recognised by their names among
    `parts`, the arguments of the pickle's opcodes.
    """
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
