"""Reads the statistics of a `VecNormalize`, from the object or from its file."""

import contextlib
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ppo_lightning.algorithm.moments import Moments
from ppo_lightning.checkpoint.pickled import read_pickle
from ppo_lightning.errors import PPOError
from ppo_lightning.policy.normalization import OBSERVATION_LIMIT
from ppo_lightning.sb3.model_file import SB3Model, cannot_import

# A larger pickle beside a model is something else, such as a replay buffer.
_LARGEST_NEIGHBOUR = 2**24


class VecNormalizeStatistics(NamedTuple):
    """The running means and variances that a `VecNormalize` kept of observations and returns.

    `observations` is keyed by each leaf's path in the space. What was not normalised is left out.
    """

    observations: dict[tuple[str, ...], Moments]
    returns: Moments | None
    epsilon: float


def read_statistics(given: Any, model: SB3Model) -> VecNormalizeStatistics:
    """Return the statistics in `given`, which is a `VecNormalize`, its file, False or None.

    False means that there are none. So does None, which is refused if the model was trained with
    some.
    """
    if given is None and model.data.get("_last_original_obs"):
        raise PPOError(
            "The model was trained under VecNormalize, and acts differently without it. Pass the "
            "path of its file, such as vecnormalize.pkl, as statistics=. If it scaled only the "
            "rewards, statistics=False gives the same actions, but value estimates stay scaled."
        )
    if given is None or given is False:
        return VecNormalizeStatistics({}, None, 0.0)
    is_path = isinstance(given, str | os.PathLike)
    source = _read_file(Path(given).expanduser()) if is_path else given
    try:
        kept = source.obs_rms if source.norm_obs else {}
        paths: dict[Any, Any] = (
            {(key,): kept[key] for key in kept} if isinstance(kept, dict) else {(): kept}
        )
        observations = {path: _moments(running) for path, running in paths.items()}
        returns, limit = _moments(source.ret_rms), source.clip_obs
        epsilon, folder = float(source.epsilon), None if is_path else model.path.parent
        is_scaled = _scaled_rewards(source, folder)
    except (AttributeError, TypeError, ValueError, LookupError, RecursionError) as error:
        raise PPOError(
            "statistics must be the path of the file that VecNormalize.save wrote, or a "
            f"VecNormalize, and {given!r:.200} is neither ({error})."
        ) from error
    if observations and limit != OBSERVATION_LIMIT:
        raise cannot_import(f"its clip_obs is {limit}, and here it is always 10")
    if is_scaled is None:
        raise PPOError(
            "statistics has training and norm_reward switched off, as for evaluation, so the unit "
            "of the model's values is unknown. Pass the path of the file that was saved in "
            "training, or set training to True and norm_reward to what it was then."
        )
    return VecNormalizeStatistics(observations, returns if is_scaled else None, epsilon)


def _read_file(path: Path) -> Any:
    """Read the attributes of a pickled `VecNormalize`, without running its code."""
    try:
        return read_pickle(path.read_bytes())
    except OSError as error:
        raise PPOError(f"Cannot read {path}: {error.strerror}.") from error
    except Exception as error:
        raise PPOError(
            f"{path} is truncated or damaged, or is not a file of VecNormalize.save ({error})."
        ) from error


def _moments(running: Any) -> Moments:
    """Convert a `RunningMeanStd` of Stable-Baselines3 into `Moments`."""
    mean, variance = (np.array(part, np.float64, ndmin=1) for part in (running.mean, running.var))
    return Moments(float(running.count), mean, variance)


def _scaled_rewards(source: Any, folder: Path | None) -> bool | None:
    """Return whether rewards were normalised in training, or None if that cannot be found out.

    Stable-Baselines3's recipe for loading switches `norm_reward` off, and only the saved file keeps
    the earlier value. So that file is looked for in the model's `folder`, where the recipe keeps
    it, and one folder down, where the Zoo does.
    """
    if source.norm_reward:
        return True
    flags = set()
    for path in (*folder.glob("*.pkl"), *folder.glob("*/vecnormalize.pkl")) if folder else ():
        with contextlib.suppress(Exception):
            if path.stat().st_size <= _LARGEST_NEIGHBOUR:
                saved = _read_file(path)
                is_same = _moments(saved.ret_rms) == _moments(source.ret_rms)
                if is_same and (saved.norm_reward or saved.training):
                    flags.add(bool(saved.norm_reward))
    if len(flags) == 1:
        return flags.pop()
    return False if source.training else None
