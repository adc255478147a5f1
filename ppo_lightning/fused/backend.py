"""Runs the fused update one minibatch at a time, where one kernel cannot run the whole epoch.

The functions here also pack a rollout's rows into the input array that the kernels take.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ppo_lightning.algorithm.losses import KL, MEASURES
from ppo_lightning.envs.spaces.leaves import MAX_CATEGORIES
from ppo_lightning.envs.spaces.observations import Observations
from ppo_lightning.envs.spaces.sets import PackedSets
from ppo_lightning.errors import PPOError
from ppo_lightning.fused.kernels import updating
from ppo_lightning.fused.kernels.jit import bound
from ppo_lightning.fused.kernels.pointers import box
from ppo_lightning.fused.optimizer_state import GradientBuffer
from ppo_lightning.rollout.processes import ProcessGroup
from ppo_lightning.update.diagnostics import mean_of
from ppo_lightning.update.epochs import EpochData
from ppo_lightning.update.objective import PreparedRollout

_NOTHING = np.zeros((0, 0), np.float32)


def inputs_at(batch: PreparedRollout, rows: Any, opens: np.ndarray | None) -> np.ndarray:
    """Return the `packed_inputs` of the given rows of a rollout."""
    return packed_inputs(batch.inputs, batch.rollout.states, rows, opens)


def packed_inputs(
    inputs: Observations, states: torch.Tensor | None, rows: Any, opens: np.ndarray | None
) -> np.ndarray:
    """Return the networks' inputs and hidden states at `rows`, as a flat float32 row for each.

    The layout is that of `GraphInput`. For a recurrent policy, `opens` flags the rows that start a
    sequence. Without it, each row is a sequence of its own.
    """
    parts = [features := inputs.features.numpy()[rows]]
    if states is not None:
        flags = np.ones(len(features)) if opens is None else opens
        parts += states.numpy()[rows], flags[:, None]
    parts += (image.numpy()[rows].reshape(len(features), -1) for image in inputs.images)
    if sets := inputs.sets:
        parts.append(spans_of(sets)[rows])
    return (
        np.ascontiguousarray(features)
        if len(parts) == 1
        else np.concatenate(parts, 1, dtype=np.float32)
    )


def spans_of(sets: Sequence[PackedSets]) -> np.ndarray:
    """Return where each sample's elements lie in the table of each variable-size set observation.

    Each set gets two columns: the sample's first element, and its number of elements. The kernels
    get these as float32, so a table that is too long to index exactly is refused.
    """
    if (largest := max(len(one.table) for one in sets)) > MAX_CATEGORIES:
        raise PPOError(
            f"A rollout holds {largest:,} elements of one set, and the limit is "
            f"{MAX_CATEGORIES:,}. Lower n_envs or n_steps."
        )
    return np.column_stack([part for one in sets for part in (one.starts, one.counts)])


def inputs_of_epoch(epoch_data: EpochData) -> np.ndarray:
    """Return the kernels' input array for all of an epoch's samples, in the rollout's order."""
    order, _, opens = epoch_data.minibatches
    inputs = inputs_at(epoch_data.batch, slice(len(order)), opens=None)
    if opens is not None:
        inputs[order, -1 - 2 * len(epoch_data.batch.inputs.sets)] = opens
    return inputs


def representatives(batch: PreparedRollout) -> np.ndarray | None:
    """Return, for each row of a rollout, the index of the row that stands for all its duplicates.

    A small environment shows the same image again and again, and this lets the networks process
    each image only once. The result is None, and each row stands for itself, if the observation has
    no image, if it has a set, or if the policy is recurrent.
    """
    features, images, sets = batch.inputs
    if not images or sets or batch.rollout.states is not None:
        return None
    arrays = (tensor.numpy().reshape(len(features), -1) for tensor in (features, *images))
    contents = np.hstack([np.ascontiguousarray(array).view(np.uint8) for array in arrays])
    keys = contents.view(f"V{contents.shape[1]}")[:, 0].tolist()
    row_of = dict(zip(keys, range(len(keys)), strict=True))
    return np.array([*map(row_of.get, keys)])


def distinct(rows: np.ndarray, stand_ins: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Return rollout `rows` without repeated observations, and each row's position in that result.

    `stand_ins` maps each row to the one row that stands for all with the same observation. If it is
    None, all rows count as different.
    """
    if stand_ins is None:
        return rows, np.arange(len(rows))
    return np.unique(stand_ins[rows], return_inverse=True)


class KernelBackend:
    """Computes PPO's default loss, its gradients and the Adam step for each minibatch, in kernels.

    It is the fused engine's `MinibatchBackend`.
    """

    def __init__(
        self,
        work: updating.UpdateWorkspace,
        epoch_data: EpochData,
        stand_ins: np.ndarray | None,
        gradients: GradientBuffer,
        processes: ProcessGroup,
    ) -> None:
        self._epoch_data, self._gradients, self._processes = epoch_data, gradients, processes
        self._stand_ins = stand_ins
        self._bounds, self._places = (
            epoch_data.minibatches.bounds.tolist(),
            np.arange(work.program.capacity),
        )
        # As floats, all of a rollout's images would take four times their memory.
        self._inputs = None if epoch_data.batch.inputs.images else inputs_of_epoch(epoch_data)
        self._measures: list[dict[str, float]] = []
        boxed, rows = box(work), self._places
        self._forward = bound(
            updating.forward, boxed, _NOTHING, rows, rows, rows, np.zeros(0), _NOTHING
        )
        self._backward = bound(updating.backward, boxed, 0, rows, rows, _NOTHING)
        self._step = bound(updating.step, boxed, 0.0)

    def forward(self, k: int, shown: np.ndarray = _NOTHING) -> None:
        """Run the networks and the default loss on minibatch `k`, and record the diagnostics.

        If `shown` has rows, it receives each sample's log-probability, entropy and network outputs.
        """
        (order, _, opens), part = self._epoch_data.minibatches, slice(*self._bounds[k : k + 2])
        self._rows, measured = order[part], np.zeros(len(MEASURES))
        if (inputs := self._inputs) is not None:
            self._distinct, self._columns = self._rows, self._places[: len(self._rows)]
        else:
            rows, self._columns = distinct(self._rows, self._stand_ins)
            inputs = inputs_at(self._epoch_data.batch, rows, None if opens is None else opens[part])
            self._distinct = self._places[: len(rows)]
        self._forward(inputs, self._distinct, self._columns, self._rows, measured, shown)
        self._measures.append(dict(zip(MEASURES, measured.tolist(), strict=True)))

    def kl(self) -> float:
        """Return the approximate KL divergence that the last `forward` measured."""
        return self._measures[-1][KL]

    def stop_if(self, is_past_limit: Any) -> bool:
        return bool(is_past_limit)

    def backward(self) -> None:
        """Compute the gradients for the last `forward`, and average them over the processes."""
        self._backward(len(self._distinct), self._columns, self._rows, _NOTHING)
        self._average([])

    def _average(self, others: list[torch.Tensor]) -> None:
        """Average the gradients over the processes of a distributed run, in place.

        This covers the networks' gradients, the flags that say which parameters got one, and
        `others`, the gradients of any further parameters that a custom loss trains.
        """
        if self._processes.count > 1:
            parts = [torch.from_numpy(self._gradients.whole), *others]
            means = self._processes.mean(
                torch.cat([p.flatten() for p in parts]) * self._epoch_data.share
            )
            for part, mean in zip(parts, means.split([p.numel() for p in parts]), strict=True):
                part.copy_(mean.view(part.shape))

    def step(self) -> None:
        """Clip the gradients and take an Adam step."""
        self._step(0.0)

    def means(self) -> dict[str, float]:
        """Return the mean of each diagnostic over the minibatches so far."""
        return mean_of(self._measures)
