"""Starts, calls and monitors the subprocesses that hold environments, from the parent's side.

Gymnasium's `AsyncVectorEnv` is not used, because it waits for all its sub-environments at each
step, loses exceptions that do not pickle, shares the states of the global random number generators
between forked workers, and imports the main script in spawned ones.
"""

import contextlib
import gc
import multiprocessing
import os
import pickle
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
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
# A call gets a warning once it has taken this long, and this many times the longest one before it.
SILENT_SECONDS, _SILENT_FACTOR = 10.0, 20


def forks() -> bool:
    """Return whether `multiprocessing` starts processes by forking."""
    method = multiprocessing.get_start_method(allow_none=True)
    return (method or multiprocessing.get_all_start_methods()[0]) == "fork"


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Pause Python's garbage collector while an environment subprocess is started.

    A forked child must not collect the parent's objects before it has called `gc.freeze`.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class EnvWorker:
    """The parent's handle on one subprocess that holds some environments.

    The subprocess starts at the first request, and starts again at the first request after it dies.
    """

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
        self._checked = self._since = self._warned_since = self._longest = self._usual = 0.0
        # The environments whose answers are still to come, and the answers not yet fetched.
        self.pending: list[int] = []
        self.answers: dict[int, Any] = {}

    def send(self, method: str, calls: Mapping[int, Sequence[Any]]) -> None:
        """Ask the subprocess to call `method` for some environments, and do not await the answer.

        `calls` maps each environment's number to its arguments.
        """
        self.settle()
        if self._process is None:
            self.connection, theirs = multiprocessing.Pipe()
            arguments, self._pulse[:] = (theirs, self._pulse, self._job, self._seed), [0.0] * 3
            # A fork server would hand on the environment variables that it was started with.
            context: Any = multiprocessing.get_context("fork" if forks() else "spawn")
            self._process = process = context.Process(target=serve, args=arguments, daemon=True)
            with starting_a_process(spawns=not forks()), _without_garbage_collection():
                process.start()
            theirs.close()
        request = (pickle if method in ("advance", "play") else cloudpickle).dumps((method, calls))
        self.pending, self._checked = list(calls), time.monotonic()
        # If the subprocess has died, that is noticed while waiting for its answer.
        with contextlib.suppress(ConnectionError):
            self.connection.send_bytes(request)

    def settle(self) -> None:
        """Wait until any pending request has been answered or has failed."""
        if self.pending:
            arrivals([self])

    @property
    def at_work(self) -> int:
        """The number of the environment that the subprocess called last."""
        return int(self._pulse[0])

    def receive(self) -> None:
        """Read the subprocess's reply into `answers`, or record that the subprocess has died."""
        try:
            answers = pickle.loads(self.connection.recv_bytes())
        except (EOFError, ConnectionError):
            assert self._process is not None
            self._process.join(_CLOSING_SECONDS)
            self._fail_pending(f"its subprocess died (exit code {self._process.exitcode})")
            return
        self.answers |= (
            dict.fromkeys(self.pending, answers) if type(answers) is WorkerException else answers
        )
        self.pending = []

    def check(self, now: float) -> None:
        """Check whether a subprocess that has not answered has died, timed out or seems to hang."""
        if now - self._checked < _CHECK_SECONDS:
            return
        assert self._process is not None
        (_, stepping, calling), self._checked = self._pulse[:], now
        # A child of the environment's may hold the pipe open after the worker has died.
        if not self._process.is_alive():
            self._fail_pending(f"its subprocess died (exit code {self._process.exitcode})")
        elif self._timeout and stepping:
            if now - stepping > self._timeout:
                self._fail_pending(
                    f"it took longer than env_options.step_timeout, {self._timeout:g} s"
                )
        elif (since := stepping or calling) and since != self._warned_since:
            self._warn_if_hanging(since, now)

    def _warn_if_hanging(self, since: float, now: float) -> None:
        """Warn, once for each call, if a call is taking far longer than any before it."""
        if since != self._since:
            self._since, self._usual = since, self._longest
        self._longest = max(self._longest, now - since)
        if now - since > max(SILENT_SECONDS, _SILENT_FACTOR * self._usual):
            self._warned_since, self._longest = since, self._usual
            say(
                f"Environment {self.at_work} has been silent for {now - since:.0f} s. To give up "
                "on a step or a reset that hangs, set env_options.step_timeout."
            )

    def _fail_pending(self, cause: str) -> None:
        """Kill the subprocess, and record an error as the answer of each pending environment.

        The environment that was running gets a `WorkerError`, and the others a `SharedWorkerError`.
        """
        culprit = self.at_work if self.at_work in self.pending else self.pending[0]
        self.answers |= {env: SharedWorkerError() for env in self.pending} | {
            culprit: WorkerError(cause)
        }
        self._kill()

    def _kill(self) -> None:
        """Kill the subprocess and its children, and close the pipe."""
        process, self._process, self.pending = self._process, None, []
        assert process is not None
        if process.is_alive():
            with contextlib.suppress(psutil.Error):
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
            process.kill()
        process.join()
        self.connection.close()

    def close(self, envs: Sequence[int]) -> None:
        """Close the environments `envs`, and end the subprocess.

        A busy subprocess gets only a moment to answer before it is killed, since it may never do
        so.
        """
        if self._process is None or os.getpid() != self._parent:
            return
        if self.pending and self.connection.poll(_CHECK_SECONDS):
            self.receive()
        if (process := self._process) and not self.pending:
            self.send("close", dict.fromkeys(envs, ()))
            process.join(_CLOSING_SECONDS)
        if self._process:
            self._kill()


def arrivals(workers: Sequence[EnvWorker], linger: float = 0) -> list[EnvWorker]:
    """Wait until one of the environment subprocesses answers or fails, and return those that have.

    After the first, the others get up to `linger` more seconds.
    """
    until = None
    while waiting := [worker for worker in workers if worker.pending]:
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
    return [worker for worker in workers if not worker.pending]


class EnvProxy:
    """The main process's proxy for one environment in a worker subprocess.

    `served` is called in the subprocess, to make the object that answers this environment's
    requests. `neighbours` are the numbers of all the environments in the same worker.
    """

    def __init__(
        self, worker: EnvWorker, number: int, identity: tuple[int, int], served: Any
    ) -> None:
        self.worker, self.number, self.identity, self.served = worker, number, identity, served
        self.neighbours = [number]

    def ask(self, method: str, *args: Any) -> Any:
        """Call `method` for this environment in the subprocess, and return its result or raise.

        If the request was already sent, along with those of the worker's other environments, this
        only fetches the answer.
        """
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
    """Make environments in worker subprocesses, and return a proxy of class `kind` for each.

    There is one environment for each index and seed in `env_identities`, and they are divided among
    the workers in order. `first` is the proxy of environment 0, if that exists already.
    """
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
