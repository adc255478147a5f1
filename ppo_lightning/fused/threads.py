"""Runs the update's kernels on several threads, for as long as there are free cores for them."""

import concurrent.futures
import contextlib
import functools
import os
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import threadpoolctl

from ppo_lightning.fused.kernels.barrier import YIELD, abandon

T = TypeVar("T")
# With fewer multiplications in a minibatch's forward pass, threads wait longer than they work.
_WORTH_SPLITTING = 3_000_000
_MOST_PARTS, _TILES_IN_A_PART = 8, 4
# Threads that ran for less than this share of the time have had to share their cores. One thread
# then works alone, for this many times as long as that attempt took.
_LEAST_BUSY_SHARE, _PAUSE = 0.65, 50


def count_parts(n_tiles: int, multiplications: int) -> int:
    """Return into how many parts a minibatch is split, which threads can work on side by side.

    It does not depend on the cores, and so neither do the order of the sums or the trained weights.
    """
    if multiplications < _WORTH_SPLITTING:
        return 1
    return 2 ** int(np.log2(min(max(n_tiles // _TILES_IN_A_PART, 2), n_tiles, _MOST_PARTS)))


class KernelThreads:
    """Calls kernels side by side, on the calling thread and on up to `cores` - 1 others.

    The kernels wait for each other by spinning, which is very slow on a core that another process
    wants too. So if the threads do not get their cores, `available` is 1 for a while.
    """

    def __init__(self, cores: int) -> None:
        limit = os.environ.get("OMP_NUM_THREADS", "")
        self._most = min(cores, int(limit) if limit.isdigit() else cores) if YIELD else 1
        self._pool = concurrent.futures.ThreadPoolExecutor(_MOST_PARTS, "ppo_lightning")
        self._paused_until = 0.0

    def available(self, n_parts: int) -> int:
        """Return how many threads should now share `n_parts` parts, which is a power of 2."""
        if self._most < 2 or time.perf_counter() < self._paused_until:
            return 1
        return min(2 ** int(np.log2(self._most)), n_parts)

    @functools.cached_property
    def _libraries(self) -> threadpoolctl.ThreadpoolController:
        # Numba calls SciPy's BLAS, which must be loaded to be found.
        import scipy.linalg  # noqa: F401

        return threadpoolctl.ThreadpoolController().select(user_api="blas")

    def run(
        self, calls: Sequence[Callable[[], T]], n_parts: int, barrier: np.ndarray | None = None
    ) -> T:
        """Make each call on a thread of its own, and return the first one's result.

        The calls share `n_parts` parts. `barrier` is where they wait for each other, if they do.
        """
        if n_parts == 1:
            return calls[0]()
        # Also for one call, as a product may round differently on BLAS's own threads.
        is_threaded = any(one.num_threads > 1 for one in self._libraries.lib_controllers)
        with self._libraries.limit(limits=1) if is_threaded else contextlib.nullcontext():
            return calls[0]() if len(calls) == 1 else self._side_by_side(calls, barrier)

    def _side_by_side(self, calls: Sequence[Callable[[], T]], barrier: np.ndarray | None) -> T:
        def call(thread: int) -> T:
            try:
                return calls[thread]()
            finally:
                if barrier is not None:
                    abandon(barrier, thread)

        began, used = time.perf_counter(), time.process_time()
        others = list[concurrent.futures.Future[T]]()
        try:
            others += (self._pool.submit(call, thread) for thread in range(1, len(calls)))
            result = call(0)
        finally:
            # After Ctrl-C too, no thread may be left spinning, or writing to the weights.
            for thread in () if barrier is None else (0, *range(len(others) + 1, len(calls))):
                abandon(barrier, thread)  # type: ignore[arg-type]
            for other in others:
                other.result()
        seconds = (now := time.perf_counter()) - began
        is_crowded = time.process_time() - used < _LEAST_BUSY_SHARE * len(calls) * seconds
        if barrier is not None and is_crowded:
            self._paused_until = now + _PAUSE * seconds
        return result
