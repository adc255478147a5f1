"""Steps a vector environment that works in arrays or in tensors, under any autoreset mode."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from ppo_lightning.algorithm.randomness import IsolatedGenerators
from ppo_lightning.envs.making.wrappers import accept_costs, attribute, layers_of
from ppo_lightning.envs.spaces.arrays import like, torch_dtype
from ppo_lightning.envs.spaces.layout import SpaceLayout
from ppo_lightning.envs.spaces.masks import LATE_MASK, MaskReader, find_masks, write_mask
from ppo_lightning.envs.stepping import batches
from ppo_lightning.envs.stepping.base import SingleAgentRunner
from ppo_lightning.envs.stepping.buffer import ActionChooser, RolloutBuffer, lockstep
from ppo_lightning.envs.stepping.fixed_spaces import FixedSpaces
from ppo_lightning.envs.stepping.single import EpisodeReplay
from ppo_lightning.envs.values import (
    MASK_KEY,
    MASK_METHOD,
    Episode,
    raise_at,
    require_info,
    to_numpy,
    unpack_reset,
    with_cost_in_info,
)
from ppo_lightning.errors import PPOError, no_attribute
from ppo_lightning.torch_private import tree_map_only


class VectorEnvRunner(SingleAgentRunner[Any]):
    """Steps one vector environment, and records its results in a `RolloutBuffer`.

    With `bootstraps`, the environment must give the final observation of each truncated episode.
    Without `takes_seeds`, `reset` gets no seed, because the environment was seeded when it was
    made, as EnvPool is.
    """

    def __init__(
        self,
        env: Any,
        layout: SpaceLayout,
        info_keys: Sequence[str],
        owned: bool,
        bootstraps: bool,
        takes_seeds: bool,
    ) -> None:
        super().__init__((), None, owned)
        self.layout, self.n_envs = layout, attribute(env, "num_envs")
        self._env, self._bootstraps, self._takes_seeds = env, bootstraps, takes_seeds
        self._mode = batches.autoreset_mode(env)
        self._generators = IsolatedGenerators()
        accept_costs(env)
        self._spaces = FixedSpaces(self._read_spaces)
        recorders = self._with_attribute_inside("episode_start_time")
        self._endings = batches.EpisodeEndReader(env, info_keys, recorders)
        self._read_mask: MaskReader | None = None
        # Under NEXT_STEP, the environments whose next step is only a reset.
        self._resetting = np.zeros(self.n_envs, bool)
        # A tensor from the simulator, which shows its device if the buffer is not kept there.
        self._simulator_tensor: torch.Tensor | None = None

    def _read_spaces(self) -> list[tuple[str, Any]]:
        """Return the current ("action" or "observation", space) pairs, to detect any change."""
        observation, action = batches.spaces_of(self._env)
        # Gymnasium's vector environments keep the space that their first one had at the start.
        holds_envs = isinstance(bare := self._env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        actions = [action, *(bare.call("action_space") if holds_envs else ())]
        return [*(("action", one) for one in actions), ("observation", observation)]

    def reset(
        self,
        seeds: list[int],
        capacity: int,
        device: torch.device,
        replays: Sequence[EpisodeReplay] = (),
    ) -> RolloutBuffer:
        self._generators.reseed(seeds[0])
        self._resetting = np.zeros(self.n_envs, bool)
        seeding = {"seed": seeds[0]} if self._takes_seeds else {}
        try:
            observations, info = unpack_reset(self._generators.call(self._env.reset, **seeding))
            self._endings.restart()
            self._read_mask = find_masks(self.layout, self._mask_method, info)
            sample = self.layout.observations.inputs[0].pick(observations)
            on_policy_device = isinstance(sample, torch.Tensor) and sample.device == device
            # Sets are always stored in NumPy arrays.
            on_policy_device &= not self.layout.observations.sets
            self._simulator_tensor = (
                sample if isinstance(sample, torch.Tensor) and not on_policy_device else None
            )
            masked = self._read_mask is not None
            steps = RolloutBuffer(
                self.layout, self.n_envs, capacity, masked, device if on_policy_device else None
            )
            self._write_policy_inputs(steps, 0, observations, info)
        except (Exception, SystemExit) as error:
            raise_at("the reset of the vector environment", error)
        return steps

    def run(self, steps: RolloutBuffer, acting: ActionChooser, count: int) -> None:
        for t in lockstep(steps, acting, count):
            try:
                self._step(steps, t)
            except (Exception, SystemExit) as error:
                raise_at(f"step {steps.elapsed + t + 1} of the vector environment", error)
            steps.length = t + 1

    def _for_the_simulator(self, value: Any) -> Any:
        """Convert the arrays in `value` to tensors on the simulator's device, if it needs that."""
        if (example := self._simulator_tensor) is None:
            return value
        return tree_map_only(
            np.ndarray, lambda a: example.new_tensor(a, dtype=torch_dtype(a.dtype)), value
        )

    def _step(self, steps: RolloutBuffer, t: int) -> None:
        """Step the vector environment with the actions of step `t`, and record the results."""
        rows, was_resetting = steps.rows(t), self._resetting
        actions = self._for_the_simulator(self.layout.actions.decode(steps.env_actions[rows]))
        observations, rewards, terminated, truncated, info = with_cost_in_info(
            self._generators.call(self._env.step, actions)
        )
        self._spaces.after_step()
        require_info(info)
        if self._read_mask is None and self.layout.finds_masks and MASK_KEY in info:
            raise PPOError(LATE_MASK)
        rewards = self._per_env("reward", rewards)
        terminated = self._per_env("terminated", terminated).astype(bool)
        truncated = self._per_env("truncated", truncated).astype(bool)
        done, valid = terminated | truncated, ~(was_resetting | steps.idle)
        any_done = bool(np.count_nonzero(done))
        if self._mode is None and any_done:
            self._mode = batches.infer_autoreset_mode(self._env, info)
        resets_late = self._mode in (None, AutoresetMode.NEXT_STEP)
        steps.valid[rows], steps.rewards[rows] = valid, np.where(valid, rewards, 0)
        steps.first[steps.rows(t + 1)] = is_reset = was_resetting if resets_late else done
        for env in np.flatnonzero(valid).tolist() if self.layout.step_keys else ():
            own = info.get("final_info", info) if done[env] else info
            numbers = {key: batches.info_value_of(env, own, key) for key in self.layout.step_keys}
            steps.write_info(rows.start + env, numbers)
        ended = []
        if resets_late:
            self._resetting = done
        if any_done:
            steps.terminated[rows], steps.truncated[rows] = terminated & valid, truncated & valid
            ended = (done & valid).nonzero()[0].tolist()
            if not resets_late:
                self._keep_finals(steps, t, ended, observations, info)
        self._report(steps, t, self._endings.read(ended, truncated, info))
        if self._mode is AutoresetMode.DISABLED and any_done:
            observations, info = self._reset_finished(steps, done, info)
        self._report(steps, t, self._endings.after_resets(is_reset))
        self._write_policy_inputs(steps, t + 1, observations, info)

    def _per_env(self, field: str, values: Any) -> np.ndarray:
        """Return `values` as an array with one entry for each environment, or raise."""
        if type(values) is np.ndarray and values.shape == (self.n_envs,):
            return values
        values = to_numpy(values)
        if values.size != self.n_envs:
            raise PPOError(f"{field} has shape {values.shape}, but needs ({self.n_envs},)")
        return values.reshape(self.n_envs)

    def _keep_finals(
        self,
        steps: RolloutBuffer,
        t: int,
        ended: list[int],
        observations: Any,
        info: Mapping[str, Any],
    ) -> None:
        """Store the final observations of the episodes that `ended` at step `t`."""
        rows = [t * self.n_envs + env for env in ended]
        if self._mode is AutoresetMode.SAME_STEP:
            if key := next((key for key in batches.FINAL_KEYS if key in info), None):
                observations = info[key]
            elif self._bootstraps and (steps.truncated[rows] & ~steps.terminated[rows]).any():
                raise PPOError(
                    "info has no 'final_obs' for a time limit to bootstrap from. Have the "
                    "simulator give it (in Isaac Lab, compute_final_obs), or turn "
                    "update.bootstrap off"
                )
            else:
                steps.lacks_finals = True
        layout = self.layout.observations
        finals = layout.allocate(self.n_envs, steps.device)
        if batches.is_per_env(observations):
            for env in ended:
                layout.write(finals, env, observations[env])
        else:
            layout.write(finals, slice(None), observations, (self.n_envs,))
        steps.keep_final(rows, finals.take(ended))

    def _report(self, steps: RolloutBuffer, t: int, reports: Mapping[int, Episode]) -> None:
        """Record finished episodes' statistics in the buffer.

        An environment stops collecting if its episode ended at step `steps.closes_at` or later.
        """
        for env, report in reports.items():
            steps.endings.append((t * self.n_envs + env, report))
            if t >= steps.closes_at:
                steps.retire(env, t + 1)

    def _reset_finished(
        self, steps: RolloutBuffer, done: np.ndarray, step_info: dict[str, Any]
    ) -> Any:
        """Reset the `done` environments without autoreset, and return the observations and info."""
        options = {"reset_mask": self._for_the_simulator(like(done, steps.env_actions))}
        # Copy the masks: the reset may reuse the info, and reports only on those that it reset.
        kept = [
            copy.deepcopy(batches.info_value_of(env, step_info, MASK_KEY))
            for env in range(self.n_envs)
        ]
        observations, info = self._generators.call(self._env.reset, options=options)
        if MASK_KEY in info:
            masks = np.empty(self.n_envs, object)
            for env, finished in enumerate(done):
                masks[env] = batches.info_value_of(env, info, MASK_KEY) if finished else kept[env]
            info = {MASK_KEY: masks}
        return observations, info

    def _write_policy_inputs(
        self, steps: RolloutBuffer, t: int, observations: Any, info: dict[str, Any]
    ) -> None:
        """Write the observations and action masks from which step `t` will be chosen."""
        rows = steps.rows(t)
        self.layout.observations.write(steps.observations, rows, observations, (self.n_envs,))
        if not steps.masked:
            return
        target = steps.masks[rows]
        if self._read_mask is None:
            target[...] = True
        elif not self._resetting.all():
            masks = self._read_mask(observations, info)
            if batches.is_per_env(masks):
                for env in np.flatnonzero(~self._resetting):
                    write_mask(target[env], masks[env], self.layout.actions)
            else:
                write_mask(target, masks, self.layout.actions)
        for env in np.flatnonzero(~self._resetting) if self.layout.pointers else ():
            self.layout.forbid_absent(target[env], steps.observations, rows.start + env)
        # A finished episode may allow nothing, and the action of a reset step is ignored.
        target[like(self._resetting, target)] = True

    def _mask_method(self) -> Callable[[], Any] | None:
        """Return a function that gives the action masks, or None if there is no such method.

        The vector environment's own method is preferred to those of its sub-environments.
        """
        if owner := self._owner_of(MASK_METHOD):
            return getattr(owner, MASK_METHOD)
        if inner := self._with_attribute_inside(MASK_METHOD):
            return lambda: np.fromiter(inner.call(MASK_METHOD), object)
        return None

    def _owner_of(self, name: str) -> Any:
        """Return the outermost wrapper or vector environment with the attribute `name`, or None."""
        return next((layer for layer in layers_of(self._env) if hasattr(layer, name)), None)

    def _with_attribute_inside(self, name: str) -> Any:
        """Return the unwrapped vector environment if all its sub-environments have `name`.

        Otherwise return None. Only `SyncVectorEnv` and `AsyncVectorEnv` can reach their
        sub-environments.
        """
        env = self._env.unwrapped
        holds_envs = isinstance(env, SyncVectorEnv | AsyncVectorEnv)
        return env if holds_envs and all(env.call("has_wrapper_attr", name)) else None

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
        super().close()
        if self.owned:
            self._env.close()
