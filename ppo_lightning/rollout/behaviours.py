"""The ways to act: by a policy, by a user's rule, or at random."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from ppo_lightning.envs.masks import find_empty_mask
from ppo_lightning.envs.steps import Steps
from ppo_lightning.policy.distributions import draw_noise
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.acting import act


class Behaviour(NamedTuple):
    """`begin` writes the commands of each step, and yields its `t`, as `acting.act` does."""

    begin: Callable[[Steps], Iterator[int]]
    state_size: int = 0
    device: torch.device = torch.device("cpu")


def noise_for(steps: Steps, rng: np.random.Generator) -> np.ndarray:
    """It is drawn by step and environment, so the order in which they move changes no action."""
    return draw_noise(steps.layout.actions, len(steps.real), rng)


def by_policy(policy: Policy, rng: np.random.Generator | None) -> Behaviour:
    """For a policy in evaluation mode. Without `rng`, it takes the most likely action."""

    def begin(steps: Steps) -> Iterator[int]:
        return act(policy, steps, noise_for(steps, rng) if rng else None)

    return Behaviour(begin, policy.actor.state_size, policy.device)


def by_rule(rule: Callable[[Any], Any], observe: Callable[[], Any]) -> Behaviour:
    """In one environment. A rule takes the raw observation, of which `Steps` holds only a part."""

    def begin(steps: Steps) -> Iterator[int]:
        for t in range(steps.capacity):
            if steps.idle.all():
                return
            steps.commands[steps.rows(t)] = steps.layout.actions.commands_of(rule(observe()), 1)
            yield t

    return Behaviour(begin)


def at_random(rng: np.random.Generator) -> Behaviour:
    return Behaviour(functools.partial(_act_at_random, rng=rng))


def _act_at_random(steps: Steps, rng: np.random.Generator) -> Iterator[int]:
    """Uniform over the allowed categories and within the bounds. Without bounds, it is normal."""
    actions, seats = steps.layout.actions, steps.n_envs
    n_segments, starts = len(actions.segments), np.cumsum(actions.segments)[:-1]
    _, offset, low, high = actions.mapping
    is_bounded = (high - low)[n_segments:] < 1e15
    for t in range(steps.capacity):
        rows = steps.rows(t)
        if steps.idle.all() or (steps.masked and find_empty_mask(steps.masks[rows], actions)):
            return
        lots = 1 - rng.random((seats, actions.n_logits))
        lots *= steps.masks[rows] if steps.masked else 1
        for column, segment in enumerate(np.split(lots, starts, 1) if n_segments else ()):
            steps.commands[rows, column] = segment.argmax(1) + offset[column]
        least, most, shape = low[n_segments:], high[n_segments:], (seats, actions.n_gaussian)
        uniform = least + rng.random(shape) * np.where(is_bounded, most - least, 0)
        normal = rng.standard_normal(shape).clip(least, most)
        steps.commands[rows, n_segments:] = np.where(is_bounded, uniform, normal)
        yield t
