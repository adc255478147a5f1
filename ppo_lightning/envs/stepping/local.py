"""Steps environments one after another in this process, which is the hot loop of most runs."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete

from ppo_lightning.envs.spaces.layout import SpaceLayout
from ppo_lightning.envs.spaces.masks import LATE_MASK, MaskReader, find_masks, write_allowed
from ppo_lightning.envs.stepping.base import SingleAgentRunner, SubEnv
from ppo_lightning.envs.stepping.buffer import ActionChooser, RolloutBuffer, lockstep
from ppo_lightning.envs.stepping.single import (
    EpisodeEnd,
    EpisodeReplay,
    Origin,
    ReplayMismatchError,
)
from ppo_lightning.envs.values import MASK_KEY, MASK_METHOD, raise_at, read_reward, require_info
from ppo_lightning.errors import PPOError


class SteppableEnv(SubEnv, Protocol):
    """The interface for stepping and resetting one single-agent env, local or in a subprocess."""

    def stepper(self) -> Callable[[Any], Any]: ...
    def start(
        self, seed: int, replay: EpisodeReplay | None
    ) -> tuple[Any, dict[str, Any]] | None: ...
    def end_episode(self, info: dict[str, Any], goes_on: bool) -> EpisodeEnd: ...
    def origin(self) -> Origin | None: ...
    def find(self, name: str) -> Any: ...


class LocalRunner(SingleAgentRunner[SteppableEnv]):
    """Steps single-agent environments one after another, much like `DummyVecEnv`.

    Gymnasium's `SyncVectorEnv` is not used, because its overhead exceeds a step of CartPole.
    """

    def __init__(
        self,
        sub_envs: Sequence[SteppableEnv],
        layout: SpaceLayout,
        time_limit: int | None,
        owned: bool,
    ) -> None:
        super().__init__(sub_envs, time_limit, owned)
        self.layout = layout
        self._mask_readers: list[MaskReader | None] = [None] * self.n_envs

    def reset(
        self,
        seeds: list[int],
        capacity: int,
        device: torch.device,
        replays: Sequence[EpisodeReplay] = (),
    ) -> RolloutBuffer:
        self._mask_readers = [None] * self.n_envs
        for env, (seed, replay) in enumerate(itertools.zip_longest(seeds, replays)):
            place, sub_env = f"the reset of environment {env}", self.sub_envs[env]
            try:
                outcome = sub_env.start(seed, replay)
            except (Exception, SystemExit) as error:
                outcome = self.recover(
                    env, place, error, functools.partial(sub_env.start, replay=None)
                )
                outcome = None if replay else outcome
            if outcome is None:
                raise ReplayMismatchError
            try:
                is_masked = self.look_for_masks(env, outcome[1])
                if env == 0:
                    steps = RolloutBuffer(self.layout, self.n_envs, capacity, is_masked, None)
                if steps.has_own_masks != is_masked:
                    raise PPOError("only some of the environments have an action mask")
                self._write_policy_inputs(steps, env, *outcome)
            except (Exception, SystemExit) as error:
                raise_at(place, error)
        return steps

    def look_for_masks(self, env: int, reset_info: Mapping[str, Any]) -> bool:
        """Find out how environment `env` gives action masks, and return whether it has any."""
        find_method = functools.partial(self.sub_envs[env].find, MASK_METHOD)
        self._mask_readers[env] = find_masks(self.layout, find_method, reset_info)
        return self._mask_readers[env] is not None

    def _ready_steps(
        self, steps: RolloutBuffer, acting: ActionChooser, count: int
    ) -> Iterator[tuple[int, range]]:
        """Choose each step's actions, and yield its index with the environments that take it."""
        return zip(lockstep(steps, acting, count), itertools.repeat(range(self.n_envs)))

    def run(self, steps: RolloutBuffer, acting: ActionChooser, count: int) -> None:
        n_envs, rewards, masked = self.n_envs, steps.rewards, steps.masked
        reads_infos = bool(self.layout.step_keys)
        found_no_masks = self.layout.finds_masks and not steps.has_own_masks
        decode = self.layout.actions.row_decoder(steps.env_actions)
        write = self._observation_writer(steps)
        features, shape = steps.observations.features, self.layout.observations.vector_shape
        steppers = [self._stepper(steps, env) for env in range(n_envs)]
        for t, envs in self._ready_steps(steps, acting, count):
            for env in envs:
                if (step := steppers[env]) is None:
                    continue
                row = t * n_envs + env
                try:
                    observation, reward, terminated, truncated, info = step(decode(row))
                    if type(info) is not dict:
                        require_info(info)
                    if found_no_masks and MASK_KEY in info:
                        raise PPOError(LATE_MASK)
                    if reads_infos:
                        steps.write_info(row, info)
                    try:
                        rewards[row] = reward
                    except (TypeError, ValueError, RuntimeError):
                        rewards[row] = read_reward(reward)
                    # A flat vector is the commonest observation, so it is written without a call.
                    if type(observation) is np.ndarray and observation.shape == shape:
                        features[row + n_envs] = observation
                    else:
                        write(row + n_envs, observation)
                    if not (terminated or truncated):
                        if masked:
                            self._write_mask(steps, row + n_envs, observation, info)
                        continue
                    steps.terminated[row], steps.truncated[row] = terminated, truncated
                    failure = self._end_episode(steps, row, info)
                except (Exception, SystemExit) as error:
                    steps.cut(row)
                    failure = error
                if failure:
                    self._restart(steps, row, failure)
                steppers[env] = self._stepper(steps, env)
            if t >= steps.length:
                steps.length = t + 1

    def _stepper(self, steps: RolloutBuffer, env: int) -> Callable[[Any], Any] | None:
        return None if steps.idle[env] else self.sub_envs[env].stepper()

    def _end_episode(
        self, steps: RolloutBuffer, row: int, info: dict[str, Any]
    ) -> BaseException | None:
        """Record an episode's end, and start another unless the environment is done collecting.

        Return the exception if the reset failed.
        """
        t, env = divmod(row, self.n_envs)
        report, restart, failure = self.sub_envs[env].end_episode(info, t < steps.closes_at)
        if report is not None:
            steps.endings.append((row, report))
            if t >= steps.closes_at:
                steps.retire(env, t + 1)
                return failure
        steps.keep_final([row], steps.observations.take([row + self.n_envs]))
        steps.first[row + self.n_envs] = True
        if restart:
            self._write_policy_inputs(steps, row + self.n_envs, *restart)
        return failure

    def _restart(self, steps: RolloutBuffer, row: int, error: BaseException) -> None:
        """Recreate the environment that failed at `row` and start a new episode, or else raise."""
        start = functools.partial(self._start, steps, row + self.n_envs)
        self.recover(row % self.n_envs, steps.where(row), error, start)

    @property
    def can_reset_one(self) -> bool:
        return True

    def reset_one(self, steps: RolloutBuffer, env: int, seed: int) -> None:
        try:
            self._start(steps, env, seed)
        except (Exception, SystemExit) as error:
            self._restart(steps, env - self.n_envs, error)

    def _start(self, steps: RolloutBuffer, row: int, seed: int) -> None:
        """Reset the environment that `row` belongs to, and write its first observation there."""
        env = row % self.n_envs
        outcome = self.sub_envs[env].start(seed, None)
        assert outcome is not None
        self.look_for_masks(env, outcome[1])
        if not steps.idle[env]:
            steps.first[row] = True
            self._write_policy_inputs(steps, row, *outcome)

    def _write_policy_inputs(
        self, steps: RolloutBuffer, row: int, observation: Any, info: dict[str, Any]
    ) -> None:
        """Write an observation and its action mask into `row`."""
        self.layout.observations.write(steps.observations, row, observation)
        self._write_mask(steps, row, observation, info)

    def _observation_writer(self, steps: RolloutBuffer) -> Callable[[int, Any], None]:
        """Return a function that writes one observation into a row of `steps`.

        It is `ObservationLayout.write`, with shortcuts for a `Discrete` space and for a single
        image.
        """
        layout, features = self.layout.observations, steps.observations.features
        space = layout.space

        def write_any(row: int, observation: Any) -> None:
            layout.write(steps.observations, row, observation)

        def write_integer(row: int, observation: Any) -> None:
            if isinstance(observation, int | np.integer):
                features[row, 0] = observation
            else:
                write_any(row, observation)

        def write_image(row: int, observation: Any) -> None:
            is_array = type(observation) is np.ndarray
            if is_array and (observation.shape, observation.dtype) == (space.shape, space.dtype):
                steps.observations.images[0][row] = observation
            else:
                write_any(row, observation)

        if isinstance(space, Box) and layout.images:
            return write_image
        return write_integer if isinstance(space, Discrete) and not space.start else write_any

    def _write_mask(
        self, steps: RolloutBuffer, row: int, observation: Any, info: dict[str, Any]
    ) -> None:
        """Write the action mask for an observation into `row`, if the buffer holds masks."""
        if steps.masked:
            read = self._mask_readers[row % self.n_envs]
            mask = read(observation, info) if read else None
            write_allowed(self.layout, steps.masks[row], mask, steps.observations, row)
