"""Environments stepped one after another from this process: the hot loop of most runs."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete

from ppo_lightning.envs.contract import Copy, SingleAgentEnvs
from ppo_lightning.envs.layout import Layout
from ppo_lightning.envs.masks import MaskReader, find_masks, write_mask
from ppo_lightning.envs.single import Ending, Origin, OtherCourseError, Script
from ppo_lightning.envs.steps import Steps
from ppo_lightning.envs.values import MASK_KEY, MASK_METHOD, raise_at, read_reward, require_info
from ppo_lightning.errors import PPOError


class Driven(Copy, Protocol):
    """A `SingleEnv`, here or in a subprocess."""

    def stepper(self) -> Callable[[Any], Any]: ...
    def start(self, seed: int, script: Script | None) -> tuple[Any, dict[str, Any]] | None: ...
    def end_episode(self, info: dict[str, Any], goes_on: bool) -> Ending: ...
    def origin(self) -> Origin | None: ...
    def find(self, name: str) -> Any: ...


class LocalEnvs(SingleAgentEnvs[Driven]):
    """A SyncVectorEnv would cost more than a step of CartPole."""

    def __init__(
        self, copies: Sequence[Driven], layout: Layout, time_limit: int | None, owned: bool
    ) -> None:
        super().__init__(copies, time_limit, owned)
        self.layout = layout
        self._mask_readers: list[MaskReader | None] = []

    def _abandon_starts(self, first: int) -> None:
        """Those of the environments from `first` on, which here have not begun."""

    def reset(
        self, seeds: list[int], capacity: int, device: torch.device, scripts: Sequence[Script] = ()
    ) -> Steps:
        self._mask_readers = []
        for env, start in enumerate(itertools.zip_longest(seeds, scripts)):
            try:
                if (outcome := self.copies[env].start(*start)) is None:
                    self._abandon_starts(env + 1)
                    raise OtherCourseError
                observation, info = outcome
                find_method = functools.partial(self.copies[env].find, MASK_METHOD)
                self._mask_readers.append(read := find_masks(self.layout, find_method, info))
                if env == 0:
                    steps = Steps(self.layout, self.n_envs, capacity, read is not None, None)
                if steps.masked != (read is not None):
                    raise PPOError("only some of the environments have an action mask")
                self.layout.observations.write(steps.observations, env, observation)
                self._write_mask(steps, env, observation, info)
            except (Exception, SystemExit) as error:
                raise_at(f"the reset of environment {env}", error)
        return steps

    def run(self, steps: Steps, ticks: Iterable[int]) -> None:
        n_envs, rewards, masked = self.n_envs, steps.rewards, steps.masked
        decode = self.layout.actions.row_decoder(steps.commands)
        write = self._observation_writer(steps)
        features, shape = steps.observations.features, self.layout.observations.vector_shape
        active = [(i, env.stepper()) for i, env in enumerate(self.copies) if not steps.idle[i]]
        for t in ticks:
            for env, step in active:
                row = t * n_envs + env
                try:
                    observation, reward, terminated, truncated, info = step(decode(row))
                    if type(info) is not dict:
                        require_info(info)
                    try:
                        rewards[row] = reward
                    except (TypeError, ValueError, RuntimeError):
                        rewards[row] = read_reward(reward)
                    # The commonest case of all is worth saving a call for.
                    if type(observation) is np.ndarray and observation.shape == shape:
                        features[row + n_envs] = observation
                    else:
                        write(row + n_envs, observation)
                    if terminated or truncated:
                        steps.terminated[row], steps.truncated[row] = terminated, truncated
                        if (restart := self._end_episode(steps, row, info)) is None:
                            active = [other for other in active if other[0] != env]
                            continue
                        observation, info = restart
                        write(row + n_envs, observation)
                    if masked:
                        self._write_mask(steps, row + n_envs, observation, info)
                except (Exception, SystemExit) as error:
                    raise_at(steps.where(row), error)
            steps.length = t + 1

    def _end_episode(self, steps: Steps, row: int, info: dict[str, Any]) -> tuple[Any, Any] | None:
        """What the reset gave, or None if the environment goes idle."""
        if self.layout.finds_masks and not steps.masked and MASK_KEY in info:
            raise PPOError(f"info has {MASK_KEY!r}, which the info of reset must hold too")
        t, env = divmod(row, self.n_envs)
        report, restart = self.copies[env].end_episode(info, t < steps.closes_at)
        if report is not None:
            steps.endings.append((row, report))
            if t >= steps.closes_at:
                steps.retire(env, t + 1)
                return None
        steps.keep_final([row], steps.observations.take([row + self.n_envs]))
        steps.first[row + self.n_envs] = True
        return restart

    def _observation_writer(self, steps: Steps) -> Callable[[int, Any], None]:
        """`ObservationLayout.write`, with shortcuts for a lone category and a lone image."""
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

    def _write_mask(self, steps: Steps, row: int, observation: Any, info: dict[str, Any]) -> None:
        if read := self._mask_readers[row % self.n_envs]:
            write_mask(steps.masks[row], read(observation, info), self.layout.actions)
