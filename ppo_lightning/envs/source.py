"""From whatever the user gave as `env` to running environments."""

import dataclasses
import importlib
import warnings
from typing import Any

import gymnasium
from gymnasium.vector import SyncVectorEnv, VectorEnv

from ppo_lightning.config import DEFAULT_N_ENVS, EnvOptions
from ppo_lightning.envs.contract import Envs
from ppo_lightning.envs.layout import Layout, Spaces
from ppo_lightning.envs.local import LocalEnvs
from ppo_lightning.envs.making import make, naming, time_limit_of, warn_of_lost_statistics, wrap
from ppo_lightning.envs.subprocesses import SubprocessEnvs
from ppo_lightning.envs.vector import VectorEnvs
from ppo_lightning.errors import PPOError
from ppo_lightning.references import importable_name, to_plain


@dataclasses.dataclass(frozen=True)
class StoredEnv:
    """An `env` whose spaces a checkpoint already knows, so that loading need not make it."""

    env: Any
    spaces: Spaces


def env_to_plain(env: Any) -> Any:
    """What a checkpoint keeps: an id, or `module:name` of a factory."""
    return importable_name(env, ":") or to_plain(env)


class EnvSource:
    """An instance is used as it is: never copied, since a copy can lose its state, nor closed."""

    def __init__(self, env: Any, options: EnvOptions, setting: str = "env") -> None:
        self._spaces = env.spaces if isinstance(env, StoredEnv) else None
        self.env = env.env if isinstance(env, StoredEnv) else env
        self.options, self._setting = options, setting
        self.is_instance = not (isinstance(self.env, str) or callable(self.env))
        self._probed = False
        self.time_limit: int | None = None
        self._n_given: int | None = None
        # A factory's VectorEnv waits here for its first use: some simulators start only once.
        self._spare: VectorEnv | None = None
        if self.is_instance and (options.kwargs or options.vectorization != "sync"):
            raise PPOError(
                f"{setting} is an instance, so env_options.kwargs and env_options.vectorization "
                "cannot apply to it. Give an id or a factory."
            )
        if options.vectorization == "envpool" and not isinstance(self.env, str):
            raise PPOError(f"env_options.vectorization envpool needs {setting} to be an id.")

    def make_one(self, cutoff: bool = False, **extra_kwargs: Any) -> Any:
        """A wrapped `Env`, or a `VectorEnv` if that is what the user has."""
        with naming(self._setting, self.env):
            env = self.env if self.is_instance else make(self.env, self.options, **extra_kwargs)
            if not isinstance(env, VectorEnv):
                return wrap(env, self.options, cutoff)
        self._refuse_wrapping("a VectorEnv")
        if self.options.max_episode_steps or self.options.vectorization != "sync":
            raise PPOError(
                "env_options.max_episode_steps and env_options.vectorization cannot apply to a "
                "VectorEnv. Set them where you make it."
            )
        return env

    def make_renderable(self) -> gymnasium.Env:
        """One environment that draws into arrays, if it is of a kind that can be asked to."""
        options = dataclasses.replace(self.options, vectorization="sync")
        source = EnvSource(self.env, options, self._setting)
        try:
            env = source.make_one(render_mode="rgb_array")
        except PPOError:
            # A factory need not take the argument, and may have chosen the mode itself.
            env = source.make_one()
        if getattr(env, "render_mode", None) != "rgb_array" or isinstance(env, VectorEnv):
            raise PPOError(
                f"Recording needs {self._setting} to be one environment that supports "
                "render_mode='rgb_array'."
            )
        return env

    def _make_pool(self, n_envs: int, seed: int) -> VectorEnv:
        self._refuse_wrapping("EnvPool")
        kwargs = {"num_envs": n_envs, "seed": seed // 2, **self.options.kwargs}
        if self.options.max_episode_steps:
            kwargs["max_episode_steps"] = self.options.max_episode_steps
        with naming(self._setting, self.env):
            envpool = importlib.import_module("envpool")
            if self.env not in envpool.list_all_envs():
                raise PPOError(
                    f"EnvPool has no {self.env!r}; envpool.list_all_envs() lists its ids."
                )
            pool = envpool.make_gymnasium(self.env, **kwargs)
        # It builds its spaces at first use, from bounds that Gymnasium warns about.
        with warnings.catch_warnings(action="ignore"):
            _ = pool.single_observation_space, pool.single_action_space
        return pool

    def _refuse_wrapping(self, kind: str) -> None:
        if self.options.wrappers or self.options.frame_stack > 1:
            raise PPOError(
                f"env_options.wrappers and env_options.frame_stack cannot apply to {kind}."
            )

    def probe(self) -> None:
        """Make one environment, to learn its spaces and its time limit."""
        if self._probed:
            return
        pooled = self.options.vectorization == "envpool"
        env: Any = self._make_pool(1, 0) if pooled else self.make_one()
        warn_of_lost_statistics(env)
        if isinstance(env, VectorEnv):
            self._spaces = Spaces(env.single_observation_space, env.single_action_space)
            self.time_limit = _vector_time_limit(env)
            self._n_given = None if pooled else env.num_envs
        else:
            if not (hasattr(env, "observation_space") and hasattr(env, "action_space")):
                raise PPOError(f"{self._setting} must set observation_space and action_space.")
            self._spaces = Spaces(env.observation_space, env.action_space)
            self.time_limit = time_limit_of(env)
            self._n_given = 1 if self.is_instance else None
        if not self.is_instance:
            if self._n_given:
                self._spare = env
            else:
                env.close()
        self._probed = True

    def spaces(self) -> Spaces:
        if self._spaces is None:
            self.probe()
        assert self._spaces is not None
        return self._spaces

    def count(self, n_envs: int | None) -> int:
        """How many environments a process trains in. An instance has its own number."""
        if self._n_given and n_envs not in (None, self._n_given):
            raise PPOError(
                f"n_envs is {n_envs}, but {self._setting} holds {self._n_given} environment(s), "
                "and an instance is never copied. Leave n_envs out, or give an id or a factory."
            )
        return self._n_given or n_envs or DEFAULT_N_ENVS

    def open(self, layout: Layout, n_envs: int, seed: int, cutoff: bool) -> Envs:
        """`n_envs` environments, unless they come with their own number.

        With `cutoff`, episodes end at `episode_cutoff` if they have no time limit.
        """
        self.probe()
        layout.require_same(self.spaces(), f"{self._setting} {self.env!r:.80}")
        common = layout, self.options.info_keys, self.time_limit
        owned = not self.is_instance
        if self.options.vectorization == "envpool":
            return _PoolEnvs(self._make_pool(n_envs, seed), *common, owned)
        if self.options.vectorization == "async":
            return SubprocessEnvs(lambda: self.make_one(cutoff), n_envs, *common)
        env, self._spare = self._spare or self.make_one(cutoff), None
        if type(env) is SyncVectorEnv:
            # It is only a list of environments, which step faster and can be replayed on their own.
            return LocalEnvs([wrap(one, self.options, cutoff) for one in env.envs], *common, owned)
        if isinstance(env, VectorEnv):
            return VectorEnvs(env, *common, owned)
        others = [self.make_one(cutoff) for _ in range(n_envs - 1 if owned else 0)]
        if any(other.unwrapped is env.unwrapped for other in others):
            raise PPOError(
                f"The factory given as {self._setting} returns the same environment each time. Let "
                "it make a new one, or pass the instance itself."
            )
        return LocalEnvs([env, *others], *common, owned)


class _PoolEnvs(VectorEnvs):
    def _reset_all(self, seeds: list[int]) -> Any:
        # EnvPool is seeded when it is made.
        return self._env.reset()


def _vector_time_limit(env: Any) -> int | None:
    inner = getattr(env.unwrapped, "envs", [None])[0]
    if isinstance(inner, gymnasium.Env):
        return time_limit_of(inner)
    # EnvPool's spec keeps it under `config`.
    spec = getattr(env.spec, "config", env.spec)
    return getattr(spec, "max_episode_steps", None)
