"""The `torch` engine: any network, loss, device and precision, through autograd."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppo_lightning.algorithm.advantages import standardize
from ppo_lightning.algorithm.losses import (
    approximate_kl,
    clipped_surrogate_loss,
    is_clipped,
    squared_error_loss,
)
from ppo_lightning.algorithm.schedules import Coefficients
from ppo_lightning.config import Settings
from ppo_lightning.envs.arrays import send
from ppo_lightning.envs.observations import Observations
from ppo_lightning.envs.steps import Steps
from ppo_lightning.errors import PPOError
from ppo_lightning.learning import measures
from ppo_lightning.learning.adam import clip_gradients
from ppo_lightning.learning.engines.base import Engine
from ppo_lightning.learning.host import Descent, Host
from ppo_lightning.learning.measures import KL_MARGIN, PassReport
from ppo_lightning.learning.objective import Batch, Minibatch, Targets, require_scalars
from ppo_lightning.learning.optimizers import held_by
from ppo_lightning.policy.memory import Sequences
from ppo_lightning.policy.networks import LastHiddenLayer, evaluating
from ppo_lightning.policy.outputs import Outputs
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.acting import act
from ppo_lightning.rollout.minibatches import Minibatches
from ppo_lightning.rollout.processes import Processes

# The critic reads a rollout in pieces of about this many numbers, or of a minibatch if larger.
_NUMBERS_PER_PIECE = 2**21


class Inputs(NamedTuple):
    """The arguments of the policy's `forward`."""

    observations: Observations
    masks: Tensor | None
    states: Tensor | None
    sequences: Sequences | None


class Trace(NamedTuple):
    """What a minibatch leaves for the diagnostics: named numbers, and two for each sample."""

    scalars: dict[str, Tensor]
    log_ratio: Tensor
    entropy: Tensor


class TorchEngine(Engine):
    def __init__(
        self, policy: Policy, settings: Settings, host: Host, processes: Processes
    ) -> None:
        super().__init__(policy, settings, host, processes)
        self._loss = torch.compile(self.loss) if settings.update.compile else self.loss
        self._hidden = LastHiddenLayer()
        layout = policy.layout.observations
        numbers = sum(leaf.size for leaf in layout.inputs) + int(layout.high[layout.low == 0].sum())
        self._piece = max(_NUMBERS_PER_PIECE // numbers, settings.batch_size or 1)

    def act(self, steps: Steps, noise: np.ndarray) -> Iterator[int]:
        # Collection is outside the update's autocast. In another precision, no ratio would be 1.
        with evaluating(self.policy):
            yield from act(self.policy, steps, noise, self.host.precision)

    @torch.no_grad()
    def estimate_advantages(self, batch: Batch) -> Targets:
        pieces, rollout = [], batch.rollout
        with evaluating(self.policy):
            for start in range(0, len(batch.inputs.features), self._piece):
                rows = slice(start, start + self._piece)
                pieces.append(
                    self.policy.values(batch.inputs.take(rows), _take(rollout.states, rows))
                )
        return self.targets_by_objective(batch, torch.cat(pieces))

    def loss(self, inputs: Inputs, minibatch: Minibatch) -> tuple[Tensor, Trace]:
        """The joint loss of both networks, and what went into it."""
        objective, vf_coef = self.host.objective, self.settings.vf_coef
        distribution, values = self.policy(*inputs)
        outputs = Outputs.of(distribution, minibatch.actions, values, self._hidden.latest)
        terms = objective.loss(minibatch, outputs)
        require_scalars(terms)
        loss = functools.reduce(torch.add, terms.values())

        scalars = {"loss": loss, **measures.own_terms(terms)}
        log_ratio = outputs.log_probs.detach() - minibatch.old_log_probs
        # The usual two are measured even if the user's loss leaves them out.
        if measures.POLICY_LOSS in terms:
            scalars[measures.POLICY_LOSS] = terms[measures.POLICY_LOSS]
        else:
            scalars[measures.POLICY_LOSS] = clipped_surrogate_loss(
                log_ratio, minibatch.advantages, minibatch.clip_range
            )
        if measures.VALUE_LOSS in terms and vf_coef:
            scalars[measures.VALUE_LOSS] = terms[measures.VALUE_LOSS].detach() / vf_coef
        else:
            scalars[measures.VALUE_LOSS] = squared_error_loss(values, minibatch.targets.to(values))
        scalars = {name: scalar.detach() for name, scalar in scalars.items()}
        return loss, Trace(scalars, log_ratio, outputs.entropy.detach())

    def run_pass(
        self, batch: Batch, targets: Targets, minibatches: Minibatches, coefficients: Coefficients
    ) -> PassReport:
        # DDP averages the processes' gradients, though they may hold unequal numbers of samples.
        shares = batch.rollout.shares
        share = batch.rollout.n_samples * len(shares) / sum(shares)
        descent, parameters = self.host.descent(), self._parameters()
        traces, passed = [], False
        # Only a loss of the user's can read `Outputs.features`.
        watched = self.host.overrides("loss")
        with self._hidden.watching(self.policy.actor) if watched else contextlib.nullcontext():
            for inputs, minibatch in self._split(batch, targets, minibatches, coefficients):
                try:
                    loss, trace = self._loss(inputs, minibatch)
                except ValueError as error:
                    if "more than 1 value per channel" not in str(error):
                        raise
                    raise PPOError(
                        f"BatchNorm cannot normalise a minibatch of one sample, which a batch_size "
                        f"of {self.settings.batch_size} leaves of {batch.rollout.n_samples}. "
                        "Change batch_size, or use LayerNorm."
                    ) from error
                traces.append(trace)
                if self.settings.target_kl:
                    # The one place where an update waits for the device.
                    kl = self.processes.mean(approximate_kl(trace.log_ratio).mean() * share)
                    if passed := bool(kl > KL_MARGIN * self.settings.target_kl):
                        break
                self._descend(loss if share == 1 else loss * share, parameters, descent)
        means = _means(traces, coefficients.clip_range)
        return PassReport(list(means), torch.stack(list(means.values())) * share, passed)

    def _split(
        self, batch: Batch, targets: Targets, minibatches: Minibatches, coefficients: Coefficients
    ) -> Iterator[tuple[Inputs, Minibatch]]:
        """Narrow fields are gathered once for the pass; wide ones wait for their minibatch."""
        rollout, device = batch.rollout, self.policy.device
        order, sizes = send(minibatches.order, device), np.diff(minibatches.bounds).tolist()
        narrow = batch.inputs.features, rollout.actions, rollout.log_probs, *targets
        features, actions, log_probs, values, advantages, returns = (
            tensor[order].split(sizes) for tensor in narrow
        )
        if self.settings.normalize.advantages:
            advantages = [standardize(part) for part in advantages]
        for k, rows in enumerate(order.split(sizes)):
            images = tuple(image.index_select(0, rows) for image in batch.inputs.images)
            masks, states = _take(rollout.masks, rows), _take(rollout.states, rows)
            sequences = minibatches.sequences_on(device, k)
            yield (
                Inputs(Observations(features[k], images), masks, states, sequences),
                Minibatch(
                    actions[k],
                    advantages[k],
                    returns[k],
                    log_probs[k],
                    values[k],
                    masks,
                    rows,
                    coefficients.clip_range,
                    coefficients.ent_coef,
                    rollout,
                ),
            )

    def _parameters(self) -> list[Tensor]:
        """Frozen ones too, or an optimiser would step on the gradients that they last had."""
        return list(dict.fromkeys([*self.host.model.parameters(), *held_by(self.host.optimizers)]))

    def _descend(self, loss: Tensor, parameters: Sequence[Tensor], descent: Descent) -> None:
        for parameter in parameters:
            parameter.grad = None
        if not loss.requires_grad:
            if any(parameter.requires_grad for parameter in self.policy.actor.parameters()):
                raise PPOError("loss() returned no term that has a gradient, so nothing can learn.")
            return
        descent.backward(loss)
        if limit := self.settings.max_grad_norm:
            clip_gradients(parameters, limit * descent.gradient_scale())
        for step in descent.steps:
            step()

    def conclude(self, first_targets: Targets, reports: Sequence[PassReport]) -> dict[str, float]:
        pooled = measures.mean_of(self.processes.exchange(measures.summarize(reports)))
        return pooled | measures.critic_score(first_targets, self.processes)

    def weights_are_finite(self) -> bool:
        # A NaN shows in the extremes, and finding those allocates nothing.
        trained = [p.detach() for p in self._parameters() if p.requires_grad and p.numel()]
        extremes = [extreme for parameter in trained for extreme in parameter.aminmax()]
        return not extremes or bool(torch.stack(extremes).isfinite().all())

    def snapshot(self) -> Callable[[], None]:
        owners: list[Any] = [self.host.model, *self.host.optimizers]
        states = [copy.deepcopy(owner.state_dict()) for owner in owners]

        def restore() -> None:
            for owner, state in zip(owners, states, strict=True):
                owner.load_state_dict(state)

        return restore


def _means(traces: Sequence[Trace], clip_range: float) -> dict[str, Tensor]:
    """Over a pass's minibatches, in a few operations for the whole pass."""
    log_ratio = torch.cat([trace.log_ratio for trace in traces])
    sizes = np.array([len(trace.log_ratio) for trace in traces])
    weights = send(np.repeat(1 / sizes, sizes).astype(np.float32), log_ratio.device)
    sums = {
        measures.ENTROPY_LOSS: -(torch.cat([trace.entropy for trace in traces]) * weights).sum(),
        measures.KL: (approximate_kl(log_ratio) * weights).sum(),
        measures.CLIP_FRACTION: (is_clipped(log_ratio, clip_range) * weights).sum(),
    }
    for name in dict.fromkeys(name for trace in traces for name in trace.scalars):
        found = [trace.scalars[name] for trace in traces if name in trace.scalars]
        sums[name] = torch.stack(found).sum().to(log_ratio)
    return {name: total / len(traces) for name, total in sums.items()}


def _take(tensor: Tensor | None, rows: Tensor | slice) -> Tensor | None:
    return None if tensor is None else tensor[rows]
