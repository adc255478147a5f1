"""Makes one wrapped single-agent, multi-agent or vector env from an id, factory or instance.

Worker subprocesses run this module too, so it does not import PyTorch.
"""

import contextlib
import functools
import importlib.util
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium
from gymnasium.vector import VectorEnv

from ppo_lightning.algorithm.randomness import IsolatedGenerators
from ppo_lightning.algorithm.seeds import RandomStream, spawn_seeds
from ppo_lightning.envs.making.simulators import adapted, adapter_for
from ppo_lightning.envs.making.wrappers import attribute, wrap
from ppo_lightning.envs.values import raise_at
from ppo_lightning.errors import PPOError, missing_extra
from ppo_lightning.settings.options import EnvOptions
from ppo_lightning.settings.references import resolve

# The pip extra of this library that installs each package.
_EXTRAS = {"mujoco": "mujoco", "Box2D": "box2d", "ale_py": "atari", "cv2": "atari"}
_EXTRAS |= {"envpool": "envpool", "pygame": "video", "pettingzoo": "multiagent"}


class EnvIdentity(NamedTuple):
    """The index and seed with which one environment is made.

    The index, `number`, is passed to the constructor under the keyword that `env_options.index_key`
    names. `seed` seeds the global random number generators while the constructor runs.
    """

    number: int
    seed: int


def env_identities(
    count: int, seed: int, rank: int, ranks: int, skip: int = 0
) -> list[EnvIdentity]:
    """Return the index and seed with which to make each of a distributed rank's `count` envs.

    The indices are interleaved across ranks, so that a rank's first index is known before the
    number of ranks is. The rank's first `skip` indices are left out.
    """
    seeds = spawn_seeds(count, seed, RandomStream.ENVIRONMENTS, rank)
    return [EnvIdentity((skip + env) * ranks + rank, one) for env, one in enumerate(seeds)]


class EnvRecipe(NamedTuple):
    """All that is needed to make an environment: the user's `env` and its options.

    `setting` is the name of the setting under which the user gave `env`, for error messages.
    """

    env: Any
    options: EnvOptions
    setting: str

    @property
    def is_instance(self) -> bool:
        return not (isinstance(self.env, str) or callable(self.env))

    def make(
        self, index: int, seed: int, n_envs: int = 1, trains: bool = False
    ) -> tuple[Any, bool]:
        """Return a wrapped environment, and whether making it drew global random numbers.

        The global generators are seeded with `seed` meanwhile. `n_envs` and `trains` apply only to
        a native vector environment or EnvPool, whose environments are made all at once.
        """
        options, generators = self.options, IsolatedGenerators(seed)
        if key := options.index_key:
            options = options.changed({"kwargs": {**options.kwargs, key: index}})
        made = generators.call(_wrapped, self.env, options, self.setting, n_envs, seed, trains)
        return made, generators.have_drawn

    def remake(self, index: int, seed: int, broken: Any) -> Any:
        """Close a `broken` environment, ignoring any error, and return a new one."""
        with contextlib.suppress(Exception):
            broken.close()
        return self.make(index, seed)[0]


def _wrapped(
    env: Any, options: EnvOptions, setting: str, n_envs: int, seed: int, trains: bool
) -> Any:
    """Make the environment that `env` names, and apply the wrappers that `options` ask for."""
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
        if not is_batch(made := adapted(made)):
            return wrap(made, options)
    _refuse_wrapping(options, "a VectorEnv")
    if options.max_episode_steps or options.vectorization != "sync":
        raise PPOError(
            "env_options.max_episode_steps and env_options.vectorization cannot apply to a "
            "VectorEnv. Set them where you make it."
        )
    return made


def is_batch(env: Any) -> bool:
    """Return whether `env` is a vector environment: Gymnasium's, or a robot simulator."""
    return isinstance(env, VectorEnv) or adapter_for(env) is not None


def is_multi_agent(env: Any) -> bool:
    """Return whether `env` is a PettingZoo environment, without importing PettingZoo."""
    # Whoever has made one has imported PettingZoo.
    zoo = sys.modules.get("pettingzoo")
    return zoo is not None and isinstance(env, zoo.ParallelEnv | zoo.AECEnv)


@contextlib.contextmanager
def naming(setting: str, env: Any) -> Iterator[None]:
    """Turn the usual errors from making an environment into a `PPOError` that names `setting`."""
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
    """Return the factory that `env` is or names, or None if `env` is a Gymnasium id.

    `env` is an id, a factory, or `module:name` of either. Any such module is imported.
    """
    if not isinstance(env, str):
        return env
    module, _, name = env.rpartition(":")
    if name.startswith("ALE/"):
        importlib.import_module("ale_py")
    factory = getattr(importlib.import_module(module), name, None) if module else None
    return factory if callable(factory) and name not in gymnasium.registry else None


def _make(env: Any, options: EnvOptions) -> Any:
    """Make one environment by calling its factory, or by `gymnasium.make` for an id."""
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
    """Silence MuJoCo's deprecation warnings, and pass its other warnings on to Python.

    MuJoCo prints them for Gymnasium's own models, and logs them to a file, each time one is made.
    """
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
    """Raise if wrappers or frame stacking are set, since a vector environment takes neither."""
    if options.wrappers or options.frame_stack > 1:
        raise PPOError(f"env_options.wrappers and env_options.frame_stack cannot apply to {kind}.")


def _batch_keywords(options: EnvOptions) -> dict[str, Any]:
    """Return the keyword arguments for making a vector environment, with any time limit."""
    limit = {"max_episode_steps": options.max_episode_steps} if options.max_episode_steps else {}
    return {**options.kwargs, **limit}


def _make_pool(name: str, options: EnvOptions, n_envs: int, seed: int, trains: bool) -> VectorEnv:
    """Make an EnvPool vector environment of `n_envs` environments.

    For an evaluation, when `trains` is false, any `reward_clip` or `episodic_life` among the
    keywords is turned off.
    """
    _refuse_wrapping(options, "EnvPool")
    kwargs = {"num_envs": n_envs, "seed": seed // 2, **_batch_keywords(options)}
    if not trains:
        # An evaluation scores whole Atari games, in unclipped points.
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
    """Make a natively vectorised environment of `n_envs` environments.

    `env` is an id with a vector entry point, or a factory that takes `num_envs`.
    """
    _refuse_wrapping(options, "a native batch")
    if factory := factory_of(env):
        batch = adapted(factory(num_envs=n_envs, **_batch_keywords(options)))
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
    if spec and spec.additional_wrappers:
        # `make_vec` refuses such an id. ManiSkill's are batched by `make`.
        return _make_native(functools.partial(gymnasium.make, name), options, n_envs)
    return gymnasium.make_vec(name, n_envs, "vector_entry_point", **_batch_keywords(options))
