"""Applies the library's wrappers to an environment, and inspects the wrappers that it has.

Worker subprocesses run this module too, so it does not import PyTorch.
"""

import copy
import inspect
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import DelayObservation, FrameStackObservation, OrderEnforcing, TimeLimit

from ppo_lightning.envs.making.simulators import SimulatorAdapter
from ppo_lightning.envs.spaces.leaves import assemble, leaves_of, without
from ppo_lightning.envs.values import OLD_GYM, read_frame, unpack_reset, with_cost_in_info
from ppo_lightning.errors import PPOError
from ppo_lightning.settings.memory_limit import require_memory
from ppo_lightning.settings.options import EnvOptions
from ppo_lightning.settings.references import resolve

# A callback that gets the observation of each reset and step, and whether it came from a step.
Watcher = Callable[[Any, bool], None]
# These `step` methods pass the result on unread, perhaps to a wrapper that expects six values.
_PASSING_STEPS = gymnasium.Wrapper.step, gymnasium.ActionWrapper.step, OrderEnforcing.step


def wrap(env: Any, options: EnvOptions) -> gymnasium.Env:
    """Apply the time limit, wrappers, ignored keys and frame stacking that `options` ask for."""
    _require_gymnasium(env)
    wanted, own = options.max_episode_steps, time_limit_of(env)
    if wanted and own and own < wanted:
        raise PPOError(
            f"env_options.max_episode_steps is {wanted}, but the environment comes with a "
            f"TimeLimit of {own}, which would end each episode first. Set it where you make "
            "the environment, or give its id."
        )
    if wanted and wanted != own:
        env = TimeLimit(env, wanted)
    for reference in options.wrappers:
        wrapper = resolve(reference, "env_options.wrappers")
        keeps = getattr(wrapper, "func", wrapper) in (FrameStackObservation, DelayObservation)
        env = wrapper(_CopyObservation(env) if keeps else env)
    if options.ignore_keys:
        space, env = without(env.observation_space, options.ignore_keys), gymnasium.Wrapper(env)
        env.observation_space = space
    if options.frame_stack > 1:
        require_room_for_frames(env.observation_space, options.frame_stack)
        env = FrameStackObservation(_CheckObservation(env), options.frame_stack)
    return env


def require_room_for_frames(space: gymnasium.Space, count: int) -> None:
    """Raise if `count` frames of `space` cannot be stacked, or would not fit in RAM.

    The stacked space itself is large, because it has bounds and flags for each number.
    """
    for leaf in (leaves := leaves_of(space, "observation")):
        if leaf.varies_in_size:
            raise PPOError(f"env_options.frame_stack cannot stack {leaf.name}. Use network.memory.")
    size = sum(leaf.size for leaf in leaves)
    require_memory(8 * size * count, f"env_options.frame_stack {count:,}")


class _CopyObservation(gymnasium.ObservationWrapper):
    """Copies each observation, since the environment may overwrite it later.

    It goes beneath a wrapper that keeps earlier observations, such as a frame stack.
    """

    def observation(self, observation: Any) -> Any:
        return copy.deepcopy(observation)


class _CheckObservation(gymnasium.ObservationWrapper):
    """Checks and copies each observation before `env_options.frame_stack` stacks it.

    The stacking wrapper would otherwise cast and reshape a wrong value before it could be noticed.
    """

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self._leaves = leaves_of(env.observation_space, "observation")

    def observation(self, observation: Any) -> Any:
        return assemble(self.observation_space, iter(read_frame(self._leaves, observation)))


class ObservationWatcher(gymnasium.Wrapper):
    """Passes each observation to `watch`, with True after a step and False after a reset."""

    def __init__(self, env: gymnasium.Env, watch: Watcher) -> None:
        super().__init__(env)
        self._watch = watch

    def reset(self, **kwargs: Any) -> Any:
        self._watch((outcome := unpack_reset(self.env.reset(**kwargs)))[0], False)
        return outcome

    def step(self, action: Any) -> Any:
        self._watch((outcome := self.env.step(action))[0], True)
        return outcome


class _CostStepAdapter:
    """Replaces an environment's `step`, to turn Safety-Gymnasium's six values into five.

    It moves the cost into the info. At a step of five values it removes itself, so that
    environments without costs lose no speed.
    """

    def __init__(self, env: Any) -> None:
        self._env, self._step, self._was_own = env, env.step, "step" in vars(env)

    def __call__(self, action: Any) -> Any:
        outcome = self._step(action)
        if (five := with_cost_in_info(outcome)) is outcome and self._env.step is self:
            del self._env.step
            if self._was_own:
                self._env.step = self._step
        return five


def accept_costs(env: Any) -> None:
    """Patch `env` so that Gymnasium's wrappers accept a step that also returns a cost.

    They unpack five values, and a Safety-Gymnasium step has six, so the cost is moved into the
    info.
    """
    for layer in layers_of(env):
        inside: list[Any] = layer.envs if isinstance(layer, SyncVectorEnv) else []
        for one in inside:
            accept_costs(one)
        if (
            isinstance(layer, gymnasium.Wrapper)
            and (step := type(layer).step) not in _PASSING_STEPS
        ):
            inside = [layer.env] if str(step.__module__).startswith("gymnasium.") else []
        for one in inside:
            if not isinstance(one.step, _CostStepAdapter):
                one.step = _CostStepAdapter(one)


class _RepeatableSeeding(gymnasium.Wrapper):
    """Makes an environment repeatable, by seeding its random number generators for it.

    A seeded reset replaces the generators that the environment holds. Each step seeds Python's and
    PyTorch's global ones.
    """

    _seed = 0

    def step(self, action: Any) -> Any:
        # An environment that seeds the global generators in `reset`, but seldom draws from them,
        # would share them with the others in its process.
        self._seed += 1
        random.seed(self._seed)
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(self._seed)
        return self.env.step(action)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None:
            bare, self._seed = self.unwrapped, seed
            bare.np_random = np.random.default_rng(seed)
            for name, value in list(vars(bare).items()):
                if type(value) is np.random.Generator:
                    setattr(bare, name, np.random.default_rng(seed))
                elif type(value) in (np.random.RandomState, random.Random):
                    setattr(bare, name, type(value)(seed))
        return self.env.reset(seed=seed, options=options)


def repeatable(env: Any) -> Any:
    """Wrap an environment so that its episodes repeat even if it ignores its seed.

    This is only for checks on the environment, such as whether two instances share state.
    """
    return _RepeatableSeeding(env) if isinstance(env, gymnasium.Env) else env


def layers_of(env: Any) -> Iterator[Any]:
    """Yield an environment's wrappers from the outside in, and then the unwrapped environment."""
    yield env
    while isinstance(env, gymnasium.Wrapper | VectorWrapper):
        yield (env := env.env)
    if isinstance(env, SimulatorAdapter):
        yield from env.layers


def attribute(env: Any, name: str, default: Any = None) -> Any:
    """Return the attribute `name` of the outermost wrapper or environment with it, or `default`."""
    return next((getattr(one, name) for one in layers_of(env) if hasattr(one, name)), default)


def refuse_normalizing_wrappers(env: Any) -> None:
    """Raise if `env` has a Gymnasium normalising wrapper that still updates its statistics.

    No checkpoint would hold those statistics.
    """
    flag = "update_running_mean"
    for layer in layers_of(env):
        # A vector wrapper may be made from a single environment's.
        moves = any(getattr(one, flag, False) for one in (layer, getattr(layer, "wrapper", None)))
        if isinstance(layer, SyncVectorEnv):
            for one in layer.envs:
                refuse_normalizing_wrappers(one)
        elif isinstance(layer, AsyncVectorEnv) and all(layer.call("has_wrapper_attr", flag)):
            moves = any(layer.call(flag))
        if moves:
            raise PPOError(
                "Remove the NormalizeObservation and NormalizeReward wrappers: by default, "
                "normalize.observations and normalize.rewards do their work. A wrapper's "
                "statistics are not saved, so scores and loaded policies would be wrong."
            )


def time_limit_of(env: gymnasium.Env) -> int | None:
    """Return the shortest limit among an environment's `TimeLimit` wrappers, or None."""
    limits = [layer._max_episode_steps for layer in layers_of(env) if isinstance(layer, TimeLimit)]
    return min(limits, default=None)


def _require_gymnasium(env: Any) -> None:
    """Raise, with advice, unless `env` is a `gymnasium.Env` whose `reset` takes a seed."""
    if not hasattr(env, "step"):
        raise PPOError(
            f"env must be a Gymnasium id, a factory, an Env, a VectorEnv, a robot simulator or one "
            f"of PettingZoo's environments, not {env!r:.80}."
        )
    if hasattr(env, "step_async"):
        raise PPOError(
            f"{type(env).__name__} is not Gymnasium's kind of vector environment. Give the id or "
            "the factory of one environment, and n_envs."
        )
    if not isinstance(env, gymnasium.Env):
        raise PPOError(f"{type(env).__name__} is not a gymnasium.Env. {OLD_GYM}")
    parameters = inspect.signature(env.unwrapped.reset).parameters.values()
    if not any(p.name == "seed" or p.kind is p.VAR_KEYWORD for p in parameters):
        raise PPOError(f"reset takes no seed. {OLD_GYM}")
