"""Rollouts as Lightning's training data."""

from collections.abc import Callable, Iterator

from torch.utils.data import IterableDataset

from ppo_lightning.rollout.record import Rollout, Rollouts


class RolloutDataset(IterableDataset[Rollout | Rollouts]):
    """One rollout an epoch, collected only when Lightning asks for it.

    Without `__len__`, Lightning would fetch one ahead, from a policy that is an update behind.
    """

    def __init__(self, collect: Callable[[], Rollout | Rollouts]) -> None:
        self._collect = collect

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[Rollout | Rollouts]:
        yield self._collect()
