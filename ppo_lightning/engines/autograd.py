"""The `torch` engine: any network, device and precision, through autograd and Lightning."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppo_lightning.algorithm.advantages import generalized_advantages, standardize
from ppo_lightning.algorithm.losses import approximate_kl, clip_fraction
from ppo_lightning.algorithm.schedules import Coefficients
from ppo_lightning.engines.base import KL, KL_MARGIN, Engine, PassReport, Targets
from ppo_lightning.envs.steps import Steps
from ppo_lightning.policy.memory import Sequences
from ppo_lightning.policy.networks import evaluating
from ppo_lightning.rollout.acting import act
from ppo_lightning.rollout.minibatches import Minibatches
from ppo_lightning.rollout.processes import Processes
from ppo_lightning.rollout.record import Rollout

# The critic reads a rollout in pieces of about this many numbers, or of a minibatch if larger.
_NUMBERS_PER_PIECE = 2**21


class TorchEngine(Engine):
    """`module` is the `PPOModule`, whose losses, hooks and optimisers this engine goes through."""

    name = "torch"

    def __init__(self, module: Any, processes: Processes) -> None:
        super().__init__(module.policy, module.settings, processes)
        self._module = module
        self._precision = module.trainer.precision_plugin
        optimizers = module.optimizers()
        self._optimizers = optimizers if isinstance(optimizers, list) else [optimizers]
        self._parameters = [p for p in module.parameters() if p.requires_grad]
        self._loss = torch.compile(self.loss) if self.settings.update.compile else self.loss
        layout = self.policy.layout.observations
        numbers = sum(leaf.size for leaf in layout.inputs) + int(layout.high[layout.low == 0].sum())
        self._piece = max(_NUMBERS_PER_PIECE // numbers, self.settings.batch_size or 1)

    def act(self, steps: Steps, noise: np.ndarray) -> Iterator[int]:
        # Collection is outside Lightning's autocast. In another precision, no ratio would be 1.
        with evaluating(self.policy):
            yield from act(self.policy, steps, noise, self._precision.forward_context)

    @torch.no_grad()
    def estimate_advantages(self, batch: Rollout) -> Targets:
        pieces = []
        with evaluating(self.policy):
            for start in range(0, len(batch.observations.features), self._piece):
                rows = slice(start, start + self._piece)
                pieces.append(
                    self.policy.values(batch.observations.take(rows), _take(batch.states, rows))
                )
        all_values = torch.cat(pieces)
        values = all_values[: batch.n_samples]
        advantages = generalized_advantages(
            batch.rewards,
            values,
            all_values[batch.successor],
            batch.terminated,
            batch.last,
            self.settings.gamma,
            self.settings.gae_lambda,
        )
        return Targets(values, advantages, advantages + values)

    def loss(
        self,
        batch: Rollout,
        targets: Targets,
        rows: Tensor,
        sequences: Sequences | None,
        coefficients: Coefficients,
    ) -> tuple[Tensor, Tensor]:
        """The joint loss of the minibatch at `rows`, and its `MEASURES`."""
        distribution, value = self.policy(
            batch.observations.take(rows),
            _take(batch.masks, rows),
            _take(batch.states, rows),
            sequences,
        )
        log_ratio = distribution.log_prob(batch.actions[rows]) - batch.log_probs[rows]
        advantage = targets.advantages[rows]
        if self.settings.normalize.advantages:
            advantage = standardize(advantage)

        policy_loss = self._module.policy_loss(log_ratio, advantage, coefficients.clip_range)
        value_loss = self._module.value_loss(value, targets.returns[rows], targets.values[rows])
        loss = policy_loss + self.settings.vf_coef * value_loss
        with torch.set_grad_enabled(coefficients.ent_coef != 0):
            entropy_loss = -distribution.entropy()
        if coefficients.ent_coef:
            loss = loss + coefficients.ent_coef * entropy_loss

        with torch.no_grad():
            kl, clipped = (
                approximate_kl(log_ratio),
                clip_fraction(log_ratio, coefficients.clip_range),
            )
            return loss, torch.stack([policy_loss, value_loss, entropy_loss, kl, clipped])

    def run_pass(
        self, batch: Rollout, targets: Targets, minibatches: Minibatches, coefficients: Coefficients
    ) -> PassReport:
        # DDP averages the processes' gradients, though they may hold unequal numbers of samples.
        share = batch.n_samples * len(batch.shares) / sum(batch.shares)
        target_kl, history, passed = self.settings.target_kl, [], False
        for rows, sequences in minibatches.on(self.policy.device):
            loss, measures = self._loss(batch, targets, rows, sequences, coefficients)
            history.append(measures)
            # The one place where an update waits for the device, and only if asked to.
            if target_kl and self.processes.mean(measures[KL] * share) > KL_MARGIN * target_kl:
                passed = True
                break
            self._descend(loss if share == 1 else loss * share)
        return PassReport(self.processes.mean(torch.stack(history).mean(0) * share), passed)

    def _descend(self, loss: Tensor) -> None:
        for parameter in self._parameters:
            parameter.grad = None
        self._module.manual_backward(loss)
        if limit := self.settings.max_grad_norm:
            # Under 16-mixed, the gradients stay scaled until the optimiser steps.
            scaler = getattr(self._precision, "scaler", None)
            limit *= scaler.get_scale() if scaler else 1
            torch.nn.utils.clip_grad_norm_(
                self._parameters, limit, foreach=self.policy.device.type != "mps"
            )
        for optimizer in self._optimizers:
            optimizer.step()

    def weights_are_finite(self) -> bool:
        return bool(torch.stack([p.isfinite().all() for p in self._parameters]).all())

    def snapshot(self) -> Callable[[], None]:
        owners = [self._module, *self._module.trainer.optimizers]
        states = [copy.deepcopy(owner.state_dict()) for owner in owners]

        def restore() -> None:
            for owner, state in zip(owners, states, strict=True):
                owner.load_state_dict(state)

        return restore


def _take(tensor: Tensor | None, rows: Any) -> Tensor | None:
    return None if tensor is None else tensor[rows]
