"""The collective operations of distributed training. With one process, each is a no-op."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import distributed

from ppo_lightning.errors import DivergedError, PPOError

T = TypeVar("T")


@dataclass
class ProcessGroup:
    """The processes of a distributed run, as one of them sees it, and the ways to share values."""

    rank: int = 0
    count: int = 1
    device: torch.device | None = None
    # True when every process is raising at the same point, so that they can still communicate.
    failed_together: bool = False
    # True when the cause is an error in `together`, as opposed to a signal or divergence.
    has_crashed: bool = False

    @classmethod
    def launched(cls) -> "ProcessGroup":
        """Read this process's rank and the process count from a launcher's environment variables.

        This is for use before there is a Trainer to ask.
        """
        names = ("RANK", "SLURM_PROCID", "LOCAL_RANK"), ("WORLD_SIZE", "SLURM_NTASKS")
        rank, count = (
            next((int(os.environ[n]) for n in own if n in os.environ), 0) for own in names
        )
        return cls(rank, max(count, rank + 1))

    def exchange(self, value: T) -> list[T]:
        """Return every process's value, in every process (an all-gather)."""
        values = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(values, value)
        return values

    def together(self, work: Callable[[], T]) -> list[T]:
        """Run `work`, and return every process's result. If one fails or is stopped, all raise."""
        try:
            result = work()
        except BaseException as error:
            self.has_crashed = isinstance(error, Exception) and not isinstance(error, DivergedError)
            self.exchange((repr(error), self.has_crashed))
            self.failed_together = True
            raise
        outcomes = self.exchange(("", result))
        for rank, (failure, has_crashed) in enumerate(outcomes):
            if failure:
                self.failed_together, self.has_crashed = True, bool(has_crashed)
                raise PPOError(f"Stopping, because process {rank} did: {failure}")
        return [result for _, result in outcomes]

    def gather(self, value: T) -> list[T]:
        """Return every process's value in rank 0, and an empty list in the others."""
        values = [value] * self.count if self.rank == 0 else []
        if self.count > 1:
            distributed.gather_object(value, values or None)
        return values

    def broadcast(self, value: T) -> T:
        """Return rank 0's value, in every process."""
        box: list[Any] = [value]
        if self.count > 1:
            distributed.broadcast_object_list(box)
        return box[0]

    def mean(self, tensor: Any) -> Any:
        """Return the mean of a tensor or a number over all the processes."""
        if self.count > 1:
            tensor = torch.as_tensor(tensor) / self.count
            distributed.all_reduce(tensor)
        return tensor

    def any(self, *flags: bool) -> Sequence[bool]:
        """Return, for each flag, whether any process has it set."""
        if self.count == 1:
            return flags
        return self.mean(torch.tensor(flags, device=self.device).float()).bool().tolist()
