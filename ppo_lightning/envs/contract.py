"""What every kind of vector environment offers to the collector and to evaluation."""

import abc
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from ppo_lightning.envs.layout import Layout
from ppo_lightning.envs.replay import Script
from ppo_lightning.envs.steps import Steps
from ppo_lightning.errors import PPOError

OLD_GYM = (
    "The environment follows the old gym interface. Port it to Gymnasium: subclass gymnasium.Env, "
    "let reset(*, seed=None, options=None) return (observation, info), and let step return "
    "(observation, reward, terminated, truncated, info). Or wrap it with shimmy's "
    "GymV21CompatibilityV0."
)


class Envs(abc.ABC):
    """`time_limit` is the longest that an episode can be, where that is known."""

    def __init__(
        self, layout: Layout, n_envs: int, info_keys: Sequence[str], time_limit: int | None
    ) -> None:
        self.layout, self.n_envs, self.time_limit = layout, n_envs, time_limit
        # "episode" is where RecordEpisodeStatistics reports the score before any reward wrapper.
        self.info_keys = ("episode", "is_success", *info_keys)

    @abc.abstractmethod
    def reset(self, seeds: list[int], capacity: int) -> Steps:
        """Start new episodes, in a buffer with room for `capacity` steps of each environment."""

    @abc.abstractmethod
    def run(self, steps: Steps, ticks: Iterable[int]) -> None:
        """For each `t` in `ticks`, carry out the commands of step `t` and record what follows."""

    @abc.abstractmethod
    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Each environment's attribute, or its result if it is a method."""

    @abc.abstractmethod
    def set_attr(self, name: str, values: Sequence[Any]) -> None:
        """Give an attribute that exists one value in each environment."""

    @abc.abstractmethod
    def close(self) -> None:
        """Close the environments, unless they are the user's own instances."""

    def origins(self) -> list[Any] | None:
        """What each episode in progress began from, or None if they cannot be replayed."""
        return None

    def replay_on_reset(self, scripts: Sequence[Script]) -> bool:
        """Have the next reset play `scripts`. False if these environments cannot."""
        return False


def unpack_reset(outcome: Any) -> tuple[Any, dict[str, Any]]:
    is_pair = isinstance(outcome, tuple) and len(outcome) == 2
    if is_pair and isinstance(outcome[1], list | None):
        raise PPOError(f"The info that reset returns must be a dict, not {outcome[1]!r:.80}.")
    if not (is_pair and isinstance(outcome[1], dict)):
        raise PPOError(OLD_GYM)
    return outcome


def raise_at(place: str, error: Exception) -> NoReturn:
    """Say where an error arose. An environment's own error keeps its type and its traceback."""
    # Any wrapper may be the first to unpack the step, so this is known only by Python's words.
    if isinstance(error, ValueError) and "(expected 5, got 4)" in str(error):
        raise PPOError(f"step returned four values. {OLD_GYM}") from None
    if isinstance(error, PPOError):
        raise PPOError(f"At {place}, {error}.") from None
    error.add_note(f"Raised at {place}.")
    raise error
