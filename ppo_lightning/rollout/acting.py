"""The policy at work in a `Steps` buffer, through PyTorch."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from ppo_lightning.envs.arrays import like
from ppo_lightning.envs.masks import find_empty_mask
from ppo_lightning.envs.steps import Steps
from ppo_lightning.policy.policy import Policy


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
    layout, device = steps.layout, policy.device
    # Each PyTorch call costs more than its arithmetic here, so arrays stay arrays while they can.
    exact = layout.actions.mapping
    mapping = tuple(
        like(exact.astype(layout.actions.dtype) if steps.device else exact, steps.actions)
    )
    draws = None if noise is None else torch.from_numpy(noise).to(device).split(steps.n_envs)
    has_categories = not layout.observations.continuous.all()
    for t in range(steps.capacity):
        rows = steps.rows(t)
        observations = steps.observations.take(rows)
        if steps.idle.all():
            return
        # A category out of range cannot be looked up. A NaN shows below, in the log-probability.
        if has_categories and not layout.observations.are_usable(observations.features).all():
            return
        masks = states = None
        if steps.masked:
            if find_empty_mask(steps.masks[rows], layout.actions):
                return
            masks = torch.as_tensor(steps.masks[rows], device=device)
        if steps.states.shape[1]:
            remembered = steps.states[rows] * like(~steps.first[rows, None], steps.states)
            states = torch.as_tensor(remembered, device=device)
        with torch.inference_mode(), precision():
            inputs = policy.normalize(observations.to(device) if steps.device else observations)
            distribution, states = policy.act(inputs.to(device), masks, states)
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
