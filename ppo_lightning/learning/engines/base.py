"""What an engine does for the `Learner`."""

import abc
import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppo_lightning.envs.steps import Acting, Steps
from ppo_lightning.learning.host import Host
from ppo_lightning.learning.measures import PassReport, critic_score, mean_of, summarize
from ppo_lightning.learning.objective import Batch, Targets, per_sample
from ppo_lightning.learning.optimizers import held_by
from ppo_lightning.learning.passes import Lesson
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.processes import Processes
from ppo_lightning.rollout.record import Rollout
from ppo_lightning.settings.options import Settings
from ppo_lightning.torch_private import tree_leaves


class Engine(abc.ABC):
    def __init__(
        self, policy: Policy, settings: Settings, host: Host, processes: Processes
    ) -> None:
        self.policy, self.settings, self.host, self.processes = policy, settings, host, processes

    @property
    def has_met_derivatives(self) -> bool:
        """Whether the loss has taken or hooked a derivative that this engine cannot follow."""
        return False

    @abc.abstractmethod
    def act(self, steps: Steps, noise: np.ndarray) -> AbstractContextManager[Acting]:
        """As `rollout.acting.act`."""

    def gather(self, rollout: Rollout, rewards: Tensor) -> tuple[Rollout, Tensor]:
        """What this process is to learn from, given what it has collected."""
        return rollout, rewards

    @abc.abstractmethod
    def estimate_advantages(self, batch: Batch) -> Targets: ...

    def targets_by_objective(self, batch: Batch, all_values: Tensor) -> Targets:
        """Through the module's `advantages`. It gets copies, which it is free to change."""
        values = all_values[: batch.rollout.n_samples]
        estimated = self.host.objective.advantages(
            batch.rollout, batch.rewards.clone(), *batch.value_pairs(all_values)
        )
        advantages = per_sample("advantages", estimated, values)
        return Targets(values, advantages, advantages + values)

    @abc.abstractmethod
    def run_pass(self, lesson: Lesson) -> PassReport:
        """By `run_minibatches`, with a back end of its own."""

    def conclude(
        self, batch: Batch, first: Targets, reports: Sequence[PassReport]
    ) -> dict[str, float]:
        """The update's diagnostics. Afterwards, every process has them and the same networks."""
        pooled = mean_of(self.processes.exchange(summarize(reports)))
        return pooled | critic_score(first, self.processes)

    def parameters(self) -> list[Tensor]:
        """Frozen ones too, or an optimiser would step on the gradients that they last had."""
        return list(dict.fromkeys([*self.host.model.parameters(), *held_by(self.host.optimizers)]))

    def weights_are_finite(self) -> bool:
        # A NaN shows in the extremes, and finding those allocates nothing.
        trained = [p.detach() for p in self.parameters() if p.requires_grad and p.numel()]
        extremes = [extreme for parameter in trained for extreme in parameter.aminmax()]
        return not extremes or bool(torch.stack(extremes).isfinite().all())

    def begin_update(self) -> Callable[[], None]:
        """Gives a function that puts the weights and the optimisers back to how they are now."""
        return snapshot(self.host)


def snapshot(host: Host) -> Callable[[], None]:
    owners: list[Any] = [host.model, *host.optimizers]
    states = [owner.state_dict() for owner in owners]
    # A tensor's own deep copy is far slower.
    clones = {id(x): x.detach().clone() for x in tree_leaves(states) if type(x) is Tensor}
    states = copy.deepcopy(states, clones)

    def restore() -> None:
        for owner, state in zip(owners, states, strict=True):
            owner.load_state_dict(state)

    return restore
