"""The `torch` engine, which trains any network, loss, device and precision through autograd."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppo_lightning.algorithm.losses import approximate_kl
from ppo_lightning.envs.spaces.observations import Observations
from ppo_lightning.envs.stepping.buffer import ActionChooser, RolloutBuffer
from ppo_lightning.policy.memory import SequenceIndex
from ppo_lightning.policy.modes import evaluating, layers_with_running_estimates, tracking, updating
from ppo_lightning.policy.networks import LastHiddenLayer
from ppo_lightning.policy.outputs import Outputs
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.acting import act
from ppo_lightning.rollout.processes import ProcessGroup
from ppo_lightning.settings.options import Settings
from ppo_lightning.torch_private import saved_buffers
from ppo_lightning.update import loss_terms
from ppo_lightning.update.adam import clip_gradients
from ppo_lightning.update.adapter import TrainerAdapter
from ppo_lightning.update.diagnostics import EpochReport
from ppo_lightning.update.engine import Engine
from ppo_lightning.update.epochs import EpochData, run_minibatches
from ppo_lightning.update.objective import AdvantageEstimates, Minibatch, PreparedRollout

# The critic reads a rollout in chunks of about this many numbers, or of a minibatch if larger.
_NUMBERS_PER_CHUNK = 2**21


class PolicyInputs(NamedTuple):
    """The arguments of the policy's `forward`."""

    observations: Observations
    masks: Tensor | None
    states: Tensor | None
    sequences: SequenceIndex | None


class TorchEngine(Engine):
    """The engine that acts and trains with ordinary PyTorch modules and autograd."""

    def __init__(
        self, policy: Policy, settings: Settings, adapter: TrainerAdapter, processes: ProcessGroup
    ) -> None:
        super().__init__(policy, settings, adapter, processes)
        self._compute_loss = torch.compile(self.loss) if settings.update.compile else self.loss
        self._hidden = LastHiddenLayer()
        layout = policy.layout.observations
        numbers = sum(leaf.size for leaf in layout.inputs) + int(layout.high[layout.low == 0].sum())
        self._chunk_size = max(_NUMBERS_PER_CHUNK // max(numbers, 1), settings.batch_size or 1)

    @contextlib.contextmanager
    def act(self, steps: RolloutBuffer, noise: np.ndarray) -> Iterator[ActionChooser]:
        # Collection is outside the update's autocast. In another precision, no ratio would be 1.
        with (
            evaluating(self.policy),
            act(self.policy, steps, noise, self.adapter.precision) as acting,
        ):
            yield acting

    @torch.no_grad()
    def estimate_advantages(self, batch: PreparedRollout) -> AdvantageEstimates:
        chunks, rollout = [], batch.rollout
        elements = sum(len(one.table) for one in batch.inputs.sets) // len(batch.inputs.features)
        size = min(
            self._chunk_size,
            _NUMBERS_PER_CHUNK // (self.settings.sets.hidden_size * elements + 1) + 1,
        )
        with evaluating(self.policy):
            for start in range(0, len(batch.inputs.features), size):
                rows = slice(start, start + size)
                chunks.append(
                    self.policy.values(batch.inputs.take(rows), _take(rollout.states, rows))
                )
        return self.estimate_with_module(batch, torch.cat(chunks))

    def loss(
        self, inputs: PolicyInputs, minibatch: Minibatch
    ) -> tuple[Tensor, loss_terms.LossRecord]:
        """Run the actor and the critic on a minibatch, and return its loss and a `LossRecord`."""
        distribution, values = self.policy(*inputs)
        outputs = Outputs.of(distribution, minibatch.actions, values, self._hidden.latest)
        return loss_terms.joint_loss(
            self.adapter.objective, minibatch, outputs, self.settings.vf_coef
        )

    def run_epoch(self, epoch_data: EpochData) -> EpochReport:
        # Only a loss of the user's can read `Outputs.features`.
        watched = self.adapter.overrides("loss")
        with (
            self._hidden.watching(self.policy.actor) if watched else contextlib.nullcontext(),
            updating(self.policy),
        ):
            backend = _AutogradBackend(self, self._compute_loss, epoch_data)
            return run_minibatches(backend, epoch_data, self.processes)

    def conclude(
        self, batch: PreparedRollout, first: AdvantageEstimates, reports: Sequence[EpochReport]
    ) -> dict[str, float]:
        self._track_statistics(batch)
        return super().conclude(batch, first, reports)

    def _track_statistics(self, batch: PreparedRollout) -> None:
        """Update the user's layers that keep running estimates, as spectral norm does."""
        layers = [
            *layers_with_running_estimates(self.policy.actor),
            *layers_with_running_estimates(self.policy.critic),
        ]
        if not layers or min(batch.rollout.shares) < 2:
            return
        count = batch.rollout.n_samples
        rows = slice(0, count, -(-count // max(self._chunk_size, 2)))
        with tracking(self.policy, layers):
            self.policy.outputs(batch.inputs.take(rows), _take(batch.rollout.states, rows), None)
        for layer in layers if self.processes.count > 1 else ():
            for buffer in saved_buffers(layer):
                buffer.copy_(self.processes.broadcast(buffer.cpu()))


class _AutogradBackend:
    """The torch engine's forward pass, backward pass and optimiser step on each minibatch."""

    def __init__(
        self, engine: TorchEngine, loss: Callable[..., Any], epoch_data: EpochData
    ) -> None:
        self._policy, self._compute_loss, self._epoch_data = engine.policy, loss, epoch_data
        self._gradient_step, self._parameters = engine.adapter.gradient_step(), engine.parameters()
        self._minibatches, self._records = (
            loss_terms.split(epoch_data),
            list[loss_terms.LossRecord](),
        )
        self._share = epoch_data.share

    def forward(self, k: int) -> None:
        minibatch = next(self._minibatches)
        self._loss, record = self._compute_loss(
            inputs_of(self._epoch_data, k, minibatch), minibatch
        )
        self._records.append(record)

    def kl(self) -> Tensor:
        return approximate_kl(self._records[-1].log_ratio).mean()

    def backward(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None
        if self._loss.requires_grad:
            self._gradient_step.backward(
                self._loss if self._share == 1 else self._loss * self._share
            )
        elif not self._policy.is_frozen:
            raise loss_terms.no_gradient()

    def step(self) -> None:
        if not self._loss.requires_grad:
            return
        if limit := self._epoch_data.settings.max_grad_norm:
            clip_gradients(self._parameters, limit * self._gradient_step.gradient_scale())
        for step in self._gradient_step.steps:
            step()

    def means(self) -> dict[str, Tensor]:
        return loss_terms.means(self._records, self._epoch_data.coefficients.clip_range)


def inputs_of(epoch_data: EpochData, k: int, minibatch: Minibatch) -> PolicyInputs:
    """Return the policy's inputs for minibatch `k`: its observations, masks and hidden states.

    These fields are large, so they are gathered for one minibatch at a time.
    """
    batch, rows = epoch_data.batch, minibatch.rows
    observations = batch.inputs.with_arrays(
        one.index_select(0, rows) if isinstance(one, Tensor) else one[rows]
        for one in batch.inputs.arrays
    )
    sequences = epoch_data.minibatches.sequences_on(rows.device, k)
    return PolicyInputs(observations, minibatch.masks, _take(batch.rollout.states, rows), sequences)


def _take(tensor: Tensor | None, rows: Tensor | slice) -> Tensor | None:
    return None if tensor is None else tensor[rows]
