"""The `torch` engine: any network, loss, device and precision, through autograd."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppo_lightning.algorithm.losses import approximate_kl
from ppo_lightning.algorithm.schedules import Coefficients
from ppo_lightning.envs.observations import Observations
from ppo_lightning.envs.steps import Steps
from ppo_lightning.learning import measures
from ppo_lightning.learning.adam import clip_gradients
from ppo_lightning.learning.engines import terms
from ppo_lightning.learning.engines.base import Engine
from ppo_lightning.learning.host import Descent, Host
from ppo_lightning.learning.measures import KL_MARGIN, PassReport
from ppo_lightning.learning.objective import Batch, Minibatch, Targets
from ppo_lightning.policy.memory import Sequences
from ppo_lightning.policy.modes import evaluating, running_layers, tracking, updating
from ppo_lightning.policy.networks import LastHiddenLayer
from ppo_lightning.policy.outputs import Outputs
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.acting import act
from ppo_lightning.rollout.minibatches import Minibatches
from ppo_lightning.rollout.processes import Processes
from ppo_lightning.settings.options import Settings
from ppo_lightning.torch_private import saved_buffers

# The critic reads a rollout in pieces of about this many numbers, or of a minibatch if larger.
_NUMBERS_PER_PIECE = 2**21


class Inputs(NamedTuple):
    """The arguments of the policy's `forward`."""

    observations: Observations
    masks: Tensor | None
    states: Tensor | None
    sequences: Sequences | None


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

    def loss(self, inputs: Inputs, minibatch: Minibatch) -> tuple[Tensor, terms.Trace]:
        """The joint loss of both networks, and what went into it."""
        distribution, values = self.policy(*inputs)
        outputs = Outputs.of(distribution, minibatch.actions, values, self._hidden.latest)
        return terms.joint_loss(self.host.objective, minibatch, outputs, self.settings.vf_coef)

    def run_pass(
        self, batch: Batch, targets: Targets, minibatches: Minibatches, coefficients: Coefficients
    ) -> PassReport:
        # DDP averages the processes' gradients, though they may hold unequal numbers of samples.
        shares = batch.rollout.shares
        share = batch.rollout.n_samples * len(shares) / sum(shares)
        descent, parameters = self.host.descent(), self.parameters()
        traces, passed = [], False
        # Only a loss of the user's can read `Outputs.features`.
        watched = self.host.overrides("loss")
        with (
            self._hidden.watching(self.policy.actor) if watched else contextlib.nullcontext(),
            updating(self.policy),
        ):
            for inputs, minibatch in self._split(batch, targets, minibatches, coefficients):
                loss, trace = self._loss(inputs, minibatch)
                traces.append(trace)
                if self.settings.target_kl:
                    # The one place where an update waits for the device.
                    kl = self.processes.mean(approximate_kl(trace.log_ratio).mean() * share)
                    if passed := bool(kl > KL_MARGIN * self.settings.target_kl):
                        break
                self._descend(loss if share == 1 else loss * share, parameters, descent)
        means = terms.means(traces, coefficients.clip_range)
        return PassReport(list(means), torch.stack(list(means.values())) * share, passed)

    def _split(
        self, batch: Batch, targets: Targets, minibatches: Minibatches, coefficients: Coefficients
    ) -> Iterator[tuple[Inputs, Minibatch]]:
        """Wide fields wait for their minibatch."""
        device = self.policy.device
        for k, minibatch in enumerate(
            terms.split(batch, targets, minibatches, coefficients, self.settings)
        ):
            rows = minibatch.rows
            images = tuple(image.index_select(0, rows) for image in batch.inputs.images)
            inputs = Observations(batch.inputs.features.index_select(0, rows), images)
            states, sequences = (
                _take(batch.rollout.states, rows),
                minibatches.sequences_on(device, k),
            )
            yield Inputs(inputs, minibatch.masks, states, sequences), minibatch

    def _descend(self, loss: Tensor, parameters: Sequence[Tensor], descent: Descent) -> None:
        for parameter in parameters:
            parameter.grad = None
        if not loss.requires_grad:
            if any(parameter.requires_grad for parameter in self.policy.actor.parameters()):
                raise terms.no_gradient()
            return
        descent.backward(loss)
        if limit := self.settings.max_grad_norm:
            clip_gradients(parameters, limit * descent.gradient_scale())
        for step in descent.steps:
            step()

    def track_statistics(self, batch: Batch) -> None:
        layers = [*running_layers(self.policy.actor), *running_layers(self.policy.critic)]
        if not layers or min(batch.rollout.shares) < 2:
            return
        count = batch.rollout.n_samples
        rows = slice(0, count, -(-count // max(self._piece, 2)))
        with tracking(self.policy, layers):
            self.policy.outputs(batch.inputs.take(rows), _take(batch.rollout.states, rows), None)
        for layer in layers if self.processes.count > 1 else ():
            for buffer in saved_buffers(layer):
                buffer.copy_(self.processes.broadcast(buffer.cpu()))

    def conclude(self, first_targets: Targets, reports: Sequence[PassReport]) -> dict[str, float]:
        pooled = measures.mean_of(self.processes.exchange(measures.summarize(reports)))
        return pooled | measures.critic_score(first_targets, self.processes)


def _take(tensor: Tensor | None, rows: Tensor | slice) -> Tensor | None:
    return None if tensor is None else tensor[rows]
