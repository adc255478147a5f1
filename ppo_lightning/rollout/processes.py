"""The few collectives that training needs. With one process, each is a no-op."""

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
    rank: int = 0
    count: int = 1
    device: torch.device | None = None
    # True when every process is raising at the same point, so that they can still meet.
    failed_together: bool = False
    # True when that is for an error in `together`, unlike a signal.
    has_crashed: bool = False

    @classmethod
    def launched(cls) -> "ProcessGroup":
        """This one's place before there is a Trainer to ask, as far as a launcher has told it."""
        names = ("RANK", "SLURM_PROCID", "LOCAL_RANK"), ("WORLD_SIZE", "SLURM_NTASKS")
        rank, count = (
            next((int(os.environ[n]) for n in own if n in os.environ), 0) for own in names
        )
        return cls(rank, max(count, rank + 1))

    def exchange(self, value: T) -> list[T]:
        """Every process's value, in every process."""
        values = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(values, value)
        return values

    def together(self, work: Callable[[], T]) -> list[T]:
        """Every process's result of `work`. If one fails or is told to stop, all of them raise."""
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
        """Every process's value in rank 0, and nothing in the others."""
        values = [value] * self.count if self.rank == 0 else []
        if self.count > 1:
            distributed.gather_object(value, values or None)
        return values

    def broadcast(self, value: T) -> T:
        """Rank 0's value."""
        box: list[Any] = [value]
        if self.count > 1:
            distributed.broadcast_object_list(box)
        return box[0]

    def mean(self, tensor: Any) -> Any:
        """Of a tensor, or of a number."""
        if self.count > 1:
            tensor = torch.as_tensor(tensor) / self.count
            distributed.all_reduce(tensor)
        return tensor

    def any(self, *flags: bool) -> Sequence[bool]:
        """For each flag, whether any process has it set."""
        if self.count == 1:
            return flags
        return self.mean(torch.tensor(flags, device=self.device).float()).bool().tolist()
