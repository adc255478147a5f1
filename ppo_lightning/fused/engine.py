"""The `fused` engine, which runs the traced networks and PPO's own mathematics in kernels."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from operator import gt

import numpy as np
import torch
from torch import Tensor

from ppo_lightning.algorithm.losses import MEASURES
from ppo_lightning.envs.spaces.sets import PackedSets
from ppo_lightning.envs.stepping.buffer import ActionChooser, RolloutBuffer
from ppo_lightning.fused.actor import KernelActor
from ppo_lightning.fused.backend import (
    KernelBackend,
    distinct,
    inputs_at,
    inputs_of_epoch,
    representatives,
    spans_of,
)
from ppo_lightning.fused.custom_loss import CustomLossBackend
from ppo_lightning.fused.derivative_guard import DerivativeGuard
from ppo_lightning.fused.graph.assembly import ProgramBuilder
from ppo_lightning.fused.graph.operation import GraphValue, in_order
from ppo_lightning.fused.graph.tracing import TracedGraph
from ppo_lightning.fused.kernels import losses, program, updating
from ppo_lightning.fused.kernels.barrier import make_barrier
from ppo_lightning.fused.kernels.heads import HeadArrays
from ppo_lightning.fused.kernels.jit import bound
from ppo_lightning.fused.kernels.pointers import box, zeros
from ppo_lightning.fused.kernels.products import RUN
from ppo_lightning.fused.obstacles import has_own_loss, runs_own_code
from ppo_lightning.fused.optimizer_state import AdamTable, GradientBuffer
from ppo_lightning.fused.threads import KernelThreads, count_parts
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.behaviours import BehaviourPolicy
from ppo_lightning.rollout.cores import usable_cores
from ppo_lightning.rollout.processes import ProcessGroup
from ppo_lightning.rollout.rollout import Rollout, join
from ppo_lightning.settings.options import Settings
from ppo_lightning.torch_private import tree_map_only
from ppo_lightning.update.adapter import TrainerAdapter
from ppo_lightning.update.diagnostics import EpochReport, pooled_explained_variance, summarize
from ppo_lightning.update.engine import Engine
from ppo_lightning.update.epochs import EpochData, run_minibatches
from ppo_lightning.update.objective import AdvantageEstimates, PreparedRollout

# The first fields of `updating.UpdateWorkspace`.
UpdateBuffers = tuple[program.Program, HeadArrays, np.ndarray, np.ndarray]
_NO_SCALES = np.zeros((0, 2), np.float32)


class FusedEngine(Engine):
    """Chooses actions and runs the PPO update in compiled CPU kernels instead of in PyTorch.

    With the default loss and no image observation, one kernel runs a whole epoch. An all-reduce
    costs as much as many such minibatches, so rank 0 then updates for all processes. Otherwise each
    process learns from its own samples, and their gradients are averaged.
    """

    def __init__(
        self,
        policy: Policy,
        settings: Settings,
        adapter: TrainerAdapter,
        processes: ProcessGroup,
        graph: TracedGraph,
    ) -> None:
        super().__init__(policy, settings, adapter, processes)
        assert graph.values is not None
        self._graph, self._values = graph, graph.values
        operations = in_order([graph.outputs, graph.values])
        weights = [parameter for operation in operations for parameter in operation.parameters]
        self._gradients = GradientBuffer(
            [*weights, policy.actor.log_std], len(policy.actor.log_std)
        )
        self._table = AdamTable(self._gradients)
        # A tile is the samples that a program takes at once. A small one keeps a narrow layer in
        # the nearest cache, and a large one spreads the cost of reading a wide layer's weights.
        widest = max((one.size for one in operations if one.parameters), default=0)
        self._tile = 64 if widest <= 256 else 256 if policy.layout.observations.images else 512
        # Each element of a set takes a column, so few samples fill a tile.
        self._tile = RUN if policy.layout.observations.sets else self._tile
        self._builders: dict[tuple[int | GraphValue, ...], ProgramBuilder] = {}
        self._threads = KernelThreads(usable_cores(processes.count))
        self._n_weights = sum(weight.numel() for weight in weights)
        self._guard = DerivativeGuard(self._gradients.of)

    @property
    def loss_needs_autograd(self) -> bool:
        return self._guard.was_tripped

    def _builder_for(
        self,
        outputs: Sequence[GraphValue],
        samples: int,
        learns: bool,
        sets: Sequence[PackedSets] = (),
        thread: int = 0,
    ) -> ProgramBuilder:
        """Return a `ProgramBuilder` whose compiled network computes `outputs` for `samples` rows.

        It has room for any choice of up to that many rows of the set observations `sets`, and is
        reused until it is too small. With `learns`, its backward pass adds to the gradients. Each
        `thread` has its own.
        """
        elements = [element_capacity(np.asarray(one.counts), samples) for one in sets]
        key: tuple[int | GraphValue, ...] = (thread, *outputs)
        known = self._builders.get(key)
        if (
            known is None
            or known.program.capacity < samples
            or any(map(gt, elements, known.elements))
        ):
            gradients = self._gradients.of if learns else {}
            # With room to spare, so that the program is seldom rebuilt.
            elements = [count * 3 // 2 for count in elements]
            known = ProgramBuilder(self._graph.input, outputs, samples, elements, gradients)
        self._builders[key] = known
        known.read_from(sets)
        return known

    def _head(self, samples: int) -> HeadArrays:
        """Return the action distribution's arrays, with scratch space for `samples` samples."""
        log_std = self.policy.actor.log_std
        starts = np.array([0, *itertools.accumulate(self.policy.layout.actions.segments)])
        gradient = self._gradients.of.get(log_std, self._gradients.discarded)
        limits = self.policy.head.limits
        rows = np.zeros((2, 0), np.float32) if limits is None else limits.numpy()
        return HeadArrays(
            starts, log_std.detach().numpy(), gradient, rows, np.zeros((4, samples), np.float32)
        )

    def act(self, steps: RolloutBuffer, noise: np.ndarray) -> AbstractContextManager[ActionChooser]:
        """Return a context that yields an object to sample actions into the rollout buffer `steps`.

        That `ActionChooser` runs the actor in compiled kernels.
        """
        policy, outputs = self.policy, [self._graph.outputs, *self._graph.states]
        columns, transform = min(steps.n_envs, self._tile), policy.observation_statistics.transform

        @functools.lru_cache(1)
        def chooser_and_inputs(builder: ProgramBuilder) -> tuple[ActionChooser, np.ndarray]:
            inputs = np.zeros((steps.n_envs, self._graph.input.size), np.float32)
            if policy.state_size:
                # Flag each step as the start of a sequence, so that it reads its stored state.
                inputs[:, steps.layout.observations.width + policy.state_size] = 1
            head = self._head(builder.program.capacity)
            return KernelActor(builder, head, transform, noise, inputs).chooser_for(steps), inputs

        def choose_among_sets(when: int | np.ndarray) -> bool:
            sets = policy.normalize(steps.observations.take(steps.rows_at(when)[0])).sets
            acting, inputs = chooser_and_inputs(self._builder_for(outputs, columns, False, sets))
            inputs[:, -2 * len(sets) :] = spans_of(sets)
            return acting.choose(when)

        if steps.observations.sets:
            return contextlib.nullcontext(ActionChooser(choose_among_sets))
        return contextlib.nullcontext(
            chooser_and_inputs(self._builder_for(outputs, columns, False))[0]
        )

    def deterministic_behaviour(self) -> BehaviourPolicy:
        def begin(steps: RolloutBuffer) -> AbstractContextManager[ActionChooser]:
            # For noise of 0, the kernels take the most likely action.
            return self.act(steps, np.zeros(steps.actions.shape, np.float32))

        return BehaviourPolicy(begin, self.policy.state_size)

    def begin_update(self) -> Callable[[], None]:
        """Decide how this update will run, and return a function that undoes the update.

        That function restores the weights and the optimisers' state to what they are now.
        """
        self._table.follow(self.adapter.optimizers)
        self._buffers = dict[int, UpdateBuffers]()
        self._deduplicated_batch: PreparedRollout | None = None
        self._has_own_loss = has_own_loss(self.adapter)
        self._is_one_kernel = not (self._has_own_loss or self.policy.layout.observations.images)
        self._waits_for_rank_0 = self._is_one_kernel and self.processes.rank > 0
        if self._has_own_loss:
            # A custom loss may train or change anything in the module, so save all of it.
            return super().begin_update()
        return functools.partial(self._assign, [array.copy() for array in self._table.arrays])

    def _assign(self, arrays: Sequence[np.ndarray]) -> None:
        """Overwrite the weights and Adam's state with `arrays`, ordered as `AdamTable.arrays`."""
        for array, other in zip(self._table.arrays, arrays, strict=True):
            array[...] = other

    def gather(self, rollout: Rollout, rewards: Tensor) -> tuple[Rollout, Tensor]:
        """Return the rollout and the rewards that this process is to learn from.

        Where rank 0 updates for all, it gets the samples of every process. In all other cases a
        process keeps its own.
        """
        if self.processes.count == 1 or not self._is_one_kernel:
            return rollout, rewards
        # Arrays pickle in a fraction of the time that tensors take.
        fields = vars(rollout) | dict.fromkeys(("present", "layout", "reward_grid"))
        arrays = tree_map_only(Tensor, lambda tensor: tensor.numpy(force=True), (fields, rewards))
        if not (gathered := self.processes.gather(arrays)):
            return rollout, rewards
        joined = join([Rollout(**fields) for fields, _ in gathered])
        rewards = torch.from_numpy(np.concatenate([rewards for _, rewards in gathered]))
        return joined.replace(present=rollout.present, layout=rollout.layout), rewards

    def estimate_advantages(self, batch: PreparedRollout) -> AdvantageEstimates:
        """Return a rollout's values, advantages and returns, with the critic run in kernels.

        A process that waits for rank 0 to update gets zeros.
        """
        rollout = batch.rollout
        if self._waits_for_rank_0:
            return AdvantageEstimates(*torch.zeros(3, rollout.n_samples))
        values = self._all_values(batch)
        is_plain = not rollout.is_endless and rollout.durations is None
        if not is_plain or self.adapter.overrides("advantages"):
            with torch.no_grad():
                return self.estimate_with_module(batch, torch.from_numpy(values))
        advantages = np.zeros(rollout.n_samples, np.float32)
        given = (
            t.numpy() for t in (rollout.successor, batch.rewards, batch.terminal, rollout.last)
        )
        scales = _NO_SCALES if rollout.value_scales is None else rollout.value_scales.numpy()
        discounts = rollout.gamma, rollout.gae_lambda
        losses.generalized_advantages(values, scales, *given, *discounts, advantages)
        values = values[: rollout.n_samples]
        return AdvantageEstimates(*map(torch.from_numpy, (values, advantages, advantages + values)))

    def _all_values(self, batch: PreparedRollout) -> np.ndarray:
        """Return the critic's value for every row of the rollout's observations."""
        if self._deduplicated_batch is not batch:
            self._deduplicated_batch, self._stand_ins = batch, representatives(batch)
        rows, columns = distinct(np.arange(len(batch.inputs.features)), self._stand_ins)
        values = np.zeros(len(rows), np.float32)
        # As floats, all of a rollout's images would take four times their memory.
        piece = self._tile if batch.inputs.images else len(rows)
        n_tiles = -(-piece // self._tile)
        n_parts = count_parts(n_tiles, self._multiplications(batch, piece))
        critics = [
            self._builder_for([self._values], self._tile, False, batch.inputs.sets, thread).program
            for thread in range(self._threads.available(n_parts))
        ]
        # Whole tiles, so that a value does not depend on the number of threads.
        share = -(-n_tiles // len(critics)) * critics[0].capacity
        for start in range(0, len(rows), piece):
            inputs = inputs_at(batch, rows[start : start + piece], opens=None)
            own, results = np.arange(len(inputs)), values[start:]
            calls = [
                functools.partial(program.evaluate, one, inputs, own[at : at + share], results[at:])
                for at, one in zip(itertools.count(0, share), critics)
            ]
            self._threads.run(calls, n_parts)
        return values[columns]

    def _multiplications(self, batch: PreparedRollout, samples: int) -> int:
        """Return roughly how many multiplications the networks take for that many samples."""
        # A set's weights serve each of its elements.
        uses = 1 + sum(int(np.asarray(one.counts).mean()) for one in batch.inputs.sets)
        return samples * uses * self._n_weights

    def run_epoch(self, epoch_data: EpochData) -> EpochReport:
        """Take a gradient step on each minibatch of one epoch, and return the diagnostics."""
        if self._waits_for_rank_0:
            return EpochReport(dict.fromkeys(MEASURES, 0.0), False)
        if runs_own_code(self.adapter):
            self._table.follow(self.adapter.optimizers)
        self._gradients.reached.fill(1)
        if self._is_one_kernel:
            return self._run_epoch_in_one_kernel(epoch_data)
        work = self._workspace(epoch_data)
        parts = epoch_data, self._stand_ins, self._gradients, self.processes
        if not self._has_own_loss:
            return run_minibatches(KernelBackend(work, *parts), epoch_data, self.processes)
        own = CustomLossBackend(work, *parts, self.policy, self.adapter, self._graph, self._guard)
        return run_minibatches(own, epoch_data, self.processes)

    def _workspace(self, epoch_data: EpochData, thread: int = 0) -> updating.UpdateWorkspace:
        """Return the buffers, samples, coefficients and Adam state that an epoch's kernels take."""
        batch, targets, _, coefficients, settings = epoch_data
        given = batch.rollout.actions, batch.rollout.log_probs, targets.advantages, targets.returns
        masks = (
            np.zeros((0, 0), bool) if batch.rollout.masks is None else batch.rollout.masks.numpy()
        )
        limits = settings.max_grad_norm or math.inf, epoch_data.max_kl
        numbers = coefficients.clip_range, coefficients.ent_coef, settings.vf_coef, *limits
        standardizes = settings.normalize.advantages is True
        if thread not in self._buffers:
            samples = int(np.diff(epoch_data.minibatches.bounds).max())
            self._buffers[thread] = self._make_buffers(samples, batch.inputs.sets, thread)
        return updating.UpdateWorkspace(
            *self._buffers[thread],
            losses.SampleArrays(masks, *(tensor.numpy() for tensor in given)),
            losses.LossCoefficients(*map(np.float32, numbers), standardizes),  # type: ignore[call-arg,arg-type]
            self._table.adam(),
        )

    def _make_buffers(self, samples: int, sets: Sequence[PackedSets], thread: int) -> UpdateBuffers:
        """Return the compiled networks and work arrays for minibatches of up to `samples` rows."""
        graph = self._graph
        if self._is_one_kernel and not graph.states:
            # A minibatch can be split into tiles, unless that would cut its sequences.
            samples = min(samples, self._tile)
        outputs = [graph.outputs, self._values, *[graph.hidden] * self.adapter.overrides("loss")]
        own = self._builder_for(outputs, samples, True, sets, thread).program
        size = own.n_outputs * own.capacity
        return own, self._head(own.capacity), zeros(size), zeros(size)

    def _run_epoch_in_one_kernel(self, epoch_data: EpochData) -> EpochReport:
        """Run all the minibatches of an epoch as `run_minibatches` would, in one call a thread."""
        (order, bounds, _), inputs = epoch_data.minibatches, inputs_of_epoch(epoch_data)
        works, samples = [self._workspace(epoch_data)], int(np.diff(bounds).max())
        n_tiles = -(-samples // works[0].program.capacity)
        n_parts = count_parts(n_tiles, self._multiplications(epoch_data.batch, samples))
        works += (
            self._workspace(epoch_data, k) for k in range(1, self._threads.available(n_parts))
        )
        epoch = updating.EpochWorkspace(
            inputs,
            order,
            bounds,
            np.arange(works[0].program.capacity),
            self._gradients.addresses(n_parts),
            np.zeros(n_parts, np.float32),
            np.zeros((len(bounds) - 1, n_parts, len(MEASURES))),
            make_barrier(len(works)),
        )
        calls = [
            functools.partial(bound(updating.run_epoch, box((work, epoch)), 0), thread)
            for thread, work in enumerate(works)
        ]
        count, passed = self._threads.run(calls, n_parts, epoch.barrier)
        measures = epoch.measures[:count].sum(1).mean(0).tolist()
        return EpochReport(dict(zip(MEASURES, measures, strict=True)), passed)

    def conclude(
        self, batch: PreparedRollout, first: AdvantageEstimates, reports: Sequence[EpochReport]
    ) -> dict[str, float]:
        """Return the update's diagnostics, and leave every process with the same networks.

        If rank 0 has updated for all, it broadcasts its weights and Adam's state here.
        """
        self._deduplicated_batch = None
        if not self._is_one_kernel or self.processes.count == 1:
            return super().conclude(batch, first, reports)
        found = summarize(reports) | pooled_explained_variance(first, ProcessGroup())
        found, arrays = self.processes.broadcast((found, self._table.arrays))
        self._assign(arrays)
        return found

    def weights_are_finite(self) -> bool:
        """Return whether the trained weights are free of NaN and infinity."""
        if self._has_own_loss:
            return super().weights_are_finite()
        return all(np.isfinite(weights).all() for weights in self._table.arrays[::4])


def element_capacity(counts: np.ndarray, samples: int) -> int:
    """Return how many elements of a variable-size set observation a batch may need room for.

    The batch is any `samples` rows, and `counts` has each row's number of elements. The bound
    includes padding, because a batch may repeat its last sample to reach a round size.
    """
    return int(np.sort(counts)[-samples:].sum() + counts.max() * (-samples % RUN + RUN))
