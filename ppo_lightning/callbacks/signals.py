"""Defers stop signals, and SLURM's requeue signal, until it is safe to act on them."""

import contextlib
import functools
import signal
import threading
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from ppo_lightning.callbacks import private
from ppo_lightning.errors import SignalExit


class StopSignals(Callback):
    """Catches SIGINT, SIGTERM, SIGHUP and SLURM's requeue signal, and defers them to a safe point.

    A stop signal raises only in code that is marked as safe to interrupt, by `allowed`, or at the
    end of training. Lightning puts the previous handlers back when the fit ends.
    """

    def __init__(self) -> None:
        self._received: int | None = None
        self._immediate = False
        self.requeue_is_due = False

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        """Install the signal handlers, which only the main thread can do."""
        if threading.current_thread() is not threading.main_thread():
            return
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._handle)
        requeue_signal, hang_up = private.requeue_signal(trainer), getattr(signal, "SIGHUP", None)
        # Under nohup, SIGHUP is ignored, and the run is meant to go on.
        if hang_up and hang_up != requeue_signal and signal.getsignal(hang_up) is signal.SIG_DFL:
            signal.signal(hang_up, self._handle)
        if requeue_signal and callable(handler := signal.getsignal(requeue_signal)):
            # Lightning's handler saves at once, even in the middle of an update.
            self._requeue = functools.partial(handler, requeue_signal, None)
            signal.signal(requeue_signal, lambda *_: setattr(self, "requeue_is_due", True))

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.raise_if_received()

    def requeue(self) -> None:
        """Run Lightning's deferred handler, which saves a checkpoint and requeues the SLURM job."""
        self._requeue()
        self.requeue_is_due = False

    def _handle(self, number: int, frame: Any) -> None:
        """Record a stop signal, such as SIGINT, and raise at once if it is safe to interrupt."""
        self._received = number
        if self._immediate:
            # Only once, so that a second signal cannot break into the saving.
            self._immediate = False
            self.raise_if_received()

    def raise_if_received(self) -> None:
        """Raise `KeyboardInterrupt` or `SignalExit` if a stop signal has arrived."""
        if self._received == signal.SIGINT:
            raise KeyboardInterrupt
        if self._received:
            raise SignalExit(128 + self._received)

    @contextlib.contextmanager
    def allowed(self, immediate: bool = True) -> Iterator[None]:
        """Let a stop signal interrupt the block, whose work must be safe to abandon at any moment.

        If `immediate` is false, signals stay deferred.
        """
        if not immediate:
            yield
            return
        try:
            self._immediate = True
            self.raise_if_received()
            yield
        finally:
            self._immediate = False
