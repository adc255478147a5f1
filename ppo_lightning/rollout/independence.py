"""Tests whether two environments share state, by running one alone and then beside the other."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from ppo_lightning.algorithm.randomness import seeded_globals
from ppo_lightning.envs.stepping.base import EnvRunner
from ppo_lightning.envs.stepping.buffer import ActionChooser, RolloutBuffer
from ppo_lightning.envs.values import Episode
from ppo_lightning.errors import SignalExit
from ppo_lightning.rollout.behaviours import BehaviourPolicy, at_random

SHARED_STATE = (
    "The environments share state: with the same seed and actions, one gave other observations or "
    "rewards whenever another ran beside it. Look for a mutable default argument, a class "
    "attribute, a global, or one object that the factory gives to all, and let each make its own. "
    "Or give each a process: set env_options.vectorization to async, without n_workers."
)
# Whether the other environments run in each repeat. Chance mimics this pattern less than once in a
# million times, and it has no period that an environment which cycles through levels could match.
_REPEATS = [flag == "1" for flag in "0010110100110010110110"]

# `Collector.run_episodes`, for that kind of environments.
RunEpisodes = Callable[[Any, list[BehaviourPolicy], list[int], int], list[Episode]]


def share_state(envs: EnvRunner, run_episodes: RunEpisodes, n_groups: int, n_steps: int) -> bool:
    """Return whether running the other environments changes what happens in the first one.

    About `n_steps` steps are compared. A difference counts only if it recurs in every repeat with
    the others and in none without. So an environment that does not repeat itself from a seed is
    never reported.
    """

    def run(seed: int, together: bool) -> tuple[list[Any], int]:
        """Run a random episode. Return what the first environment showed, and the steps taken."""
        shown: list[Any] = []
        seeds = [seed + env for env in range(envs.n_envs if together else 1)]
        try:
            episodes = run_episodes(envs, [_recording(seed, shown)] * n_groups, seeds, n_steps)
        except SignalExit:
            raise
        except (Exception, SystemExit) as error:
            # Shared state may be its cause. If it is not, training will report it.
            return [*shown, type(error)], n_steps
        lengths = [int(episode["length"]) for episode in episodes]
        return [*shown, episodes[0]["return"], lengths[0]], max(lengths)

    def recurs(seed: int) -> bool:
        """Return whether the episode differs in exactly those repeats in which the others run."""
        # The very first episode may have filled a cache, so it is not the reference.
        alone, _ = run(seed, together=False)
        return all((run(seed, together)[0] != alone) == together for together in _REPEATS)

    seeds = itertools.count(0, envs.n_envs)
    with seeded_globals(0):
        while n_steps > 0:
            alone, _ = run(seed := next(seeds), together=False)
            beside, length = run(seed, together=True)
            if alone != beside:
                return recurs(seed)
            n_steps -= max(length, 1)
    return False


def _recording(seed: int, shown: list[Any]) -> BehaviourPolicy:
    """Return a random policy that hashes the first environment's observations into `shown`.

    Comparing the hashes of two runs shows whether other environments affect that one.
    """

    def choose(steps: RolloutBuffer, when: Any) -> bool:
        times = np.broadcast_to(when, steps.n_envs)
        for slot in range(0 if steps.idle[0] else steps.layout.movers):
            if times[slot] >= 0:
                row = times[slot] * steps.n_envs + slot
                features, images, sets = steps.observations
                arrays = features, steps.masks, *images, *sets
                shown.append(hash(tuple(array[row].tobytes() for array in arrays)))
        # Seeded by the step, so that the first one's actions do not depend on who else is acting.
        rng = np.random.default_rng([seed, steps.elapsed + times.max()])
        with at_random(rng).begin(steps) as acting:
            return acting.choose(when)

    def begin(steps: RolloutBuffer) -> contextlib.nullcontext[ActionChooser]:
        return contextlib.nullcontext(ActionChooser(lambda when: choose(steps, when), in_step=True))

    return BehaviourPolicy(begin)
