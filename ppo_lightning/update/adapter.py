"""The interface through which the update uses the Trainer, without importing Lightning."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ppo_lightning.update.objective import UserMethods


class GradientStep(NamedTuple):
    """The functions that backpropagate a loss and step the optimisers.

    Under 16-mixed precision, the gradients are `gradient_scale()` times too large, and
    `is_scaled` is set.
    """

    backward: Callable[[Tensor], None]
    gradient_scale: Callable[[], float]
    steps: Sequence[Callable[[], Any]]
    is_scaled: bool = False


class TrainerAdapter(Protocol):
    """Gives a `Learner` the model, optimisers, precision and backward pass to train with.

    `LightningAdapter`, in callbacks/adapter.py, implements it for a Lightning Trainer.
    """

    @property
    def model(self) -> nn.Module:
        """The module being trained: the policies, and any networks that a subclass has added."""

    @property
    def objective(self) -> UserMethods:
        """The object whose `advantages` and `loss` are used: usually the `PPOModule`."""

    @property
    def optimizers(self) -> Sequence[Optimizer]: ...

    @property
    def schedulers(self) -> Sequence[LRScheduler]: ...

    def for_group(self, name: str, policies: Mapping[str, nn.Module]) -> "TrainerAdapter":
        """Return an adapter for one group of agents, without the other policies' own optimisers."""

    def with_objective(self, objective: UserMethods) -> "TrainerAdapter":
        """Return an adapter that trains on another `objective`, as if `loss` were overridden."""

    def step_schedulers(self) -> None:
        """Step the learning-rate schedulers that are due after a rollout."""

    def overrides(self, method: str) -> bool:
        """Return whether the user has overridden that method of the module."""

    def obstacles(self) -> Iterator[str]:
        """Yield each reason why the Trainer's setup rules out training with compiled kernels.

        A reason is anything that takes part in the backward pass or in the optimisers' step, such
        as a hook or mixed precision.
        """

    def precision(self) -> AbstractContextManager[Any]:
        """Return the context, such as autocast, in which the networks' forward pass runs."""

    def gradient_step(self) -> GradientStep:
        """Return the functions that backpropagate a loss and step the optimisers."""

    def say(self, message: str) -> None:
        """Show the user an informational message."""
