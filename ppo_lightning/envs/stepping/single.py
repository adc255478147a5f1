"""One environment as a run drives it, in this process or in a subprocess alike."""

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

# The seed of an episode's reset, or the generators' states just before it.
Origin = int | dict[str, Any]
# Attributes' names and values, each after the number of steps that the episode had taken when it
# was set. Below 0 is before the reset.
AttributeSchedule = Sequence[tuple[int, str, Any]]
_OWN_SEED = "own_seed"
# Gymnasium's recorder of episodes, and Stable-Baselines3's, each with what a reset replaces in it.
_RECORDERS = {"RecordEpisodeStatistics": "episode_start_time", "Monitor": "rewards"}


class EpisodeReplay(NamedTuple):
    """An episode in progress, to be restored by playing it again: many environments do not pickle.

    Before each action, `checksum` of the observation must give its entry in `checksums`, unless
    that is 0.
    """

    origin: Origin
    actions: list[Any]
    checksums: list[int]
    checksum: Callable[[Any], int]
    changes: AttributeSchedule


def make_changes(
    assign: Callable[[str, Any], None], changes: AttributeSchedule, played: int
) -> None:
    for when, name, value in changes:
        if max(when, -1) == played:
            assign(name, value)


class ReplayMismatchError(Exception):
    """A script has not led to the observations that it was recorded with."""


class EpisodeEnd(NamedTuple):
    """`report` is None if only a life was lost. `restart` is what any reset gave."""

    report: Episode | None
    restart: tuple[Any, dict[str, Any]] | None
    # What the reset raised. The episode before it counts all the same.
    error: BaseException | None = None


class SingleEnv:
    """Where a recorder keeps the score, an episode ends only with a reset that reaches it."""

    def __init__(
        self,
        env: gymnasium.Env,
        info_keys: Sequence[str],
        cutoff: int | None = None,
        remake: Callable[[Any], Any] | None = None,
        watch: Watcher | None = None,
    ) -> None:
        """`cutoff` is a time limit to add. `remake` closes the environment, and gives a new one."""
        self._info_keys, self._cutoff, self._remake = info_keys, cutoff, remake
        self._watch = watch
        self._take(env)

    def _take(self, env: gymnasium.Env) -> None:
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
        assert self._remake is not None
        self._take(self._remake(self.env))

    def stepper(self) -> Callable[[Any], Any]:
        """Return the function that takes a step, until the episode or the rollout ends.

        For speed it is the environment's own, once the first steps have shown that to be enough.
        """
        self._spaces.check()
        if self._spaces.checks_steps or self._has_costs:
            return self._checked_step
        if self._generators.are_needed:
            return functools.partial(self._generators.call, self.env.step)
        return self.env.step

    def _checked_step(self, action: Any) -> Any:
        outcome = self._generators.call(self.env.step, action)
        self._spaces.after_step()
        five = with_cost_in_info(outcome)
        self._has_costs |= five is not outcome
        return five

    def start(self, seed: int, script: EpisodeReplay | None) -> tuple[Any, dict[str, Any]] | None:
        """Where `script` leads, or None if it takes another course. Without one, a new episode."""
        return self._play(script) if script else self._reset(seed)[0]

    def end_episode(self, info: dict[str, Any], goes_on: bool) -> EpisodeEnd:
        self._spaces.check()
        report = read_ending(info, self._info_keys)
        may_be_a_life = self._recorders and RECORD_KEY not in info
        if not (goes_on or may_be_a_life):
            return EpisodeEnd(report, None)
        try:
            restart, is_new_game = self._reset(None)
        except (Exception, SystemExit) as error:
            return EpisodeEnd(report, None, error)
        return EpisodeEnd(report if is_new_game or not may_be_a_life else None, restart)

    def origin(self) -> Origin | None:
        """That of the episode in progress, or None if it cannot be replayed."""
        return self._origin

    def _reset(self, seed: int | None) -> tuple[tuple[Any, dict[str, Any]], bool]:
        """Its outcome, and whether it reached the recorder."""
        self._generators.reseed(self._generators.next_seed() if seed is None else seed)
        origin = self._generator_states() if seed is None else seed
        marks = [(layer, name, getattr(layer, name)) for layer, name in self._recorders[:1]]
        outcome = unpack_reset(self._generators.call(self.env.reset, seed=seed))
        is_new_game = all(getattr(layer, name) is not mark for layer, name, mark in marks)
        if is_new_game or seed is not None:
            self._origin = origin
        return outcome, is_new_game

    def _generator_states(self) -> dict[str, Any] | None:
        bits = getattr(self.env.unwrapped.np_random, "bit_generator", None)
        if not isinstance(bits, np.random.PCG64):
            return None
        return {**bits.state, _OWN_SEED: self._generators.seed}

    def _play(self, script: EpisodeReplay) -> tuple[Any, dict[str, Any]] | None:
        make_changes(self.assign, script.changes, -1)
        outcome = self._reset_as_at(script.origin)
        make_changes(self.assign, script.changes, 0)
        for played, action in enumerate(script.actions, 1):
            if script.checksums[played - 1] not in (0, script.checksum(outcome[0])):
                return None
            try:
                observation, _, terminated, truncated, info = self.stepper()(action)
            except Exception:
                # On another course, a move that was legal may not be.
                return None
            outcome = observation, info
            if terminated or truncated:
                report, restart, _ = self.end_episode(info, goes_on=False)
                if report is not None or restart is None:
                    return None
                outcome = restart
            make_changes(self.assign, script.changes, played)
        return outcome

    def _reset_as_at(self, origin: Origin) -> tuple[Any, dict[str, Any]]:
        if isinstance(origin, int):
            return self._reset(origin)[0]
        bits = np.random.PCG64()
        bits.state = origin  # type: ignore[assignment]
        self.env.unwrapped.np_random = np.random.Generator(bits)
        self._generators.reseed(origin.get(_OWN_SEED, 0))
        self._origin = origin
        return unpack_reset(self._generators.call(self.env.reset, seed=None))

    def find(self, name: str) -> Any:
        """The attribute of the environment or of a wrapper, or None."""
        return self.env.get_wrapper_attr(name) if self.env.has_wrapper_attr(name) else None

    def call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not self.env.has_wrapper_attr(name):
            raise no_attribute(name)
        value = self.env.get_wrapper_attr(name)
        return value(*args, **kwargs) if callable(value) else value

    def assign(self, name: str, value: Any) -> None:
        # Gymnasium would put a misspelt name on the outermost wrapper, where nothing reads it.
        if not self.env.has_wrapper_attr(name):
            raise no_attribute(name)
        self.env.set_wrapper_attr(name, value)

    def attributes(self) -> dict[str, Any]:
        return plain_attributes(layers_of(self.env))

    def close(self) -> None:
        self.env.close()
