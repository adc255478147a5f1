"""Restarts failed environments, up to the limit of `env_options.max_restarts`."""

import logging
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn, TypeVar

from ppo_lightning.algorithm.seeds import RandomStream, one_seed
from ppo_lightning.envs.values import explain_unpacking, raise_at
from ppo_lightning.errors import PPOError, SignalExit

T = TypeVar("T")
_LONGEST_PAUSE = 5.0


class WorkerError(PPOError):
    """Raised when an environment's subprocess has died or has timed out."""


class SharedWorkerError(Exception):
    """Raised for an environment whose subprocess died through another environment's fault."""

    def __str__(self) -> str:
        return "The environment was lost when its subprocess died."


def say(message: str) -> None:
    """Log a warning from any process, through Lightning's logger so that it joins that output."""
    logging.getLogger("lightning.pytorch.ppo_lightning").warning(message)


@dataclass
class RestartBudget:
    """Counts one process's environment restarts against the number `allowed` in the run.

    `before` is the whole run's count so far, and `new` counts this process's restarts that are not
    yet part of it.
    """

    allowed: int = 0
    seed: int = 0
    before: int = 0
    new: int = 0

    def recover(self, place: str, error: BaseException, renew: Callable[[int], T]) -> T:
        """Retry `renew`, which recreates a failed environment from a seed, until it succeeds.

        Return its result. Each try gets a fresh seed. `error` is the failure, and `place` says
        where it arose. Each failure uses up one of the run's allowed restarts, and is raised if
        none is left. A `SharedWorkerError`, which is another environment's fault, uses up none.
        """
        failures = 0
        while True:
            if not isinstance(error, SharedWorkerError):
                self._count(place, error)
                # Whatever holds the port or the licence may need a moment to let go.
                time.sleep(min(0.05 * (2**failures - 1), _LONGEST_PAUSE))
                failures += 1
            try:
                return renew(
                    one_seed(self.seed, RandomStream.RESTARTS, zlib.crc32(place.encode()), failures)
                )
            except (Exception, SystemExit) as again:
                error, place = again, f"the restart after {place}" if failures == 1 else place

    def give_up(self, place: str, error: BaseException) -> NoReturn:
        """Raise an environment's `error`, with the advice to set `env_options.max_restarts`."""
        raise_at(place, error, "To go on with a new one, set env_options.max_restarts.")

    def _count(self, place: str, error: BaseException) -> None:
        """Count and log a failed environment's restart, or raise if none is left or would help."""
        error = explain_unpacking(error)
        # A new environment would return the same invalid value, so a restart would not help.
        is_ours = isinstance(error, PPOError) and not isinstance(error, WorkerError)
        if is_ours or isinstance(error, SignalExit):
            raise_at(place, error)
        if not self.allowed:
            self.give_up(place, error)
        cause = str(error) if isinstance(error, WorkerError) else f"it raised {error!r:.200}"
        try:
            self.spend(place, cause, "It is made anew")
        except PPOError as exhausted:
            raise exhausted from error

    def spend(self, place: str, cause: str, consequence: str) -> None:
        """Count one failure against the allowed restarts and log it, or raise if none is left."""
        if (count := self.before + self.new + 1) > self.allowed:
            raise PPOError(
                f"At {place}, {cause}, and the run has used all {self.allowed:,} of "
                "env_options.max_restarts. To go on, raise that and resume."
            )
        self.new += 1
        say(f"At {place}, {cause}. {consequence}: restart {count} of {self.allowed:,}.")
