"""Subprocesses that hold environments, as their parent sees them.

Gymnasium's `AsyncVectorEnv` waits for all its copies at each step, loses exceptions that do not
pickle, shares the global generators' states between forked workers, and imports the main script in
spawned ones.
"""

import contextlib
import multiprocessing
import os
import pickle
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

import cloudpickle
import psutil

from ppo_lightning.envs.making.recipe import EnvRecipe
from ppo_lightning.envs.stepping.restarts import SharedWorkerError, WorkerError, say
from ppo_lightning.envs.stepping.spawning import pickled_registry, starting_a_process
from ppo_lightning.envs.stepping.worker_process import WorkerException, serve, unpacked
from ppo_lightning.envs.values import raise_at
from ppo_lightning.errors import PPOError

_CLOSING_SECONDS = 10
_CHECK_SECONDS = 0.1
# A call is named once it has taken this long, and this many times the longest one before it.
SILENT_SECONDS, _SILENT_FACTOR = 10.0, 20


def forks() -> bool:
    method = multiprocessing.get_start_method(allow_none=True)
    return (method or multiprocessing.get_all_start_methods()[0]) == "fork"


class EnvWorker:
    """It starts with its first request, and again with the first after its death."""

    def __init__(self, recipe: EnvRecipe, seed: int) -> None:
        self._job: Any = recipe
        if not forks():
            try:
                self._job = cloudpickle.dumps(recipe), pickled_registry()
            except (pickle.PicklingError, TypeError) as error:
                raise PPOError(f"env cannot be sent to a subprocess: {error}.") from error
        self._seed, self._timeout, self._parent = seed, recipe.options.step_timeout, os.getpid()
        self._process: BaseProcess | None = None
        self._pulse = multiprocessing.RawArray("d", 3)
        self._checked = self._since = self._named = self._longest = self._usual = 0.0
        # The environments whose answers are still to come, and those that wait to be taken.
        self.owed: list[int] = []
        self.answers: dict[int, Any] = {}

    def send(self, method: str, calls: Mapping[int, Sequence[Any]]) -> None:
        """Call a method of each of those environments, with its arguments, and do not wait."""
        self.settle()
        if self._process is None:
            self.connection, theirs = multiprocessing.Pipe()
            arguments, self._pulse[:] = (theirs, self._pulse, self._job, self._seed), [0.0] * 3
            # A fork server would hand on the environment variables that it was started with.
            context: Any = multiprocessing.get_context("fork" if forks() else "spawn")
            self._process = process = context.Process(target=serve, args=arguments, daemon=True)
            with starting_a_process(spawns=not forks()):
                process.start()
            theirs.close()
        request = (pickle if method in ("advance", "play") else cloudpickle).dumps((method, calls))
        self.owed, self._checked = list(calls), time.monotonic()
        # If it has died, that shows when its answer is due.
        with contextlib.suppress(ConnectionError):
            self.connection.send_bytes(request)

    def settle(self) -> None:
        if self.owed:
            arrivals([self])

    @property
    def at_work(self) -> int:
        """The number of the environment that was called last."""
        return int(self._pulse[0])

    def receive(self) -> None:
        try:
            answers = pickle.loads(self.connection.recv_bytes())
        except (EOFError, ConnectionError):
            assert self._process is not None
            self._process.join(_CLOSING_SECONDS)
            self._lose(f"its subprocess died (exit code {self._process.exitcode})")
            return
        self.answers |= (
            dict.fromkeys(self.owed, answers) if type(answers) is WorkerException else answers
        )
        self.owed = []

    def check(self, now: float) -> None:
        """Whether one that has not answered has died, has timed out, or is oddly silent."""
        if now - self._checked < _CHECK_SECONDS:
            return
        assert self._process is not None
        (_, stepping, calling), self._checked = self._pulse[:], now
        # A child of the environment's may hold the pipe open after the worker has died.
        if not self._process.is_alive():
            self._lose(f"its subprocess died (exit code {self._process.exitcode})")
        elif self._timeout and stepping:
            if now - stepping > self._timeout:
                self._lose(f"it took longer than env_options.step_timeout, {self._timeout:g} s")
        elif (since := stepping or calling) and since != self._named:
            self._notice_silence(since, now)

    def _notice_silence(self, since: float, now: float) -> None:
        if since != self._since:
            self._since, self._usual = since, self._longest
        self._longest = max(self._longest, now - since)
        if now - since > max(SILENT_SECONDS, _SILENT_FACTOR * self._usual):
            self._named, self._longest = since, self._usual
            say(
                f"Environment {self.at_work} has been silent for {now - since:.0f} s. To give up "
                "on a step or a reset that hangs, set env_options.step_timeout."
            )

    def _lose(self, cause: str) -> None:
        culprit = self.at_work if self.at_work in self.owed else self.owed[0]
        self.answers |= {env: SharedWorkerError() for env in self.owed} | {
            culprit: WorkerError(cause)
        }
        self._kill()

    def _kill(self) -> None:
        process, self._process, self.owed = self._process, None, []
        assert process is not None
        if process.is_alive():
            with contextlib.suppress(psutil.Error):
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
            process.kill()
        process.join()
        self.connection.close()

    def close(self, envs: Sequence[int]) -> None:
        """One that is still at work gets a moment to finish, and may never do so."""
        if self._process is None or os.getpid() != self._parent:
            return
        if self.owed and self.connection.poll(_CHECK_SECONDS):
            self.receive()
        if (process := self._process) and not self.owed:
            self.send("close", dict.fromkeys(envs, ()))
            process.join(_CLOSING_SECONDS)
        if self._process:
            self._kill()


def arrivals(workers: Sequence[EnvWorker], linger: float = 0) -> list[EnvWorker]:
    """Those that have answered or failed: one, and any that follow within `linger` seconds."""
    until = None
    while waiting := [worker for worker in workers if worker.owed]:
        now = time.monotonic()
        if len(waiting) < len(workers):
            until = until or now + linger
            if now >= until:
                break
        ready = wait(
            [one.connection for one in waiting], min((until or now + 1) - now, _CHECK_SECONDS)
        )
        for worker in waiting:
            if worker.connection in ready:
                worker.receive()
            else:
                worker.check(time.monotonic())
    return [worker for worker in workers if not worker.owed]


class EnvProxy:
    """One environment in a `worker`. `served` makes the object that answers for it there."""

    def __init__(
        self, worker: EnvWorker, number: int, identity: tuple[int, int], served: Any
    ) -> None:
        self.worker, self.number, self.identity, self.served = worker, number, identity, served
        self.neighbours = [number]

    def ask(self, method: str, *args: Any) -> Any:
        """The request may have been sent ahead, with those for its neighbours."""
        worker = self.worker
        worker.settle()
        if self.number not in worker.answers:
            worker.send(method, {self.number: args})
            worker.settle()
        return unpacked(worker.answers.pop(self.number))

    def renew(self) -> None:
        self.ask("make", *self.identity)
        self.ask("drive", self.served)

    def call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return self.ask("call", name, args, kwargs)

    def assign(self, name: str, value: Any) -> None:
        self.ask("assign", name, value)

    def attributes(self) -> dict[str, Any]:
        return self.ask("attributes")

    def close(self) -> None:
        self.worker.close(self.neighbours)


R = TypeVar("R", bound=EnvProxy)


def start_remotes(
    kind: type[R],
    recipe: EnvRecipe,
    env_identities: Sequence[tuple[int, int]],
    served: Callable[..., Any],
    first: EnvProxy | None,
) -> list[R]:
    """One for each index and seed, shared out in order. The `first` may exist already."""
    count = min(recipe.options.n_workers or len(env_identities), len(env_identities))
    remotes = list[R]()
    with contextlib.ExitStack() as on_failure:
        for place in range(count):
            envs = [
                *range(
                    place * len(env_identities) // count, (place + 1) * len(env_identities) // count
                )
            ]
            worker = (
                first.worker
                if first and not place
                else EnvWorker(recipe, env_identities[envs[0]][1])
            )
            on_failure.callback(worker.close, envs)
            for env in envs:
                remotes.append(kind(worker, env, env_identities[env], served))
                remotes[-1].neighbours = envs
            if wanted := {env: env_identities[env] for env in envs if env or not first}:
                worker.send("make", wanted)
        for remote in remotes:
            try:
                if remote.number or not first:
                    remote.ask("make")
                remote.ask("drive", served)
            except (Exception, SystemExit) as error:
                raise_at(f"the making of environment {remote.number}", error)
        on_failure.pop_all()
    return remotes
