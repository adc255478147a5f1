"""From an id, a factory or an instance to one wrapped environment, game or batch.

A subprocess runs this too, so it imports no PyTorch.
"""

import contextlib
import importlib.util
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium
from gymnasium.vector import VectorEnv

from ppo_lightning.algorithm.randomness import IsolatedGenerators
from ppo_lightning.algorithm.seeds import RandomStream, spawn_seeds
from ppo_lightning.envs.making.wrappers import attribute, wrap
from ppo_lightning.envs.values import raise_at
from ppo_lightning.errors import PPOError, missing_extra
from ppo_lightning.settings.options import EnvOptions
from ppo_lightning.settings.references import resolve

# The extra that brings each package.
_EXTRAS = {"mujoco": "mujoco", "Box2D": "box2d", "ale_py": "atari", "cv2": "atari"}
_EXTRAS |= {"envpool": "envpool", "pygame": "video", "pettingzoo": "multiagent"}


class EnvIdentity(NamedTuple):
    """An environment's number for `index_key`, and the seed of what its constructor draws."""

    number: int
    seed: int


def env_identities(
    count: int, seed: int, rank: int, ranks: int, skip: int = 0
) -> list[EnvIdentity]:
    """The ranks take turns at the indices, so that a rank's first is known before their number."""
    seeds = spawn_seeds(count, seed, RandomStream.ENVIRONMENTS, rank)
    return [EnvIdentity((skip + env) * ranks + rank, one) for env, one in enumerate(seeds)]


class EnvRecipe(NamedTuple):
    """How to make one more. `setting` is the name under which the user gave `env`."""

    env: Any
    options: EnvOptions
    setting: str

    @property
    def is_instance(self) -> bool:
        return not (isinstance(self.env, str) or callable(self.env))

    def make(
        self, index: int, seed: int, n_envs: int = 1, trains: bool = False
    ) -> tuple[Any, bool]:
        """One, and whether it drew from the global generators, which follow `seed` meanwhile.

        The rest is for a native batch or EnvPool, which is made all at once.
        """
        options, generators = self.options, IsolatedGenerators(seed)
        if key := options.index_key:
            options = options.changed({"kwargs": {**options.kwargs, key: index}})
        made = generators.call(_wrapped, self.env, options, self.setting, n_envs, seed, trains)
        return made, generators.have_drawn

    def remake(self, index: int, seed: int, broken: Any) -> Any:
        with contextlib.suppress(Exception):
            broken.close()
        return self.make(index, seed)[0]


def _wrapped(
    env: Any, options: EnvOptions, setting: str, n_envs: int, seed: int, trains: bool
) -> Any:
    with naming(setting, env):
        if options.vectorization == "envpool":
            return _make_pool(env, options, n_envs, seed, trains)
        if options.vectorization == "native":
            return _make_native(env, options, n_envs)
        made = _make(env, options) if isinstance(env, str) or callable(env) else env
        if is_multi_agent(made):
            for reference in options.wrappers:
                made = resolve(reference, "env_options.wrappers")(made)
            return made
        if not is_batch(made):
            return wrap(made, options)
    _refuse_wrapping(options, "a VectorEnv")
    if options.max_episode_steps or options.vectorization != "sync":
        raise PPOError(
            "env_options.max_episode_steps and env_options.vectorization cannot apply to a "
            "VectorEnv. Set them where you make it."
        )
    return made


def is_batch(env: Any) -> bool:
    """Isaac Lab's is a `gymnasium.Env` that says so."""
    simulator = getattr(env, "unwrapped", None)
    return isinstance(env, VectorEnv) or getattr(simulator, "is_vector_env", False) is True


def is_multi_agent(env: Any) -> bool:
    # Whoever has made one has imported PettingZoo.
    zoo = sys.modules.get("pettingzoo")
    return zoo is not None and isinstance(env, zoo.ParallelEnv | zoo.AECEnv)


@contextlib.contextmanager
def naming(setting: str, env: Any) -> Iterator[None]:
    """Turn the ways in which making an environment fails into one message."""
    try:
        yield
    except (ImportError, gymnasium.error.DependencyNotInstalled) as error:
        # Gymnasium raises its own error from Python's, which names the module.
        package = str(getattr(error.__cause__ or error, "name", "")).partition(".")[0]
        if package in _EXTRAS and not importlib.util.find_spec(package):
            raise missing_extra(f"{setting} {env!r}", _EXTRAS[package]) from error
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


def _make(env: Any, options: EnvOptions) -> Any:
    if (factory := factory_of(env)) is not None:
        return factory(**options.kwargs)
    name = env.rpartition(":")[2]
    # Every step is checked in `RolloutBuffer`, so Gymnasium's checker would only cost time.
    kwargs: Any = {"max_episode_steps": options.max_episode_steps, "disable_env_checker": True}
    entry_point = str(getattr(gymnasium.registry.get(name), "entry_point", ""))
    is_mujoco = "gymnasium.envs.mujoco" in entry_point
    with _without_mujoco_deprecations() if is_mujoco else contextlib.nullcontext():
        return gymnasium.make(name, **{**kwargs, **options.kwargs})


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


def _refuse_wrapping(options: EnvOptions, kind: str) -> None:
    if options.wrappers or options.frame_stack > 1:
        raise PPOError(f"env_options.wrappers and env_options.frame_stack cannot apply to {kind}.")


def _batch_keywords(options: EnvOptions) -> dict[str, Any]:
    limit = {"max_episode_steps": options.max_episode_steps} if options.max_episode_steps else {}
    return {**options.kwargs, **limit}


def _make_pool(name: str, options: EnvOptions, n_envs: int, seed: int, trains: bool) -> VectorEnv:
    _refuse_wrapping(options, "EnvPool")
    kwargs = {"num_envs": n_envs, "seed": seed // 2, **_batch_keywords(options)}
    if not trains:
        # A score is of whole games, in the game's own points.
        kwargs |= dict.fromkeys(kwargs.keys() & {"reward_clip", "episodic_life"}, False)
    envpool = importlib.import_module("envpool")
    if name not in envpool.list_all_envs():
        raise PPOError(f"EnvPool has no {name!r}; envpool.list_all_envs() lists its ids.")
    pool = envpool.make_gymnasium(name, **kwargs)
    # It builds its spaces at first use, from bounds that Gymnasium warns about.
    with warnings.catch_warnings(action="ignore"):
        _ = pool.single_observation_space, pool.single_action_space
    return pool


def _make_native(env: Any, options: EnvOptions, n_envs: int) -> VectorEnv:
    """`env` is an id with a vector entry point, or a factory that takes `num_envs`."""
    _refuse_wrapping(options, "a native batch")
    if factory := factory_of(env):
        batch = factory(num_envs=n_envs, **_batch_keywords(options))
        if not is_batch(batch) or attribute(batch, "num_envs") != n_envs:
            raise PPOError(
                "With env_options.vectorization native, a factory must return a VectorEnv of "
                f"num_envs environments. For {n_envs}, it gave {batch!r:.80}."
            )
        return batch
    name = env.rpartition(":")[2]
    if (spec := gymnasium.registry.get(name)) and spec.vector_entry_point is None:
        raise PPOError(
            f"env_options.vectorization is native, but {name} has no batched implementation: it "
            "is registered without a vector_entry_point. Use sync, async or envpool."
        )
    return gymnasium.make_vec(name, n_envs, "vector_entry_point", **_batch_keywords(options))
