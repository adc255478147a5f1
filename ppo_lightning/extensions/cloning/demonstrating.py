"""Play a user's function, to make demonstrations of it."""

import collections
import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ppo_lightning.algorithm.randomness import seeded_globals
from ppo_lightning.algorithm.seeds import RandomStream, generator, one_seed
from ppo_lightning.envs.making.source import EnvSource
from ppo_lightning.envs.spaces.layout import SpaceLayout
from ppo_lightning.envs.spaces.observations import Observations
from ppo_lightning.envs.stepping.base import SingleAgentRunner
from ppo_lightning.envs.stepping.buffer import ActionChooser
from ppo_lightning.envs.stepping.restarts import RestartBudget
from ppo_lightning.errors import PPOError
from ppo_lightning.rollout.behaviours import at_random
from ppo_lightning.rollout.collector import play

_SHARE_OF_BUDGET, _FEWEST_STEPS, _MOST_STEPS = 0.1, 256, 20_000
# Now and then a random action is played, so that the clone also learns how the function recovers.
_SLIPS = 0.1


def demonstrate(
    rule: Callable[[Any], Any],
    layout: SpaceLayout,
    source: EnvSource,
    restarts: RestartBudget,
    seed: int,
    budget: int,
) -> tuple[Observations, np.ndarray, np.ndarray | None, np.ndarray]:
    """The fields of `Demonstrations`."""
    count = int(np.clip(_SHARE_OF_BUDGET * budget, _FEWEST_STEPS, _MOST_STEPS))
    latest, rng = collections.deque[Any](maxlen=1), generator(seed, RandomStream.CLONING, 1)
    envs, actions = source.watched(layout, lambda seen, _: latest.append(seen)), layout.actions
    assert isinstance(envs, SingleAgentRunner)
    envs.restarts = restarts

    def choose(t: int) -> bool:
        action = rule(latest.pop())
        try:
            steps.env_actions[t] = actions.env_actions_of(action, 1)[0].clip(*actions.mapping[2:])
            steps.actions[t] = actions.encode(actions.decode(steps.env_actions[t]), 1)
            if steps.masked and not actions.are_allowed(steps.actions[[t]], steps.masks[[t]])[0]:
                raise PPOError(f"it chose {action!r}, which the action mask forbids.")
        except PPOError as error:
            raise PPOError(f"At step {t + 1} of the demonstrations' function, {error}") from None
        return rng.random() > _SLIPS or slip.choose(t)

    with contextlib.closing(envs), seeded_globals(first := one_seed(seed, RandomStream.CLONING, 2)):
        steps = envs.reset([first], count, torch.device("cpu"))
        with at_random(rng).begin(steps) as slip:
            play(envs, steps, contextlib.nullcontext(ActionChooser(choose)), count)
    masks = steps.masks[:count] if steps.masked else None
    return steps.observations.take(slice(count)), steps.actions, masks, steps.first[:count]
