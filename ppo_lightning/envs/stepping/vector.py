"""Steps a vector environment that works in arrays or in tensors, under any autoreset mode."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from ppo_lightning.algorithm.randomness import IsolatedGenerators
from ppo_lightning.envs.making.wrappers import accept_costs, attribute, layers_of
from ppo_lightning.envs.spaces.arrays import Array, cast, like, torch_dtype, where
from ppo_lightning.envs.spaces.layout import SpaceLayout
from ppo_lightning.envs.spaces.masks import LATE_MASK, MaskReader, find_masks, write_mask
from ppo_lightning.envs.spaces.observations import Observations
from ppo_lightning.envs.stepping import batches
from ppo_lightning.envs.stepping.base import SingleAgentRunner
from ppo_lightning.envs.stepping.buffer import ActionChooser, RolloutBuffer, lockstep
from ppo_lightning.envs.stepping.fixed_spaces import FixedSpaces
from ppo_lightning.envs.stepping.recording import StepOutcome, StepRecorder
from ppo_lightning.envs.stepping.single import EpisodeReplay
from ppo_lightning.envs.stepping.transfer import HostTransfer
from ppo_lightning.envs.values import (
    MASK_KEY,
    MASK_METHOD,
    raise_at,
    require_info,
    to_numpy,
    unpack_reset,
    with_cost_in_info,
)
from ppo_lightning.errors import PPOError, no_attribute
from ppo_lightning.torch_private import tree_map_only

_CPU = torch.device("cpu")


@contextlib.contextmanager
def outside_autograd() -> Iterator[None]:
    """Turn off gradients and inference mode, for a simulator that computes with PyTorch.

    With gradients, a step that runs a network would grow one graph without end. In inference mode,
    the tensors that the simulator made could not be changed afterwards.
    """
    with torch.inference_mode(False), torch.no_grad():
        yield


class VectorEnvRunner(SingleAgentRunner[Any]):
    """Steps one vector environment, and records its results in a `RolloutBuffer`.

    If the simulator and the policy share a GPU, no step waits for it. The rewards, flags and infos
    then reach the host together, after the last step.

    `is_pool` marks an EnvPool. It was seeded when it was made, and can reset one environment alone.
    """

    def __init__(
        self,
        env: Any,
        layout: SpaceLayout,
        info_keys: Sequence[str],
        owned: bool,
        is_pool: bool,
    ) -> None:
        super().__init__((), None, owned)
        self.layout, self.n_envs = layout, attribute(env, "num_envs")
        self._env, self._is_pool = env, is_pool
        self._mode = batches.autoreset_mode(env)
        self._generators = IsolatedGenerators()
        accept_costs(env)
        self._spaces = FixedSpaces(self._read_spaces)
        recorders = self._with_attribute_inside("episode_start_time")
        self._recorder = StepRecorder(env, self.n_envs, info_keys, recorders)
        self._read_mask: MaskReader | None = None
        # A tensor from the simulator, if it works in tensors. It shows the simulator's device.
        self._simulator_tensor: torch.Tensor | None = None
        # Where restarts are allowed, flags for the latest observations that were not finite.
        self._faulty: Array | None = None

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
        try:
            with outside_autograd():
                observations, info = self._reset_all(seeds[0])
                self._read_mask = find_masks(self.layout, self._mask_method, info)
                sample = self.layout.observations.inputs[0].pick(observations)
                self._simulator_tensor = sample if isinstance(sample, torch.Tensor) else None
                masked, place = self._read_mask is not None, self._buffer_device(device)
                steps = RolloutBuffer(self.layout, self.n_envs, capacity, masked, place)
                self._write_observations(steps, 0, observations)
                self._write_masks(steps, 0, observations, info)
        except (Exception, SystemExit) as error:
            raise_at("the reset of the vector environment", error)
        return steps

    def _reset_all(self, seed: int) -> tuple[Any, dict[str, Any]]:
        """Start a new episode in every environment, and return the observations and the info."""
        self._generators.reseed(seed)
        seeding = {} if self._is_pool else {"seed": seed}
        outcome = unpack_reset(self._generators.call(self._env.reset, **seeding))
        self._recorder.restart()
        return outcome

    def _buffer_device(self, policy_device: torch.device) -> torch.device | None:
        """Return where the rollout is kept: beside the simulator if the policy is there too."""
        if (sample := self._simulator_tensor) is None or self.layout.observations.sets:
            return None
        # MPS has no float64, in which rewards and statistics are kept.
        is_shared = sample.device == policy_device and policy_device.type != "mps"
        return policy_device if is_shared else _CPU

    @property
    def can_reset_one(self) -> bool:
        return self._is_pool

    def reset_one(self, steps: RolloutBuffer, env: int, seed: int) -> None:
        observations, info = self._env.reset(env_id=np.array([env]))
        row, steps.first[env] = slice(env, env + 1), True
        steps.show_first(0)
        self.layout.observations.write(steps.observations, row, observations, (1,))
        if self._read_mask:
            write_mask(steps.masks[row], self._read_mask(observations, info), self.layout.actions)

    @property
    def has_clocks(self) -> bool:
        return batches.has_episode_clock(self._env)

    def stagger_clocks(self, rng: np.random.Generator) -> np.ndarray:
        """Move each environment's clock to a random point of its time limit, and return the points.

        They are evenly spread, so that every rollout holds every part of an episode.
        """
        owner = self._owner_of(batches.EPISODE_CLOCK)
        clock, limits = getattr(owner, batches.EPISODE_CLOCK), attribute(self._env, batches.LIMIT)
        ages = (rng.permutation(self.n_envs) * to_numpy(limits) // self.n_envs).astype(np.int64)
        with outside_autograd():
            setattr(owner, batches.EPISODE_CLOCK, clock * 0 + cast(like(ages, clock), np.int32))
        return ages

    def take_logs(self) -> dict[str, float]:
        return self._recorder.take_logs()

    def run(self, steps: RolloutBuffer, acting: ActionChooser, count: int) -> None:
        # Nothing in the loop may then depend on which episodes have ended.
        is_blind = self._mode is AutoresetMode.SAME_STEP and steps.closes_at == math.inf
        transfer = HostTransfer(steps.device) if steps.device and is_blind else None
        all_finals: list[Observations | None] = []
        with outside_autograd():
            for t in lockstep(steps, acting, count):
                try:
                    finals = self._step(steps, t, transfer)
                except (Exception, SystemExit) as error:
                    raise_at(f"step {steps.elapsed + t + 1} of the vector environment", error)
                all_finals += [finals] if transfer else []
                steps.length = t + 1
            for t, outcome in enumerate(transfer.fetch() if transfer else ()):
                self._recorder.record(steps, t, outcome, all_finals[t], False, self.restarts)
            if (spoiled := self._recorder.spoiled).any() and (spoiled | steps.idle).all():
                self._start_over(steps)

    def _start_over(self, steps: RolloutBuffer) -> None:
        """Reset all the environments after a NaN in each, since none may ever end its episode."""
        observations, info = self._reset_all(self._generators.next_seed())
        steps.first[steps.rows(steps.length)] = True
        steps.show_first(steps.length, np.ones(self.n_envs, bool))
        self._write_observations(steps, steps.length, observations)
        self._write_masks(steps, steps.length, observations, info)

    def _for_the_simulator(self, value: Any) -> Any:
        """Convert the arrays in `value` to tensors on the simulator's device, if it needs that."""
        if (example := self._simulator_tensor) is None:
            return value
        return tree_map_only(
            np.ndarray, lambda a: example.new_tensor(a, dtype=torch_dtype(a.dtype)), value
        )

    def _step(
        self, steps: RolloutBuffer, t: int, transfer: HostTransfer | None
    ) -> Observations | None:
        """Step the vector environment with the actions of step `t`, and store the results.

        With a `transfer`, the small results are only queued on it. Return the final observations of
        any episodes that were reset within the step.
        """
        actions = self.layout.actions.decode(steps.env_actions[steps.rows(t)])
        observations, rewards, terminated, truncated, info = with_cost_in_info(
            self._generators.call(self._env.step, self._for_the_simulator(actions))
        )
        self._spaces.after_step()
        require_info(info)
        if self._read_mask is None and self.layout.finds_masks and MASK_KEY in info:
            raise PPOError(LATE_MASK)
        kind = steps.log_probs if transfer else steps.rewards
        rewards = self._per_env("reward", rewards, kind)
        terminated = cast(self._per_env("terminated", terminated, kind), bool)
        truncated = cast(self._per_env("truncated", truncated, kind), bool)
        done = terminated | truncated
        may_be_done = bool(transfer or np.count_nonzero(done))
        if self._mode is None and may_be_done:
            self._mode = batches.infer_autoreset_mode(self._env, info)
        resets_late = self._mode in (None, AutoresetMode.NEXT_STEP)
        finals = None
        if may_be_done and not resets_late:
            finals = self._finals(steps, done, observations, info)
        was_faulty = self._faulty
        self._write_observations(steps, t + 1, observations)
        faults = None
        if was_faulty is not None:
            faults = like(was_faulty, rewards) | self._faults(rewards, done, finals, resets_late)
        outcome = StepOutcome(rewards, terminated, truncated, faults, info)
        if transfer:
            transfer.add(outcome._replace(info=batches.entries_read(info, self.layout.step_keys)))
            steps.show_first(t + 1, done)
        else:
            self._recorder.record(steps, t, outcome, finals, resets_late, self.restarts)
            if self._mode is AutoresetMode.DISABLED and may_be_done:
                observations, info = self._reset_finished(steps, done, info)
                self._write_observations(steps, t + 1, observations)
            self._recorder.after_resets(steps, t)
            steps.show_first(t + 1)
        self._write_masks(steps, t + 1, observations, info)
        return finals

    def _per_env(self, field: str, values: Any, kind: Array) -> Array:
        """Return `values` as the same `kind` of array, with an entry for each environment."""
        if type(values) is type(kind) is np.ndarray and values.shape == (self.n_envs,):
            return values
        values = like(values, kind)
        if math.prod(values.shape) != self.n_envs:
            raise PPOError(f"{field} has shape {tuple(values.shape)}, but needs ({self.n_envs},)")
        return values.reshape(self.n_envs)

    def _finals(
        self, steps: RolloutBuffer, done: Array, observations: Any, info: Mapping[str, Any]
    ) -> Observations | None:
        """Return a copy of the observations from before the reset, or None if they are not given.

        Only the rows of the environments that are `done` have a meaning.
        """
        if self._mode is AutoresetMode.SAME_STEP:
            if not (key := next((key for key in batches.FINAL_KEYS if key in info), None)):
                return None
            observations = info[key]
        layout, finals = self.layout.observations, steps.allocate_observations(self.n_envs)
        if batches.is_per_env(observations):
            for env in np.flatnonzero(to_numpy(done)).tolist():
                layout.write(finals, env, observations[env])
        else:
            layout.write(finals, slice(None), observations, (self.n_envs,))
        return finals

    def _faults(
        self, rewards: Array, done: Array, finals: Observations | None, resets_late: bool
    ) -> Array:
        """Return which environments' steps gave a reward or an observation that is not finite."""
        arrivals = like(self._faulty, rewards)
        if not resets_late:
            # After a reset, the new observation belongs to the next episode.
            ends = done & (False if finals is None else like(finals.zero_non_finite(), rewards))
            arrivals = where(done, ends, arrivals)
        return arrivals | ~(abs(rewards) < math.inf)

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

    def _write_observations(self, steps: RolloutBuffer, t: int, observations: Any) -> None:
        """Write the observations from which step `t` will be chosen."""
        rows = steps.rows(t)
        self.layout.observations.write(steps.observations, rows, observations, (self.n_envs,))
        if self.restarts.allowed:
            self._faulty = steps.observations.take(rows).zero_non_finite()

    def _write_masks(
        self, steps: RolloutBuffer, t: int, observations: Any, info: dict[str, Any]
    ) -> None:
        """Write the action masks under which step `t` will be chosen."""
        if not steps.masked:
            return
        rows, resetting = steps.rows(t), self._recorder.resetting
        target = steps.masks[rows]
        if self._read_mask is None:
            target[...] = True
        elif not resetting.all():
            masks = self._read_mask(observations, info)
            if batches.is_per_env(masks):
                for env in np.flatnonzero(~resetting):
                    write_mask(target[env], masks[env], self.layout.actions)
            else:
                write_mask(target, masks, self.layout.actions)
        for env in np.flatnonzero(~resetting) if self.layout.pointers else ():
            self.layout.forbid_absent(target[env], steps.observations, rows.start + env)
        # A finished episode may allow nothing, and the action of a reset step is ignored.
        if resetting.any():
            target[like(resetting, target)] = True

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
