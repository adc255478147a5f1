"""Chooses actions with a policy's PyTorch networks, and writes them into a `RolloutBuffer`."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppo_lightning.envs.spaces.arrays import Array, as_tensor, like
from ppo_lightning.envs.spaces.masks import find_empty_mask
from ppo_lightning.envs.spaces.observations import Observations
from ppo_lightning.envs.stepping.buffer import ActionChooser, RolloutBuffer, UnusableValueError
from ppo_lightning.policy.policy import Policy

# Log-probabilities are computed in one batch, once the actor's outputs hold this many numbers.
_NUMBERS_PER_CHUNK = 2**20


class SampledActions(NamedTuple):
    """One step's actions, with the actor's outputs and its next hidden states.

    `total` is a sum of those numbers, which is finite only if they all are.
    """

    actions: Tensor
    outputs: Tensor
    states: Tensor | None
    total: Tensor


def sample_actions(
    policy: Policy,
    inputs: Observations,
    masks: Tensor | None,
    states: Tensor | None,
    noise: Tensor | None,
) -> SampledActions:
    """Run the actor on normalised `inputs`, and sample with `noise`, or else take the mode.

    Its shapes are fixed and it reads no value on the host, so `update.compile` can capture it.
    """
    outputs, states = policy.step(inputs, states)
    distribution = policy.head(outputs, policy.actor.log_std, masks)
    actions = distribution.mode() if noise is None else distribution.sample(noise)
    # A Gaussian's actions are not finite if its outputs are not. A category's index always is.
    hides_nans = policy.layout.actions.segments or policy.head.has_custom_distribution
    total = outputs.sum() + actions.sum() if hides_nans else actions.sum()
    # A network may reuse the tensor that it gives.
    return SampledActions(actions, outputs.clone(), states, total)


@contextlib.contextmanager
def act(
    policy: Policy,
    steps: RolloutBuffer,
    noise: Array | None,
    precision: Callable[[], Any] = contextlib.nullcontext,
    sample: Callable[..., SampledActions] = sample_actions,
) -> Iterator[ActionChooser]:
    """Yield an `ActionChooser` that runs `policy` on the observations in `steps`.

    Actions are sampled with `noise`. Without it, the most likely action is taken. The sampled
    actions' log-probabilities are complete only when the context ends. If the buffer is on an
    accelerator, that is also when an unusable action raises `UnusableValueError`.
    """
    layout, device, inference = steps.layout, policy.device, torch.inference_mode()
    exact, draws = layout.actions.mapping, None if noise is None else as_tensor(noise, device)
    mapping = tuple(
        like(exact.astype(layout.actions.dtype) if steps.device else exact, steps.actions)
    )
    has_categories, has_memory = not layout.observations.continuous.all(), steps.states.shape[1] > 0
    first = steps.first if steps.device_first is None else steps.device_first
    uploads = bool(layout.observations.images) and steps.device is None and device.type != "cpu"
    numbers = np.arange(len(steps.first))
    waiting: list[tuple[np.ndarray, Tensor]] = []
    totals: list[Tensor] = []

    def usable_observations(rows: Any, masks: Array | None) -> Observations | None:
        """Return the observations at `rows`, or None if the policy cannot act on them."""
        observations = steps.observations.take(rows)
        # A category out of range cannot be looked up. A NaN shows later, in the outputs.
        usable = layout.observations.are_usable(observations.features) if has_categories else None
        if steps.device:
            # Looking would wait for the device. `RolloutBuffer.check` finds any fault afterwards.
            features = observations.features
            return observations._replace(
                features=features if usable is None else features.where(usable, 0)
            )
        if usable is not None and not usable.all():
            return None
        if masks is not None and find_empty_mask(masks, layout.actions):
            return None
        return (
            observations._replace(images=steps.upload_images(rows, device))
            if uploads
            else observations
        )

    def choose(when: int | np.ndarray) -> bool:
        """Write the actions for step `when`. Return False if an input or an output is unusable."""
        # Always run all the environments, since the batch's size decides how products round.
        rows, wanted = steps.rows_at(when)
        masks = steps.masks[rows] if steps.masked else None
        if (observations := usable_observations(rows, masks)) is None:
            return False
        states = as_tensor(steps.states[rows] * ~first[rows, None], device) if has_memory else None
        with inference, precision():
            actions, outputs, states, total = sample(
                policy,
                policy.normalize(observations).to(device),
                None if masks is None else as_tensor(masks, device),
                states,
                None if draws is None else draws[rows],
            )
        if steps.device:
            totals.append(total)
            # The simulator must never get a NaN.
            actions = actions.nan_to_num(0, 0, 0)
        elif not math.isfinite(total):
            return False
        if not isinstance(when, int):
            rows, actions, outputs = rows[wanted], actions[wanted], outputs[wanted]
        if states is not None:
            steps.states[steps.n_envs :][rows] = like(states, steps.states)[wanted]
        steps.actions[rows] = like(actions, steps.actions)
        steps.env_actions[rows] = layout.actions.to_env_actions(steps.actions[rows], mapping)
        if noise is not None:
            waiting.append((numbers[rows], outputs))
            if len(waiting) * math.prod(outputs.shape) > _NUMBERS_PER_CHUNK:
                store_log_probs()
        return True

    def store_log_probs() -> None:
        """Compute and store the log-probabilities of the actions that still lack them."""
        rows, pieces = zip(*waiting, strict=True)
        order = np.argsort(rows := np.concatenate(rows))
        rows, masks = like(rows[order], steps.actions), None
        if steps.masked:
            masks = as_tensor(steps.masks[rows], device)
        with inference, precision():
            outputs = torch.cat(pieces)[as_tensor(order, device)]
            distribution = policy.head(outputs, policy.actor.log_std, masks)
            log_probs = distribution.log_prob(as_tensor(steps.actions[rows], device))
        steps.log_probs[rows] = like(log_probs.float(), steps.log_probs)
        waiting.clear()

    yield ActionChooser(choose, in_step=policy.actions_depend_on_batch)
    if waiting:
        store_log_probs()
    if totals and not torch.stack(totals).isfinite().all():
        raise UnusableValueError
