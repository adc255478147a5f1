"""The `torch` engine: any network, device and precision, through autograd and Lightning."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppo_lightning.algorithm.advantages import generalized_advantages, standardize
from ppo_lightning.algorithm.losses import approximate_kl, clip_fraction
from ppo_lightning.algorithm.schedules import Coefficients
from ppo_lightning.engines.adam import clip_gradients, step_of
from ppo_lightning.engines.base import KL_MARGIN, Engine, PassReport, Targets
from ppo_lightning.envs.observations import Observations
from ppo_lightning.envs.steps import Steps
from ppo_lightning.policy.memory import Sequences
from ppo_lightning.policy.networks import evaluating
from ppo_lightning.rollout.acting import act
from ppo_lightning.rollout.minibatches import Minibatches
from ppo_lightning.rollout.processes import Processes
from ppo_lightning.rollout.record import Rollout

# The critic reads a rollout in pieces of about this many numbers, or of a minibatch if larger.
_NUMBERS_PER_PIECE = 2**21


class Minibatch(NamedTuple):
    inputs: Observations
    masks: Tensor | None
    states: Tensor | None
    sequences: Sequences | None
    actions: Tensor
    log_probs: Tensor
    values: Tensor
    advantages: Tensor
    returns: Tensor


class Terms(NamedTuple):
    policy_loss: Tensor
    value_loss: Tensor
    entropy: Tensor
    log_ratio: Tensor

    def measures(self, clip_range: float) -> Tensor:
        """In the order of `MEASURES`."""
        kl, clipped = approximate_kl(self.log_ratio), clip_fraction(self.log_ratio, clip_range)
        return torch.stack([self.policy_loss, self.value_loss, -self.entropy, kl, clipped])


class TorchEngine(Engine):
    """`module` is the `PPOModule`, whose losses, hooks and optimisers this engine goes through."""

    name = "torch"

    def __init__(self, module: Any, processes: Processes, wrap_optimizers: bool) -> None:
        super().__init__(module.policy, module.settings, processes)
        self._module = module
        self._precision = module.trainer.precision_plugin
        optimizers = module.optimizers(use_pl_optimizer=wrap_optimizers)
        optimizers = optimizers if isinstance(optimizers, list) else [optimizers]
        self._optimizer_steps = [step_of(optimizer) for optimizer in optimizers]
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

    def loss(self, minibatch: Minibatch, coefficients: Coefficients) -> tuple[Tensor, Terms]:
        """The joint loss of both networks, and what went into it."""
        distribution, value = self.policy(
            minibatch.inputs, minibatch.masks, minibatch.states, minibatch.sequences
        )
        log_ratio = distribution.log_prob(minibatch.actions) - minibatch.log_probs
        policy_loss = self._module.policy_loss(
            log_ratio, minibatch.advantages, coefficients.clip_range
        )
        value_loss = self._module.value_loss(value, minibatch.returns, minibatch.values)
        entropy = distribution.entropy()

        loss = torch.add(policy_loss, value_loss, alpha=self.settings.vf_coef)
        if coefficients.ent_coef:
            loss = loss - coefficients.ent_coef * entropy
        return loss, Terms(
            *(term.detach() for term in (policy_loss, value_loss, entropy, log_ratio))
        )

    def run_pass(
        self, batch: Rollout, targets: Targets, minibatches: Minibatches, coefficients: Coefficients
    ) -> PassReport:
        # DDP averages the processes' gradients, though they may hold unequal numbers of samples.
        share = batch.n_samples * len(batch.shares) / sum(batch.shares)
        history, passed = [], False
        for minibatch in self._split(batch, targets, minibatches):
            loss, terms = self._loss(minibatch, coefficients)
            history.append(terms)
            if self.settings.target_kl:
                # The one place where an update waits for the device.
                kl = self.processes.mean(approximate_kl(terms.log_ratio) * share)
                if passed := bool(kl > KL_MARGIN * self.settings.target_kl):
                    break
            self._descend(loss if share == 1 else loss * share)
        measures = torch.stack([terms.measures(coefficients.clip_range) for terms in history])
        return PassReport(self.processes.mean(measures.mean(0) * share), passed)

    def _split(
        self, batch: Rollout, targets: Targets, minibatches: Minibatches
    ) -> Iterator[Minibatch]:
        """Narrow fields are gathered once for the pass; wide ones wait for their minibatch."""
        order, sizes = (
            minibatches.order_on(self.policy.device),
            np.diff(minibatches.bounds).tolist(),
        )
        narrow = batch.observations.features, batch.actions, batch.log_probs, *targets
        features, actions, log_probs, values, advantages, returns = (
            tensor[order].split(sizes) for tensor in narrow
        )
        if self.settings.normalize.advantages:
            advantages = [standardize(part) for part in advantages]
        for k, rows in enumerate(order.split(sizes)):
            images = tuple(image.index_select(0, rows) for image in batch.observations.images)
            yield Minibatch(
                Observations(features[k], images),
                _take(batch.masks, rows),
                _take(batch.states, rows),
                minibatches.sequences_on(self.policy.device, k),
                actions[k],
                log_probs[k],
                values[k],
                advantages[k],
                returns[k],
            )

    def _descend(self, loss: Tensor) -> None:
        for parameter in self._parameters:
            parameter.grad = None
        self._module.manual_backward(loss)
        if limit := self.settings.max_grad_norm:
            # Under 16-mixed, the gradients stay scaled until the optimiser steps.
            scaler = getattr(self._precision, "scaler", None)
            clip_gradients(self._parameters, limit * scaler.get_scale() if scaler else limit)
        for step in self._optimizer_steps:
            step()

    def weights_are_finite(self) -> bool:
        # A NaN shows in the extremes, and finding those allocates nothing.
        extremes = [x for p in self._parameters if p.numel() for x in p.detach().aminmax()]
        return bool(torch.stack(extremes).isfinite().all())

    def snapshot(self) -> Callable[[], None]:
        owners = [self._module, *self._module.trainer.optimizers]
        states = [copy.deepcopy(owner.state_dict()) for owner in owners]

        def restore() -> None:
            for owner, state in zip(owners, states, strict=True):
                owner.load_state_dict(state)

        return restore


def _take(tensor: Tensor | None, rows: Any) -> Tensor | None:
    return None if tensor is None else tensor[rows]
