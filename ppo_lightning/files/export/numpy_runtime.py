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
    x = np.concatenate([_features(step, observation, batch) for step in POLICY["inputs"]], 1)
    if memory := POLICY["memory"]:
        size = len(x), memory["state_size"]
        state = np.zeros(size, np.float32) if state is None else np.reshape(state, size)
        remembered, state = _remember(memory, x, state.astype(np.float32))
        x, state = np.concatenate([x, remembered], 1), state.reshape(*batch, -1)
    for layer in POLICY["body"]:
        x = _apply(layer, x)
    if not np.isfinite(x).all():
        raise ValueError("The observation or the state holds a number that is not finite.")
    scale, offset, low, high = POLICY["mapping"]
    chosen = _choose(x, _masks(observation, action_masks, len(x)))
    commands = (chosen * scale + offset).clip(low, high)
    return _action(POLICY["action"], commands, batch), state if memory else None


def _pick(observation: Any, step: dict[str, Any]) -> Any:
    for key in step["path"]:
        observation = observation[key]
    return observation


def _features(step: dict[str, Any], observation: Any, batch: tuple[int, ...]) -> np.ndarray:
    rows = batch[0] if batch else 1
    if step["kind"] == "constant":
        return np.tile(step["values"], (rows, 1))
    value = np.asarray(_pick(observation, step))
    if value.shape != (needed := (*batch, *step["shape"])):
        raise ValueError(f"observation{step['path'] or ''} has shape {value.shape}, not {needed}.")
    if step["kind"] == "image":
        for layer in step["layers"]:
            value = _apply(layer, value)
        return value
    value = value.reshape(rows, -1)
    if not np.isfinite(value).all():
        raise ValueError(f"observation{step['path'] or ''} holds a number that is not finite.")
    if step["kind"] == "numbers":
        shift, scale, low, high = step["transform"]
        return ((value - shift) * scale).clip(low, high).astype(np.float32)
    indices, counts = value - step["start"], step["categories"]
    if ((indices < 0) | (indices >= counts) | (indices % 1 != 0)).any():
        raise ValueError(f"observation{step['path'] or ''} holds a value outside its space.")
    hot = np.zeros((rows, counts.sum()), np.float32)
    np.put_along_axis(hot, indices.astype(int) + counts.cumsum() - counts, 1, 1)
    return hot


def _linear(layer: dict[str, Any], x: np.ndarray) -> np.ndarray:
    return x @ layer["weight"].T + layer["bias"]


def _apply(layer: dict[str, Any], x: np.ndarray) -> np.ndarray:
    """An image is [rows, channels, height, width]."""
    kind = layer["kind"]
    if kind == "linear":
        return _linear(layer, x)
    if kind in ("tanh", "relu"):
        return np.tanh(x) if kind == "tanh" else np.maximum(x, 0)
    if kind == "flatten":
        return x.reshape(len(x), -1)
    if kind == "pixels":
        x = x.reshape(-1, *layer["shape"]).transpose(layer["order"]).astype(np.float32)
        return x.reshape(len(x), -1, *x.shape[3:]) * np.float32(layer["scale"])
    weight, bias = layer["weight"], layer["bias"][:, None, None]
    if kind == "normalization":
        mean, variance = x.mean((1, 2, 3), keepdims=True), x.var((1, 2, 3), keepdims=True)
        return (x - mean) / np.sqrt(variance + layer["epsilon"]) * weight[:, None, None] + bias
    stride, margin = layer["stride"], (layer["padding"],) * 2
    padded = np.pad(x, [(0, 0), (0, 0), margin, margin])
    windows = np.lib.stride_tricks.sliding_window_view(padded, weight.shape[2:], (2, 3))
    products = np.tensordot(windows[:, :, ::stride, ::stride], weight, ((1, 4, 5), (1, 2, 3)))
    return products.transpose(0, 3, 1, 2) + bias


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(0.5 * x)


def _remember(memory: dict[str, Any], x: np.ndarray, state: np.ndarray) -> tuple[Any, Any]:
    """What is remembered, and the next state. That of an LSTM has its cell in the second half."""
    given = _linear(memory["input"], x)
    if memory["kind"] == "lstm":
        hidden, cell = np.split(state, 2, 1)
        write, keep, new, show = np.split(given + _linear(memory["hidden"], hidden), 4, 1)
        cell = _sigmoid(keep) * cell + _sigmoid(write) * np.tanh(new)
        hidden = _sigmoid(show) * np.tanh(cell)
        return hidden, np.concatenate([hidden, cell], 1)
    ours, held = np.split(given, 3, 1), np.split(_linear(memory["hidden"], state), 3, 1)
    reset, keep = _sigmoid(ours[0] + held[0]), _sigmoid(ours[1] + held[1])
    hidden = (1 - keep) * np.tanh(ours[2] + reset * held[2]) + keep * state
    return hidden, hidden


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
