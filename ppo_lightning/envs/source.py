"""From whatever the user gave as `env` to running environments."""

import dataclasses
import functools
from typing import Any

import gymnasium
from gymnasium.vector import SyncVectorEnv, VectorEnv

from ppo_lightning.algorithm.randomness import OwnGenerators
from ppo_lightning.algorithm.seeds import Stream, spawn_seeds
from ppo_lightning.envs import batches
from ppo_lightning.envs.contract import Envs, require_unused
from ppo_lightning.envs.games import spaces as game_spaces
from ppo_lightning.envs.games.batch import Games
from ppo_lightning.envs.games.game import Game
from ppo_lightning.envs.games.kinds import is_game
from ppo_lightning.envs.games.roster import Roster
from ppo_lightning.envs.layout import GameSpaces, Layout, Spaces, require_same
from ppo_lightning.envs.local import LocalEnvs
from ppo_lightning.envs.making import (
    is_batch,
    make_wrapped,
    naming,
    refuse_moving_statistics,
    time_limit_of,
    wrap,
)
from ppo_lightning.envs.making_batches import make_native, make_pool
from ppo_lightning.envs.single import SingleEnv
from ppo_lightning.envs.spaces import without
from ppo_lightning.envs.subprocesses import SubprocessEnvs
from ppo_lightning.envs.vector import VectorEnvs
from ppo_lightning.errors import PPOError
from ppo_lightning.settings.options import DEFAULT_N_ENVS, EnvOptions, UpdateOptions
from ppo_lightning.settings.references import importable_name, to_plain


@dataclasses.dataclass(frozen=True)
class StoredEnv:
    """An `env` whose spaces a checkpoint already knows, so that loading need not make it."""

    env: Any
    spaces: Spaces | GameSpaces


def env_to_plain(env: Any) -> Any:
    """What a checkpoint keeps: an id, or `module:name` of a factory."""
    return importable_name(env, ":") or to_plain(env)


class EnvSource:
    """An instance is used as it is: never copied, since a copy can lose its state, nor closed.

    With `central`, the spaces of several agents include that of their state.
    """

    def __init__(
        self, env: Any, options: EnvOptions, setting: str = "env", central: bool = False
    ) -> None:
        self._central = central
        self._spaces = env.spaces if isinstance(env, StoredEnv) else None
        self.env = env.env if isinstance(env, StoredEnv) else env
        self.options, self._setting = options, setting
        self.is_instance = not (isinstance(self.env, str) or callable(self.env))
        self._probed = self.is_batched = False
        self.time_limit: int | None = None
        self.implied_settings: dict[str, Any] = {}
        self._n_given: int | None = None
        # A factory's VectorEnv waits here for its first use: some simulators start only once.
        self._spare: Any = None
        if self.is_instance and (options.kwargs or options.vectorization != "sync"):
            raise PPOError(
                f"{setting} is an instance, so env_options.kwargs and env_options.vectorization "
                "cannot apply to it. Give an id or a factory."
            )
        if options.vectorization == "envpool" and not isinstance(self.env, str):
            raise PPOError(f"env_options.vectorization envpool needs {setting} to be an id.")

    def __deepcopy__(self, memo: object) -> "EnvSource":
        """A copy of the module, such as weight averaging makes, must not copy an instance."""
        return self

    def make_one(self, cutoff: bool = False, **extra_kwargs: Any) -> Any:
        """A wrapped `Env`, or a batch of environments if that is what the user has."""
        env = make_wrapped(self.env, self.options, self._setting, cutoff, **extra_kwargs)
        if is_batch(env):
            self._refuse_wrapping("a VectorEnv")
            if self.options.max_episode_steps or self.options.vectorization != "sync":
                raise PPOError(
                    "env_options.max_episode_steps and env_options.vectorization cannot apply to a "
                    "VectorEnv. Set them where you make it."
                )
        return env

    def make_renderable(self) -> Any:
        """One environment that draws into arrays, if it is of a kind that can be asked to."""
        options = dataclasses.replace(self.options, vectorization="sync")
        source = EnvSource(self.env, options, self._setting)
        try:
            env = source.make_one(render_mode="rgb_array")
        except PPOError:
            # A factory need not take the argument, and may have chosen the mode itself.
            env = source.make_one()
        refuse_moving_statistics(env)
        if getattr(env, "render_mode", None) != "rgb_array" or is_batch(env):
            raise PPOError(
                f"Recording needs {self._setting} to be one environment that supports "
                "render_mode='rgb_array'."
            )
        return env

    @property
    def has_native_batch(self) -> bool:
        spec = gymnasium.registry.get(str(self.env).rpartition(":")[2])
        return bool(spec and spec.vector_entry_point)

    def _make_batch(self, n_envs: int, seed: int, trains: bool) -> VectorEnv:
        is_pool = self.options.vectorization == "envpool"
        self._refuse_wrapping("EnvPool" if is_pool else "a native batch")
        with naming(self._setting, self.env):
            if is_pool:
                return make_pool(self.env, self.options, n_envs, seed, trains)
            return OwnGenerators(seed).call(make_native, self.env, self.options, n_envs)

    def _refuse_wrapping(self, kind: str) -> None:
        if self.options.wrappers or self.options.frame_stack > 1:
            raise PPOError(
                f"env_options.wrappers and env_options.frame_stack cannot apply to {kind}."
            )

    def probe(self) -> None:
        """Make one environment, to learn its spaces and its time limit."""
        if self._probed:
            return
        pooled = self.options.vectorization in ("envpool", "native")
        env: Any = self._make_batch(1, 0, trains=False) if pooled else self.make_one()
        refuse_moving_statistics(env)
        # Before it is closed, which would break whatever is using it.
        require_unused([env], self._setting)
        self.is_batched = is_batch(env)
        if is_game(env):
            self._spaces = game_spaces.spaces_of(env, self.options, self._central)
            self.time_limit = self.options.max_episode_steps
            self._n_given = 1 if self.is_instance else None
        elif self.is_batched:
            observation, action = batches.spaces_of(env)
            self._spaces = Spaces(without(observation, self.options.ignore_keys), action)
            self.time_limit = self.options.max_episode_steps or batches.vector_time_limit(env)
            self.implied_settings = batches.implied_settings(env, self._spaces.observation)
            self._n_given = None if pooled else batches.attribute(env, "num_envs")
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

    def spaces(self) -> Spaces | GameSpaces:
        if self._spaces is None:
            self.probe()
        assert self._spaces is not None
        return self._spaces

    @property
    def own_count(self) -> int | None:
        """How many environments it comes with, if that cannot be chosen."""
        return self._n_given

    def count(self, n_envs: int | None) -> int:
        """How many environments a process trains in. An instance has its own number."""
        if self._n_given and n_envs not in (None, self._n_given):
            raise PPOError(
                f"n_envs is {n_envs}, but {self._setting} holds {self._n_given} environment(s), "
                "and an instance is never copied. Leave n_envs out, or give an id or a factory."
            )
        return self._n_given or n_envs or DEFAULT_N_ENVS

    def open(self, layout: Layout, n_envs: int, seed: int, update: UpdateOptions | None) -> Envs:
        """`n_envs` environments, unless they come with their own number.

        `update` is that of the run which trains in them, and None for an evaluation.
        """
        self.probe()
        require_same(layout.spaces, self.spaces(), f"{self._setting} {self.env!r:.80}")
        options, owned, limit = self.options, not self.is_instance, self.time_limit
        # Without a time limit, a whole episode needs an end.
        cutoff, bootstraps = (
            bool(update and options.whole_episodes),
            bool(update and update.bootstrap),
        )
        keys, seeds = options.info_keys, spawn_seeds(n_envs, seed, Stream.ENVIRONMENTS)
        if options.vectorization in ("envpool", "native"):
            kind = _PoolEnvs if options.vectorization == "envpool" else VectorEnvs
            pool = self._make_batch(n_envs, seed, trains=update is not None)
            return kind(pool, layout, keys, limit, owned, bootstraps)
        if options.vectorization == "async":
            make = functools.partial(make_wrapped, self.env, options, self._setting, cutoff)
            return SubprocessEnvs(make, seeds, layout, keys, limit)
        first, self._spare = (
            self._spare or OwnGenerators(seeds[0]).call(self.make_one, cutoff),
            None,
        )
        if type(first) is SyncVectorEnv:
            # It is only a list of environments, which step faster and can be replayed on their own.
            made = [wrap(one, options, cutoff) for one in first.envs]
        elif is_batch(first):
            batch = VectorEnvs(first, layout, keys, limit, owned, bootstraps)
            batch.claim([first], self._setting)
            return batch
        else:
            others = seeds[1:] if owned else []
            made = [first, *(OwnGenerators(one).call(self.make_one, cutoff) for one in others)]
        envs = LocalEnvs([SingleEnv(env, keys) for env in made], layout, limit, owned)
        envs.claim(made, self._setting)
        return envs

    def open_games(self, roster: Roster, n_envs: int, seed: int, cutoff: bool = False) -> Games:
        """With `cutoff`, an episode that has no time limit ends at `episode_cutoff`."""
        self.probe()
        require_same(roster.spaces, self.spaces(), f"{self._setting} {self.env!r:.80}")
        limit = self.time_limit or (self.options.episode_cutoff if cutoff else None)
        seeds = spawn_seeds(1 if self.is_instance else n_envs, seed, Stream.ENVIRONMENTS)
        made = [OwnGenerators(one).call(self.make_one) for one in seeds]
        return Games([Game(env, roster.spaces, limit) for env in made], not self.is_instance)


class _PoolEnvs(VectorEnvs):
    def _reset_all(self, seeds: list[int]) -> Any:
        # EnvPool is seeded when it is made.
        return self._env.reset()
