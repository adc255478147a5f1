"""Records demonstrations by running a user's function in the environment."""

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
from ppo_lightning.rollout.collector import run_steps

_SHARE_OF_BUDGET, _FEWEST_STEPS, _MOST_STEPS = 0.1, 256, 20_000
# Now and then a random action is taken, so that the clone also learns how the function recovers.
_RANDOM_ACTION_RATE = 0.1


def demonstrate(
    function: Callable[[Any], Any],
    layout: SpaceLayout,
    source: EnvSource,
    restarts: RestartBudget,
    seed: int,
    budget: int,
) -> tuple[Observations, np.ndarray, np.ndarray | None, np.ndarray]:
    """Run an expert function in one environment, and return the fields of `Demonstrations`.

    The recorded action is always the function's, even at steps where a random one is taken.
    """
    count = int(np.clip(_SHARE_OF_BUDGET * budget, _FEWEST_STEPS, _MOST_STEPS))
    latest, rng = collections.deque[Any](maxlen=1), generator(seed, RandomStream.CLONING, 1)
    envs, actions = source.watched(layout, lambda seen, _: latest.append(seen)), layout.actions
    assert isinstance(envs, SingleAgentRunner)
    envs.restarts = restarts

    def choose(t: int) -> bool:
        action = function(latest.pop())
        try:
            steps.env_actions[t] = actions.env_actions_of(action, 1)[0].clip(*actions.mapping[2:])
            steps.actions[t] = actions.encode(actions.decode(steps.env_actions[t]), 1)
            if steps.masked and not actions.are_allowed(steps.actions[[t]], steps.masks[[t]])[0]:
                raise PPOError(f"it chose {action!r}, which the action mask forbids.")
        except PPOError as error:
            raise PPOError(f"At step {t + 1} of the demonstrations' function, {error}") from None
        return rng.random() > _RANDOM_ACTION_RATE or random_policy.choose(t)

    with contextlib.closing(envs), seeded_globals(first := one_seed(seed, RandomStream.CLONING, 2)):
        steps = envs.reset([first], count, torch.device("cpu"))
        with at_random(rng).begin(steps) as random_policy:
            run_steps(envs, steps, contextlib.nullcontext(ActionChooser(choose)), count)
    masks = steps.masks[:count] if steps.masked else None
    return steps.observations.take(slice(count)), steps.actions, masks, steps.first[:count]
