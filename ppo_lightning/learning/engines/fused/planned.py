"""Acting, values and passes through a plan of layers, a step or a minibatch at a time."""

import functools
import math
import zlib
from collections.abc import Iterator

import numpy as np
import torch

from ppo_lightning.algorithm.schedules import Coefficients
from ppo_lightning.envs.observations import Observations
from ppo_lightning.envs.steps import Steps
from ppo_lightning.learning.engines import terms
from ppo_lightning.learning.engines.fused import acting, steps
from ppo_lightning.learning.engines.fused.own_loss import OwnLoss
from ppo_lightning.learning.engines.fused.plan import Plan
from ppo_lightning.learning.engines.fused.pointers import Box
from ppo_lightning.learning.engines.fused.whole_graph import outputs_by_autograd
from ppo_lightning.learning.measures import KL, KL_MARGIN, MEASURES, PassReport, mean_of
from ppo_lightning.learning.objective import Batch, Targets
from ppo_lightning.rollout.minibatches import Minibatches
from ppo_lightning.settings.options import Settings


def act(plan: Plan, buffer: Steps, work: Box, inputs: np.ndarray) -> Iterator[int]:
    """`inputs` is that of the `acting.Work` in `work`."""
    images, states = [*map(np.asarray, buffer.observations.images)], np.asarray(buffer.states)
    for t in range(buffer.capacity):
        if not acting.read_inputs(work, t):
            return
        rows = buffer.rows(t)
        seen = Observations(inputs, tuple(image[rows] for image in images))
        remembered = states[rows] * ~buffer.first[rows, None]
        if not acting.choose_from(work, plan.act(seen, remembered, states[buffer.rows(t + 1)]), t):
            return
        yield t


def _arrays(batch: Batch) -> tuple[Observations, np.ndarray | None]:
    (features, images), states = batch.inputs, batch.rollout.states
    inputs = Observations(features.numpy(), tuple(image.numpy() for image in images))
    return inputs, None if states is None else states.numpy()


def values_of(plan: Plan, batch: Batch, piece: int) -> np.ndarray:
    inputs, states = _arrays(batch)
    values = np.zeros(len(inputs.features), np.float32)
    order = np.arange(len(values))
    if inputs.images:
        # Equal images go into the same piece, where they are worked on once.
        checksums = [zlib.crc32(image.tobytes()) for image in inputs.images[0]]
        order = np.argsort(checksums, kind="stable")
    for start in range(0, len(values), piece):
        rows = order[start : start + piece]
        values[rows] = plan.values(inputs.take(rows), None if states is None else states[rows])
    return values


def _forward_passes(
    plan: Plan, batch: Batch, minibatches: Minibatches
) -> Iterator[tuple[np.ndarray, tuple[np.ndarray, np.ndarray, np.ndarray]]]:
    """For each minibatch, when it is asked for: its rows, and the plan's results."""
    (inputs, states), (order, bounds, opens) = _arrays(batch), minibatches
    for part in map(slice, bounds[:-1].tolist(), bounds[1:].tolist()):
        rows = order[part]
        memory = (None, None) if states is None or opens is None else (states[rows], opens[part])
        yield rows, plan.forward(inputs.take(rows), *memory)


def default_pass(
    plan: Plan, batch: Batch, minibatches: Minibatches, work: Box, max_kl: float
) -> PassReport:
    measures, passed = [], False
    for rows, (_, outputs, values) in _forward_passes(plan, batch, minibatches):
        measures.append(measured := np.zeros(len(MEASURES)))
        steps.default_loss_backward(work, rows, outputs, values, measured)
        if passed := bool(measured[MEASURES.index(KL)] > max_kl):
            break
        plan.backward(None, outputs, values)
        steps.descend(work, 0.0)
    return PassReport(MEASURES, torch.from_numpy(np.mean(measures, 0)), passed)


def own_pass(
    plan: Plan,
    own: OwnLoss,
    batch: Batch,
    targets: Targets,
    minibatches: Minibatches,
    coefficients: Coefficients,
    settings: Settings,
) -> PassReport:
    rows: list[dict[str, float]] = []
    passed, max_kl = False, KL_MARGIN * (settings.target_kl or math.inf)
    shown = terms.split(batch, targets, minibatches, coefficients, settings)
    with own.following_derivatives():
        for k, (minibatch, (_, results)) in enumerate(
            zip(shown, _forward_passes(plan, batch, minibatches), strict=True)
        ):
            again = functools.partial(
                outputs_by_autograd, own.policy, batch, minibatches, k, minibatch
            )
            rows.append(own.forward(minibatch, results, again, settings.vf_coef))
            if passed := rows[-1][KL] > max_kl:
                break
            own.descend()
    means = mean_of(rows)
    return PassReport(list(means), torch.tensor(list(means.values()), dtype=torch.float64), passed)
