"""Defines the base classes of runners, which step single-agent, multi-agent or vector envs."""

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

# Maps the `id` of each unwrapped environment that is in use to the runner that is using it.
_USERS: "weakref.WeakValueDictionary[int, EnvRunner]" = weakref.WeakValueDictionary()


def require_unused(envs: Iterable[Any], setting: str) -> list[int]:
    """Raise if an environment appears twice or is in use, and return the unwrapped ones' `id`s.

    An object that served as two environments would mix their episodes.
    """
    ids = [id(simulator) for env in envs for simulator in _simulators_in(env)]
    if len(set(ids)) < len(ids) or any(one in _USERS for one in ids):
        raise same_environment(setting)
    return ids


def _simulators_in(env: Any) -> list[Any]:
    """Return the unwrapped environment, or each unwrapped one inside a `SyncVectorEnv`."""
    *_, bare = layers_of(env)
    inside = bare.envs if isinstance(bare, SyncVectorEnv) else [bare]
    return [getattr(one, "unwrapped", one) for one in inside]


class SubEnv(Protocol):
    """The interface of one single-agent or multi-agent environment, local or in a subprocess."""

    def call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any: ...
    def assign(self, name: str, value: Any) -> None: ...
    def attributes(self) -> dict[str, Any]: ...
    def renew(self) -> None:
        """Recreate the environment after a failure."""

    def close(self) -> None: ...


C = TypeVar("C", bound=SubEnv)
T = TypeVar("T")


class EnvRunner(Generic[C]):
    """The base class that holds a set of running environments, much like a `VecEnv`.

    It reads and sets their attributes, restarts those that fail, and closes them. For a vector
    environment `sub_envs` is empty: its environments cannot be reached one by one, so their
    episodes cannot be replayed.

    `time_limit` is the greatest length of an episode, where that is known. The user's own instances
    are not `owned`, and stay open.
    """

    # The agents' names in a multi-agent environment. It is empty for a single agent.
    agents: Sequence[Any] = ()
    # The run's `MultiAgentSetup`, if there are several agents.
    multi_agent: Any = None

    def __init__(self, sub_envs: Sequence[C], time_limit: int | None, owned: bool) -> None:
        self.sub_envs, self.n_envs = sub_envs, len(sub_envs)
        self.time_limit, self.owned = time_limit, owned
        self.restarts = RestartBudget()
        # The attributes that the run has changed, with each environment's value.
        self.assigned: dict[str, Sequence[Any]] = {}
        self._claimed: list[int] = []

    def claim(self, envs: Iterable[Any], setting: str) -> None:
        """Reserve `envs` for this runner until `close`, or raise if any is already in use."""
        self._claimed = require_unused(envs, setting)
        _USERS.update(dict.fromkeys(self._claimed, self))

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Return each environment's attribute `name`, or its result if it is a method."""
        return tuple(sub_env.call(name, args, kwargs) for sub_env in self.sub_envs)

    def set_attr(self, name: str, values: Sequence[Any]) -> None:
        """Set an existing attribute in each environment, to its own entry of `values`."""
        for sub_env, value in zip(self.sub_envs, values, strict=True):
            sub_env.assign(name, value)
        self.assigned[name] = values

    def recover(self, env: int, place: str, error: BaseException, start: Callable[[int], T]) -> T:
        """Recreate a failed environment, and return `start(seed)`, which begins a new episode.

        The seed is fresh, and attributes that `set_attr` changed are set again. `error` is raised
        if `env_options.max_restarts` does not allow a restart.
        """

        def renew(seed: int) -> T:
            self.sub_envs[env].renew()
            for name, values in self.assigned.items():
                self.sub_envs[env].assign(name, values[env])
            return start(seed)

        return self.restarts.recover(place, error, renew)

    @property
    def can_reset_one(self) -> bool:
        """Whether one environment can be reset while the others go on."""
        return False

    def reset_one(self, steps: RolloutBuffer, env: int, seed: int) -> None:
        """Abandon one environment's episode and start a new one, between rollouts."""
        raise NotImplementedError

    @property
    def has_clocks(self) -> bool:
        """Whether each episode's step count can be set, through `episode_length_buf`."""
        return False

    def take_logs(self) -> dict[str, float]:
        """Return the mean of each number that a simulator has logged since the last call."""
        return {}

    def attributes(self) -> list[dict[str, Any]]:
        """Return each reachable sub-environment's small attributes, as plain data by name."""
        return [sub_env.attributes() for sub_env in self.sub_envs]

    def close(self) -> None:
        """Free the environments for other runners, and close them unless the user owns them."""
        while self._claimed:
            del _USERS[self._claimed.pop()]
        with contextlib.ExitStack() as closing:
            for sub_env in self.sub_envs if self.owned else ():
                closing.callback(sub_env.close)


class SingleAgentRunner(EnvRunner[C], abc.ABC):
    """The base class of runners that step single-agent environments into a `RolloutBuffer`.

    Each environment takes one action at every step, so results go straight into the buffer.
    """

    layout: SpaceLayout

    @abc.abstractmethod
    def reset(
        self,
        seeds: list[int],
        capacity: int,
        device: torch.device,
        replays: Sequence[EpisodeReplay] = (),
    ) -> RolloutBuffer:
        """Start new episodes, and return a buffer for `capacity` steps of each environment.

        The buffer is on `device`, which is the policy's, if a simulator's tensors are there.
        `replays` are recordings of unfinished episodes, which sub-environments first restore by
        repeating their actions. `ReplayMismatchError` is raised if one diverges from its recording.
        """

    @abc.abstractmethod
    def run(self, steps: RolloutBuffer, acting: ActionChooser, count: int) -> None:
        """Take `count` steps in each environment, and record the results in `steps`.

        `acting` chooses the actions. If it cannot, `UnusableValueError` is raised.
        """
