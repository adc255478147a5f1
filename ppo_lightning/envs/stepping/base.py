"""What running environments offer, whether they are copies of one, games or a batch."""

import abc
import contextlib
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, Protocol, TypeVar

import torch
from gymnasium.vector import SyncVectorEnv

from ppo_lightning.envs.making.wrappers import layers_of
from ppo_lightning.envs.spaces.layout import SpaceLayout
from ppo_lightning.envs.stepping.buffer import ActionChooser, RolloutBuffer
from ppo_lightning.envs.stepping.restarts import RestartBudget
from ppo_lightning.envs.stepping.single import EpisodeReplay
from ppo_lightning.errors import same_environment

# By their ids: the simulators that are in use, each with whatever is using it.
_USERS: "weakref.WeakValueDictionary[int, EnvRunner]" = weakref.WeakValueDictionary()


def require_unused(envs: Iterable[Any], setting: str) -> list[int]:
    """One object that served twice would mix two episodes. Gives the simulators' ids."""
    ids = [id(simulator) for env in envs for simulator in _simulators_in(env)]
    if len(set(ids)) < len(ids) or any(one in _USERS for one in ids):
        raise same_environment(setting)
    return ids


def _simulators_in(env: Any) -> list[Any]:
    *_, bare = layers_of(env)
    inside = bare.envs if isinstance(bare, SyncVectorEnv) else [bare]
    return [getattr(one, "unwrapped", one) for one in inside]


class SubEnv(Protocol):
    """One environment or game, here or in a subprocess."""

    def call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any: ...
    def assign(self, name: str, value: Any) -> None: ...
    def attributes(self) -> dict[str, Any]: ...
    def renew(self) -> None:
        """Make the environment anew, after a failure."""

    def close(self) -> None: ...


C = TypeVar("C", bound=SubEnv)
T = TypeVar("T")


class EnvRunner(Generic[C]):
    """A batch has no `copies` that can be reached one by one, and so cannot be replayed.

    `time_limit` is the longest that an episode can be, where that is known. The user's own
    instances are not `owned`, and stay open.
    """

    # As the game knows them. A lone agent has no name.
    agents: Sequence[Any] = ()
    # The run's `MultiAgentSetup`, if there are several agents.
    multi_agent: Any = None

    def __init__(self, copies: Sequence[C], time_limit: int | None, owned: bool) -> None:
        self.sub_envs, self.n_envs = copies, len(copies)
        self.time_limit, self.owned = time_limit, owned
        self.restarts = RestartBudget()
        # The attributes that the run has changed, with each environment's value.
        self.assigned: dict[str, Sequence[Any]] = {}
        self._claimed: list[int] = []

    def claim(self, envs: Iterable[Any], setting: str) -> None:
        """Until `close`, nothing else may use them."""
        self._claimed = require_unused(envs, setting)
        _USERS.update(dict.fromkeys(self._claimed, self))

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Each environment's attribute, or its result if it is a method."""
        return tuple(copy.call(name, args, kwargs) for copy in self.sub_envs)

    def set_attr(self, name: str, values: Sequence[Any]) -> None:
        """Give an attribute that exists one value in each environment."""
        for copy, value in zip(self.sub_envs, values, strict=True):
            copy.assign(name, value)
        self.assigned[name] = values

    def recover(self, env: int, place: str, error: BaseException, start: Callable[[int], T]) -> T:
        """Make a failed environment anew, and `start` it with a fresh seed, or else raise."""

        def renew(seed: int) -> T:
            self.sub_envs[env].renew()
            for name, values in self.assigned.items():
                self.sub_envs[env].assign(name, values[env])
            return start(seed)

        return self.restarts.recover(place, error, renew)

    def attributes(self) -> list[dict[str, Any]]:
        """Each environment's `plain_attributes`, as far as they can be reached."""
        return [copy.attributes() for copy in self.sub_envs]

    def close(self) -> None:
        while self._claimed:
            del _USERS[self._claimed.pop()]
        with contextlib.ExitStack() as closing:
            for copy in self.sub_envs if self.owned else ():
                closing.callback(copy.close)


class SingleAgentRunner(EnvRunner[C], abc.ABC):
    """Each takes one action at every step, so they write straight into the policy's `RolloutBuffer`."""

    layout: SpaceLayout

    @abc.abstractmethod
    def reset(
        self,
        seeds: list[int],
        capacity: int,
        device: torch.device,
        scripts: Sequence[EpisodeReplay] = (),
    ) -> RolloutBuffer:
        """Start new episodes, in a buffer with room for `capacity` steps of each environment.

        A simulator's tensors stay tensors if they are on `device`, which is the policy's. Copies
        play any `scripts` first, and raise `ReplayMismatchError` if one goes astray.
        """

    @abc.abstractmethod
    def run(self, steps: RolloutBuffer, acting: ActionChooser, count: int) -> None:
        """Take `count` steps in each, and record what follows. It may raise `UnusableValueError`."""
