"""Reads demonstrations from an `.npz` file, arrays, a local Minari dataset or a function."""

import contextlib
import importlib.util
import zipfile
from collections.abc import Callable, Iterator, Mapping
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from ppo_lightning.checkpoint.file import file_in
from ppo_lightning.envs.making.source import EnvSource
from ppo_lightning.envs.spaces.layout import SpaceLayout
from ppo_lightning.envs.spaces.leaves import SpaceLeaf, assemble
from ppo_lightning.envs.spaces.masks import write_allowed
from ppo_lightning.envs.stepping.restarts import RestartBudget
from ppo_lightning.envs.values import MASK_KEY
from ppo_lightning.errors import PPOError, missing_extra
from ppo_lightning.extensions.cloning.demonstrating import demonstrate
from ppo_lightning.extensions.cloning.fitting import Demonstrations
from ppo_lightning.settings.logged_steps import ENDS, LoggedSteps, is_used
from ppo_lightning.settings.references import resolve
from ppo_lightning.torch_private import tree_leaves, tree_map_only

_MINARI = "minari:"


def read_demonstrations(
    given: Any,
    layout: SpaceLayout,
    source: EnvSource,
    restarts: RestartBudget,
    seed: int,
    budget: int,
) -> Demonstrations:
    """Load and check the `demonstrations` setting. If it is a function, run it to record them."""
    if not isinstance(given, str | LoggedSteps):
        function: Callable[[Any], Any] = resolve(given, "demonstrations")
        return Demonstrations(*demonstrate(function, layout, source, restarts, seed, budget))
    try:
        if isinstance(given, LoggedSteps):
            return _checked(layout, *_from_arrays(given.arrays, layout))
        if given.startswith(_MINARI):
            return _checked(layout, *_from_minari(given, layout))
        return _checked(layout, *_from_arrays(_read_npz(given), layout))
    except PPOError as error:
        place = f" {given}" * isinstance(given, str)
        raise PPOError(f"In the demonstrations{place}: {str(error).rstrip('.')}.") from error


def files_of(given: str) -> list[Path]:
    """Return the files that a path, a run's folder or a Minari dataset's name stands for."""
    if not (given.startswith(_MINARI) and importlib.util.find_spec("minari")):
        return [Path(file_in(Path(given).expanduser()))]
    from minari.storage.datasets_root_dir import get_dataset_path

    return sorted(filter(Path.is_file, get_dataset_path(given.removeprefix(_MINARI)).rglob("*")))


def _read_npz(path: str) -> dict[str, Any]:
    """Return an `.npz` file's arrays by name. One that cloning does not use is left as None."""
    try:
        with Path(path).expanduser().open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise PPOError(
                    "it is no .npz file, such as numpy.savez writes. Read any other format "
                    "yourself, and give a mapping of its columns"
                )
            archive = np.lib.npyio.NpzFile(file, allow_pickle=False)
            return {name: _read_array(archive, name) if is_used(name) else None for name in archive}
    except (OSError, zipfile.BadZipFile) as error:
        raise PPOError(
            f"it cannot be read ({getattr(error, 'strerror', None) or error})"
        ) from error


def _read_array(archive: Any, name: str) -> np.ndarray:
    """Return one array of an `.npz` archive, or raise if it is damaged or holds pickled objects."""
    try:
        return np.asarray(archive[name])
    except Exception as error:
        # What a damaged archive raises depends on its compression, and on where the damage is.
        if "allow_pickle" not in str(error):
            raise PPOError(f"the array {name!r} is damaged ({error}). Save it again") from error
        raise PPOError(
            f"{name!r} holds Python objects, which are never unpickled. Save arrays of numbers, "
            "and a Dict's leaves under names such as observations.position"
        ) from error


def _from_arrays(arrays: Mapping[str, Any], layout: SpaceLayout) -> tuple[Any, Any, Any, Any]:
    """Return the observations, actions, episode flags and action masks in a mapping of arrays.

    A leaf of a Dict or a Tuple is under a name such as `observations.a.b`.
    """

    def leaf_of(root: str, leaf: SpaceLeaf) -> Any:
        if (name := ".".join(map(str, (root, *leaf.path)))) in arrays:
            # A single number may come with an axis of its own, or without.
            is_column = leaf.size == 1 and arrays[name].shape[1:] in ((), (1,))
            return arrays[name].reshape(-1, *leaf.shape) if is_column else arrays[name]
        if leaf is layout.observations.mask_leaf and "action_masks" in arrays:
            return arrays["action_masks"]
        raise PPOError(f"there is no array {name!r}, only {', '.join(arrays) or 'none'}")

    if any(leaf.varies_in_size for leaf in layout.observations.leaves):
        raise PPOError(
            "arrays cannot hold a Sequence or a Graph. Give a function, or use sets.tables"
        )
    observations, actions = (
        assemble(part.space, (leaf_of(root, leaf) for leaf in part.leaves))
        for root, part in (("observations", layout.observations), ("actions", layout.actions))
    )
    flags = {name: arrays[name] for name in ("episode_starts", *ENDS) if name in arrays}
    return observations, actions, flags, arrays.get("action_masks")


def _from_minari(name: str, layout: SpaceLayout) -> tuple[Any, Any, Any, Any]:
    """Return the observations, actions, episode flags and masks of a local Minari dataset."""
    if not importlib.util.find_spec("minari"):
        raise missing_extra("Reading a Minari dataset", "minari")
    name = name.removeprefix(_MINARI)
    try:
        import minari
        from minari.dataset.minari_storage import MinariStorage
        from minari.storage.datasets_root_dir import get_dataset_path

        metadata = MinariStorage.read_raw_metadata(get_dataset_path(name) / "data")
        has_spaces = all(metadata.get(key) for key in ("observation_space", "action_space"))
        episodes = list(minari.load_dataset(name).iterate_episodes()) if has_spaces else None
    except ImportError as error:
        raise PPOError(f"Minari lacks a package that its format needs: {error}") from error
    except (OSError, ValueError, TypeError, LookupError, AssertionError) as error:
        raise PPOError(f"Minari cannot load it, and it is never downloaded ({error})") from error
    if episodes is None:
        raise PPOError(
            "it stores no spaces, so Minari would import and run the environment that it names. "
            "If you trust it, load it with minari.load_dataset and give its arrays as a mapping"
        )
    if not episodes:
        raise PPOError("it holds no episode")

    def joined(part: Any, values: list[Any]) -> Any:
        """Concatenate the episodes' values, without each episode's extra final observation."""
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
    actions = joined(layout.actions, [episode.actions for episode in episodes])
    return observations, actions, {"episode_starts": starts}, masks


@contextlib.contextmanager
def _in_row(row: int) -> Iterator[None]:
    """Add the row's number to the message of any `PPOError` raised inside."""
    try:
        yield
    except PPOError as error:
        raise PPOError(f"in row {row}, {error}") from None


def _checked(
    layout: SpaceLayout,
    observations: Any,
    actions: Any,
    flags: Mapping[str, np.ndarray],
    masks: Any,
) -> Demonstrations:
    """Validate logged steps against the spaces and action masks, and return them encoded."""
    parts = {
        "observations": observations,
        "actions": actions,
        **flags,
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
        layout.actions.env_actions_of(tree_map_only(np.ndarray, itemgetter(0), actions), 1)
    env_actions, (scale, _, low, high) = (
        layout.actions.env_actions_of(actions, count),
        layout.actions.mapping,
    )
    # A logger may have rounded.
    if (outside := abs(env_actions - env_actions.clip(low, high)) > 1e-4 * scale).any():
        row, column = np.argwhere(outside)[0].tolist()
        raise PPOError(
            f"in row {row}, the action holds {env_actions[row, column]:g}, outside "
            f"{layout.actions.space}. Clip it as the environment did"
        )
    encoded = layout.actions.encode(actions, count)
    if allowed is not None and not (legal := layout.actions.are_allowed(encoded, allowed)).all():
        raise PPOError(f"in row {legal.argmin()}, the action is one that the action mask forbids")
    return Demonstrations(seen, encoded, allowed, _episode_starts(flags, count) if flags else None)


def _episode_starts(flags: Mapping[str, np.ndarray], count: int) -> np.ndarray:
    """Return which steps begin an episode, from flags on first steps or on last ones."""
    starts = np.arange(count) == 0
    for name, given in flags.items():
        values = given.reshape(count, -1)
        if not (is_flag := np.isin(values, (0, 1)).all(1) & (values.shape[1] == 1)).all():
            row = int(is_flag.argmin())
            raise PPOError(f"in row {row}, {name} holds {given[row]}, which is no flag")
        starts |= np.roll(values[:, 0] != 0, int(name in ENDS))
    return starts
