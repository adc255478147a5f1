"""Limits the number of CPU threads that a fit computes on."""

import contextlib
import os

import psutil
import threadpoolctl
import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from ppo_lightning.run.live import LiveRun

# With fewer multiplications in a minibatch's forward pass, threads wait for each other longer than
# they work, and far longer if another process has one of their cores.
_SMALL_WORK = 2**25
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


class ThreadLimit(Callback):
    """Makes PyTorch use one thread for small networks, unless the user has chosen a number."""

    def __init__(self, run: LiveRun) -> None:
        self._run, self._undo = run, contextlib.ExitStack()
        self._has_limited = False

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if any(name in os.environ for name in _THREAD_VARIABLES):
            return
        if _is_the_default(threads := torch.get_num_threads()) and self._is_small(module):
            self._undo.callback(torch.set_num_threads, threads)
            torch.set_num_threads(1)

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, *_: object) -> None:
        """Limit the BLAS library, which the Numba kernels call, to PyTorch's number of threads.

        This waits for the first update, by which time the library is loaded.
        """
        if not self._has_limited and "OPENBLAS_NUM_THREADS" not in os.environ:
            self._undo.enter_context(
                threadpoolctl.threadpool_limits(torch.get_num_threads(), "blas")
            )
        self._has_limited = True

    def _is_small(self, module: LightningModule) -> bool:
        """Return whether a minibatch on the CPU is too little work to gain from more threads."""
        settings, layouts = self._run.settings, self._run.layouts
        if module.device.type != "cpu" or any(one.observations.images for one in layouts):
            return False
        samples = settings.batch_size or settings.n_steps * self._run.source.count(settings.n_envs)
        return samples * sum(parameter.numel() for parameter in module.parameters()) < _SMALL_WORK

    def teardown(self, *_: object, **__: object) -> None:
        self._undo.close()

    on_exception = teardown


def _is_the_default(threads: int) -> bool:
    """Return whether `threads` looks like PyTorch's default, which is one for each core.

    PyTorch keeps no record of whether `set_num_threads` was called.
    """
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    return threads in (psutil.cpu_count(logical=False), psutil.cpu_count(), allowed)
