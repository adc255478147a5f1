"""Keeps a logger's failure from ending a run."""

import contextlib
from collections.abc import Iterator

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_warn


@contextlib.contextmanager
def warn_on_failure(logger: Logger) -> Iterator[None]:
    """Turn any exception in the block into a warning that `logger` cannot write."""
    try:
        yield
    except Exception as error:
        rank_zero_warn(f"{type(logger).__name__} cannot write, and the run goes on: {error}")


def flush(trainer: Trainer) -> None:
    """Make each of the Trainer's loggers write what it has buffered, and warn if one fails."""
    for logger in trainer.loggers:
        with warn_on_failure(logger):
            logger.save()
