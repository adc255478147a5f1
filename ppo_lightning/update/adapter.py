"""What a `Learner` needs from whoever runs it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ppo_lightning.update.objective import UserMethods


class GradientStep(NamedTuple):
    """How a loss becomes a step. Under 16-mixed, gradients are `gradient_scale` times too large."""

    backward: Callable[[Tensor], None]
    gradient_scale: Callable[[], float]
    steps: Sequence[Callable[[], Any]]


class TrainerAdapter(Protocol):
    @property
    def model(self) -> nn.Module:
        """The policy, with whatever a subclass has put beside it."""

    @property
    def objective(self) -> UserMethods:
        """The `PPOModule`, for its `advantages` and its `loss`."""

    @property
    def optimizers(self) -> Sequence[Optimizer]: ...

    @property
    def schedulers(self) -> Sequence[LRScheduler]: ...

    def for_group(self, name: str, policies: Mapping[str, nn.Module]) -> "TrainerAdapter":
        """The same, without the optimisers that hold only what belongs to the other policies."""

    def step_schedulers(self) -> None: ...

    def overrides(self, method: str) -> bool:
        """Whether the user has replaced that method of the module."""

    def obstacles(self) -> Iterator[str]:
        """Whatever of the host's takes part in the backward pass or in the optimisers' step."""

    def precision(self) -> AbstractContextManager[Any]: ...

    def gradient_step(self) -> GradientStep: ...

    def say(self, message: str) -> None: ...
