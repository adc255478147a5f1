"""Reads, checks and copies the observations, rewards and infos that an environment returns.

Worker subprocesses run this module too, so it does not import PyTorch.
"""

import contextlib
import functools
import re
import traceback
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import gymnasium
import numpy as np

from ppo_lightning.envs.spaces.leaves import SpaceLeaf
from ppo_lightning.errors import PPOError, SignalExit

MASK_KEY, MASK_METHOD = "action_mask", "action_masks"
# Where `RecordEpisodeStatistics` reports the score, from before any reward wrapper.
RECORD_KEY = "episode"
OLD_GYM = (
    "The environment follows the old gym interface. Port it to Gymnasium: subclass gymnasium.Env, "
    "let reset(*, seed=None, options=None) return (observation, info), and let step return "
    "(observation, reward, terminated, truncated, info). Or wrap it with shimmy's "
    "GymV21CompatibilityV0."
)
# The info keys that report success. Gymnasium-Robotics and ManiSkill use the second.
SUCCESS_KEYS = "is_success", "success"
_STEP_VALUES = (
    "step must return (observation, reward, terminated, truncated, info), where terminated and "
    "truncated are booleans. A cost may come third, as in Safety-Gymnasium, if no wrapper of your "
    "own expects five values"
)
_UNPACKING = re.compile(r"to unpack \(expected 5\b|unpack non-iterable|truth value of an array")
# One episode's statistics: "return", "length", "info/KEY" for each number that the last info
# reported, and "cost/KEY" for each constraint's total cost.
Episode = dict[str, float]
# Further keys in an evaluation's episodes: the prefix of a constraint's key that no info held, and
# the checksum of the observations.
UNREPORTED, CHECKSUM = "unreported/", "checksum"
# In a multi-agent episode, the key of an agent's own return is this prefix and the agent's name.
RETURN_OF = "return/"
COST, SUCCESS = "cost/", "info/is_success"
_LIKE_AN_INFO = dict | Mapping | list | None


def to_numpy(values: Any) -> np.ndarray:
    """Convert an array-like value, or a tensor on any device, to a NumPy array."""
    return values.numpy(force=True) if hasattr(values, "detach") else np.asarray(values)


def read_leaf(leaf: SpaceLeaf, whole: Any, convert: Callable[[Any], Any] = to_numpy) -> Any:
    """Return the part of a nested observation or action for the subspace `leaf`, as an array.

    Raise if that part of `whole` is missing, or does not hold numbers.
    """
    try:
        value = convert(leaf.pick(whole))
    except (LookupError, TypeError, ValueError) as error:
        raise PPOError(f"{leaf.name} is missing, or is no array ({error!r})") from None
    if isinstance(value, np.ndarray) and value.dtype.kind not in "biuf":
        raise PPOError(f"{leaf.name} must hold numbers, not {leaf.pick(whole)!r:.80}")
    return value


def require_shape(leaf: SpaceLeaf, value: Any, batch: tuple[int, ...] = ()) -> None:
    """Raise unless `value` has the shape of the subspace `leaf`, after the `batch` dimensions."""
    if tuple(value.shape) != batch + leaf.shape:
        raise PPOError(
            f"{leaf.name} has shape {tuple(value.shape)}, but its space needs {batch + leaf.shape}"
        )


def require_storable(leaf: SpaceLeaf, value: Any) -> None:
    """Raise if casting `value` to its space's dtype would overflow, or zero its fractions."""
    dtype = leaf.space.dtype
    # Return early, since getting a dtype's name takes longer than a step of a small environment.
    if dtype.kind == "f" or value.dtype is dtype:
        return
    if (given := str(value.dtype).removeprefix("torch.")) == dtype.name:
        return
    low, high = float(value.min()), float(value.max())
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    vanishes = "float" in given and high <= 1 and bool((value != value.round()).any())
    if vanishes or not least <= low <= high < most + 1:
        raise PPOError(
            f"{leaf.name} holds {given} values from {low:g} to {high:g}, which its space's dtype, "
            f"{dtype}, cannot hold. Return {dtype}, or give the space the dtype that you return"
        )


def read_reward(reward: Any) -> float:
    """Return a reward as a float, or raise if it is not one number."""
    try:
        return float(to_numpy(reward).item())
    except (TypeError, ValueError):
        raise PPOError(f"the reward must be one number, not {reward!r:.80}") from None


def require_info(info: Any, method: str = "step") -> None:
    """Raise unless the info that the environment's `method` returned is a mapping."""
    if type(info) is not dict and not isinstance(info, Mapping):
        raise PPOError(f"the info that {method} returns must be a dict, not {info!r:.80}")


def unpack_reset(outcome: Any) -> tuple[Any, dict[str, Any]]:
    """Return the observation and info of a reset, or raise if it follows the old gym interface."""
    is_pair = isinstance(outcome, tuple) and len(outcome) == 2
    if not (is_pair and isinstance(outcome[1], _LIKE_AN_INFO)):
        raise PPOError(OLD_GYM)
    require_info(outcome[1], "reset")
    return outcome


def with_cost_in_info(outcome: Any) -> Any:
    """Convert a six-value step result to Gymnasium's five, by moving the cost into the info.

    The cost comes third, as in Safety-Gymnasium. Any other result is returned as it is.
    """
    if not (isinstance(outcome, tuple | list) and len(outcome) == 6):
        return outcome
    observation, reward, cost, terminated, truncated, info = outcome
    # Six values in another order would be misread.
    if any(to_numpy(flag).dtype != bool for flag in (terminated, truncated)):
        raise PPOError(f"{_STEP_VALUES}. It returned {[type(one).__name__ for one in outcome]}")
    require_info(info)
    return observation, reward, terminated, truncated, _with_cost(info, cost)


def _with_cost(info: Mapping[str, Any], cost: Any) -> dict[str, Any]:
    """Return a copy of `info` that holds `cost` under the key "cost"."""
    merged = {key: value for key, value in info.items() if key != "_cost"} | {"cost": cost}
    # In a vector environment, an episode's last step is read from `final_info`.
    if isinstance(final := info.get("final_info"), Mapping):
        merged["final_info"] = _with_cost(final, cost)
    return merged


def explain_unpacking(error: BaseException) -> BaseException:
    """Return a `PPOError` if `error` came from unpacking a malformed step, or else `error`.

    Any wrapper may be the first to unpack a step, so the case is recognised by Python's message.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if type(error) not in (ValueError, TypeError) or not (frames and _UNPACKING.search(str(error))):
        return error
    module, owner = frames[-1].f_globals.get("__name__", ""), frames[-1].f_locals.get("self")
    is_reader = module.startswith(("ppo_lightning.", "gymnasium.vector.", "gymnasium.wrappers."))
    is_wrapper = isinstance(owner, gymnasium.Wrapper) and "expected 5" in str(error)
    if not (is_reader or is_wrapper):
        # The environment's own code has failed, perhaps on a simulator's garbled reply.
        return error
    if "got 4)" in str(error):
        return PPOError(f"step returned four values. {OLD_GYM}")
    return PPOError(f"{_STEP_VALUES}. Reading its result gave: {error}")


def read_ending(info: Mapping[str, Any], info_keys: Sequence[str]) -> Episode:
    """Return an episode's success flag, `info_keys` values and return from its last step's info.

    The return is there only if a wrapper such as `Monitor` recorded it. Call this before the reset,
    which may overwrite the info.
    """
    if not info:
        return {}
    keys = [key for key in ("is_success", *info_keys) if info.get(key) is not None]
    reported = {f"info/{key}": _number(key, info[key]) for key in keys}
    if SUCCESS not in reported and not isinstance(info.get("success"), str | None):
        # So common a word may hold something else, such as a count, and that is no error.
        with contextlib.suppress(PPOError):
            if 0 <= (success := _number("success", info["success"])) <= 1:
                reported[SUCCESS] = success
    if isinstance(record := info.get(RECORD_KEY), Mapping) and "r" in record:
        reported["return"] = _number(RECORD_KEY, record["r"])
    return reported


class InfoKeysSeen:
    """Records which of the keys that a run reads from step infos have been reported.

    `held` has the keys that some info contained, and `lacked` those that some info did not.
    """

    def __init__(self) -> None:
        self.held, self.lacked = set[str](), set[str]()

    def note(self, wanted: Sequence[str], numbers: Mapping[str, float]) -> None:
        """Record which `wanted` keys one step's info had or lacked, given the `numbers` read."""
        self.held.update(numbers)
        if len(numbers) < len(wanted):
            self.lacked.update(key for key in wanted if key not in numbers)

    def absorb(self, other: "InfoKeysSeen") -> None:
        """Add another record of present and absent info keys to this one."""
        self.held |= other.held
        self.lacked |= other.lacked


def read_numbers(info: Mapping[str, Any], keys: Sequence[str]) -> dict[str, float]:
    """Return the values of `keys` in `info` as floats, leaving out missing keys and None."""
    return {key: _number(key, info[key]) for key in keys if info.get(key) is not None}


def _number(key: str, value: Any) -> float:
    """Convert the value of `info[key]` to a float, or raise if it is not one number."""
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        raise PPOError(
            f"info[{key!r}] must be one number to be logged, not {value!r:.80}"
        ) from None


def read_frame(leaves: Sequence[SpaceLeaf], observation: Any) -> list[np.ndarray]:
    """Return a checked copy of each array in a nested observation, for frame stacking.

    Each copy has the dtype of its space.
    """
    values = [read_leaf(leaf, observation) for leaf in leaves]
    for leaf, value in zip(leaves, values, strict=True):
        require_shape(leaf, value)
        require_storable(leaf, value)
    return [value.astype(leaf.space.dtype) for leaf, value in zip(leaves, values, strict=True)]


@functools.cache
def _multipliers(width: int) -> np.ndarray:
    """Return a fixed odd multiplier for each of `width` columns, to hash rows of observations."""
    return np.array([zlib.crc32(b"%d" % column) | 1 for column in range(width)], np.uint32)


def checksums(features: np.ndarray, images: Sequence[np.ndarray]) -> np.ndarray:
    """Return a checksum for each observation, to verify that a replayed episode matches its record.

    A checksum is never 0, because 0 stands for an unknown one.
    """
    bits = np.ascontiguousarray(features, np.float32).view(np.uint32)
    sums = (bits @ _multipliers(bits.shape[1])).astype(np.int64) + 1
    for image in images:
        sums += np.fromiter((zlib.crc32(row.tobytes()) for row in image), np.int64)
    return sums


def checksum_of(flat: Sequence[SpaceLeaf], images: Sequence[SpaceLeaf], observation: Any) -> int:
    """Return the checksum of one raw observation, to verify an episode that is being replayed.

    It equals what `checksums` gives once the observation is stored. `flat` are the subspaces that
    are stored as feature columns, and `images` those stored as images.
    """
    columns = [read_leaf(leaf, observation).ravel() - leaf.start for leaf in flat]
    pictures = [read_leaf(leaf, observation).astype(leaf.space.dtype)[None] for leaf in images]
    return int(checksums(np.concatenate([[], *columns])[None], pictures)[0])


def raise_at(place: str, error: BaseException, advice: str = "") -> NoReturn:
    """Raise `error` again, saying at which `place` in the run it arose, with any `advice`.

    An environment's own exception keeps its type and its traceback.
    """
    if isinstance(error, SignalExit):
        raise error
    if isinstance(error, SystemExit):
        # Left alone, it would end the program as if the run had finished.
        called = f"At {place}, the environment called sys.exit({error.code!r})."
        raise PPOError(f"{called} {advice}".rstrip()) from error
    if isinstance(error := explain_unpacking(error), PPOError):
        raise PPOError(f"At {place}, {str(error).rstrip('.')}. {advice}".rstrip()) from None
    error.add_note(f"Raised at {place}. {advice}".rstrip())
    raise error
