"""Make one environment from an id or a factory, and wrap it as the options say."""

import contextlib
import importlib
import inspect
import warnings
from collections.abc import Iterator
from typing import Any

import gymnasium
from gymnasium.vector import SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import FrameStackObservation, TimeLimit

from ppo_lightning.config import EnvOptions
from ppo_lightning.envs.contract import OLD_GYM
from ppo_lightning.errors import PPOError, missing_extra
from ppo_lightning.references import resolve

# The extra that brings each simulator, by a word in the error that its absence causes.
_EXTRAS = {"mujoco": "mujoco", "box2d": "box2d", "ale_py": "atari", "opencv": "atari"}
_EXTRAS |= {"envpool": "envpool", "pygame": "video"}
_NORMALIZERS = {
    "NormalizeObservation": "normalize.observations",
    "NormalizeReward": "normalize.rewards",
}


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


def make(env: Any, options: EnvOptions, **extra_kwargs: Any) -> Any:
    """`env` is an id, `module:name` of an id or of a factory, or a factory."""
    kwargs = {**options.kwargs, **extra_kwargs}
    if not isinstance(env, str):
        return env(**kwargs)
    module, _, name = env.rpartition(":")
    if name.startswith("ALE/"):
        importlib.import_module("ale_py")
    if module:
        factory = getattr(importlib.import_module(module), name, None)
        if callable(factory) and name not in gymnasium.registry:
            return factory(**kwargs)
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


def wrap(env: Any, options: EnvOptions, cutoff: bool) -> gymnasium.Env:
    """With `cutoff`, an environment with no time limit gets `options.episode_cutoff` as one."""
    _require_gymnasium(env)
    if options.max_episode_steps not in (None, time_limit_of(env)):
        env = TimeLimit(env, options.max_episode_steps or 0)
    for reference in options.wrappers:
        env = resolve(reference, "env_options.wrappers")(env)
    if options.frame_stack > 1:
        env = FrameStackObservation(env, options.frame_stack)
    if cutoff and time_limit_of(env) is None:
        env = TimeLimit(env, options.episode_cutoff)
    return env


def warn_of_lost_statistics(env: Any) -> None:
    """Gymnasium's normalising wrappers keep statistics that no checkpoint would hold."""
    while isinstance(env, gymnasium.Wrapper | VectorWrapper | SyncVectorEnv):
        if setting := _NORMALIZERS.get(type(env).__name__):
            warnings.warn(
                f"Remove the {type(env).__name__} wrapper, and let {setting} do its work. Its "
                "statistics are not saved, so scores and loaded policies would be wrong.",
                stacklevel=1,
            )
        env = env.envs[0] if isinstance(env, SyncVectorEnv) else env.env


def time_limit_of(env: gymnasium.Env) -> int | None:
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, TimeLimit):
            return env._max_episode_steps
        env = env.env
    return None


def _require_gymnasium(env: Any) -> None:
    if not hasattr(env, "step"):
        raise PPOError(
            f"env must be a Gymnasium id, a factory, an Env or a VectorEnv, not {env!r:.80}."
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
