"""Environments stepped one after another in this process: the hot loop of most runs."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

from ppo_lightning.envs.contract import Envs, raise_at, unpack_reset
from ppo_lightning.envs.layout import Layout
from ppo_lightning.envs.masks import MASK_METHOD, MaskReader, find_masks, write_mask
from ppo_lightning.envs.observations import MASK_KEY
from ppo_lightning.envs.replay import Replayable, Script
from ppo_lightning.envs.steps import Steps
from ppo_lightning.errors import PPOError


class LocalEnvs(Envs):
    """Writes straight into `Steps`: a SyncVectorEnv costs more than a step of CartPole."""

    def __init__(
        self,
        envs: Sequence[gymnasium.Env],
        layout: Layout,
        info_keys: Sequence[str],
        time_limit: int | None,
        owned: bool,
    ) -> None:
        super().__init__(layout, len(envs), info_keys, time_limit)
        self._envs = [Replayable(env) for env in envs]
        self._owned = owned
        self._mask_readers: list[MaskReader | None] = []

    def reset(self, seeds: list[int], capacity: int) -> Steps:
        outcomes = [
            unpack_reset(env.reset(seed=seed)) for env, seed in zip(self._envs, seeds, strict=True)
        ]
        self._mask_readers = [
            find_masks(self.layout, functools.partial(env.find, MASK_METHOD), outcomes[0][1])
            for env in self._envs
        ]
        steps = Steps(self.layout, self.n_envs, capacity, all(self._mask_readers), None)
        for env, (observation, info) in enumerate(outcomes):
            try:
                self.layout.observations.write(steps.observations, env, observation)
                self._write_mask(steps, env, observation, info)
            except Exception as error:
                raise_at(steps.where(env - self.n_envs), error)
        return steps

    def run(self, steps: Steps, ticks: Iterable[int]) -> None:
        n_envs, rewards, masked = self.n_envs, steps.rewards, steps.masked
        decode = self.layout.actions.row_decoder(steps.commands)
        write = self._observation_writer(steps)
        active = [(i, env.env.step) for i, env in enumerate(self._envs) if not steps.idle[i]]
        features, shape = steps.observations.features, self._vector_shape()
        for t in ticks:
            for env, step in active:
                row = t * n_envs + env
                try:
                    observation, reward, terminated, truncated, info = step(decode(row))
                    try:
                        rewards[row] = reward
                    except (TypeError, ValueError):
                        rewards[row] = _only_number(reward)
                    # The commonest case of all is worth saving a call for.
                    if type(observation) is np.ndarray and observation.shape == shape:
                        features[row + n_envs] = observation
                    else:
                        write(row + n_envs, observation)
                    if terminated or truncated:
                        steps.terminated[row], steps.truncated[row] = terminated, truncated
                        self._end_episode(steps, row, info)
                        if steps.idle[env]:
                            active = [other for other in active if other[0] != env]
                            continue
                        observation, info = self._envs[env].reset()
                        write(row + n_envs, observation)
                    if masked:
                        self._write_mask(steps, row + n_envs, observation, info)
                except Exception as error:
                    raise_at(steps.where(row), error)
            steps.length = t + 1

    def _end_episode(self, steps: Steps, row: int, info: dict[str, Any]) -> None:
        if self.layout.finds_masks and not steps.masked and MASK_KEY in info:
            raise PPOError(f"info has {MASK_KEY!r}, which the info of reset must hold too")
        steps.endings.append((row, {key: info[key] for key in self.info_keys if key in info}))
        t, env = divmod(row, self.n_envs)
        if t >= steps.closes_at:
            steps.retire(env, t + 1)
        else:
            steps.keep_final([row], steps.observations.take([row + self.n_envs]))
            steps.first[row + self.n_envs] = True

    def _vector_shape(self) -> tuple[int] | None:
        """That of an observation which is a row of features as it stands."""
        space, width = self.layout.observations.space, self.layout.observations.width
        return (width,) if isinstance(space, Box) and space.shape == (width,) else None

    def _observation_writer(self, steps: Steps) -> Callable[[int, Any], None]:
        """`ObservationLayout.write`, with a shortcut for a lone category."""
        layout, features = self.layout.observations, steps.observations.features
        space = layout.space

        def write_any(row: int, observation: Any) -> None:
            layout.write(steps.observations, row, observation)

        def write_integer(row: int, observation: Any) -> None:
            if isinstance(observation, int | np.integer):
                features[row, 0] = observation
            else:
                write_any(row, observation)

        return write_integer if isinstance(space, Discrete) and not space.start else write_any

    def _write_mask(self, steps: Steps, row: int, observation: Any, info: dict[str, Any]) -> None:
        if read := self._mask_readers[row % self.n_envs]:
            write_mask(steps.masks[row], read(observation, info), self.layout.actions)

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        return tuple(env.call(name, *args, **kwargs) for env in self._envs)

    def set_attr(self, name: str, values: Sequence[Any]) -> None:
        for env, value in zip(self._envs, values, strict=True):
            env.assign(name, value)

    def origins(self) -> list[Any]:
        return [env.origin for env in self._envs]

    def replay_on_reset(self, scripts: Sequence[Script]) -> bool:
        for env, script in zip(self._envs, scripts, strict=True):
            env.script = script
        return True

    def close(self) -> None:
        if self._owned:
            for env in self._envs:
                env.close()


def _only_number(reward: Any) -> float:
    try:
        return float(np.asarray(reward).item())
    except (TypeError, ValueError):
        raise PPOError(f"the reward must be one number, not {reward!r:.80}") from None
