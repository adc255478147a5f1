"""Trains the student toward a teacher's actions in the student's own states, as DAgger does."""

import copy
import itertools
import math
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from ppo_lightning.algorithm.schedules import linear
from ppo_lightning.algorithm.seeds import RandomStream, generator
from ppo_lightning.envs.spaces.arrays import as_tensor
from ppo_lightning.extensions.cloning.fitting import imitation_loss
from ppo_lightning.extensions.cloning.teachers import (
    FunctionTeacher,
    PolicyTeacher,
    Teacher,
    policy_of,
)
from ppo_lightning.policy.modes import updating
from ppo_lightning.rollout.collector import RolloutStatistics
from ppo_lightning.rollout.minibatches import draw_minibatches
from ppo_lightning.rollout.rollout import Rollout
from ppo_lightning.settings.references import UnusableReference, resolve
from ppo_lightning.torch_private import tree_map_only
from ppo_lightning.update.adam import clip_gradients
from ppo_lightning.update.extension import TEACHER, Extension, ExtensionContext

# The schedule of the teacher's weight over `total_timesteps`. It multiplies the learning rate.
_WEIGHT, _LEARNING_RATE = (1.0, 0.0, 0.0), 3e-3
_MAX_GRAD_NORM, _EPOCHS_PER_EPOCH = 1.0, 3


class Distillation(Extension):
    """After each PPO update, fits the actor to the teacher's labels for the same rollout.

    These steps have an Adam of their own, since `target_kl` would stop a loss term that moves the
    policy so far. Their rate fades to 0 at half of the budget, and PPO then goes on alone.
    """

    name = TEACHER

    def __init__(self, context: ExtensionContext) -> None:
        (self._policy,), self._settings = context.policies, context.settings
        self._state, self._processes = context.state, context.processes
        actor = self._policy.actor
        self._parameters = [p for p in actor.parameters() if p is not actor.log_std]
        self._optimizer = torch.optim.Adam(self._parameters, fused=True)
        self._teacher: Teacher | None = None
        self._saved: dict[str, Any] = {}

    @property
    def _weight(self) -> float:
        return linear(_WEIGHT, self._state.env_steps / self._settings.total_timesteps)

    def state_dict(self) -> dict[str, Any]:
        return self._saved

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the teacher and the optimiser. A new run's state holds only the teacher."""
        self._saved, given = dict(state), self._settings.demonstrations
        if "optimizer" in state:
            self._optimizer.load_state_dict(copy.deepcopy(state["optimizer"]))
        if not self._weight or state.get("has_faded"):
            return
        if "checkpoint" in state:
            self._teacher = PolicyTeacher(
                policy_of(state["checkpoint"], self._settings), self._policy
            )
        elif given is None or isinstance(given, UnusableReference):
            warnings.warn(
                "The run goes on without its demonstrations' function, which has not been given "
                "again. To keep its labels, give it as demonstrations, or allow its import.",
                stacklevel=1,
            )
        else:
            self._teacher = FunctionTeacher(resolve(given, "demonstrations"), self._policy.layout)

    def shift(self, group: int, rollout: Rollout, undo: ExitStack) -> None:
        """Have the teacher label the rollout."""
        self._labelled: tuple[Rollout, Tensor] | None = None
        if self._teacher is None or not self._weight or self._policy.is_frozen:
            return
        teacher, carried = self._teacher, self._saved.get("carried", [])
        own = carried[self._processes.rank] if len(carried) == self._processes.count else None

        def label() -> Tensor | None:
            labels, states = teacher.label(rollout, own)
            self._labelled = rollout, labels
            return states

        # A function may raise in one process alone.
        self._carried = self._processes.together(label)

    def conclude(self, group: int) -> dict[str, float]:
        """Take the supervised steps, and return the mean loss of their last epoch."""
        if self._labelled is None:
            return {}
        (rollout, labels), policy, processes = self._labelled, self._policy, self._processes
        inputs, device = policy.normalize(rollout.observations), labels.device
        bounds = as_tensor(policy.layout.actions.gaussian_bounds, device)
        rng = generator(
            self._state.seed, RandomStream.CLONING, 4, processes.rank, self._state.rollouts
        )
        self._optimizer.param_groups[0]["lr"] = _LEARNING_RATE * self._weight
        with updating(policy), torch.enable_grad():
            for _ in range(_EPOCHS_PER_EPOCH * self._settings.n_epochs):
                minibatches, losses = draw_minibatches(rollout, self._settings, rng), []
                order = as_tensor(minibatches.order, device)
                for k, (start, stop) in enumerate(itertools.pairwise(minibatches.bounds)):
                    rows = order[start:stop]
                    masks = None if rollout.masks is None else rollout.masks[rows]
                    states = rollout.states
                    states = None if states is None else states[rows, : policy.actor.state_size]
                    sequences = minibatches.sequences_on(device, k)
                    distribution, _ = policy.act(inputs.take(rows), masks, states, sequences)
                    losses.append(self._step(imitation_loss(distribution, labels[rows], bounds)))
        loss = math.fsum(processes.exchange(float(torch.stack(losses).mean()))) / processes.count
        return {"teacher_loss": loss, "teacher_weight": self._weight}

    def _step(self, loss: Tensor) -> Tensor:
        """Take a gradient step that is the same in every process, and return the detached loss."""
        trained = [p for p in self._parameters if p.requires_grad]
        # Not `backward`, which would set off DDP's own averaging.
        gradients = torch.autograd.grad(loss, trained, materialize_grads=True)
        for parameter, gradient in zip(trained, gradients, strict=True):
            parameter.grad = self._processes.mean(torch.empty_like(parameter).copy_(gradient))
        clip_gradients(trained, _MAX_GRAD_NORM)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.detach()

    def commit(self, group: int, seen: Sequence[RolloutStatistics]) -> None:
        if self._labelled is not None:
            copied = tree_map_only(Tensor, Tensor.clone, self._optimizer.state_dict())
            self._saved = self._saved | {"optimizer": copied, "carried": self._carried}
        elif not self._weight:
            # A longer budget on a resume must not bring back a teacher that PPO has outgrown.
            self._saved = {"has_faded": True}
        self._labelled = None
