"""A barrier at which threads wait for each other inside a kernel."""

import ctypes
import os

import numpy as np

from ppo_lightning.fused.kernels.jit import helper
from ppo_lightning.fused.kernels.numba_private import call_routine, load_shared, store_shared

# The address of the C function that lets another thread have the core, or 0 where there is none.
YIELD = 0
if hasattr(os, "sched_yield"):
    YIELD = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value or 0
# The columns of a barrier's row: the barriers that its thread has reached, and `YIELD`.
_REACHED, _YIELD = np.arange(2)
_CACHE_LINE, _SPINS = 16, 4096


def make_barrier(n_threads: int) -> np.ndarray:
    """Return a new barrier for that many threads. Each has a row, in cache lines of its own."""
    barrier = np.zeros((n_threads, _CACHE_LINE), np.int64)
    barrier[:, _YIELD] = YIELD
    return barrier


def abandon(barrier: np.ndarray, thread: int) -> None:
    """Let the other threads pass every barrier from now on without this one."""
    barrier[thread, _REACHED] = np.iinfo(np.int64).max


@helper
def wait_for_all(barrier: np.ndarray, thread: int) -> None:
    """Return once every thread has called this as often. All that they wrote is then visible.

    It spins, because a minibatch takes less time than waking a thread does.
    """
    reached = barrier[thread, _REACHED] + 1
    store_shared(barrier[thread], reached)  # type: ignore[call-arg]
    for other in range(len(barrier)):
        spins = 0
        while load_shared(barrier[other]) < reached:
            spins += 1
            if spins > _SPINS:
                call_routine(barrier[thread, _YIELD], spins, spins)
