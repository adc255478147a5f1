"""A pool of worker processes that share this machine's cores, and end with their parent."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import logging
import multiprocessing
import os
import pickle
import signal
import threading
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import psutil
import torch
from tqdm import std
from tqdm.auto import tqdm

from ppo_lightning.envs.stepping.spawning import (
    end_with_the_parent,
    pickled_registry,
    register,
    starting_a_process,
)
from ppo_lightning.envs.stepping.worker_process import WorkerException
from ppo_lightning.errors import DivergedError, PPOError
from ppo_lightning.rollout.cores import JOBS_VARIABLE

# A fork would inherit thread pools that no longer have their threads.
_START_METHOD = "spawn"
# How long a run that is told to stop has to save its checkpoint.
_SAVING_SECONDS = 20
_ATTEMPTS = 3


@dataclasses.dataclass(frozen=True)
class _Job:
    """A pickled function call for a worker, with a key for its result and a name for messages."""

    key: Any
    name: str
    call: bytes
    attempt: int = 1


class JobPool:
    """Runs function calls in up to `jobs` worker processes, and retries those that fail.

    Each process has an executor of its own, so that its death ends no other process's run.
    """

    def __init__(self, jobs: int, make: Callable[[], concurrent.futures.Executor]) -> None:
        self._jobs, self._make = jobs, make
        self._waiting: collections.deque[_Job] = collections.deque()
        self._idle: list[concurrent.futures.Executor] = []
        self._busy: dict[concurrent.futures.Future, tuple[_Job, concurrent.futures.Executor]] = {}

    def submit(self, key: Any, name: str, function: Callable[..., Any], *arguments: Any) -> None:
        """Queue a call, which `wait` starts. `key` identifies its outcome, and `name` is printed.

        It is pickled with cloudpickle, so lambdas and classes from a script or a notebook work.
        """
        try:
            self._waiting.append(_Job(key, name, cloudpickle.dumps((function, arguments))))
        except (pickle.PicklingError, TypeError) as error:
            raise PPOError(f"The config cannot be sent to another process: {error}.") from error

    def outcomes(self) -> Iterator[tuple[Any, Any]]:
        """Yield the key and the outcome of each call as it ends, until none is left."""
        while self._waiting or self._busy:
            yield from self.wait()

    def wait(self, timeout: float | None = None) -> list[tuple[Any, Any]]:
        """Start queued calls, wait for one to end, and return the (key, outcome) of those that did.

        An outcome is what the call returned, or the `Exception` that it raised. Any error but
        divergence may be transient, so the call is first tried again.
        """
        while self._waiting and len(self._busy) < self._jobs:
            self._begin(self._waiting.popleft())
        ended, first = [], concurrent.futures.FIRST_COMPLETED
        for future in concurrent.futures.wait(self._busy, timeout, first).done:
            task, executor = self._busy.pop(future)
            self._idle.append(executor)
            outcome = _outcome_of(future)
            tries_again = is_fault(outcome) and task.attempt < _ATTEMPTS
            if isinstance(outcome, Exception):
                end = "hit an error, and is tried again" if tries_again else "failed"
                tqdm.write(f"{task.name} {end}. {cause_of(outcome)}")
            if tries_again:
                self._waiting.append(dataclasses.replace(task, attempt=task.attempt + 1))
            else:
                ended.append((task.key, outcome))
        return ended

    def _begin(self, task: _Job) -> None:
        """Start a job in an idle or a new process, replacing a process that has died."""
        executor = self._idle.pop() if self._idle else self._make()
        try:
            with starting_a_process(spawns=True):
                self._busy[executor.submit(_call, task.call)] = task, executor
        except concurrent.futures.BrokenExecutor:
            executor.shutdown()
            self._begin(task)

    def close(self) -> None:
        """Shut down every worker process."""
        for executor in [*self._idle, *(executor for _, executor in self._busy.values())]:
            executor.shutdown(cancel_futures=True)


def is_fault(outcome: Any) -> bool:
    """Return whether an outcome is an error other than divergence.

    Unlike divergence, such an error says nothing about the settings.
    """
    return isinstance(outcome, Exception) and not isinstance(outcome, DivergedError)


def cause_of(error: Exception) -> str:
    """Return an error's message, with the name of its type unless it is a `PPOError`."""
    return str(error) if isinstance(error, PPOError) else f"{type(error).__name__}: {error}"


def _outcome_of(future: concurrent.futures.Future) -> Any:
    """Return a finished call's result or its exception, or a `PPOError` if its process died."""
    try:
        outcome = future.result()
    except concurrent.futures.BrokenExecutor:
        return PPOError("Its process died, as when memory runs out. If it did, use fewer jobs.")
    return outcome.rebuilt() if isinstance(outcome, WorkerException) else outcome


@contextlib.contextmanager
def workers(jobs: int) -> Iterator[JobPool]:
    """Yield a `JobPool` of `jobs` processes that divide the CPU threads, and stop them on exit."""
    context = multiprocessing.get_context(_START_METHOD)
    theirs, lifeline = context.Pipe(duplex=False)
    threads = max(min(psutil.cpu_count(logical=False) or 1, torch.get_num_threads()) // jobs, 1)
    start = _start, (theirs, jobs, threads, pickled_registry())
    pool = JobPool(
        jobs, functools.partial(concurrent.futures.ProcessPoolExecutor, 1, context, *start)
    )
    with contextlib.closing(pool), lifeline:
        yield pool


def _start(lifeline: Connection, jobs: int, threads: int, specs: dict[str, bytes]) -> None:
    """Set up a new worker process: its environment registry, threads, logging and signals.

    The worker ends when the parent's end of `lifeline` closes.
    """
    register(specs)
    os.environ[JOBS_VARIABLE] = str(jobs)
    torch.set_num_threads(threads)
    # tqdm's default lock is a semaphore, which Python reports as leaked when a worker is ended.
    std.tqdm.set_lock(threading.RLock())
    # A logger's own level would not last: Lightning sets it when it is imported.
    logging.disable(logging.INFO)
    # Ctrl-C reaches the whole process group, and stopping is the parent's business.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    end_with_the_parent(lifeline, _SAVING_SECONDS)


def _call(call: bytes) -> Any:
    """Run a pickled call in a worker, and return its result or a `WorkerException`."""
    try:
        function, arguments = pickle.loads(call)
        return function(*arguments)
    except Exception as error:
        return WorkerException.of(error)
    except (SystemExit, KeyboardInterrupt) as stop:
        # Passed on as it is, it would end the whole search.
        return WorkerException.of(PPOError(f"Its process was stopped by {stop!r}."))
