"""Decides whether `env_options.vectorization: auto` steps the environments in subprocesses."""

import contextlib
import functools
import json
import statistics
import time
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

from ppo_lightning.algorithm.randomness import seeded_globals
from ppo_lightning.envs.making.source import EnvSource
from ppo_lightning.envs.stepping.base import EnvRunner
from ppo_lightning.envs.stepping.buffer import ActionChooser, RolloutBuffer
from ppo_lightning.envs.stepping.workers import forks
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.behaviours import BehaviourPolicy, at_random
from ppo_lightning.rollout.independence import RunEpisodes
from ppo_lightning.settings.options import Settings

# The seconds that a step must take for workers to pay: if each has a copy of the actor and
# collects by itself, and if each step needs a message.
_WITH_OWN_ACTORS, _WITH_MESSAGES = 5e-5, 3e-4
# The seconds that a run must spend on its environments, to make up for starting the workers.
_AFTER_FORKING, _AFTER_SPAWNING = 1.0, 20.0
_TIMED_STEPS = 24


def can_move_to_workers(source: EnvSource) -> bool:
    """Return whether the environment is wholly described by text, so that a worker's is the same.

    An object of the user's, such as a class or a list among the keywords, may be how the main
    process steers its environments, and a worker would only have a copy.
    """
    env, options = source.env, source.options
    if not (isinstance(env, str) and source.can_make_extra_envs) or options.device_key:
        return False
    spec = gymnasium.registry.get(env.rpartition(":")[2])
    registered = [_home_of(spec.entry_point), spec.kwargs] if spec else []
    try:
        text = json.dumps([env, dict(options.kwargs), options.wrappers, registered])
    except (TypeError, ValueError):
        return False
    return "__main__" not in text


def _home_of(entry_point: Any) -> Any:
    """Return the module that defines a registered entry point, and any arguments bound to it."""
    if isinstance(entry_point, functools.partial):
        return _home_of(entry_point.func), entry_point.args, entry_point.keywords
    return entry_point.__module__ if callable(entry_point) else entry_point


def can_act_in_workers(policy: Policy, settings: Settings) -> bool:
    """Return whether a single agent's workers are likely to get copies of the fused actor."""
    is_fused = policy.device.type == "cpu" and settings.engine != "torch"
    return is_fused and not (policy.layout.observations.sets or settings.env_options.max_restarts)


def workers_pay(seconds: float, n_steps: int, have_own_actors: bool) -> bool:
    """Return whether workers speed up `n_steps` environment steps that each take `seconds`."""
    least = _WITH_OWN_ACTORS if have_own_actors and forks() else _WITH_MESSAGES
    return seconds > least and seconds * n_steps > (_AFTER_FORKING if forks() else _AFTER_SPAWNING)


def time_a_step(envs: EnvRunner, run_episodes: RunEpisodes, n_groups: int) -> float:
    """Return the median seconds of a few random steps in one environment.

    It returns 0 for an environment that computes on other threads, since that uses the cores
    already, and a forked worker would wait for ever for threads that it does not have.
    """
    seconds, rng, chosen_at = list[float](), np.random.default_rng(0), 0.0

    @contextlib.contextmanager
    def begin(steps: RolloutBuffer) -> Iterator[ActionChooser]:
        def choose(when: Any) -> bool:
            nonlocal chosen_at
            if chosen_at:
                seconds.append(time.perf_counter() - chosen_at)
            is_usable, chosen_at = acting.choose(when), time.perf_counter()
            return is_usable

        with at_random(rng).begin(steps) as acting:
            yield ActionChooser(choose, in_step=True)

    on_others = time.thread_time() - time.process_time()
    with seeded_globals(0):
        while len(seconds) < _TIMED_STEPS / 2:
            run_episodes(envs, [BehaviourPolicy(begin)] * n_groups, [len(seconds)], _TIMED_STEPS)
    on_others += time.process_time() - time.thread_time()
    return 0.0 if on_others > sum(seconds) / 10 else statistics.median(seconds)
