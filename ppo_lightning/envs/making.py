"""Make one environment from an id or a factory, and wrap it as the options say."""

import contextlib
import importlib
import inspect
import warnings
from collections.abc import Iterator
from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers import DelayObservation, FrameStackObservation, TimeLimit

from ppo_lightning.envs.games.kinds import is_game
from ppo_lightning.envs.spaces import leaves_of, without
from ppo_lightning.envs.values import OLD_GYM, Checked, Copied, raise_at
from ppo_lightning.errors import PPOError, missing_extra
from ppo_lightning.settings.memory_limit import require_memory
from ppo_lightning.settings.options import EnvOptions
from ppo_lightning.settings.references import resolve

# The extra that brings each simulator, by a word in the error that its absence causes.
_EXTRAS = {"mujoco": "mujoco", "box2d": "box2d", "ale_py": "atari", "opencv": "atari"}
_EXTRAS |= {"envpool": "envpool", "pygame": "video", "'pettingzoo'": "multiagent"}


@contextlib.contextmanager
def naming(setting: str, env: Any) -> Iterator[None]:
    """Turn the ways in which making an environment fails into one message."""
    try:
        yield
    except (ImportError, gymnasium.error.DependencyNotInstalled) as error:
        for word, extra in _EXTRAS.items():
            if word in str(error).lower():
                raise missing_extra(f"{setting} {env!r}", extra) from error
        raise PPOError(f"{setting} {env!r} cannot be made: {error}") from error
    except gymnasium.error.Error as error:
        raise PPOError(
            f"{setting} {env!r} is not a usable Gymnasium id. {error} An id looks like "
            "CartPole-v1, or my_module:MyEnv-v0 where importing my_module registers it."
        ) from error
    except TypeError as error:
        raise PPOError(
            f"{setting} {env!r} cannot be made with these env_options: {error}"
        ) from error
    except SystemExit as error:
        raise_at(f"the making of {setting}", error)


def factory_of(env: Any) -> Any:
    """`env` is an id, `module:name` of an id or of a factory, or a factory. An id gives None."""
    if not isinstance(env, str):
        return env
    module, _, name = env.rpartition(":")
    if name.startswith("ALE/"):
        importlib.import_module("ale_py")
    factory = getattr(importlib.import_module(module), name, None) if module else None
    return factory if callable(factory) and name not in gymnasium.registry else None


def make(env: Any, options: EnvOptions, **extra_kwargs: Any) -> Any:
    kwargs = {**options.kwargs, **extra_kwargs}
    if (factory := factory_of(env)) is not None:
        return factory(**kwargs)
    name = env.rpartition(":")[2]
    # Every step is checked in `Steps`, so Gymnasium's checker would only cost time.
    kwargs = {"max_episode_steps": options.max_episode_steps, "disable_env_checker": True, **kwargs}
    if "gymnasium.envs.mujoco" in str(getattr(gymnasium.registry.get(name), "entry_point", "")):
        with _without_mujoco_deprecations():
            return gymnasium.make(name, **kwargs)
    return gymnasium.make(name, **kwargs)


@contextlib.contextmanager
def _without_mujoco_deprecations() -> Iterator[None]:
    """MuJoCo prints those of Gymnasium's own models, and logs them to a file, at every making."""
    mujoco, messages = importlib.import_module("mujoco"), list[str]()
    users_handler = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(messages.append)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(users_handler)
    for message in messages:
        if "deprecated" not in message:
            warnings.warn(message, stacklevel=1)


def make_wrapped(
    env: Any, options: EnvOptions, setting: str, cutoff: bool, **extra_kwargs: Any
) -> Any:
    """A wrapped `Env`, or a batch of them as it comes. `env` may be an instance."""
    with naming(setting, env):
        made = make(env, options, **extra_kwargs) if isinstance(env, str) or callable(env) else env
        if is_game(made):
            for reference in options.wrappers:
                made = resolve(reference, "env_options.wrappers")(made)
            return made
        return made if is_batch(made) else wrap(made, options, cutoff)


def is_batch(env: Any) -> bool:
    """Isaac Lab's is a `gymnasium.Env` that says so."""
    simulator = getattr(env, "unwrapped", None)
    return isinstance(env, VectorEnv) or getattr(simulator, "is_vector_env", False) is True


def wrap(env: Any, options: EnvOptions, cutoff: bool) -> gymnasium.Env:
    """With `cutoff`, an environment with no time limit gets `options.episode_cutoff` as one."""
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
        env = wrapper(Copied(env) if keeps else env)
    if options.ignore_keys:
        space, env = without(env.observation_space, options.ignore_keys), gymnasium.Wrapper(env)
        env.observation_space = space
    if options.frame_stack > 1:
        size = sum(leaf.size for leaf in leaves_of(env.observation_space, "observation"))
        # The stacked space has bounds and flags for each number.
        require_memory(
            8 * size * options.frame_stack, f"env_options.frame_stack {options.frame_stack:,}"
        )
        env = FrameStackObservation(Checked(env), options.frame_stack)
    if cutoff and time_limit_of(env) is None:
        env = TimeLimit(env, options.episode_cutoff)
    return env


def layers_of(env: Any) -> Iterator[Any]:
    """Its wrappers from the outside in, and then the environment itself."""
    yield env
    while isinstance(env, gymnasium.Wrapper | VectorWrapper):
        yield (env := env.env)


def simulators_in(env: Any) -> list[Any]:
    *_, bare = layers_of(env)
    return [one.unwrapped for one in bare.envs] if isinstance(bare, SyncVectorEnv) else [bare]


def refuse_moving_statistics(env: Any) -> None:
    """Gymnasium's normalising wrappers keep statistics that no checkpoint would hold."""
    flag = "update_running_mean"
    for layer in layers_of(env):
        # A vector wrapper may be made from a single environment's.
        moves = any(getattr(one, flag, False) for one in (layer, getattr(layer, "wrapper", None)))
        if isinstance(layer, SyncVectorEnv):
            for one in layer.envs:
                refuse_moving_statistics(one)
        elif isinstance(layer, AsyncVectorEnv) and all(layer.call("has_wrapper_attr", flag)):
            moves = any(layer.call(flag))
        if moves:
            raise PPOError(
                "Remove the NormalizeObservation and NormalizeReward wrappers: by default, "
                "normalize.observations and normalize.rewards do their work. A wrapper's "
                "statistics are not saved, so scores and loaded policies would be wrong."
            )


def time_limit_of(env: gymnasium.Env) -> int | None:
    limits = [layer._max_episode_steps for layer in layers_of(env) if isinstance(layer, TimeLimit)]
    return min(limits, default=None)


def _require_gymnasium(env: Any) -> None:
    if not hasattr(env, "step"):
        raise PPOError(
            f"env must be a Gymnasium id, a factory, an Env, a VectorEnv or one of PettingZoo's "
            f"environments, not {env!r:.80}."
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
