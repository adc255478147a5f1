"""Steps, resets and replays one environment, in the main process or in a subprocess."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.wrappers import TimeLimit

from ppo_lightning.algorithm.randomness import IsolatedGenerators
from ppo_lightning.envs.making.wrappers import ObservationWatcher, Watcher, accept_costs, layers_of
from ppo_lightning.envs.stepping.attributes import plain_attributes
from ppo_lightning.envs.stepping.fixed_spaces import FixedSpaces
from ppo_lightning.envs.values import (
    RECORD_KEY,
    Episode,
    read_ending,
    unpack_reset,
    with_cost_in_info,
)
from ppo_lightning.errors import no_attribute

# How an episode began: its reset's seed, or the random number generators' states just before it.
Origin = int | dict[str, Any]
# Changes to attributes, as (steps that the episode had taken, name, value). A negative number of
# steps means before the reset.
AttributeSchedule = Sequence[tuple[int, str, Any]]
_OWN_SEED = "own_seed"
# The episode recorders of Gymnasium and Stable-Baselines3, with an attribute that a reset replaces.
_RECORDERS = {"RecordEpisodeStatistics": "episode_start_time", "Monitor": "rewards"}


class EpisodeReplay(NamedTuple):
    """The recording of an episode in progress, from which replaying its actions restores it.

    Episodes are restored in this way because many environments do not pickle. Before each action,
    `checksum` of the observation must equal its entry in `checksums`, unless that entry is 0.
    """

    origin: Origin
    actions: list[Any]
    checksums: list[int]
    checksum: Callable[[Any], int]
    changes: AttributeSchedule


def apply_attribute_changes(
    assign: Callable[[str, Any], None], changes: AttributeSchedule, played: int
) -> None:
    """While replaying an episode, set the environment attributes that were changed at this point.

    `played` is the number of steps taken so far, or -1 for before the reset.
    """
    for when, name, value in changes:
        if max(when, -1) == played:
            assign(name, value)


class ReplayMismatchError(Exception):
    """Raised when replaying an episode does not lead to the observations that were recorded."""


class EpisodeEnd(NamedTuple):
    """The result of ending an episode: its statistics, and the outcome of the reset after it.

    `report` is None if only a life was lost, as in Atari. `restart` is the reset's observation and
    info, or None if there was no reset or it failed.
    """

    report: Episode | None
    restart: tuple[Any, dict[str, Any]] | None
    # What the reset raised. The episode before it counts all the same.
    error: BaseException | None = None


class SingleEnv:
    """Wraps one Gymnasium environment so that a run can step, reset, replay and recreate it.

    If a recorder such as `RecordEpisodeStatistics` or `Monitor` keeps the score, an episode ends
    only with a reset that reaches the recorder. Any other end is the loss of a life, as in Atari.
    """

    def __init__(
        self,
        env: gymnasium.Env,
        info_keys: Sequence[str],
        cutoff: int | None = None,
        remake: Callable[[Any], Any] | None = None,
        watch: Watcher | None = None,
    ) -> None:
        """Wrap `env`, and add a time limit of `cutoff` steps if that is given.

        `remake` closes a failed environment and returns a new one. `watch` is shown each
        observation.
        """
        self._info_keys, self._cutoff, self._remake = info_keys, cutoff, remake
        self._watch = watch
        self._attach(env)

    def _attach(self, env: gymnasium.Env) -> None:
        """Start to use `env`: wrap it, note its spaces, and find wrappers such as `Monitor`."""
        env = ObservationWatcher(env, self._watch) if self._watch else env
        self.env = TimeLimit(env, self._cutoff) if self._cutoff else env
        accept_costs(self.env)
        self._has_costs = False
        self._spaces = FixedSpaces(
            lambda: (("action", env.action_space), ("observation", env.observation_space))
        )
        self._origin: Origin | None = None
        self._generators = IsolatedGenerators()
        self._recorders = [
            (layer, mark)
            for layer in layers_of(env)
            for cls in type(layer).__mro__
            if (mark := _RECORDERS.get(cls.__name__)) and hasattr(layer, mark)
        ]

    def renew(self) -> None:
        """Replace the environment with a new one, after a failure."""
        assert self._remake is not None
        self._attach(self._remake(self.env))

    def stepper(self) -> Callable[[Any], Any]:
        """Return the function to call for each environment step, until the episode or rollout ends.

        At first it also checks for changed spaces and for a cost as a sixth value. For speed it is
        then the environment's own `step`, where that has proved to be enough.
        """
        self._spaces.check()
        if self._spaces.checks_steps or self._has_costs:
            return self._checked_step
        if self._generators.are_needed:
            return functools.partial(self._generators.call, self.env.step)
        return self.env.step

    def _checked_step(self, action: Any) -> Any:
        """Take a step, check that the spaces have not changed, and return Gymnasium's five values.

        A cost that comes as an extra value, as in Safety-Gymnasium, is moved into the info.
        """
        outcome = self._generators.call(self.env.step, action)
        self._spaces.after_step()
        five = with_cost_in_info(outcome)
        self._has_costs |= five is not outcome
        return five

    def start(self, seed: int, replay: EpisodeReplay | None) -> tuple[Any, dict[str, Any]] | None:
        """Reset with `seed`, or restore the episode in `replay`, and return (observation, info).

        Return None if the replay diverges from its recording.
        """
        return self._replay(replay) if replay else self._reset(seed)[0]

    def end_episode(self, info: dict[str, Any], goes_on: bool) -> EpisodeEnd:
        """Read an episode's statistics from its last `info`, and reset if the run `goes_on`.

        The environment is also reset if only a reset can show whether the episode is really over,
        or just a life was lost, as in Atari.
        """
        self._spaces.check()
        report = read_ending(info, self._info_keys)
        may_be_a_life = self._recorders and RECORD_KEY not in info
        if not (goes_on or may_be_a_life):
            return EpisodeEnd(report, None)
        try:
            restart, is_new_episode = self._reset(None)
        except (Exception, SystemExit) as error:
            return EpisodeEnd(report, None, error)
        return EpisodeEnd(report if is_new_episode or not may_be_a_life else None, restart)

    def origin(self) -> Origin | None:
        """Return the seed or generator states that began this episode, or None if unknown.

        An episode without an origin cannot be replayed.
        """
        return self._origin

    def _reset(self, seed: int | None) -> tuple[tuple[Any, dict[str, Any]], bool]:
        """Reset the environment, and return (observation, info) and whether a new episode began.

        None began if a wrapper kept the reset from reaching the episode statistics wrapper, as
        after a lost life in Atari.
        """
        self._generators.reseed(self._generators.next_seed() if seed is None else seed)
        origin = self._generator_states() if seed is None else seed
        marks = [(layer, name, getattr(layer, name)) for layer, name in self._recorders[:1]]
        outcome = unpack_reset(self._generators.call(self.env.reset, seed=seed))
        is_new_episode = all(getattr(layer, name) is not mark for layer, name, mark in marks)
        if is_new_episode or seed is not None:
            self._origin = origin
        return outcome, is_new_episode

    def _generator_states(self) -> dict[str, Any] | None:
        """Return the random number generators' states, with which a reset can later be repeated.

        Return None unless the environment's `np_random` is a PCG64.
        """
        bits = getattr(self.env.unwrapped.np_random, "bit_generator", None)
        if not isinstance(bits, np.random.PCG64):
            return None
        return {**bits.state, _OWN_SEED: self._generators.seed}

    def _replay(self, replay: EpisodeReplay) -> tuple[Any, dict[str, Any]] | None:
        """Replay a recorded episode, and return its last (observation, info), or None.

        None means that the replay has diverged from its recording.
        """
        apply_attribute_changes(self.assign, replay.changes, -1)
        outcome = self._reset_as_at(replay.origin)
        apply_attribute_changes(self.assign, replay.changes, 0)
        for played, action in enumerate(replay.actions, 1):
            if replay.checksums[played - 1] not in (0, replay.checksum(outcome[0])):
                return None
            try:
                observation, _, terminated, truncated, info = self.stepper()(action)
            except Exception:
                # If the replay has diverged, a recorded action may no longer be legal.
                return None
            outcome = observation, info
            if terminated or truncated:
                report, restart, _ = self.end_episode(info, goes_on=False)
                if report is not None or restart is None:
                    return None
                outcome = restart
            apply_attribute_changes(self.assign, replay.changes, played)
        return outcome

    def _reset_as_at(self, origin: Origin) -> tuple[Any, dict[str, Any]]:
        """Repeat the reset that began a recorded episode, from its seed or generator states."""
        if isinstance(origin, int):
            return self._reset(origin)[0]
        bits = np.random.PCG64()
        bits.state = origin  # type: ignore[assignment]
        self.env.unwrapped.np_random = np.random.Generator(bits)
        self._generators.reseed(origin.get(_OWN_SEED, 0))
        self._origin = origin
        return unpack_reset(self._generators.call(self.env.reset, seed=None))

    def find(self, name: str) -> Any:
        """Return the attribute `name` of the environment or of a wrapper, or None."""
        return self.env.get_wrapper_attr(name) if self.env.has_wrapper_attr(name) else None

    def call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Return the environment's attribute `name`, or its result if it is a method."""
        if not self.env.has_wrapper_attr(name):
            raise no_attribute(name)
        value = self.env.get_wrapper_attr(name)
        return value(*args, **kwargs) if callable(value) else value

    def assign(self, name: str, value: Any) -> None:
        """Set an existing attribute of the environment or of a wrapper."""
        # Gymnasium would put a misspelt name on the outermost wrapper, where nothing reads it.
        if not self.env.has_wrapper_attr(name):
            raise no_attribute(name)
        self.env.set_wrapper_attr(name, value)

    def attributes(self) -> dict[str, Any]:
        return plain_attributes(layers_of(self.env))

    def close(self) -> None:
        self.env.close()
