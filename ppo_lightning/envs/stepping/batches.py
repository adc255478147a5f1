"""Reads the spaces, autoreset mode and infos of a vector environment, by its conventions."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Env
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from ppo_lightning.envs.making.simulators import SimulatorAdapter
from ppo_lightning.envs.making.wrappers import attribute, time_limit_of
from ppo_lightning.envs.spaces.leaves import EnvSpaces
from ppo_lightning.envs.values import (
    RECORD_KEY,
    SUCCESS_KEYS,
    Episode,
    read_ending,
    read_numbers,
    to_numpy,
)
from ppo_lightning.errors import PPOError

# The info keys of the final observation under same-step autoreset. The second is ManiSkill's.
FINAL_KEYS = ("final_obs", "final_observation")
# The attributes that hold each environment's steps so far, and the time limit, as in rsl_rl.
EPISODE_CLOCK, LIMIT = "episode_length_buf", "max_episode_length"
# The info keys under which a simulator gives numbers to log.
_LOG_KEYS = ("log", RECORD_KEY)


def spaces_of(env: Any) -> EnvSpaces:
    """Return the observation and action spaces of one environment in a vector environment."""
    return EnvSpaces(
        attribute(env, "single_observation_space"), attribute(env, "single_action_space")
    )


def vector_time_limit(env: Any) -> int | None:
    """Return a vector environment's limit on episode length, or None if it declares none."""
    if isinstance(env, SimulatorAdapter):
        return env.time_limit
    inner = getattr(env.unwrapped, "envs", [None])[0]
    if isinstance(inner, gymnasium.Env):
        return time_limit_of(inner)
    if given := getattr(env.spec, "kwargs", {}).get("max_episode_steps"):
        return given
    # EnvPool's spec keeps it under `config`.
    spec = getattr(env.spec, "config", env.spec)
    return getattr(spec, "max_episode_steps", None) or attribute(env, LIMIT)


def has_episode_clock(env: Any) -> bool:
    """Return whether a simulator lets its episodes be moved to any point of their time limit."""
    return attribute(env, EPISODE_CLOCK) is not None and attribute(env, LIMIT) is not None


def autoreset_mode(env: Any) -> AutoresetMode | None:
    """Return a vector environment's autoreset mode, or None if that is not yet known."""
    # In Gymnasium 1.1, making a SyncVectorEnv writes its mode into its environments' class.
    if isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
        return env.unwrapped.autoreset_mode
    declared = None if env.metadata is Env.metadata else env.metadata.get("autoreset_mode")
    if declared is None:
        return None
    try:
        return AutoresetMode(declared)
    except ValueError:
        raise PPOError(
            f"metadata['autoreset_mode'] must be an AutoresetMode, not {declared!r}."
        ) from None


def infer_autoreset_mode(env: Any, info: Mapping[str, Any]) -> AutoresetMode:
    """Infer an undeclared autoreset mode from the info of a step that has ended an episode.

    A final observation in the info shows `SAME_STEP`. Without one the mode is unknown, which
    raises.
    """
    if not any(key in info for key in FINAL_KEYS):
        raise PPOError(
            f"an episode has ended, and {type(env.unwrapped).__name__} does not say when it "
            "resets. Set its metadata['autoreset_mode'] to gymnasium.vector.AutoresetMode."
            "SAME_STEP if it resets within that step, or to NEXT_STEP if the next step is the reset"
        )
    return AutoresetMode.SAME_STEP


def is_per_env(values: Any) -> bool:
    """Return whether `values` is an array of objects, with one for each environment.

    Gymnasium batches values in this way when it cannot stack them.
    """
    return isinstance(values, np.ndarray) and values.dtype == object


def info_value_of(env: int, info: Mapping[str, Any], key: str) -> Any:
    """Return one environment's value of `key` in a vector environment's info, or else None.

    By Gymnasium's convention, `info["_" + key]` flags the environments that have a value.
    """
    if key not in info or not (f"_{key}" not in info or info[f"_{key}"][env]):
        return None
    if isinstance(values := info[key], Mapping):
        return {name: info_value_of(env, values, name) for name in values if str(name)[0] != "_"}
    # One number may stand for the whole batch.
    return values if not getattr(values, "ndim", isinstance(values, Sequence)) else values[env]


def info_column(info: Mapping[str, Any], key: str, n_envs: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each environment's number under `key`, or 0, and flags for those that have one."""
    values = to_numpy(info.get(key))
    if values.dtype.kind in "biuf" and values.size in (1, n_envs):
        held = np.broadcast_to(to_numpy(info.get(f"_{key}", True)), n_envs).astype(bool)
        return np.where(held, values.reshape(-1), 0.0), held
    if info.get(key) is None:
        return np.zeros(n_envs), np.zeros(n_envs, bool)
    found = [read_numbers({key: info_value_of(env, info, key)}, [key]) for env in range(n_envs)]
    return np.array([one.get(key, 0.0) for one in found]), np.array([*map(bool, found)])


def entries_read(info: Mapping[str, Any], step_keys: Sequence[str]) -> dict[str, Any]:
    """Return the entries of an info that this module reads, without the large ones, as dicts."""
    names = [mark + key for key in (*SUCCESS_KEYS, *_LOG_KEYS, *step_keys) for mark in ("", "_")]
    found = {name: info[name] for name in names if name in info}
    found |= {name: dict(value) for name, value in found.items() if isinstance(value, Mapping)}
    if isinstance(final := info.get("final_info"), Mapping):
        found["final_info"] = entries_read(final, step_keys)
    return found


def logged_numbers(info: Mapping[str, Any], done: np.ndarray) -> Iterator[tuple[str, float]]:
    """Yield the name and the mean of each finite number that a simulator logs in a step's info.

    Running totals under "episode", with an entry for each environment, count only once `done`.
    """
    final = info.get("final_info")
    for key in _LOG_KEYS:
        source = final if isinstance(final, Mapping) and key in final else info
        # Gymnasium flags the entries that it has gathered from single environments.
        if f"_{key}" in source or not isinstance(entries := source.get(key), Mapping):
            continue
        for name, value in entries.items():
            if (values := to_numpy(value)).dtype.kind not in "biuf":
                continue
            values = values[done] if key == RECORD_KEY and values.shape == done.shape else values
            if values.size and math.isfinite(mean := float(values.mean())):
                yield str(name).lstrip("/"), mean


class EpisodeEndReader:
    """Reads the statistics of finished episodes from a vector environment's infos.

    It tells the loss of a life, as in Atari, from the real end of an episode. `recorders` is the
    vector environment whose sub-environments each have `RecordEpisodeStatistics`, or None.
    """

    def __init__(self, env: Any, info_keys: Sequence[str], recorders: Any) -> None:
        self._info_keys, self._recorders = info_keys, recorders
        self._points = np.zeros(attribute(env, "num_envs"))
        # Possible lost lives. Each ends an episode only if the next reset reaches the recorder.
        self._in_doubt: dict[int, tuple[Episode, float]] = {}

    def restart(self) -> None:
        """Forget the episodes in progress, after all the environments have been reset."""
        self._points[:], self._in_doubt = 0, {}
        self._began = self._start_times()

    def _start_times(self) -> Sequence[float]:
        """Return each sub-environment's episode start time, from `RecordEpisodeStatistics`.

        A changed time shows that a reset began a new episode, and not just a new Atari life.
        """
        return self._recorders.call("episode_start_time") if self._recorders else ()

    def read(
        self, ended: Sequence[int], truncated: np.ndarray, info: Mapping[str, Any]
    ) -> dict[int, Episode]:
        """Return, by environment, the statistics of the episodes known to end with this step."""
        if not (info or self._recorders):
            return {env: {} for env in ended}
        # EnvPool's Atari gives the game's own points and its own end beside the clipped ones.
        if is_pool := "lives" in info and "reward" in info and "terminated" in info:
            self._points += to_numpy(info["reward"])
        last = info.get("final_info", info)
        keys = [key for key in (*SUCCESS_KEYS, *self._info_keys) if key in last]
        # A recorder around the whole batch writes beside the final info, not into it.
        records = [one for one in (last, info) if _has_recorded_return(one)]
        if not (keys or records or is_pool or self._recorders):
            return {env: {} for env in ended}
        reports = {}
        for env in ended:
            own = {key: info_value_of(env, last, key) for key in keys}
            recorded = (info_value_of(env, one, RECORD_KEY) for one in records)
            own[RECORD_KEY] = next(filter(None, recorded), None)
            report = read_ending(own, self._info_keys)
            if is_pool:
                if info["terminated"][env] or truncated[env]:
                    reports[env] = {"return": float(self._points[env])} | report
                    self._points[env] = 0
            elif self._recorders and "return" not in report:
                self._in_doubt[env] = report, self._began[env]
            else:
                reports[env] = report
        return reports

    def after_resets(self, reset: np.ndarray) -> dict[int, Episode]:
        """Return, by environment, the statistics of episodes that a reset has shown to be over.

        Until the reset, such an end cannot be told from the loss of a life, as in Atari.
        """
        if not self._recorders or not reset.any():
            return {}
        self._began = self._start_times()
        settled = {env: self._in_doubt.pop(env) for env in list(self._in_doubt) if reset[env]}
        return {
            env: report for env, (report, began) in settled.items() if self._began[env] != began
        }


def _has_recorded_return(info: Mapping[str, Any]) -> bool:
    """Return whether a vector environment's info may hold a record of `RecordEpisodeStatistics`."""
    record = info.get(RECORD_KEY)
    return "r" in record if isinstance(record, Mapping) else record is not None
