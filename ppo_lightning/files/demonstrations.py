"""Demonstrations from an `.npz` file, from a local Minari dataset, or from a function."""

import contextlib
import importlib.util
import zipfile
from collections.abc import Callable, Iterator
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from ppo_lightning.envs.layout import Layout
from ppo_lightning.envs.masks import write_allowed
from ppo_lightning.envs.source import EnvSource
from ppo_lightning.envs.spaces import Leaf, assemble
from ppo_lightning.envs.values import MASK_KEY
from ppo_lightning.errors import PPOError, missing_extra
from ppo_lightning.learning.cloning import Demonstrations
from ppo_lightning.rollout.demonstrating import demonstrate
from ppo_lightning.settings.references import resolve
from ppo_lightning.torch_private import tree_leaves, tree_map_only

_MINARI = "minari:"


def read_demonstrations(
    given: Any, layout: Layout, source: EnvSource, seed: int, budget: int
) -> Demonstrations:
    if not isinstance(given, str):
        rule: Callable[[Any], Any] = resolve(given, "demonstrations")
        return Demonstrations(*demonstrate(rule, layout, source, seed, budget))
    try:
        fields = (
            _from_minari(given, layout) if given.startswith(_MINARI) else _from_npz(given, layout)
        )
        return _checked(layout, *fields)
    except PPOError as error:
        raise PPOError(f"In the demonstrations {given}: {str(error).rstrip('.')}.") from error


def _from_npz(path: str, layout: Layout) -> tuple[Any, Any, Any, Any]:
    """A leaf of a Dict or a Tuple is under a name such as `observations.a.b`."""
    try:
        with Path(path).expanduser().open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise PPOError("it is no .npz file, such as numpy.savez writes")
            arrays = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
    except PPOError:
        raise
    except (OSError, zipfile.BadZipFile) as error:
        raise PPOError(f"it cannot be read ({getattr(error, 'strerror', error)})") from error
    except ValueError as error:
        raise PPOError(
            "it holds Python objects, which are never unpickled. Save arrays of numbers, and a "
            "Dict's leaves under names such as observations.position"
        ) from error

    def leaf_of(root: str, leaf: Leaf) -> Any:
        if (name := ".".join(map(str, (root, *leaf.path)))) in arrays:
            return arrays[name]
        if leaf is layout.observations.mask_leaf and "action_masks" in arrays:
            return arrays["action_masks"]
        raise PPOError(f"there is no array {name!r}, only {', '.join(arrays) or 'none'}")

    if any(leaf.varies_in_size for leaf in layout.observations.leaves):
        raise PPOError(
            "an .npz cannot hold a Sequence or a Graph. Give a function, or use sets.tables"
        )
    observations, actions = (
        assemble(part.space, (leaf_of(root, leaf) for leaf in part.leaves))
        for root, part in (("observations", layout.observations), ("actions", layout.actions))
    )
    return observations, actions, arrays.get("episode_starts"), arrays.get("action_masks")


def _from_minari(name: str, layout: Layout) -> tuple[Any, Any, Any, Any]:
    if not importlib.util.find_spec("minari"):
        raise missing_extra("Reading a Minari dataset", "minari")
    import minari

    try:
        episodes = list(
            minari.load_dataset(name.removeprefix(_MINARI), download=False).iterate_episodes()
        )
    except (OSError, ValueError, TypeError) as error:
        raise PPOError(f"Minari cannot load it ({error})") from error
    if not episodes:
        raise PPOError("it holds no episode")

    def joined(part: Any, values: list[Any]) -> Any:
        """Each episode has an observation more than it has actions."""
        pairs = list(zip(values, episodes, strict=True))
        try:
            leaves = [
                np.concatenate([leaf.pick(v)[: len(e)] for v, e in pairs]) for leaf in part.leaves
            ]
        except (LookupError, TypeError, ValueError) as error:
            raise PPOError(f"its values do not fit {part.space} ({error!r})") from error
        return assemble(part.space, iter(leaves))

    masks = None
    if all(MASK_KEY in (episode.infos or {}) for episode in episodes):
        masks = np.concatenate([one.infos[MASK_KEY][: len(one)] for one in episodes])
    observations = joined(layout.observations, [episode.observations for episode in episodes])
    starts = np.concatenate([np.arange(len(episode)) == 0 for episode in episodes])
    return observations, joined(layout.actions, [one.actions for one in episodes]), starts, masks


@contextlib.contextmanager
def _in_row(row: int) -> Iterator[None]:
    try:
        yield
    except PPOError as error:
        raise PPOError(f"in row {row}, {error}") from None


def _checked(
    layout: Layout, observations: Any, actions: Any, starts: Any, masks: Any
) -> Demonstrations:
    parts = {
        "observations": observations,
        "actions": actions,
        "episode_starts": starts,
        "action_masks": masks,
    }
    lengths = {
        (name, len(array) if array.ndim else 0)
        for name, part in parts.items()
        for array in tree_leaves(part)
        if array is not None
    }
    if len(counts := {count for _, count in lengths}) > 1 or min(counts) < 2:
        listed = ", ".join(f"{name} has {count:,}" for name, count in sorted(lengths))
        raise PPOError(f"each array needs a row for each step, and two or more, but {listed}")
    (count,), seen = counts, layout.observations.allocate(max(counts))
    if masks is None and layout.observations.mask_leaf:
        masks = layout.mask_in(observations)
    has_masks = layout.pointers or (masks is not None and layout.finds_masks)
    allowed = np.zeros((count, layout.actions.n_logits), bool) if has_masks else None
    for row in range(count):
        with _in_row(row):
            layout.observations.write(
                seen, row, tree_map_only(np.ndarray, itemgetter(row), observations)
            )
            if allowed is not None:
                write_allowed(
                    layout, allowed[row], None if masks is None else masks[row], seen, row
                )
    if fault := layout.observations.find_fault(seen):
        raise PPOError(f"in row {fault[0]}, {fault[1]}")
    with _in_row(0):
        layout.actions.commands_of(tree_map_only(np.ndarray, itemgetter(0), actions), 1)
    commands, (scale, _, low, high) = (
        layout.actions.commands_of(actions, count),
        layout.actions.mapping,
    )
    # A logger may have rounded.
    if (outside := abs(commands - commands.clip(low, high)) > 1e-4 * scale).any():
        row, column = np.argwhere(outside)[0].tolist()
        raise PPOError(
            f"in row {row}, the action holds {commands[row, column]:g}, outside "
            f"{layout.actions.space}. Clip it as the environment did"
        )
    encoded = layout.actions.encode(actions, count)
    if allowed is not None and not (legal := layout.actions.are_allowed(encoded, allowed)).all():
        raise PPOError(f"in row {legal.argmin()}, the action is one that the action mask forbids")
    starts = np.zeros(count) if starts is None else starts
    if starts.ndim != 1 or not (is_flag := np.isin(starts, (0, 1))).all():
        row = int(is_flag.argmin()) if starts.ndim == 1 else 0
        raise PPOError(f"in row {row}, episode_starts holds {starts[row]}, which is no flag")
    return Demonstrations(seen, encoded, allowed, (starts != 0) | (np.arange(count) == 0))
