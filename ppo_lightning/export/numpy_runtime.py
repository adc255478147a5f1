"""A policy that was trained with ppo-lightning. This file needs only NumPy.

action, state = predict(observation, state=None, action_masks=None)
probabilities = action_probabilities(observation, state=None, action_masks=None)
names = unfamiliar(observation)
"""

import base64
import io
from collections.abc import Iterator
from typing import Any

import numpy as np

# The run, the step and the version of ppo-lightning that this policy came from.
ORIGIN: dict[str, Any] = {}
# The policy's structure and weights, which are filled in at the end of the exported file.
POLICY: dict[str, Any] = {}


def predict(observation: Any, state: Any = None, action_masks: Any = None) -> tuple[Any, Any]:
    """Return the most likely action and the next state, for one raw observation or a batch.

    For a recurrent policy, pass back the last `state`, or None at an episode's start.
    `action_masks` has a flag for each category, true where it is allowed, or is `True` to allow
    them all.
    """
    logits, means, state, batch = _run(observation, state, action_masks)
    scale, offset, low, high = POLICY["mapping"]
    chosen = np.column_stack([*(segment.argmax(1) for segment in logits), means.astype(float)])
    return _action(POLICY["action"], (chosen * scale + offset).clip(low, high), batch), state


def action_probabilities(observation: Any, state: Any = None, action_masks: Any = None) -> Any:
    """Return the probability of each action category, in the same order as `action_masks`."""
    logits, _, _, batch = _run(observation, state, action_masks)
    if not logits:
        raise ValueError("The action has no categories to give probabilities of.")
    weights = [np.exp(segment - segment.max(1, keepdims=True)) for segment in logits]
    return np.hstack([one / one.sum(1, keepdims=True) for one in weights]).reshape(*batch, -1)


def unfamiliar(observation: Any) -> list[str]:
    """Return the names of the features that are not finite, or far outside what training saw.

    For a batch, the list names each feature that is unfamiliar in any row.
    """
    batch, found = _batch_in(observation), []
    for step in POLICY["familiar"]:
        if "set" in step:
            sets = _raw_sets(step["set"], _pick(observation, step["set"]), batch)
            values = np.vstack([raw for _, raw in sets])[:, slice(*step["columns"])]
        else:
            values = _raw(step, observation, batch).reshape(-1, len(step["names"]))
        is_familiar = ((values >= step["limits"][0]) & (values <= step["limits"][1])).all(0)
        found += [step["names"][place] for place in np.flatnonzero(~is_familiar)]
    return found


def _run(observation: Any, state: Any, action_masks: Any) -> tuple[list[Any], Any, Any, Any]:
    """Run the network, and return its logits, its means, the next state and the batch's shape.

    The logits are a list, with a masked array for each categorical action. The means are those of
    the continuous actions.
    """
    batch = _batch_in(observation)
    values = [np.hstack([_read(step, observation, state, batch) for step in POLICY["inputs"]])]
    values += [_elements(step, _pick(observation, step), batch) for step in POLICY["sets"]]
    for step in POLICY["operations"]:
        values.append(step["kind"](*(values[k] for k in step["inputs"]), **step["arguments"]))
    x, sizes, present = np.hstack([values[k] for k in POLICY["outputs"]]), [*POLICY["segments"]], {}
    if not np.isfinite(x).all():
        raise ValueError("The observation or the state holds a number that is not finite.")
    for k, segment in zip(POLICY["outputs"], POLICY["pointers"], strict=True):
        if segment is not None:
            where = values[POLICY["operations"][k - len(POLICY["sets"]) - 1]["inputs"][1]]
            sizes[segment], present[segment] = values[k].shape[1], np.zeros(values[k].shape, bool)
            present[segment][tuple(where.T.astype(int))] = True
    *logits, means = np.split(x, np.cumsum(sizes, dtype=int), 1)
    masks = np.split(
        _masks(observation, action_masks, len(x), sizes), np.cumsum(sizes, dtype=int), 1
    )
    for segment, mask in enumerate(masks[:-1]):
        if not (allowed := mask & present.get(segment, True)).any(1).all():
            raise ValueError(
                "The action mask is all false, or the set is empty: nothing can be chosen."
            )
        logits[segment] = np.where(allowed, logits[segment], -np.inf)
    return logits, means, POLICY["state"] and values[POLICY["state"]].reshape(*batch, -1), batch


def _batch_in(observation: Any) -> tuple[int, ...]:
    """Return the batch shape: `()` for one observation, and `(n,)` for a batch of n.

    Where the observation holds only sets, a batch is a list of them.
    """
    for step in POLICY["inputs"]:
        if "path" in step:
            shape = np.shape(_pick(observation, step))
            return shape[: len(shape) > len(step["shape"])]
    value = _pick(observation, POLICY["sets"][0])
    return (len(value),) if isinstance(value, list) else ()


def _elements(step: dict[str, Any], value: Any, batch: tuple[int, ...]) -> np.ndarray:
    """Return the elements of a set or a graph as a matrix, with one row for each.

    A row holds the element's index in the batch, then its position in the set or an edge's two
    nodes, and then its normalised features.
    """
    parts, (shift, scale, low, high) = [], step["transform"]
    for owner, (links, raw) in enumerate(_raw_sets(step, value, batch)):
        if not ((raw >= step["bounds"][0]) & (raw <= step["bounds"][1])).all():
            raise ValueError(
                f"{_name(step)} holds a value that is not finite, or is outside its space."
            )
        features = ((raw - shift) * scale).clip(low, high)
        parts.append(np.column_stack([[owner] * len(raw), links, features]))
    return np.vstack(parts).astype(np.float32)


def _raw_sets(step: dict[str, Any], value: Any, batch: tuple[int, ...]) -> Iterator[Any]:
    """Yield the links and the raw features of each set in a batch, without a table's padding."""
    first_node = 0
    for one in value if batch else [value]:
        links = None
        if step["kind"] == "edges":
            nodes, one, links = one
            links = np.reshape([] if links is None else links, (-1, 2))
            if ((links < 0) | (links >= _count(nodes, step))).any():
                raise ValueError(f"{_name(step)} has an edge to a node that is not there.")
            links, first_node = links + first_node, first_node + _count(nodes, step)
        one = one[0] if step["kind"] == "nodes" else one
        links = np.arange(_count(one, step))[:, None] if links is None else links
        columns = [np.zeros((len(links), 0))]
        for leaf in step["leaves"]:
            found = (
                []
                if not len(links)
                else _pick(one, leaf)
                if step["stacked"]
                else [_pick(e, leaf) for e in one]
            )
            columns.append(np.reshape(found, (len(links), leaf["size"])) - leaf["start"])
        if step["ordered"]:
            columns.append(1 / (1 + np.hstack([links, links[::-1]])))
        raw = np.hstack(columns)
        present = raw.any(1) if step["kind"] == "table" else slice(None)
        yield links[present], raw[present]


def _count(elements: Any, step: dict[str, Any]) -> int:
    """Return the number of elements in a set."""
    return len(elements) and len(_pick(elements, step["counted"]))


def _pick(observation: Any, step: dict[str, Any]) -> Any:
    """Return the part of a nested observation at the step's path of keys."""
    for key in step["path"]:
        observation = observation[key]
    return observation


def _name(step: dict[str, Any]) -> str:
    """Return the name of a part of the observation, for an error."""
    return f"observation{step['path'] or ''}"


def _raw(step: dict[str, Any], observation: Any, batch: tuple[int, ...]) -> np.ndarray:
    """Return a part of the observation as an array, or raise if it has the wrong shape."""
    value = np.asarray(_pick(observation, step))
    if value.shape != (needed := (*batch, *step["shape"])):
        raise ValueError(f"{_name(step)} has shape {value.shape}, not {needed}.")
    return value


def _read(step: dict[str, Any], observation: Any, state: Any, batch: tuple[int, ...]) -> np.ndarray:
    """Return one part of the network's input as float32 rows, validated and normalised.

    The part is a piece of the observation, the recurrent state or a constant.
    """
    size = batch[0] if batch else 1, step["size"]
    if step["kind"] == "state" and state is not None:
        return np.reshape(state, size).astype(np.float32)
    if "path" not in step:
        return np.full(size, step.get("value", 0), np.float32)
    if not np.isfinite(value := _raw(step, observation, batch).reshape(size)).all():
        raise ValueError(f"{_name(step)} holds a number that is not finite.")
    if step["kind"] == "numbers":
        shift, scale, low, high = step["transform"]
        value = ((value - shift) * scale).clip(low, high)
    elif step["kind"] == "indices":
        value = value - step["start"]
        if ((value < 0) | (value >= step["categories"]) | (value % 1 != 0)).any():
            raise ValueError(f"{_name(step)} holds a value outside its space.")
    return value.astype(np.float32)


def _masks(observation: Any, given: Any, rows: int, sizes: list[int]) -> np.ndarray:
    """Return the action masks as boolean rows, from the argument or else from the observation."""
    n_logits = sum(sizes)
    if given is None and POLICY["mask"] and POLICY["mask"]["path"][-1] in observation:
        given = np.reshape(_pick(observation, POLICY["mask"]), (rows, -1))
        # With stacked frames, use the newest frame's mask.
        given = given if POLICY["sets"] else given[:, -n_logits:]
    if given is None and POLICY["trained_with_masks"]:
        raise ValueError(
            "This policy was trained with action masks. Pass action_masks=, or action_masks=True "
            "if every action is allowed."
        )
    if given is None or given is True:
        return np.ones((rows, n_logits), bool)
    if POLICY["pointers"] == [0]:
        # The flags past the last element do not matter.
        given = np.pad(np.reshape(given, (rows, -1)), [(0, 0), (0, n_logits)])[:, :n_logits]
    if np.size(given) != rows * n_logits:
        raise ValueError(f"action_masks needs a flat row of {n_logits} flags for each observation.")
    if not np.isin(given, (0, 1)).all():
        raise ValueError("An action mask holds only 0 and 1: 1 where the action is allowed.")
    return np.reshape(given, (rows, n_logits)) != 0


def _action(part: dict[str, Any], env_actions: np.ndarray, batch: tuple[int, ...]) -> Any:
    """Rebuild an action in the structure, shape and dtype of its space from rows of numbers."""
    if "parts" in part:
        values = {key: _action(child, env_actions, batch) for key, child in part["parts"]}
        return values if part["kind"] == "dict" else tuple(values.values())
    value = env_actions[:, slice(*part["columns"])].reshape((*batch, *part["shape"]))
    if np.dtype(part["dtype"]).kind != "f":
        value = value.round()
    return int(value) if part["kind"] == "integer" and not batch else value.astype(part["dtype"])


def array(text: str) -> np.ndarray:
    """Decode an array, such as a layer's weights, from the base64 text that this file stores."""
    return np.load(io.BytesIO(base64.b64decode(text)))
