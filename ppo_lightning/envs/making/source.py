"""Turns the user's `env` into running environments: probes one, and then makes the rest."""

import contextlib
import copy
import dataclasses
import os
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium
import torch
from gymnasium.vector import SyncVectorEnv

from ppo_lightning.envs.making.driving import make_local_runner, make_subprocess_runner
from ppo_lightning.envs.making.probing import EnvDescription, examine
from ppo_lightning.envs.making.recipe import EnvIdentity, EnvRecipe, env_identities, is_batch
from ppo_lightning.envs.making.wrappers import (
    Watcher,
    refuse_normalizing_wrappers,
    repeatable,
    wrap,
)
from ppo_lightning.envs.multi_agent import MultiAgentSetup
from ppo_lightning.envs.spaces.layout import SpaceLayout, require_same
from ppo_lightning.envs.spaces.leaves import EnvSpaces, MultiAgentSpaces
from ppo_lightning.envs.stepping.base import EnvRunner, require_unused
from ppo_lightning.envs.stepping.restarts import RestartBudget, WorkerError
from ppo_lightning.envs.stepping.workers import EnvProxy, EnvWorker
from ppo_lightning.envs.values import raise_at
from ppo_lightning.errors import PPOError
from ppo_lightning.settings.options import DEFAULT_N_ENVS, EnvOptions, Settings, UpdateOptions
from ppo_lightning.settings.references import importable_name, to_plain


@dataclasses.dataclass(frozen=True)
class StoredEnv:
    """The user's `env` with its spaces from a checkpoint, so that loading a policy makes no env."""

    env: Any
    spaces: EnvSpaces | MultiAgentSpaces


def env_to_plain(env: Any) -> Any:
    """Return `env` in the form that a checkpoint keeps: an id, or `module:name` of a factory."""
    return importable_name(env, ":") or to_plain(env)


class _ProbedEnv(NamedTuple):
    """An environment made early to read its spaces, or its subprocess proxy, kept for reuse.

    `has_drawn` says whether making it drew global random numbers, and so depended on its seed.
    """

    held: Any
    identity: EnvIdentity
    has_drawn: bool
    close: weakref.finalize


def _close(held: Any, maker: int) -> None:
    """Close an environment, but only in the process with the id `maker`, which made it."""
    # A forked process may garbage-collect the `EnvSource` too.
    if os.getpid() == maker:
        held.close()


class EnvSource:
    """Makes a run's environments, and the runners that step them, from the user's `env` setting.

    One environment, with the index and seed `first`, is made early to learn the spaces. It is kept
    for later use where making another may be costly. An instance is used as it is. It is never
    closed, and never copied, since a copy can lose its state.
    """

    def __init__(
        self,
        env: Any,
        settings: Settings,
        first: EnvIdentity,
        setting: str = "env",
        device: str | None = None,
    ) -> None:
        options = settings.env_options
        if options.vectorization == "auto":
            # It is `sync`, except where `open` is given workers.
            options = options.changed({"vectorization": "sync"})
        self.options = options
        self._central, self._first = settings.agents.critic == "central", first
        self._stored = env.spaces if isinstance(env, StoredEnv) else None
        self.env = env.env if isinstance(env, StoredEnv) else env
        self._recipe = EnvRecipe(self.env, options, setting)
        self.is_instance = self._recipe.is_instance
        self._is_made_as_batch = options.vectorization in ("envpool", "native")
        self._is_costly = options.vectorization == "async" or any(
            (settings.n_envs == 1, settings.evaluation.reuse_envs, options.index_key)
        )
        self._probe: EnvDescription | None = None
        self._spare: _ProbedEnv | None = None
        if self._stored is None:
            _check_options(self._recipe)
        self.device = device
        if options.device_key:
            self.use_device(device or _likely_device())

    def use_device(self, device: str) -> None:
        """Make environments on `device` from now on, if `env_options.device_key` is set."""
        if (key := self.options.device_key) and self.options.kwargs.get(key) != device:
            self.release()
            self.options = self.options.changed({"kwargs": {**self.options.kwargs, key: device}})
            self.device, self._recipe = device, self._recipe._replace(options=self.options)

    def __deepcopy__(self, memo: object) -> "EnvSource":
        """Return this same source, so that copying the module never copies an env instance.

        Weight averaging, for example, makes such a copy.
        """
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_spare": None}

    def make_one(self, index: int = 0, **kwargs: Any) -> Any:
        """Make one environment in this process, with `kwargs` added to `env_options.kwargs`."""
        self.release()
        options = self.options.changed(
            {"vectorization": "sync", "kwargs": {**self.options.kwargs, **kwargs}}
        )
        return self._recipe._replace(options=options).make(index, self._first.seed)[0]

    def make_renderable(self, mode: str, index: int = 0) -> Any:
        """Make one environment that renders in `mode`, or raise if it does not support that."""
        try:
            env = self.make_one(index, render_mode=mode)
        except PPOError:
            # A factory need not take the argument, and may have chosen the mode itself.
            env = self.make_one(index)
        refuse_normalizing_wrappers(env)
        if getattr(env, "render_mode", None) != mode or is_batch(env):
            raise PPOError(
                f"Showing the policy needs {self._recipe.setting} to be one environment that "
                f"supports render_mode={mode!r}."
            )
        return env

    @property
    def has_native_batch(self) -> bool:
        """Whether `env` is a Gymnasium id that is registered with a vector entry point."""
        spec = gymnasium.registry.get(str(self.env).rpartition(":")[2])
        return bool(spec and spec.vector_entry_point)

    def probe(self) -> EnvDescription:
        """Return the environment's spaces and time limit, making one at first to read them."""
        if self._probe is None:
            in_a_worker = self.options.vectorization == "async"
            self._probe = self._probe_in_a_worker() if in_a_worker else self._probe_here()
        return self._probe

    def _keep(self, held: Any, has_drawn: bool) -> None:
        """Keep the environment that was made to read the spaces, so that a run can reuse it.

        It is closed if this object is garbage-collected first.
        """
        closer = weakref.finalize(self, _close, held, os.getpid())
        self._spare = _ProbedEnv(held, self._first, has_drawn, closer)

    def _probe_here(self) -> EnvDescription:
        """Make one environment in this process, and return its spaces and time limit.

        The environment is kept for reuse where making another may be costly.
        """
        env, has_drawn = self._recipe.make(*self._first)
        # Check first, because closing the environment would break a runner that is using it.
        require_unused([env], self._recipe.setting)
        probe = examine(env, self._recipe, self._central)
        if not self.is_instance:
            # Keep a factory's vector environment: it has its own size, and some start only once.
            self._keep(env, has_drawn and not probe.batch_size)
            if self._is_made_as_batch or not (self._is_costly or probe.batch_size):
                self.release()
        return probe

    def _probe_in_a_worker(self) -> EnvDescription:
        """Make one environment in a subprocess, and return its spaces and time limit.

        The environment is kept for reuse.
        """
        remote = EnvProxy(EnvWorker(self._recipe, self._first.seed), 0, self._first, None)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(remote.close)
            try:
                has_drawn = remote.ask("make", *self._first)
            except WorkerError as error:
                raise_at(f"the making of {self._recipe.setting}", error)
            probe = remote.ask("examine", self._central)
            on_failure.pop_all()
        self._keep(remote, has_drawn)
        return probe

    def release(self) -> None:
        """Close the environment that was made to read the spaces, if it is still kept for reuse."""
        spare, self._spare = self._spare, None
        if spare:
            spare.close()

    def _take_spare(self, wanted: EnvIdentity) -> Any:
        """Hand over the environment made earlier to read the spaces, or None if it cannot serve.

        It is closed instead if the index and seed `wanted` would give a different environment.
        """
        if (spare := self._spare) is None:
            return None
        is_elsewhere = self.options.index_key and spare.identity.number != wanted.number
        if is_elsewhere or (spare.has_drawn and spare.identity.seed != wanted.seed):
            self.release()
            return None
        self._spare, _ = None, spare.close.detach()
        return spare.held

    def spaces(self) -> EnvSpaces | MultiAgentSpaces:
        """Return the environment's spaces, from a checkpoint if it has not been made yet.

        Without a checkpoint's spaces, one environment is made to read them.
        """
        return self._stored if self._stored and self._probe is None else self.probe().spaces

    @property
    def time_limit(self) -> int | None:
        return self._probe.time_limit if self._probe else None

    @property
    def can_make_extra_envs(self) -> bool:
        """Whether environments are cheap and safe enough to make a few more than were asked for."""
        return not (self._is_costly or self.fixed_n_envs or self.options.max_restarts)

    @property
    def is_batched(self) -> bool:
        return bool(self._probe and self._probe.batch_size)

    @property
    def is_one_simulator(self) -> bool:
        """Whether `env` is a ready-made batch in one simulator, which may allow no second one."""
        return bool(self._probe and self._probe.is_simulator and not self._is_made_as_batch)

    @property
    def simulator_device(self) -> torch.device | None:
        """The device that the simulator says it is on, or is told to use. None if there is none."""
        name = self.device or (self._probe and self._probe.device)
        return torch.device(name) if name and name.startswith(("cpu", "cuda", "mps")) else None

    @property
    def fixed_n_envs(self) -> int | None:
        """The number of environments in an instance or a ready-made vector env, or else None.

        None means that the number can be chosen, or that no environment has been made yet to find
        out.
        """
        if self._probe is None or self._is_made_as_batch:
            return None
        return self._probe.batch_size or (1 if self.is_instance else None)

    def count(self, n_envs: int | None) -> int:
        """Return how many environments each process trains in, given the setting `n_envs`.

        An environment object that the user gave has its own number, which `n_envs` must not
        contradict.
        """
        if self.fixed_n_envs and n_envs not in (None, self.fixed_n_envs):
            raise PPOError(
                f"n_envs is {n_envs}, but {self._recipe.setting} holds {self.fixed_n_envs} "
                "environment(s), and an instance is never copied. Leave n_envs out, or give an id "
                "or a factory."
            )
        return self.fixed_n_envs or n_envs or DEFAULT_N_ENVS

    def open(
        self,
        layout: SpaceLayout,
        multi_agent: MultiAgentSetup | None,
        wanted: Sequence[EnvIdentity],
        update: UpdateOptions | None,
        restarts: RestartBudget,
        n_workers: int = 0,
    ) -> EnvRunner:
        """Make the environments, check their spaces, and return the runner that steps them.

        There is one for each index and seed in `wanted`, unless the user's `env` is an instance or
        a vector environment of a fixed size. `update` holds the PPO update's options if they are
        for training, and is None for an evaluation. With `n_workers`, they run in that many
        subprocesses, whatever the options say.
        """
        options, recipe, probe = self.options, self._recipe, self.probe()
        if n_workers:
            options = options.changed({"vectorization": "async", "n_workers": n_workers})
            recipe = recipe._replace(options=options)
        require_same(
            (multi_agent or layout).spaces, probe.spaces, f"{recipe.setting} {self.env!r:.80}"
        )
        # Without a time limit, a whole episode needs an end.
        needs_an_end = update and options.whole_episodes and not probe.time_limit
        cutoff = options.episode_cutoff if needs_an_end else None
        spare = self._take_spare(wanted[0])
        if options.vectorization == "async":
            envs = make_subprocess_runner(recipe, wanted, spare, layout, multi_agent, cutoff)
        else:
            made = self._make_here(wanted, spare, trains=update is not None)
            envs = make_local_runner(recipe, made, layout, multi_agent, None, cutoff, wanted)
        envs.restarts, envs.time_limit = restarts, envs.time_limit or probe.time_limit
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(envs.close)
            # A constructor may choose its spaces at random, or by its index.
            for number, one in enumerate(() if multi_agent else envs.sub_envs):
                own = EnvSpaces(
                    *(one.call(f"{kind}_space", (), {}) for kind in ("observation", "action"))
                )
                require_same(layout.spaces, own, f"environment {number}")
            on_failure.pop_all()
        return envs

    def shares_a_process(self, count: int) -> bool:
        """Return whether any two of `count` separately made environments would share a process."""
        options = self.options
        processes = (options.n_workers or count) if options.vectorization == "async" else 1
        return processes < count and not (self._is_made_as_batch or self.fixed_n_envs)

    def open_pair(self, layout: SpaceLayout, multi_agent: MultiAgentSetup | None) -> EnvRunner:
        """Return a runner of two environments in one process, to test if they are independent."""
        changes = {"wrappers": [*self.options.wrappers, repeatable], "n_workers": 1}
        recipe = self._recipe._replace(options=self.options.changed(changes))
        wanted = env_identities(2, 0, 0, 1)
        if multi_agent:
            # A fixed player may have a state of its own.
            multi_agent = copy.copy(multi_agent)
            multi_agent.fixed = {}
        if self.options.vectorization == "async":
            return make_subprocess_runner(recipe, wanted, None, layout, multi_agent, None)
        with contextlib.ExitStack() as on_failure:
            made = []
            for identity in wanted:
                made.append(env := recipe.make(*identity)[0])
                require_unused([env], recipe.setting)
                on_failure.callback(env.close)
            envs = make_local_runner(recipe, made, layout, multi_agent)
            on_failure.pop_all()
        return envs

    def watched(self, layout: SpaceLayout, watch: Watcher) -> EnvRunner:
        """Return a runner of one local environment that passes each raw observation to `watch`.

        It lets a hand-written policy, which is a function of raw observations, run episodes.
        """
        self.probe()
        if layout.root:
            raise PPOError(
                "A policy given as a function controls one agent, so it cannot act in a "
                "PettingZoo environment."
            )
        if self._is_made_as_batch:
            raise PPOError(
                "A policy given as a function cannot replay a vector environment's episodes. Set "
                "vectorization to sync."
            )
        if self.is_batched:
            raise PPOError(
                "A policy given as a function cannot replay a VectorEnv's episodes. Give one "
                "environment."
            )
        env = self.make_one(self._first.number)
        return make_local_runner(
            self._recipe, [env], layout, None, watch, env_identities=[self._first]
        )

    def _make_here(self, wanted: Sequence[EnvIdentity], spare: Any, trains: bool) -> list[Any]:
        """Make an environment in this process for each index and seed in `wanted`.

        `spare`, an environment made earlier to read the spaces, serves as the first if it is given.
        """
        made = [spare] if spare else []
        for identity in wanted[
            len(made) : 1 if self._is_made_as_batch or self.fixed_n_envs else None
        ]:
            made.append(self._recipe.make(*identity, len(wanted), trains)[0])
        is_whole = self._is_made_as_batch or self.options.max_restarts
        if type(made[0]) is SyncVectorEnv and not is_whole:
            # Unpack it: on their own, its environments step faster and can be replayed.
            return [wrap(one, self.options) for one in made[0].envs]
        return made

    def drive(
        self,
        env: Any,
        layout: SpaceLayout,
        multi_agent: MultiAgentSetup | None,
        watch: Watcher | None = None,
    ) -> EnvRunner:
        """Return a runner that steps one existing environment, from `make_one`, in this process."""
        return make_local_runner(self._recipe, [env], layout, multi_agent, watch)


def refuse_options_for_instance(recipe: EnvRecipe) -> None:
    """Raise if `env` is an instance, but options are set that say how to make an environment."""
    env, options, setting = recipe
    # A batch drops a spoiled episode without being made again.
    names = ["kwargs", "vectorization", "index_key", "device_key"]
    for name in [*names, *["max_restarts"] * (not is_batch(env))] if recipe.is_instance else ():
        if getattr(options, name) != getattr(EnvOptions(), name):
            raise PPOError(
                f"{setting} is an instance, so env_options.{name} cannot apply to it. Give an id "
                "or a factory."
            )


def _check_options(recipe: EnvRecipe) -> None:
    """Raise if the environment options contradict each other or the kind of `env`."""
    env, options, setting = recipe
    refuse_options_for_instance(recipe)
    for name in ("n_workers", "step_timeout"):
        if getattr(options, name) and options.vectorization != "async":
            raise PPOError(f"env_options.{name} needs env_options.vectorization to be async.")
    if options.vectorization == "envpool" and not isinstance(env, str):
        raise PPOError(f"env_options.vectorization envpool needs {setting} to be an id.")
    for name in ("index_key", "device_key"):
        if (key := getattr(options, name)) in options.kwargs:
            raise PPOError(f"env_options.kwargs holds {key!r}, which is the {name}.")


def _likely_device() -> str:
    """Return the device that a Trainer is likely to give this process, before there is one."""
    return f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
