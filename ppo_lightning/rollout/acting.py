"""The policy at work in a `Steps` buffer, through PyTorch."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from ppo_lightning.envs.arrays import like
from ppo_lightning.envs.masks import find_empty_mask
from ppo_lightning.envs.observations import Observations
from ppo_lightning.envs.steps import Steps
from ppo_lightning.policy.distributions import ActionHead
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
    on_the_host = steps.device is None and policy.device.type == "cpu"
    is_stock = (type(policy), type(policy.head)) == (Policy, ActionHead) and "act" not in vars(
        policy
    )
    sample = on_the_host and is_stock and policy.head.array_sampler(policy.actor.log_std)
    if sample and noise is not None:
        return _act_on_arrays(policy, steps, noise, precision, sample)
    return _act_on_tensors(policy, steps, noise, precision)


def _situations(steps: Steps) -> Iterator[tuple[int, slice, Observations, Any, Any]]:
    """While there is something to act on: `t`, its rows, their observations, masks and states."""
    layout, has_memory = steps.layout, steps.states.shape[1] > 0
    has_categories = not layout.observations.continuous.all()
    for t in range(steps.capacity):
        rows = steps.rows(t)
        observations = steps.observations.take(rows)
        if steps.idle[0] and steps.idle.all():
            return
        # A category out of range cannot be looked up. A NaN shows later, in the outputs.
        if has_categories and not layout.observations.are_usable(observations.features).all():
            return
        masks = steps.masks[rows] if steps.masked else None
        if masks is not None and find_empty_mask(masks, layout.actions):
            return
        states = None
        if has_memory:
            states = steps.states[rows] * like(~steps.first[rows, None], steps.states)
        yield t, rows, observations, masks, states


def _tensor(array: Any, device: torch.device) -> torch.Tensor | None:
    return None if array is None else torch.as_tensor(array, device=device)


def _act_on_tensors(
    policy: Policy, steps: Steps, noise: np.ndarray | None, precision: Callable[[], Any]
) -> Iterator[int]:
    layout, device = steps.layout, policy.device
    exact = layout.actions.mapping
    mapping = tuple(
        like(exact.astype(layout.actions.dtype) if steps.device else exact, steps.actions)
    )
    draws = None if noise is None else torch.from_numpy(noise).to(device).split(steps.n_envs)
    for t, rows, observations, masks, states in _situations(steps):
        with torch.inference_mode(), precision():
            inputs = policy.normalize(observations.to(device) if steps.device else observations)
            distribution, states = policy.act(
                inputs.to(device), _tensor(masks, device), _tensor(states, device)
            )
            actions = distribution.mode() if draws is None else distribution.sample(draws[t])
            log_probs = like(distribution.log_prob(actions), steps.log_probs)
        if not math.isfinite(log_probs.sum()):
            return
        if states is not None:
            steps.states[steps.rows(t + 1)] = like(states, steps.states)
        steps.actions[rows] = actions = like(actions, steps.actions)
        steps.commands[rows] = layout.actions.to_commands(actions, mapping)
        steps.log_probs[rows] = log_probs
        yield t


def _act_on_arrays(
    policy: Policy,
    steps: Steps,
    noise: np.ndarray,
    precision: Callable[[], Any],
    sample: Callable[[Any, Any, Any], np.ndarray],
) -> Iterator[int]:
    """A PyTorch call costs more than its arithmetic here, so only the networks make any."""
    (scale, offset, low, high), statistics = (
        steps.layout.actions.mapping,
        policy.observation_statistics,
    )
    # An index from 0 is its own command.
    is_plain = not (steps.layout.actions.n_gaussian or offset.any())
    waiting: list[np.ndarray] = []
    scored, inference = 0, torch.inference_mode()

    def score_waiting() -> int:
        outputs = torch.from_numpy(np.concatenate(waiting))
        rows = slice(scored, scored + len(outputs))
        masks = torch.from_numpy(steps.masks[rows]) if steps.masked else None
        with torch.inference_mode(), precision():
            distribution = policy.head(outputs, policy.actor.log_std, masks)
            steps.log_probs[rows] = distribution.log_prob(torch.from_numpy(steps.actions[rows]))
        waiting.clear()
        return rows.stop

    for t, rows, (features, images), masks, states in _situations(steps):
        inputs = Observations(
            torch.from_numpy(statistics(features)), tuple(map(torch.from_numpy, images))
        )
        with inference, precision():
            result, states = policy.step(
                inputs, None if states is None else torch.from_numpy(states)
            )
        waiting.append(outputs := result.numpy().copy())
        if not math.isfinite(np.vdot(outputs, outputs)):
            return
        steps.actions[rows] = actions = sample(outputs, masks, noise[rows])
        if states is not None:
            steps.states[steps.rows(t + 1)] = states.numpy()
        if is_plain:
            steps.commands[rows] = actions
        elif math.isfinite(np.vdot(actions, actions)):
            commands = steps.actions[rows] * scale + offset
            np.minimum(np.maximum(commands, low), high, out=steps.commands[rows])
        else:
            return
        if len(waiting) * outputs.size > _NUMBERS_PER_PIECE:
            scored = score_waiting()
        yield t
    if waiting:
        score_waiting()
