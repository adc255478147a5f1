"""An Adam for each network, and the schedule of their learning rates."""

from collections.abc import Sequence

from torch import nn
from torch.optim import Optimizer

from ppo_lightning.config import Schedule
from ppo_lightning.engines.adam import LeanAdam
from ppo_lightning.policy.policy import Policy


def peak(schedule: Schedule) -> float:
    return max(schedule) if isinstance(schedule, Sequence) else schedule


def make_optimizers(module: nn.Module, policy: Policy, learning_rate: Schedule) -> list[Optimizer]:
    """Whatever the networks share belongs to the actor's, as does what a subclass adds."""
    actor = dict.fromkeys(policy.actor.parameters())
    critic = dict.fromkeys(p for p in policy.critic.parameters() if p not in actor)
    actor |= dict.fromkeys(p for p in module.parameters() if p not in critic)
    groups = [[p for p in parameters if p.requires_grad] for parameters in (actor, critic)]
    return [
        LeanAdam([{"params": group}], peak(learning_rate), eps=1e-5, fused=True) for group in groups
    ]


class LearningRates:
    """Each parameter group follows the schedule, in proportion to the rate that it was made with.

    It is made before a checkpoint is restored, so that a new `learning_rate` beats the stored one.
    """

    def __init__(self, optimizers: Sequence[Optimizer], schedule: Schedule) -> None:
        self._optimizers = optimizers
        self._proportions = [
            [
                group["lr"] / peak(schedule) if peak(schedule) else 0.0
                for group in optimizer.param_groups
            ]
            for optimizer in optimizers
        ]

    def set(self, rate: float) -> None:
        for optimizer, proportions in zip(self._optimizers, self._proportions, strict=True):
            for group, proportion in zip(optimizer.param_groups, proportions, strict=True):
                group["lr"] = rate * proportion
