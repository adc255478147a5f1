"""Processes that share this machine's cores, and end with the one that started them."""

import concurrent.futures
import contextlib
import logging
import multiprocessing
import os
import pickle
import signal
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import psutil
import torch

from ppo_lightning.envs.spawning import pickled_registry, register, starting_a_process
from ppo_lightning.envs.worker import Failure
from ppo_lightning.errors import PPOError

Future = concurrent.futures.Future
# A fork would inherit thread pools that no longer have their threads.
_START_METHOD = "spawn"
# How long a run that is told to stop has to save its checkpoint.
_SAVING_SECONDS = 20


class Workers:
    def __init__(self, executor: concurrent.futures.Executor) -> None:
        self._executor = executor

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        """Lambdas, and classes from a script or a notebook, are welcome."""
        try:
            call = cloudpickle.dumps((function, arguments))
        except (pickle.PicklingError, TypeError) as error:
            raise PPOError(f"The config cannot be sent to another process: {error}.") from error
        with starting_a_process(spawns=True):
            return self._executor.submit(_call, call)


def outcome_of(future: Future[Any]) -> Any:
    """What the call returned, or the `Exception` that it raised."""
    try:
        outcome = future.result()
    except concurrent.futures.BrokenExecutor:
        raise PPOError(
            "A run's process died, as when memory runs out. Run the same again to resume, perhaps "
            "with fewer jobs."
        ) from None
    return outcome.rebuilt() if isinstance(outcome, Failure) else outcome


@contextlib.contextmanager
def workers(jobs: int) -> Iterator[Workers]:
    context = multiprocessing.get_context(_START_METHOD)
    theirs, lifeline = context.Pipe(duplex=False)
    threads = max(min(psutil.cpu_count(logical=False) or 1, torch.get_num_threads()) // jobs, 1)
    executor = concurrent.futures.ProcessPoolExecutor(
        jobs, context, _start, (theirs, threads, pickled_registry())
    )
    try:
        yield Workers(executor)
    finally:
        lifeline.close()
        executor.shutdown(cancel_futures=True)


def _start(lifeline: Connection, threads: int, specs: dict[str, bytes]) -> None:
    register(specs)
    torch.set_num_threads(threads)
    # A logger's own level would not last: Lightning sets it when it is imported.
    logging.disable(logging.INFO)
    # Ctrl-C reaches the whole process group, and stopping is the parent's business.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_stop_when_cut, args=[lifeline], daemon=True).start()


def _stop_when_cut(lifeline: Connection) -> None:
    """A pipe closes however its process ends, even by `kill -9`."""
    with contextlib.suppress(OSError):
        lifeline.poll(None)
    for _ in range(2 * _SAVING_SECONDS):
        # A fit takes the first as the sign to save. The first after the fit ends the process.
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.5)
    os._exit(1)


def _call(call: bytes) -> Any:
    try:
        function, arguments = pickle.loads(call)
        return function(*arguments)
    except Exception as error:
        return Failure.of(error)
