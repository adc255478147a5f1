"""What every kind of vector environment offers to the collector and to evaluation."""

import abc
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ppo_lightning.envs.layout import Layout
from ppo_lightning.envs.making import simulators_in
from ppo_lightning.envs.single import Script
from ppo_lightning.envs.steps import Steps
from ppo_lightning.errors import PPOError

# By their ids: the simulators that are in use, each with whatever is using it.
_USERS: "weakref.WeakValueDictionary[int, Envs]" = weakref.WeakValueDictionary()


def require_unused(envs: Iterable[Any], setting: str) -> list[int]:
    """One object that served twice would mix two episodes. Gives the simulators' ids."""
    ids = [id(simulator) for env in envs for simulator in simulators_in(env)]
    if len(set(ids)) < len(ids) or any(one in _USERS for one in ids):
        raise PPOError(
            f"{setting} returns the same environment each time, or one that is in use. Let the "
            "factory make a new one, or pass the one instance itself."
        )
    return ids


class Envs(abc.ABC):
    """`time_limit` is the longest that an episode can be, where that is known."""

    can_replay = False

    def __init__(self, layout: Layout, n_envs: int, time_limit: int | None) -> None:
        self.layout, self.n_envs, self.time_limit = layout, n_envs, time_limit
        self._claimed: list[int] = []

    def claim(self, envs: Iterable[Any], setting: str) -> None:
        """Until `close`, nothing else may use them."""
        self._claimed = require_unused(envs, setting)
        _USERS.update(dict.fromkeys(self._claimed, self))

    @abc.abstractmethod
    def reset(self, seeds: list[int], capacity: int, device: torch.device) -> Steps:
        """Start new episodes, in a buffer with room for `capacity` steps of each environment.

        A simulator's tensors stay tensors if they are on `device`, which is the policy's.
        """

    @abc.abstractmethod
    def run(self, steps: Steps, ticks: Iterable[int]) -> None:
        """For each `t` in `ticks`, carry out the commands of step `t` and record what follows."""

    @abc.abstractmethod
    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Each environment's attribute, or its result if it is a method."""

    @abc.abstractmethod
    def set_attr(self, name: str, values: Sequence[Any]) -> None:
        """Give an attribute that exists one value in each environment."""

    def close(self) -> None:
        """Close the environments, unless they are the user's own instances."""
        while self._claimed:
            del _USERS[self._claimed.pop()]

    def attributes(self) -> list[dict[str, Any]]:
        """Each environment's `plain_attributes`, as far as they can be reached."""
        return []

    def origins(self) -> list[Any]:
        """What each episode in progress began from, if they `can_replay`."""
        raise NotImplementedError

    def replay_on_reset(self, scripts: Sequence[Script]) -> None:
        """Have the next reset play `scripts`. It raises `OtherCourseError` if one goes astray."""
        raise NotImplementedError
