"""The `fused` engine: kernels run the networks' graph, and PPO's own mathematics."""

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
from ppo_lightning.fused.kernels.heads import HeadArrays
from ppo_lightning.fused.kernels.pointers import zeros
from ppo_lightning.fused.kernels.products import RUN
from ppo_lightning.fused.obstacles import has_own_loss, runs_own_code
from ppo_lightning.fused.optimizer_state import AdamTable, GradientBuffer
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.processes import ProcessGroup
from ppo_lightning.rollout.rollout import Rollout, join
from ppo_lightning.settings.options import Settings
from ppo_lightning.torch_private import tree_map_only
from ppo_lightning.update.adapter import TrainerAdapter
from ppo_lightning.update.diagnostics import EpochReport, critic_score, summarize
from ppo_lightning.update.engine import Engine
from ppo_lightning.update.epochs import EpochData, run_minibatches
from ppo_lightning.update.objective import AdvantageEstimates, PreparedRollout

# The first fields of `updating.Work`.
Room = tuple[program.Program, HeadArrays, np.ndarray, np.ndarray]
_NO_SCALES = np.zeros((0, 2), np.float32)


class FusedEngine(Engine):
    """With the default loss and no image, one kernel makes a whole pass.

    An all-reduce costs many such minibatches, so rank 0 then updates for all. Otherwise each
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
        self._gradients = GradientBuffer([*weights, policy.actor.log_std])
        self._table = AdamTable(self._gradients)
        # Few samples keep a narrow layer in the nearest cache; many pay for reading a wide one.
        widest = max((one.size for one in operations if one.parameters), default=0)
        self._tile = 64 if widest <= 256 else 256 if policy.layout.observations.images else 512
        # A sample with a set brings many columns.
        self._tile = RUN if policy.layout.observations.sets else self._tile
        self._assemblies: dict[tuple[GraphValue, ...], ProgramBuilder] = {}
        self._guard = DerivativeGuard(self._gradients.of)

    @property
    def has_met_derivatives(self) -> bool:
        return self._guard.was_tripped

    def _assembly(
        self,
        outputs: Sequence[GraphValue],
        samples: int,
        learns: bool,
        sets: Sequence[PackedSets] = (),
    ) -> ProgramBuilder:
        """For any `samples` of the rows of those `sets`."""
        elements = [room_for(np.asarray(one.counts), samples) for one in sets]
        known = self._assemblies.get(key := tuple(outputs))
        if (
            known is None
            or known.program.capacity < samples
            or any(map(gt, elements, known.elements))
        ):
            gradients = self._gradients.of if learns else {}
            # With room to spare, so that it is seldom made again.
            elements = [count * 3 // 2 for count in elements]
            known = ProgramBuilder(self._graph.input, outputs, samples, elements, gradients)
        self._assemblies[key] = known
        known.read_from(sets)
        return known

    def _head(self, samples: int) -> HeadArrays:
        log_std = self.policy.actor.log_std
        starts = np.array([0, *itertools.accumulate(self.policy.layout.actions.segments)])
        gradient = self._gradients.of.get(log_std, np.zeros(len(log_std), np.float32))
        limits = self.policy.head.limits
        rows = np.zeros((2, 0), np.float32) if limits is None else limits.numpy()
        return HeadArrays(
            starts, log_std.detach().numpy(), gradient, rows, np.zeros((4, samples), np.float32)
        )

    def act(self, steps: RolloutBuffer, noise: np.ndarray) -> AbstractContextManager[ActionChooser]:
        policy, outputs = self.policy, [self._graph.outputs, *self._graph.states]
        columns, transform = min(steps.n_envs, self._tile), policy.observation_statistics.transform

        @functools.lru_cache(1)
        def at_work(assembly: ProgramBuilder) -> tuple[ActionChooser, np.ndarray]:
            inputs = np.zeros((steps.n_envs, self._graph.input.size), np.float32)
            if policy.state_size:
                # The flag that each step opens a sequence.
                inputs[:, steps.layout.observations.width + policy.state_size] = 1
            head = self._head(assembly.program.capacity)
            return KernelActor(assembly, head, transform, noise, inputs).at_work_in(steps), inputs

        def choose_among_sets(when: int | np.ndarray) -> bool:
            sets = policy.normalize(steps.observations.take(steps.rows_at(when)[0])).sets
            acting, inputs = at_work(self._assembly(outputs, columns, False, sets))
            inputs[:, -2 * len(sets) :] = spans_of(sets)
            return acting.choose(when)

        if steps.observations.sets:
            return contextlib.nullcontext(ActionChooser(choose_among_sets))
        return contextlib.nullcontext(at_work(self._assembly(outputs, columns, False))[0])

    def begin_update(self) -> Callable[[], None]:
        self._table.follow(self.adapter.optimizers)
        self._room: Room | None = None
        self._hashed: PreparedRollout | None = None
        self._has_own_loss = has_own_loss(self.adapter)
        self._is_one_kernel = not (self._has_own_loss or self.policy.layout.observations.images)
        self._waits_for_rank_0 = self._is_one_kernel and self.processes.rank > 0
        if self._has_own_loss:
            # It may train, or change, anything of the module's.
            return super().begin_update()
        return functools.partial(self._assign, [array.copy() for array in self._table.arrays])

    def _assign(self, arrays: Sequence[np.ndarray]) -> None:
        for array, other in zip(self._table.arrays, arrays, strict=True):
            array[...] = other

    def gather(self, rollout: Rollout, rewards: Tensor) -> tuple[Rollout, Tensor]:
        if self.processes.count == 1 or not self._is_one_kernel:
            return rollout, rewards
        # Arrays pickle in a fraction of the time that tensors take.
        fields = vars(rollout) | {"present": None, "reward_grid": None}
        arrays = tree_map_only(Tensor, lambda tensor: tensor.numpy(force=True), (fields, rewards))
        if not (gathered := self.processes.gather(arrays)):
            return rollout, rewards
        joined = join([Rollout(**fields) for fields, _ in gathered])
        rewards = torch.from_numpy(np.concatenate([rewards for _, rewards in gathered]))
        return joined.replace(present=rollout.present), rewards

    def estimate_advantages(self, batch: PreparedRollout) -> AdvantageEstimates:
        rollout = batch.rollout
        if self._waits_for_rank_0:
            return AdvantageEstimates(*torch.zeros(3, rollout.n_samples))
        values = self._all_values(batch)
        if rollout.is_endless or self.adapter.overrides("advantages"):
            with torch.no_grad():
                return self.targets_by_objective(batch, torch.from_numpy(values))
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
        critic = self._assembly([self._values], self._tile, False, batch.inputs.sets).program
        if self._hashed is not batch:
            self._hashed, self._stand_ins = batch, representatives(batch)
        rows, columns = distinct(np.arange(len(batch.inputs.features)), self._stand_ins)
        values = np.zeros(len(rows), np.float32)
        # As floats, all of a rollout's images would take four times their memory.
        piece = critic.capacity if batch.inputs.images else len(rows)
        for start in range(0, len(rows), piece):
            inputs = inputs_at(batch, rows[start : start + piece], opens=None)
            program.evaluate(critic, inputs, np.arange(len(inputs)), values[start:])
        return values[columns]

    def run_epoch(self, epoch_data: EpochData) -> EpochReport:
        if self._waits_for_rank_0:
            return EpochReport(dict.fromkeys(MEASURES, 0.0), False)
        if runs_own_code(self.adapter):
            self._table.follow(self.adapter.optimizers)
        self._gradients.reached.fill(1)
        work = self._work(epoch_data)
        if self._is_one_kernel:
            return self._whole_epoch(work, epoch_data)
        parts = epoch_data, self._stand_ins, self._gradients, self.processes
        if not self._has_own_loss:
            return run_minibatches(KernelBackend(work, *parts), epoch_data, self.processes)
        own = CustomLossBackend(work, *parts, self.policy, self.adapter, self._graph, self._guard)
        return run_minibatches(own, epoch_data, self.processes)

    def _work(self, epoch_data: EpochData) -> updating.UpdateWorkspace:
        batch, targets, _, coefficients, settings = epoch_data
        given = batch.rollout.actions, batch.rollout.log_probs, targets.advantages, targets.returns
        masks = (
            np.zeros((0, 0), bool) if batch.rollout.masks is None else batch.rollout.masks.numpy()
        )
        limits = settings.max_grad_norm or math.inf, epoch_data.max_kl
        numbers = coefficients.clip_range, coefficients.ent_coef, settings.vf_coef, *limits
        if self._room is None:
            self._room = self._make_room(
                int(np.diff(epoch_data.minibatches.bounds).max()), batch.inputs.sets
            )
        return updating.UpdateWorkspace(
            *self._room,
            losses.SampleArrays(masks, *(tensor.numpy() for tensor in given)),
            losses.LossCoefficients(*map(np.float32, numbers), settings.normalize.advantages),  # type: ignore[call-arg,arg-type]
            self._table.adam(),
        )

    def _make_room(self, samples: int, sets: Sequence[PackedSets]) -> Room:
        """For minibatches of up to that many, in the passes of one update."""
        graph = self._graph
        if self._is_one_kernel and not graph.states:
            # Only sequences must stay whole.
            samples = min(samples, self._tile)
        outputs = [graph.outputs, self._values, *[graph.hidden] * self.adapter.overrides("loss")]
        own = self._assembly(outputs, samples, True, sets).program
        size = own.n_outputs * own.capacity
        return own, self._head(own.capacity), zeros(size), zeros(size)

    def _whole_epoch(self, work: updating.UpdateWorkspace, epoch_data: EpochData) -> EpochReport:
        """`run_minibatches` in one kernel."""
        (order, bounds, _), inputs = epoch_data.minibatches, inputs_of_epoch(epoch_data)
        measures, columns = np.zeros((len(bounds) - 1, len(MEASURES))), np.arange(len(order))
        count, passed = updating.run_epoch(work, inputs, order, bounds, columns, measures)
        return EpochReport(
            dict(zip(MEASURES, measures[:count].mean(0).tolist(), strict=True)), passed
        )

    def conclude(
        self, batch: PreparedRollout, first: AdvantageEstimates, reports: Sequence[EpochReport]
    ) -> dict[str, float]:
        self._hashed = None
        if not self._is_one_kernel or self.processes.count == 1:
            return super().conclude(batch, first, reports)
        found = summarize(reports) | critic_score(first, ProcessGroup())
        found, arrays = self.processes.broadcast((found, self._table.arrays))
        self._assign(arrays)
        return found

    def weights_are_finite(self) -> bool:
        if self._has_own_loss:
            return super().weights_are_finite()
        return all(np.isfinite(weights).all() for weights in self._table.arrays[::4])


def room_for(counts: np.ndarray, samples: int) -> int:
    """A program may repeat its last sample, to fill a multiple."""
    return int(np.sort(counts)[-samples:].sum() + counts.max() * (-samples % RUN + RUN))
