"""Loggers, none of which is worth a run."""

import contextlib
from collections.abc import Iterator

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_warn


@contextlib.contextmanager
def forgiving(logger: Logger) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        rank_zero_warn(f"{type(logger).__name__} cannot write, and the run goes on: {error}")


def flush(trainer: Trainer) -> None:
    for logger in trainer.loggers:
        with forgiving(logger):
            logger.save()
