"""The ways to choose actions outside training: by a policy, by a user's function, or at random."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ppo_lightning.algorithm.noise import DeviceGenerator
from ppo_lightning.envs.spaces.arrays import Array, like
from ppo_lightning.envs.spaces.masks import find_empty_mask
from ppo_lightning.envs.stepping.buffer import ActionChooser, RolloutBuffer
from ppo_lightning.envs.values import to_numpy
from ppo_lightning.policy.distributions import draw_noise
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.acting import act


class BehaviourPolicy(NamedTuple):
    """A way to choose actions in episodes that are not trained on, such as an evaluation's.

    `begin` takes a rollout buffer, and opens a context that writes actions into it. `state_size` is
    that of a recurrent policy's hidden state, and `device` is where the policy runs.
    """

    begin: Callable[[RolloutBuffer], AbstractContextManager[ActionChooser]]
    state_size: int = 0
    device: torch.device = torch.device("cpu")


def noise_for(steps: RolloutBuffer, rng: np.random.Generator, exponent: float = 0) -> Array:
    """Draw the noise from which all the actions of a buffer are sampled.

    It is drawn by step and environment, so the order in which the environments step changes no
    action. An `exponent` above 0 correlates it in time.
    """
    source = DeviceGenerator(rng, steps.device) if steps.device else rng
    return draw_noise(steps.layout.actions, len(steps.valid), source, steps.n_envs, exponent)


def by_policy(policy: Policy, rng: np.random.Generator | None) -> BehaviourPolicy:
    """Wrap a policy, which must be in evaluation mode, to act in episodes that are not trained on.

    It samples its actions with `rng`. Without one, it takes the most likely action.
    """

    def begin(steps: RolloutBuffer) -> AbstractContextManager[ActionChooser]:
        return act(policy, steps, noise_for(steps, rng) if rng else None)

    return BehaviourPolicy(begin, policy.actor.state_size, policy.device)


def by_rule(rule: Callable[[Any], Any], observe: Callable[[], Any]) -> BehaviourPolicy:
    """Wrap `rule`, a function from an observation to an action, to be evaluated like a policy.

    It serves one environment. `observe` supplies the raw observation, of which a `RolloutBuffer`
    holds only a part.
    """

    def choose(steps: RolloutBuffer, t: int) -> bool:
        steps.env_actions[steps.rows(t)] = steps.layout.actions.env_actions_of(rule(observe()), 1)
        return True

    return BehaviourPolicy(
        lambda steps: nullcontext(ActionChooser(partial(choose, steps), in_step=True))
    )


def at_random(rng: np.random.Generator) -> BehaviourPolicy:
    """Return a stand-in for a policy, which takes random valid actions."""
    return BehaviourPolicy(
        lambda steps: nullcontext(ActionChooser(partial(_draw, steps, rng), in_step=True))
    )


def _draw(steps: RolloutBuffer, rng: np.random.Generator, when: int | np.ndarray) -> bool:
    """Write random actions for one step, and return False if a mask allows no action.

    They are uniform over the allowed categories and within the bounds. Without bounds, they are
    normal.
    """
    actions, n_envs, (rows, wanted) = steps.layout.actions, steps.n_envs, steps.rows_at(when)
    n_segments, starts = len(actions.segments), np.cumsum(actions.segments)[:-1]
    _, offset, low, high = actions.mapping
    masks = to_numpy(steps.masks[rows]) if steps.masked else 1
    if steps.masked and find_empty_mask(masks, actions):
        return False
    env_actions, scores = (
        np.zeros((n_envs, actions.width)),
        1 - rng.random((n_envs, actions.n_logits)),
    )
    for column, segment in enumerate(np.split(scores * masks, starts, 1) if n_segments else ()):
        env_actions[:, column] = segment.argmax(1) + offset[column]
    least, most, shape = low[n_segments:], high[n_segments:], (n_envs, actions.n_gaussian)
    is_bounded = most - least < 1e15
    uniform = least + rng.random(shape) * np.where(is_bounded, most - least, 0)
    normal = rng.standard_normal(shape).clip(least, most)
    env_actions[:, n_segments:] = np.where(is_bounded, uniform, normal)
    rows = rows if isinstance(when, int) else rows[wanted]
    steps.env_actions[rows] = like(
        env_actions[wanted].astype(to_numpy(steps.env_actions[:0]).dtype), steps.env_actions
    )
    return True
