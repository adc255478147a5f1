"""The policy at work in a `Steps` buffer, through PyTorch."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppo_lightning.envs.arrays import Array, like
from ppo_lightning.envs.masks import find_empty_mask
from ppo_lightning.envs.steps import Steps
from ppo_lightning.policy.policy import Policy

# Outputs wait to be scored together until there are this many numbers.
_NUMBERS_PER_PIECE = 2**20


def act(
    policy: Policy,
    steps: Steps,
    noise: np.ndarray | None,
    precision: Callable[[], Any] = contextlib.nullcontext,
) -> Iterator[int]:
    """Write the commands of each step, and yield its `t` for the environments to carry them out.

    Without `noise`, the most likely action is taken. It stops early once every environment is
    idle, and rather than act on an unusable input or give an unusable command.
    """
    layout, device, inference = steps.layout, policy.device, torch.inference_mode()
    choose, exact = _chooser(policy, steps, noise), layout.actions.mapping
    mapping = tuple(
        like(exact.astype(layout.actions.dtype) if steps.device else exact, steps.actions)
    )
    has_categories, has_memory = not layout.observations.continuous.all(), steps.states.shape[1] > 0
    waiting: list[Tensor] = []
    scored = 0

    def score_waiting() -> int:
        outputs = torch.cat(waiting)
        rows = slice(scored, scored + len(outputs))
        masks = _tensor(steps.masks[rows], device) if steps.masked else None
        with inference, precision():
            distribution = policy.head(outputs, policy.actor.log_std, masks)
            log_probs = distribution.log_prob(_tensor(steps.actions[rows], device))
        steps.log_probs[rows] = like(log_probs, steps.log_probs)
        waiting.clear()
        return rows.stop

    for t in range(steps.capacity):
        rows = steps.rows(t)
        observations, masks = (
            steps.observations.take(rows),
            steps.masks[rows] if steps.masked else None,
        )
        if steps.idle[0] and steps.idle.all():
            break
        # A category out of range cannot be looked up. A NaN shows later, in the outputs.
        if has_categories and not layout.observations.are_usable(observations.features).all():
            return
        if masks is not None and find_empty_mask(masks, layout.actions):
            return
        states = None
        if has_memory:
            states = _tensor(
                steps.states[rows] * like(~steps.first[rows, None], steps.states), device
            )
        with inference, precision():
            observations = observations.to(device) if steps.device else observations
            outputs, states = policy.step(policy.normalize(observations).to(device), states)
            actions = choose(outputs, masks, rows)
        if actions is None:
            return
        if states is not None:
            steps.states[steps.rows(t + 1)] = like(states, steps.states)
        steps.actions[rows] = actions
        steps.commands[rows] = layout.actions.to_commands(steps.actions[rows], mapping)
        if noise is not None:
            # A network may reuse the tensor that it gives.
            waiting.append(outputs.clone())
            if len(waiting) * outputs.numel() > _NUMBERS_PER_PIECE:
                scored = score_waiting()
        yield t
    if waiting:
        score_waiting()


def _tensor(array: Array, device: torch.device) -> Tensor:
    return torch.as_tensor(array, device=device)


def _chooser(
    policy: Policy, steps: Steps, noise: np.ndarray | None
) -> Callable[[Tensor, Array, slice], Array]:
    """From the actor's outputs for some rows to their actions, or to None if any is not finite."""
    device, log_std = policy.device, policy.actor.log_std
    on_the_host = steps.device is None and device.type == "cpu"
    if noise is not None and on_the_host and (sample := policy.head.array_sampler(log_std)):

        def on_arrays(outputs: Tensor, masks: Array, rows: slice) -> Array:
            numbers = outputs.numpy()
            if not math.isfinite(np.vdot(numbers, numbers)):
                return None
            actions = sample(numbers, masks, noise[rows])
            return actions if math.isfinite(np.vdot(actions, actions)) else None

        return on_arrays
    draws = None if noise is None else _tensor(noise, device)

    def on_tensors(outputs: Tensor, masks: Array, rows: slice) -> Array:
        distribution = policy.head(
            outputs, log_std, None if masks is None else _tensor(masks, device)
        )
        actions = distribution.mode() if draws is None else distribution.sample(draws[rows])
        return (
            like(actions, steps.actions) if math.isfinite(outputs.sum() + actions.sum()) else None
        )

    return on_tensors
