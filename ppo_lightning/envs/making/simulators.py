"""Presents robot simulators as Gymnasium vector environments, without importing any of them.

They are recognised by their attributes. Worker subprocesses run this module too, so it does not
import PyTorch.
"""

import abc
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict
from gymnasium.vector import AutoresetMode, VectorEnv

from ppo_lightning.envs.values import require_info, to_numpy, unpack_reset, with_cost_in_info
from ppo_lightning.errors import PPOError

_RSL_RL_NAMES = ("get_observations", "num_actions", "num_envs", "step")
_BATCH_NAMES = ("num_envs", "single_observation_space", "single_action_space")


class SimulatorAdapter(VectorEnv, abc.ABC):
    """Wraps a robot simulator as a `VectorEnv` that resets finished environments within the step.

    `layers` holds the simulator's wrappers from the outside in, and then the simulator itself.
    """

    def __init__(self, simulator: Any) -> None:
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self._simulator, self.layers = simulator, list(_layers(simulator))
        self.num_envs = int(self._find("num_envs"))

    def _find(self, name: str, default: Any = None) -> Any:
        """Return the attribute `name` of the outermost layer that has it, or `default`."""
        return next((getattr(one, name) for one in self.layers if hasattr(one, name)), default)

    def configured(self, name: str) -> Any:
        """Return the entry `name` of the simulator's `cfg`, a mapping or an object, or None."""
        cfg = self._find("cfg")
        return cfg.get(name) if isinstance(cfg, Mapping) else getattr(cfg, name, None)

    @property
    def time_limit(self) -> int | None:
        """The greatest length of an episode in any of the environments, if there is one."""
        limit = self._find("max_episode_length", self._find("_max_episode_steps"))
        return None if limit is None else int(to_numpy(limit).max())

    @property
    def has_groups(self) -> bool:
        """Whether the observation's keys are groups, of which the actor is to see only some."""
        return True

    @property
    def _resets_itself(self) -> bool:
        return self.configured("auto_reset") is not False

    @abc.abstractmethod
    def _step(self, actions: Any) -> tuple[Any, Any, Any, Any, Mapping[str, Any]]:
        """Step the simulator, and return its results in Gymnasium's order."""

    def _reset_some(self, envs: Any) -> tuple[Any, Mapping[str, Any]]:
        """Reset the environments with the indices `envs`.

        Return the observations of all environments, and any entries to add to the step's info.
        """
        observations, extras = self.layers[-1].reset(env_ids=envs)
        # mjlab logs an episode's figures as it resets.
        return observations, {key: extras[key] for key in extras.keys() & {"log"}}

    def step(self, actions: Any) -> Any:
        outcome = self._step(actions)
        if self._resets_itself or not (done := outcome[2] | outcome[3]).any():
            return outcome
        # The reset writes over the simulator's buffers.
        finals, rewards, terminated, truncated, info = map(_cloned, outcome)
        observations, more = self._reset_some(done.nonzero()[:, 0])
        return observations, rewards, terminated, truncated, {**info, **more, "final_obs": finals}

    def close_extras(self, **_: Any) -> None:
        if close := self._find("close"):
            close()


class RslRlAdapter(SimulatorAdapter):
    """Adapts any environment that follows rsl_rl's `VecEnv` protocol.

    The protocol has no spaces, so they are read from the observations. Actions have no bounds, as
    in rsl_rl, even if a wrapper clips them.
    """

    def __init__(self, simulator: Any) -> None:
        super().__init__(simulator)
        self.single_observation_space = _space_of(simulator.get_observations())
        self.single_action_space = Box(-np.inf, np.inf, (int(simulator.num_actions),))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        simulator = self._simulator
        if seed is not None and callable(getattr(simulator, "seed", None)):
            simulator.seed(seed)
        found = getattr(simulator, "reset", self._time_out)()
        found = found[0] if isinstance(found, tuple) else found
        return simulator.get_observations() if found is None else found, {}

    def _time_out(self) -> None:
        """End every episode by running out its clock, for a simulator that has no `reset`."""
        simulator = self._simulator
        if not (ages := simulator.episode_length_buf).any():
            return
        idle = ages.new_zeros((self.num_envs, simulator.num_actions)).float()
        simulator.episode_length_buf = ages * 0 + simulator.max_episode_length
        if not simulator.step(idle)[2].all():
            raise PPOError(
                f"{type(simulator).__name__} has no reset method, and does not end its episodes "
                "when episode_length_buf passes max_episode_length. Give it one of the two"
            )

    def _step(self, actions: Any) -> tuple[Any, Any, Any, Any, Mapping[str, Any]]:
        if len(outcome := self._simulator.step(actions)) != 4:
            raise PPOError(
                "step must return (observations, rewards, dones, extras), as in rsl_rl's VecEnv, "
                f"but it returned {len(outcome)} values"
            )
        observations, rewards, dones, extras = outcome
        require_info(extras)
        done = dones.reshape(-1) != 0
        time_outs = extras.get("time_outs")
        truncated = done & (False if time_outs is None else time_outs.reshape(-1) != 0)
        return observations, rewards, done & ~truncated, truncated, extras


class IsaacLabAdapter(SimulatorAdapter):
    """Adapts Isaac Lab's and mjlab's own environments, whose steps give Gymnasium's five values."""

    def __init__(self, simulator: Any) -> None:
        super().__init__(simulator)
        self.single_observation_space = _as_gymnasium(self._find("single_observation_space"))
        self.single_action_space = _as_gymnasium(self._find("single_action_space"))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return unpack_reset(self._simulator.reset(seed=seed))

    def _step(self, actions: Any) -> tuple[Any, Any, Any, Any, Mapping[str, Any]]:
        return with_cost_in_info(self._simulator.step(actions))


class ManiSkillAdapter(IsaacLabAdapter):
    """Adapts a ManiSkill environment, with or without `ManiSkillVectorEnv` around it."""

    @property
    def has_groups(self) -> bool:
        return False

    @property
    def _resets_itself(self) -> bool:
        return bool(self._find("auto_reset"))

    def _reset_some(self, envs: Any) -> tuple[Any, Mapping[str, Any]]:
        return self._simulator.reset(options={"env_idx": envs})[0], {}


def adapter_for(env: Any) -> type[SimulatorAdapter] | None:
    """Return the adapter for a robot simulator, or None for any other kind of environment."""
    if isinstance(env, SimulatorAdapter):
        return None
    if isinstance(env, VectorEnv):
        is_maniskill = hasattr(env, "auto_reset") and hasattr(env, "_env")
        return ManiSkillAdapter if is_maniskill else None
    if all(hasattr(env, name) for name in _RSL_RL_NAMES) and not hasattr(env, "is_vector_env"):
        return RslRlAdapter
    bare = getattr(env, "unwrapped", env)
    if getattr(bare, "is_vector_env", False) is True:
        return IsaacLabAdapter
    if not all(hasattr(bare, name) for name in _BATCH_NAMES):
        return None
    # ManiSkill's `CPUGymWrapper` takes the batch's axis away, and is an ordinary environment.
    batched = [(bare.num_envs, *shape) for shape in _shapes(bare.single_observation_space)]
    is_batched = _shapes(getattr(env, "observation_space", None)) == batched
    return ManiSkillAdapter if is_batched else None


def adapted(env: Any) -> Any:
    """Return a robot simulator within its adapter, and any other environment as it is."""
    adapter = adapter_for(env)
    return adapter(env) if adapter else env


def _layers(simulator: Any) -> Iterator[Any]:
    """Yield a simulator's wrappers from the outside in, and then the simulator itself."""
    bare = getattr(simulator, "unwrapped", simulator)
    while simulator is not bare:
        yield simulator
        simulator = vars(simulator).get("env", vars(simulator).get("_env", bare))
    yield bare


def _shapes(space: Any) -> list[Any]:
    """Return the shape of each array in a space of nested Dicts."""
    if isinstance(space, Dict):
        return [shape for child in space.values() for shape in _shapes(child)]
    return [getattr(space, "shape", None) or ()]


def _space_of(batch: Any) -> Space:
    """Return the space of one environment's observation, from a batch of observations."""
    if hasattr(batch, "items"):
        return Dict([(key, _space_of(child)) for key, child in batch.items()])
    if not hasattr(batch, "shape"):
        raise PPOError(
            f"get_observations must return a TensorDict of groups, not a {type(batch).__name__}."
        )
    shape, dtype = tuple(batch.shape[1:]), to_numpy(batch[:0]).dtype
    if dtype in (np.uint8, np.bool_):
        return Box(0, 255 if dtype == np.uint8 else 1, shape, dtype.type)
    return Box(-np.inf, np.inf, shape, np.float64 if dtype == np.float64 else np.float32)


def _as_gymnasium(space: Any) -> Space:
    """Return a space as Gymnasium's. mjlab has classes of its own, with the same attributes."""
    if isinstance(space, Space):
        return space
    if hasattr(space, "spaces"):
        return Dict([(key, _as_gymnasium(child)) for key, child in space.spaces.items()])
    dtype = np.dtype(getattr(space, "dtype", np.float32))
    low, high = (np.broadcast_to(bound, space.shape) for bound in (space.low, space.high))
    if dtype.kind != "f":
        low, high = (np.clip(one, np.iinfo(dtype).min, np.iinfo(dtype).max) for one in (low, high))
    return Box(low.astype(dtype), high.astype(dtype), dtype=dtype.type)


def _cloned(value: Any) -> Any:
    """Return a copy of each tensor in a nested mapping."""
    if hasattr(value, "items"):
        return {key: _cloned(child) for key, child in value.items()}
    return value.clone() if hasattr(value, "clone") else value
