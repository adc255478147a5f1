"""Makes a single-process Trainer act as rank 0, even as one of several tasks of `srun`.

Lightning reads the rank from environment variables at import, and its loggers do nothing on any
other rank.
"""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities import rank_zero_only

from ppo_lightning.callbacks import private
from ppo_lightning.checkpoint.atomic import local_path


@contextlib.contextmanager
def as_own_rank_zero(trainer: Trainer) -> Iterator[int]:
    """Make a single-process Trainer count as rank 0 within the block.

    A launcher such as SLURM may have given the process another rank, at which Lightning would not
    log or save. Yields the rank that is set aside meanwhile, or 0 if none is.
    """
    guard: Any = rank_zero_only
    if trainer.world_size > 1 or not (rank := guard.rank):
        yield 0
        return
    guard.rank = 0
    try:
        yield rank
    finally:
        guard.rank = rank


class SingleProcessRank(Callback):
    """Makes a single-process Trainer act as rank 0 under a cluster launcher.

    It must be the last callback, because its teardown restores the launcher's rank, after which the
    other callbacks' rank-0 work would be skipped.
    """

    def __init__(self) -> None:
        self._undo, self._task = contextlib.ExitStack(), 0

    def begin(self, trainer: Trainer) -> None:
        """Switch to rank 0, and give each CSV or TensorBoard logger a folder of its own."""
        self._undo.close()
        self._task = self._undo.enter_context(as_own_rank_zero(trainer))
        for logger in trainer.loggers if trainer.world_size == 1 else ():
            if type(logger) in (CSVLogger, TensorBoardLogger):
                _claim_version(logger, self._task)

    def teardown(self, trainer: Trainer, *_: object, **__: object) -> None:
        self._end(trainer, "success")

    def on_exception(self, trainer: Trainer, *_: object) -> None:
        self._end(trainer, "failed")

    def _end(self, trainer: Trainer, status: str) -> None:
        """Finalise the loggers while the process is still rank 0, and then restore its rank."""
        with self._undo:
            # Lightning finalises them only after the last hook, when the rank has been restored.
            for logger in trainer.loggers if self._task else ():
                logger.finalize(status)


def _claim_version(logger: Any, task: int) -> None:
    """Reserve a logger's `version_N` folder, which fits that start together would all pick.

    If the version is the SLURM job's id, each task after the first adds its own number to it.
    """
    given = private.version_given(logger)
    if task and given is not None and given == SLURMEnvironment.job_id():
        private.set_version(logger, f"version_{given}_task_{task}")
    if given is not None or (root := local_path(logger.root_dir)) is None:
        return
    # The logger itself will say if it cannot write.
    with contextlib.suppress(OSError):
        Path(root).mkdir(parents=True, exist_ok=True)
        for version in itertools.count(logger.version):
            with contextlib.suppress(FileExistsError):
                Path(root, f"version_{version}").mkdir()
                private.set_version(logger, version)
                return
