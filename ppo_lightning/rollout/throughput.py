"""Tells the user, once, if stepping the environments takes most of a run's time."""

import contextlib
import functools
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ppo_lightning.envs.making.source import EnvSource
from ppo_lightning.envs.spaces.leaves import EnvSpaces
from ppo_lightning.envs.stepping.buffer import ActionChooser, RolloutBuffer
from ppo_lightning.rollout.collector import Act

# Advice is given if stepping takes at least this share of the time.
_BOTTLENECK_SHARE = 2 / 3
# The first rollout compiles kernels and makes environments, so the second is the one to time.
_TIMED_ROLLOUT = 2
# In seconds for each step. Sending a step through a pipe costs about half of this.
_WORTH_A_SUBPROCESS = 2e-4


class ThroughputHint:
    """Times the environments in one rollout, and suggests a speed-up if they are the bottleneck."""

    def __init__(self, source: EnvSource) -> None:
        self._source, self._rollouts = source, 0
        self._began = self._stepping_seconds = 0.0
        # Whether `vectorization: auto` has taken workers, and so done what there is to advise.
        self.has_workers = False

    def begin_rollout(self) -> None:
        self._rollouts, self._began = self._rollouts + 1, time.perf_counter()

    def timing(self, acts: Sequence[Act]) -> Sequence[Act]:
        """Return the action-choosing functions `acts`, with a timer if this is the rollout to time.

        The time between the actor's calls counts as stepping, to show if the environments are the
        bottleneck. Multi-agent ones are not timed, because other players act in that time too.
        """
        if self._rollouts != _TIMED_ROLLOUT or not isinstance(self._source.spaces(), EnvSpaces):
            return acts
        return [functools.partial(self._timed, acts[0])]

    @contextlib.contextmanager
    def _timed(self, act: Act, steps: RolloutBuffer, noise: np.ndarray) -> Iterator[ActionChooser]:
        """Choose actions through `act`, and count the time in between as environment stepping."""

        def choose(when: Any) -> bool:
            self._stepping_seconds += time.perf_counter()
            is_usable = acting.choose(when)
            self._stepping_seconds -= time.perf_counter()
            return is_usable

        with act(steps, noise) as acting:
            self._stepping_seconds -= time.perf_counter()
            yield acting._replace(choose=choose)
            self._stepping_seconds += time.perf_counter()

    def advice(self, steps: int) -> str | None:
        """Return advice if the environments were the bottleneck, or else None.

        Call it after the update on a rollout of that many `steps`.
        """
        share = self._stepping_seconds / (time.perf_counter() - self._began)
        if self._rollouts != _TIMED_ROLLOUT or share < _BOTTLENECK_SHARE or self.has_workers:
            return None
        return f"Stepping the environments takes {share:.0%} of the time. {self._remedy(steps)}"

    def _remedy(self, steps: int) -> str:
        """Return the suggestion that suits how these environments are vectorised."""
        source, setting = self._source, "env_options.vectorization"
        if source.options.vectorization != "sync" or source.is_batched:
            return "More environments (n_envs), with fewer n_steps, may step faster."
        if source.has_native_batch:
            return f"It has a batched implementation: set {setting} to native, with more n_envs."
        if self._stepping_seconds / steps > _WORTH_A_SUBPROCESS:
            return f"To step them on several cores, set {setting} to async."
        return (
            f"Batch it in NumPy and set {setting} to native, or try envpool: see docs/scaling.md."
        )
