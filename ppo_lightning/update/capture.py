"""Keeps an update on an accelerator from waiting for the host: capture, and the KL stop."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ppo_lightning.torch_private import tree_map_only
from ppo_lightning.update.diagnostics import EpochReport


def captured(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """Return `function` under `torch.compile`, and on a GPU also replayed as a CUDA graph."""
    if device.type != "cuda":
        return torch.compile(function)
    compiled = torch.compile(function, mode="reduce-overhead")

    def replay(*args: Any) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        # The next replay writes its results into the same memory.
        return tree_map_only(Tensor, Tensor.clone, compiled(*args))

    return replay


class DeviceKLStop:
    """Stops one update at `target_kl`, by a flag that stays on the accelerator.

    Once the flag is set, the optimisers skip their steps. PyTorch's fused optimisers take such a
    flag, under the name `found_inf`, for mixed precision.
    """

    def __init__(self, optimizers: Sequence[Any], device: torch.device) -> None:
        self._optimizers = optimizers
        self._is_set = torch.zeros((), dtype=torch.float32, device=device)
        # The flag before each minibatch of the current epoch, and after each earlier epoch.
        self._before: list[Tensor] = []
        self._after_epochs: list[Tensor] = []

    @staticmethod
    def suits(optimizers: Sequence[Any]) -> bool:
        """Return whether all the optimisers can skip a step without a read on the host."""
        return all(group.get("fused") for one in optimizers for group in one.param_groups)

    def set_if(self, is_past_limit: Tensor) -> None:
        """Note whether the latest minibatch's KL has passed the limit."""
        self._before.append(self._is_set)
        self._is_set = torch.maximum(self._is_set, is_past_limit.float())

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """Within this context, an optimiser's step changes nothing if the flag is set."""
        for optimizer in self._optimizers:
            optimizer.found_inf = self._is_set
        try:
            yield
        finally:
            for optimizer in self._optimizers:
                del optimizer.found_inf

    def end_epoch(self) -> Tensor:
        """Return 1 for each of the epoch's minibatches up to the stop, and 0 for the later ones."""
        before, self._before = self._before, []
        self._after_epochs.append(self._is_set)
        return 1 - torch.stack(before)

    def epochs_that_count(self, reports: list[EpochReport]) -> list[EpochReport]:
        """Return the reports up to the epoch of the stop, if any. This waits for the device."""
        if 1 not in (flags := torch.stack(self._after_epochs).tolist()):
            return reports
        return [*reports[: flags.index(1)], reports[flags.index(1)]._replace(passed_target_kl=True)]
