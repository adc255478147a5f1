"""A policy that was trained with ppo-lightning. This file needs only NumPy.

action, state = predict(observation, state=None, action_masks=None)
"""

import base64
import io
from typing import Any

import numpy as np

# The end of the file fills it in.
POLICY: dict[str, Any] = {}


def predict(observation: Any, state: Any = None, action_masks: Any = None) -> tuple[Any, Any]:
    """The most likely action for one raw observation or a batch, and the memory's next state.

    With memory, pass back the last `state`, or None at an episode's start. `action_masks` has a
    flag for each category, true where it is allowed, or is `True` to allow them all.
    """
    first = next(step for step in POLICY["inputs"] if "path" in step)
    shape = np.shape(_pick(observation, first))
    batch = shape[: len(shape) > len(first["shape"])]
    values = [np.hstack([_read(step, observation, state, batch) for step in POLICY["inputs"]])]
    for step in POLICY["operations"]:
        values.append(step["kind"](*(values[k] for k in step["inputs"]), **step["arguments"]))
    x = values[POLICY["outputs"]]
    if not np.isfinite(x).all():
        raise ValueError("The observation or the state holds a number that is not finite.")
    scale, offset, low, high = POLICY["mapping"]
    chosen = _choose(x, _masks(observation, action_masks, len(x)))
    commands = (chosen * scale + offset).clip(low, high)
    state = POLICY["state"] and values[POLICY["state"]].reshape(*batch, -1)
    return _action(POLICY["action"], commands, batch), state


def _pick(observation: Any, step: dict[str, Any]) -> Any:
    for key in step["path"]:
        observation = observation[key]
    return observation


def _read(step: dict[str, Any], observation: Any, state: Any, batch: tuple[int, ...]) -> np.ndarray:
    size = batch[0] if batch else 1, step["size"]
    if step["kind"] == "state" and state is not None:
        return np.reshape(state, size).astype(np.float32)
    if "path" not in step:
        return np.full(size, step.get("value", 0), np.float32)
    value, name = np.asarray(_pick(observation, step)), f"observation{step['path'] or ''}"
    if value.shape != (needed := (*batch, *step["shape"])):
        raise ValueError(f"{name} has shape {value.shape}, not {needed}.")
    if not np.isfinite(value := value.reshape(size)).all():
        raise ValueError(f"{name} holds a number that is not finite.")
    if step["kind"] == "numbers":
        shift, scale, low, high = step["transform"]
        value = ((value - shift) * scale).clip(low, high)
    elif step["kind"] == "indices":
        value = value - step["start"]
        if ((value < 0) | (value >= step["categories"]) | (value % 1 != 0)).any():
            raise ValueError(f"{name} holds a value outside its space.")
    return value.astype(np.float32)


def _masks(observation: Any, given: Any, rows: int) -> np.ndarray:
    n_logits = sum(POLICY["segments"])
    if given is None and POLICY["mask"] and POLICY["mask"]["path"][-1] in observation:
        # Of stacked frames, the newest.
        given = np.reshape(_pick(observation, POLICY["mask"]), (rows, -1))[:, -n_logits:]
    if given is None and POLICY["trained_with_masks"]:
        raise ValueError(
            "This policy was trained with action masks. Pass action_masks=, or action_masks=True "
            "if every action is allowed."
        )
    if given is None or given is True:
        return np.ones((rows, n_logits), bool)
    if np.size(given) != rows * n_logits:
        raise ValueError(f"action_masks needs a flat row of {n_logits} flags for each observation.")
    return np.reshape(given, (rows, n_logits)) != 0


def _choose(outputs: np.ndarray, masks: np.ndarray) -> np.ndarray:
    """The index of each category, and then the means."""
    columns, start = [], 0
    for size in POLICY["segments"]:
        logits, allowed = outputs[:, start : start + size], masks[:, start : start + size]
        if not allowed.any(1).all():
            raise ValueError("The action mask is all false, so nothing can be chosen.")
        columns.append(np.where(allowed, logits, -np.inf).argmax(1)[:, None])
        start += size
    return np.concatenate([*columns, outputs[:, start:]], 1, dtype=np.float64)


def _action(part: dict[str, Any], commands: np.ndarray, batch: tuple[int, ...]) -> Any:
    if "parts" in part:
        values = {key: _action(child, commands, batch) for key, child in part["parts"]}
        return values if part["kind"] == "dict" else tuple(values.values())
    value = commands[:, slice(*part["columns"])].reshape((*batch, *part["shape"]))
    if np.dtype(part["dtype"]).kind != "f":
        value = value.round()
    return int(value) if part["kind"] == "integer" and not batch else value.astype(part["dtype"])


def array(text: str) -> np.ndarray:
    return np.load(io.BytesIO(base64.b64decode(text)))
