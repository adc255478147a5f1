"""A Gymnasium `VectorEnv`, of arrays or of tensors, under any autoreset mode."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv

from ppo_lightning.envs.arrays import like, to_numpy
from ppo_lightning.envs.contract import Envs, raise_at, unpack_reset
from ppo_lightning.envs.layout import Layout
from ppo_lightning.envs.masks import MASK_METHOD, MaskReader, find_masks, write_mask
from ppo_lightning.envs.observations import MASK_KEY
from ppo_lightning.envs.steps import Steps
from ppo_lightning.errors import PPOError, no_attribute


class VectorEnvs(Envs):
    def __init__(
        self,
        env: VectorEnv,
        layout: Layout,
        info_keys: Sequence[str],
        time_limit: int | None,
        owned: bool,
    ) -> None:
        super().__init__(layout, env.num_envs, info_keys, time_limit)
        self._env, self._owned = env, owned
        self._mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._read_mask: MaskReader | None = None
        # Under NEXT_STEP, the environments whose next step is only a reset.
        self._resetting = np.zeros(self.n_envs, bool)

    def _reset_all(self, seeds: list[int]) -> Any:
        return self._env.reset(seed=seeds[0])

    def reset(self, seeds: list[int], capacity: int) -> Steps:
        observations, info = unpack_reset(self._reset_all(seeds))
        self._resetting = np.zeros(self.n_envs, bool)
        self._read_mask = find_masks(self.layout, self._mask_method, info)
        try:
            sample = self.layout.observations.inputs[0].pick(observations)
            device = sample.device if isinstance(sample, torch.Tensor) else None
            steps = Steps(self.layout, self.n_envs, capacity, self._read_mask is not None, device)
            self._arrive(steps, 0, observations, info)
        except Exception as error:
            raise_at("the reset of the vector environment", error)
        return steps

    def run(self, steps: Steps, ticks: Iterable[int]) -> None:
        for t in ticks:
            try:
                self._step(steps, t)
            except Exception as error:
                raise_at(f"step {steps.elapsed + t + 1} of {self._culprit()}", error)
            steps.length = t + 1

    def _culprit(self) -> str:
        return "the vector environment"

    def _step(self, steps: Steps, t: int) -> None:
        rows, actions = steps.rows(t), self.layout.actions.decode(steps.commands[steps.rows(t)])
        observations, rewards, terminated, truncated, info = self._env.step(actions)
        rewards = self._per_env("reward", rewards)
        terminated = self._per_env("terminated", terminated).astype(bool)
        truncated = self._per_env("truncated", truncated).astype(bool)
        done, real = terminated | truncated, ~(self._resetting | steps.idle)
        steps.real[rows], steps.rewards[rows] = real, np.where(real, rewards, 0)
        steps.first[steps.rows(t + 1)] = self._resetting if self._resets_late else done
        if self._resets_late:
            self._resetting = done
        if done.any():
            steps.terminated[rows], steps.truncated[rows] = terminated & real, truncated & real
            self._end_episodes(steps, t, np.flatnonzero(done & real), observations, info)
            if self._mode is AutoresetMode.DISABLED:
                observations, info = self._reset_finished(steps, done, info)
        self._arrive(steps, t + 1, observations, info)

    @property
    def _resets_late(self) -> bool:
        return self._mode is AutoresetMode.NEXT_STEP

    def _per_env(self, field: str, values: Any) -> np.ndarray:
        values = to_numpy(values)
        if values.size != self.n_envs:
            raise PPOError(f"{field} has shape {values.shape}, but needs ({self.n_envs},)")
        return values.reshape(self.n_envs)

    def _end_episodes(
        self, steps: Steps, t: int, ended: np.ndarray, observations: Any, info: dict[str, Any]
    ) -> None:
        if self._mode is AutoresetMode.SAME_STEP:
            if "final_obs" not in info:
                raise PPOError("info has no 'final_obs', which SAME_STEP autoreset promises")
            observations, info = info["final_obs"], info.get("final_info", info)
        rows = (t * self.n_envs + ended).tolist()
        wanted = {key: info[key] for key in self.info_keys if key in info}
        wanted |= {f"_{key}": info[f"_{key}"] for key in wanted if f"_{key}" in info}
        steps.endings += [(row, _info_of(row % self.n_envs, wanted)) for row in rows]
        if not self._resets_late:
            layout = self.layout.observations
            finals = layout.allocate(self.n_envs, steps.device)
            if _is_per_env(observations):
                for env in ended.tolist():
                    layout.write(finals, env, observations[env])
            else:
                layout.write(finals, slice(None), observations, (self.n_envs,))
            steps.keep_final(rows, finals.take(ended))
        if t >= steps.closes_at:
            for env in ended.tolist():
                steps.retire(env, t + 1)

    def _reset_finished(self, steps: Steps, done: np.ndarray, step_info: dict[str, Any]) -> Any:
        reset_mask = like(done, steps.commands)
        observations, info = self._env.reset(options={"reset_mask": reset_mask})
        if MASK_KEY in info and MASK_KEY in step_info:
            # The reset's info speaks only of the environments that it reset.
            sources = [info if finished else step_info for finished in done]
            masks = np.empty(self.n_envs, object)
            for env, source in enumerate(sources):
                masks[env] = _info_of(env, {MASK_KEY: source[MASK_KEY]})[MASK_KEY]
            info = {MASK_KEY: masks}
        return observations, info

    def _arrive(self, steps: Steps, t: int, observations: Any, info: dict[str, Any]) -> None:
        rows = steps.rows(t)
        self.layout.observations.write(steps.observations, rows, observations, (self.n_envs,))
        if self._read_mask is None:
            return
        target = steps.masks[rows]
        if not self._resetting.all():
            masks = self._read_mask(observations, info)
            if _is_per_env(masks):
                for env in np.flatnonzero(~self._resetting):
                    write_mask(target[env], masks[env], self.layout.actions)
            else:
                write_mask(target, masks, self.layout.actions)
        # A finished episode may allow nothing, and the action of a reset step is ignored.
        target[like(self._resetting, target)] = True

    def _mask_method(self) -> Callable[[], Any] | None:
        """The vector environment's own method, or else that of each environment inside it."""
        if owner := self._owner_of(MASK_METHOD):
            return getattr(owner, MASK_METHOD)
        if inner := self._with_attribute_inside(MASK_METHOD):
            return lambda: np.fromiter(inner.call(MASK_METHOD), object)
        return None

    def _owner_of(self, name: str) -> Any:
        """The outermost of the vector environment's layers that has the attribute, if any has."""
        env: Any = self._env
        while not hasattr(env, name) and hasattr(env, "env"):
            env = env.env
        return env if hasattr(env, name) else None

    def _with_attribute_inside(self, name: str) -> Any:
        """The layer that can reach single environments, if each of those has the attribute."""
        env = self._owner_of("call")
        return env if env and all(env.call("has_wrapper_attr", name)) else None

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        if inner := self._with_attribute_inside(name):
            return tuple(inner.call(name, *args, **kwargs))
        if (owner := self._owner_of(name)) is None:
            raise no_attribute(name)
        value = getattr(owner, name)
        return (value(*args, **kwargs) if callable(value) else value,)

    def set_attr(self, name: str, values: Sequence[Any]) -> None:
        if inner := self._with_attribute_inside(name):
            inner.set_attr(name, list(values))
        elif (owner := self._owner_of(name)) is None:
            raise no_attribute(name)
        else:
            is_one = all(value is values[0] for value in values)
            setattr(owner, name, values[0] if is_one else np.asarray(values))

    def close(self) -> None:
        if self._owned:
            self._env.close()


def _is_per_env(values: Any) -> bool:
    """Gymnasium batches what it cannot stack as an array of objects."""
    return isinstance(values, np.ndarray) and values.dtype == object


def _info_of(env: int, info: Mapping[str, Any]) -> dict[str, Any]:
    """One environment's share of a batched info, in which `_key` says who reported `key`."""
    return {
        key: _info_of(env, values) if isinstance(values, Mapping) else values[env]
        for key, values in info.items()
        if not str(key).startswith("_") and (f"_{key}" not in info or info[f"_{key}"][env])
    }
