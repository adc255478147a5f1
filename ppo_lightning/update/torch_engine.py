"""The `torch` engine, which trains any network, loss, device and precision through autograd."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppo_lightning.algorithm.losses import approximate_kl
from ppo_lightning.envs.spaces.arrays import Array
from ppo_lightning.envs.spaces.observations import Observations
from ppo_lightning.envs.stepping.buffer import ActionChooser, RolloutBuffer
from ppo_lightning.policy.memory import SequenceIndex
from ppo_lightning.policy.modes import evaluating, layers_with_running_estimates, tracking, updating
from ppo_lightning.policy.networks import LastHiddenLayer
from ppo_lightning.policy.outputs import Outputs
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.acting import act, sample_actions
from ppo_lightning.rollout.processes import ProcessGroup
from ppo_lightning.settings.options import Settings
from ppo_lightning.torch_private import saved_buffers
from ppo_lightning.update import loss_terms
from ppo_lightning.update.adam import clip_gradients
from ppo_lightning.update.adapter import TrainerAdapter
from ppo_lightning.update.capture import DeviceKLStop, captured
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
        self._sample, self._captured_loss = sample_actions, self.loss
        if settings.update.compile:
            self._captured_loss = captured(self.loss, policy.device)
            # The number of a set's elements changes at every step.
            if not policy.layout.observations.sets:
                self._sample = captured(sample_actions, policy.device)
        self._stop: DeviceKLStop | None = None
        # The size of the first minibatch, which is the only one that is captured.
        self._usual_size = 0
        self._hidden = LastHiddenLayer()
        layout = policy.layout.observations
        numbers = sum(leaf.size for leaf in layout.inputs) + int(layout.high[layout.low == 0].sum())
        self._chunk_size = max(_NUMBERS_PER_CHUNK // max(numbers, 1), settings.batch_size or 1)

    @contextlib.contextmanager
    def act(self, steps: RolloutBuffer, noise: Array) -> Iterator[ActionChooser]:
        # Collection is outside the update's autocast. In another precision, no ratio would be 1.
        with (
            evaluating(self.policy),
            act(self.policy, steps, noise, self.adapter.precision, self._sample) as acting,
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

    def _loss_of_any_size(
        self, usual_size: int, inputs: PolicyInputs, minibatch: Minibatch
    ) -> tuple[Tensor, loss_terms.LossRecord]:
        """Compute `loss`, through its captured form if the minibatch has the usual size."""
        is_usual = len(minibatch.rows) == usual_size
        return (self._captured_loss if is_usual else self.loss)(inputs, minibatch)

    def begin_update(self) -> Callable[[], None]:
        policy, optimizers, self._stop = self.policy, self.adapter.optimizers, None
        # A gradient scaler has its own use for the optimisers' flag.
        if (
            self.settings.target_kl
            and not policy.actor.log_std.is_cpu
            and DeviceKLStop.suits(optimizers)
            and not self.adapter.gradient_step().is_scaled
        ):
            self._stop = DeviceKLStop(optimizers, policy.device)
        return super().begin_update()

    def run_epoch(self, epoch_data: EpochData) -> EpochReport:
        # Only a loss of the user's can read `Outputs.features`.
        watched = self.adapter.overrides("loss")
        with (
            self._hidden.watching(self.policy.actor) if watched else contextlib.nullcontext(),
            updating(self.policy),
        ):
            self._usual_size = self._usual_size or int(epoch_data.minibatches.bounds[1])
            loss = functools.partial(self._loss_of_any_size, self._usual_size)
            backend = _AutogradBackend(self, loss, epoch_data, self._stop)
            return run_minibatches(backend, epoch_data, self.processes)

    def epochs_that_count(self, reports: list[EpochReport]) -> list[EpochReport]:
        return self._stop.epochs_that_count(reports) if self._stop else reports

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
        self,
        engine: TorchEngine,
        loss: Callable[..., Any],
        epoch_data: EpochData,
        stop: DeviceKLStop | None,
    ) -> None:
        self._policy, self._compute_loss, self._epoch_data = engine.policy, loss, epoch_data
        self._gradient_step, self._parameters = engine.adapter.gradient_step(), engine.parameters()
        self._minibatches = loss_terms.split(epoch_data, epoch_data.settings.update.compile)
        self._records, self._share, self._stop = (
            list[loss_terms.LossRecord](),
            epoch_data.share,
            stop,
        )

    def forward(self, k: int) -> None:
        minibatch = next(self._minibatches)
        self._loss, record = self._compute_loss(
            inputs_of(self._epoch_data, k, minibatch), minibatch
        )
        self._records.append(record)

    def kl(self) -> Tensor:
        return approximate_kl(self._records[-1].log_ratio).mean()

    def stop_if(self, is_past_limit: Any) -> bool:
        if self._stop is None:
            return bool(is_past_limit)
        self._stop.set_if(is_past_limit)
        return False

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
        with self._stop.guarding() if self._stop else contextlib.nullcontext():
            for step in self._gradient_step.steps:
                step()

    def means(self) -> dict[str, Tensor]:
        counted = self._stop.end_epoch() if self._stop else None
        return loss_terms.means(self._records, self._epoch_data.coefficients.clip_range, counted)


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
