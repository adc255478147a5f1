"""Trains a cost critic without the Lightning Trainer or any of the user's hooks."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Adam

from ppo_lightning.algorithm.advantages import generalized_advantages
from ppo_lightning.algorithm.losses import VALUE_LOSS, squared_error_loss
from ppo_lightning.policy.outputs import Outputs
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.processes import ProcessGroup
from ppo_lightning.rollout.rollout import Rollout
from ppo_lightning.settings.options import Settings
from ppo_lightning.update.adapter import GradientStep
from ppo_lightning.update.objective import Minibatch


class CriticAdapter:
    """The `TrainerAdapter` of a `CostCritic`: plain GAE, a squared value loss and its own Adam."""

    schedulers = ()

    def __init__(self, policy: Policy, settings: Settings, processes: ProcessGroup) -> None:
        self.model, self._settings, self._processes = policy, settings, processes
        self.objective = self
        self.optimizers = [Adam(policy.critic.parameters(), eps=1e-5, fused=True)]

    def advantages(
        self, rollout: Rollout, rewards: Tensor, values: Tensor, next_values: Tensor
    ) -> Tensor:
        gamma, gae_lambda = rollout.discounts, rollout.gae_lambda
        return generalized_advantages(rewards, values, next_values, rollout.last, gamma, gae_lambda)

    def loss(self, minibatch: Minibatch, outputs: Outputs) -> dict[str, Tensor]:
        error = squared_error_loss(outputs.values, minibatch.targets)
        return {VALUE_LOSS: self._settings.vf_coef * error}

    def gradient_step(self) -> GradientStep:
        """Return a gradient step that averages the critic's gradients across processes."""

        def backward(loss: Tensor) -> None:
            loss.backward()
            for parameter in self.model.critic.parameters():
                parameter.grad = self._processes.mean(parameter.grad)

        return GradientStep(backward, lambda: 1.0, [self.optimizers[0].step])

    def for_group(self, name: str, policies: Mapping[str, nn.Module]) -> "CriticAdapter":
        return self

    def with_objective(self, objective: Any) -> "CriticAdapter":
        return self

    def overrides(self, method: str) -> bool:
        return False

    def obstacles(self) -> Iterator[str]:
        return iter(())

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def step_schedulers(self) -> None:
        """Do nothing, because a cost critic has no learning-rate schedulers."""

    def say(self, message: str) -> None:
        """Ignore a cost critic's log message, which the policy's training has already shown."""
