"""The policy at work in a `Steps` buffer, through PyTorch."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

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
    observations = steps.observations.to(None)
    masks, states, first, actions, commands, log_probs = map(
        torch.as_tensor,
        (steps.masks, steps.states, steps.first, steps.actions, steps.commands, steps.log_probs),
    )
    mapping = tuple(torch.as_tensor(layout.actions.mapping, device=actions.device))
    draws = None if noise is None else torch.from_numpy(noise).to(device)
    for t in range(steps.capacity):
        rows = steps.rows(t)
        usable = layout.observations.are_usable(steps.observations.features[rows]).all()
        if (
            steps.idle.all()
            or not usable
            or (steps.masked and find_empty_mask(steps.masks[rows], layout.actions))
        ):
            return
        mask = masks[rows].to(device) if steps.masked else None
        state = None
        if states.shape[1]:
            state = states[rows].to(device) * ~first[rows, None].to(device)
        with torch.no_grad(), precision():
            inputs = policy.normalize(observations.take(rows).to(device))
            distribution, state = policy.act(inputs, mask, state)
            action = distribution.mode() if draws is None else distribution.sample(draws[rows])
            log_probs[rows] = distribution.log_prob(action)
        if state is not None:
            states[steps.rows(t + 1)] = state
        actions[rows] = action
        commands[rows] = layout.actions.to_commands(actions[rows], mapping)
        if not math.isfinite(steps.log_probs[rows].sum()):
            return
        yield t
