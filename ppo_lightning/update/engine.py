"""Defines `Engine`, the base class of the two implementations of PPO's arithmetic."""

import abc
import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from ppo_lightning.envs.spaces.arrays import Array
from ppo_lightning.envs.stepping.buffer import ActionChooser, RolloutBuffer
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.behaviours import BehaviourPolicy, by_policy
from ppo_lightning.rollout.processes import ProcessGroup
from ppo_lightning.rollout.rollout import Rollout
from ppo_lightning.settings.options import Settings
from ppo_lightning.torch_private import tree_leaves
from ppo_lightning.update.adapter import TrainerAdapter
from ppo_lightning.update.diagnostics import (
    EpochReport,
    mean_of,
    pooled_explained_variance,
    summarize,
)
from ppo_lightning.update.epochs import EpochData
from ppo_lightning.update.objective import AdvantageEstimates, PreparedRollout, per_sample
from ppo_lightning.update.optimizers import held_by


class Engine(abc.ABC):
    """Does the arithmetic for a `Learner`: choosing actions, advantages and gradient steps.

    `TorchEngine` uses autograd, and `FusedEngine` uses compiled kernels. Both work on the same
    parameters and optimiser state, so a run can move between them.
    """

    def __init__(
        self, policy: Policy, settings: Settings, adapter: TrainerAdapter, processes: ProcessGroup
    ) -> None:
        self.policy, self.settings, self.adapter, self.processes = (
            policy,
            settings,
            adapter,
            processes,
        )

    @property
    def loss_needs_autograd(self) -> bool:
        """Whether the user's loss needs PyTorch's autograd, which this engine does not use.

        That is so once the loss has itself taken a gradient, or put a hook on one.
        """
        return False

    @abc.abstractmethod
    def act(self, steps: RolloutBuffer, noise: Array) -> AbstractContextManager[ActionChooser]:
        """Return a context in which the policy writes its actions into the rollout buffer `steps`.

        Actions are sampled with the pre-drawn `noise`, as by `act` in rollout/acting.py.
        """

    def deterministic_behaviour(self) -> BehaviourPolicy:
        """Return a way to take the policy's most likely actions, in episodes not trained on."""
        return by_policy(self.policy, None)

    def gather(self, rollout: Rollout, rewards: Tensor) -> tuple[Rollout, Tensor]:
        """Return the rollout and rewards that this process trains on: by default, its own."""
        return rollout, rewards

    @abc.abstractmethod
    def estimate_advantages(self, batch: PreparedRollout) -> AdvantageEstimates:
        """Run the critic on the rollout, and return the values, advantages and critic's targets."""

    def estimate_with_module(
        self, batch: PreparedRollout, all_values: Tensor
    ) -> AdvantageEstimates:
        """Compute advantages and targets from the critic's outputs, with the module's `advantages`.

        That method gets copies, which it is free to change.
        """
        values = all_values[: batch.rollout.n_samples]
        estimated = self.adapter.objective.advantages(
            batch.rollout, batch.rewards.clone(), *batch.value_pairs(all_values)
        )
        advantages = per_sample("advantages", estimated, values)
        return AdvantageEstimates(values, advantages, advantages + values)

    @abc.abstractmethod
    def run_epoch(self, epoch_data: EpochData) -> EpochReport:
        """Take a gradient step on each minibatch of one epoch, and return the epoch's metrics.

        A subclass does so by giving its forward pass, backward pass and optimiser step, as a
        `MinibatchBackend`, to the shared loop `run_minibatches`.
        """

    def epochs_that_count(self, reports: list[EpochReport]) -> list[EpochReport]:
        """Return the reports of the update's epochs, up to the one that `target_kl` stopped.

        An engine on an accelerator finds out which that was only now.
        """
        return reports

    def conclude(
        self, batch: PreparedRollout, first: AdvantageEstimates, reports: Sequence[EpochReport]
    ) -> dict[str, float]:
        """Finish the PPO update, and return its metrics for logging.

        `first` holds the first epoch's values and targets, for the explained variance. Afterwards,
        every process has the same metrics and the same networks.
        """
        pooled = mean_of(self.processes.exchange(summarize(reports)))
        return pooled | pooled_explained_variance(first, self.processes)

    def parameters(self) -> list[Tensor]:
        """Return every parameter of the model and of its optimisers, once each.

        Frozen ones are included, or an optimiser would step on the gradients that they last had.
        """
        return list(
            dict.fromkeys([*self.adapter.model.parameters(), *held_by(self.adapter.optimizers)])
        )

    def weights_are_finite(self) -> bool:
        """Return whether no trainable weight is NaN or infinite."""
        # A NaN shows in the extremes, and finding those allocates nothing.
        trained = [p.detach() for p in self.parameters() if p.requires_grad and p.numel()]
        extremes = [extreme for parameter in trained for extreme in parameter.aminmax()]
        return not extremes or bool(torch.stack(extremes).isfinite().all())

    def begin_update(self) -> Callable[[], None]:
        """Return a function that rolls the weights and optimisers back to their present state."""
        return snapshot(self.adapter)


def copied_states(owners: Sequence[Any]) -> list[dict[str, Any]]:
    """Return a deep copy of the state dict of each of `owners`, such as networks and optimisers."""
    states = [owner.state_dict() for owner in owners]
    # A tensor's own deep copy is far slower.
    clones = {id(x): x.detach().clone() for x in tree_leaves(states) if type(x) is Tensor}
    return copy.deepcopy(states, clones)


def snapshot(adapter: TrainerAdapter) -> Callable[[], None]:
    """Copy the state of the model and its optimisers, and return a function that restores it."""
    owners: list[Any] = [adapter.model, *adapter.optimizers]
    states = copied_states(owners)

    def restore() -> None:
        for owner, state in zip(owners, states, strict=True):
            owner.load_state_dict(state)

    return restore
