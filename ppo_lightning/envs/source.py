"""From whatever the user gave as `env` to running environments: `make_wrapped`, then `drive`."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import gymnasium
from gymnasium.vector import SyncVectorEnv

from ppo_lightning.algorithm.randomness import OwnGenerators
from ppo_lightning.algorithm.seeds import Stream, spawn_seeds
from ppo_lightning.envs import batches
from ppo_lightning.envs.contract import Envs, require_unused
from ppo_lightning.envs.games import spaces as game_spaces
from ppo_lightning.envs.games.game import Game, Games
from ppo_lightning.envs.games.roster import Roster
from ppo_lightning.envs.layout import GameSpaces, Layout, Spaces, require_same
from ppo_lightning.envs.local import LocalEnvs
from ppo_lightning.envs.making import is_batch, is_game, make_wrapped
from ppo_lightning.envs.single import SingleEnv
from ppo_lightning.envs.spaces import without
from ppo_lightning.envs.subprocesses import SubprocessEnvs
from ppo_lightning.envs.vector import VectorEnvs
from ppo_lightning.envs.wrappers import (
    Watched,
    Watcher,
    attribute,
    refuse_moving_statistics,
    time_limit_of,
    wrap,
)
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
        # How many environments it comes with, if that cannot be chosen.
        self.own_count: int | None = None
        self._is_made_whole = options.vectorization in ("envpool", "native")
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

    def make_one(self) -> Any:
        """A wrapped environment or game, or a batch if that is what the user has."""
        return make_wrapped(self.env, self.options, self._setting)

    def make_renderable(self) -> Any:
        """One environment that draws into arrays, if it is of a kind that can be asked to."""
        options = dataclasses.replace(self.options, vectorization="sync")
        kwargs = {**options.kwargs, "render_mode": "rgb_array"}
        try:
            env = make_wrapped(self.env, dataclasses.replace(options, kwargs=kwargs), self._setting)
        except PPOError:
            # A factory need not take the argument, and may have chosen the mode itself.
            env = make_wrapped(self.env, options, self._setting)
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

    def probe(self) -> None:
        """Make one environment, to learn its spaces and its time limit."""
        if self._probed:
            return
        env = OwnGenerators().call(self.make_one) if self._is_made_whole else self.make_one()
        refuse_moving_statistics(env)
        # Before it is closed, which would break whatever is using it.
        require_unused([env], self._setting)
        self.is_batched, self.own_count = is_batch(env), 1 if self.is_instance else None
        if is_game(env):
            self._spaces = game_spaces.spaces_of(env, self.options, self._central)
            self.time_limit = self.options.max_episode_steps
        elif self.is_batched:
            observation, action = batches.spaces_of(env)
            self._spaces = Spaces(without(observation, self.options.ignore_keys), action)
            self.time_limit = self.options.max_episode_steps or batches.vector_time_limit(env)
            self.implied_settings = batches.implied_settings(env, self._spaces.observation)
            self.own_count = None if self._is_made_whole else attribute(env, "num_envs")
        else:
            if not (hasattr(env, "observation_space") and hasattr(env, "action_space")):
                raise PPOError(f"{self._setting} must set observation_space and action_space.")
            self._spaces = Spaces(env.observation_space, env.action_space)
            self.time_limit = time_limit_of(env)
        if not self.own_count:
            env.close()
        elif not self.is_instance:
            self._spare = env
        self._probed = True

    def spaces(self) -> Spaces | GameSpaces:
        if self._spaces is None:
            self.probe()
        assert self._spaces is not None
        return self._spaces

    def count(self, n_envs: int | None) -> int:
        """How many environments a process trains in. An instance has its own number."""
        if self.own_count and n_envs not in (None, self.own_count):
            raise PPOError(
                f"n_envs is {n_envs}, but {self._setting} holds {self.own_count} environment(s), "
                "and an instance is never copied. Leave n_envs out, or give an id or a factory."
            )
        return self.own_count or n_envs or DEFAULT_N_ENVS

    def open(
        self,
        layout: Layout,
        roster: Roster | None,
        n_envs: int,
        seed: int,
        update: UpdateOptions | None,
    ) -> Envs:
        """`n_envs` environments, unless they come with their own number.

        `update` is that of the run which trains in them, and None for an evaluation.
        """
        self.probe()
        require_same((roster or layout).spaces, self.spaces(), f"{self._setting} {self.env!r:.80}")
        options, seeds = self.options, spawn_seeds(n_envs, seed, Stream.ENVIRONMENTS)
        # Without a time limit, a whole episode needs an end.
        trains, cutoff = update is not None, update is not None and options.whole_episodes
        make = functools.partial(
            make_wrapped, self.env, options, self._setting, cutoff, n_envs, seed, trains
        )
        if options.vectorization == "async":
            return SubprocessEnvs(make, seeds, layout, options.info_keys, self.time_limit)
        if self._is_made_whole:
            seeds = [seed]
        elif self.own_count:
            seeds = seeds[:1]
        spare, self._spare = self._spare, None
        made = [spare] if spare else [OwnGenerators(one).call(make) for one in seeds]
        if type(made[0]) is SyncVectorEnv and not self._is_made_whole:
            # It is only a list of environments, which step faster and can be replayed on their own.
            made = [wrap(one, options, cutoff) for one in made[0].envs]
        return self.drive(made, layout, roster, bootstraps=bool(update and update.bootstrap))

    def drive(
        self,
        made: Sequence[Any],
        layout: Layout,
        roster: Roster | None,
        watch: Watcher | None = None,
        bootstraps: bool = False,
    ) -> Envs:
        """Take charge of environments, games or one batch. Nothing can `watch` a batch."""
        options, keys, owned = self.options, self.options.info_keys, not self.is_instance
        envs: Envs
        if roster:
            envs = Games([Game(env, roster.spaces, options, watch) for env in made], roster, owned)
        elif is_batch(made[0]):
            takes_seeds = options.vectorization != "envpool"
            envs = VectorEnvs(
                made[0], layout, keys, self.time_limit, owned, bootstraps, takes_seeds
            )
        else:
            copies = [SingleEnv(Watched(env, watch) if watch else env, keys) for env in made]
            envs = LocalEnvs(copies, layout, time_limit_of(made[0]), owned)
        envs.claim(made, self._setting)
        return envs
