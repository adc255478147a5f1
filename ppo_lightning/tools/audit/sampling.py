"""Keeps a policy's actions in an evaluation, and a sample of the observations that it acted on."""

import itertools
from typing import NamedTuple

import numpy as np

from ppo_lightning.envs.spaces.observations import Observations
from ppo_lightning.envs.stepping.buffer import RolloutBuffer
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.behaviours import BehaviourPolicy
from ppo_lightning.tools.audit.hooks import on_host, with_hooks

# A sample has up to this many steps, and fewer if they would hold more than so many numbers.
_MOST_STEPS, _FEWEST_STEPS, _MOST_NUMBERS = 2048, 128, 2**21
# A recurrent policy's sample holds episodes from their start, for up to this many steps.
_LONGEST_SEQUENCE = 128


class SampledSteps(NamedTuple):
    """Some steps of a policy, on the host. Without action masks, `masks` has no columns.

    Step `i` was step `ages[i]` of one agent's episode, which has the number `episodes[i]`.
    """

    observations: Observations
    masks: np.ndarray
    episodes: np.ndarray
    ages: np.ndarray

    def take(self, rows: np.ndarray) -> "SampledSteps":
        """Return the steps at `rows`."""
        return SampledSteps(self.observations.take(rows), *(part[rows] for part in self[1:]))

    @staticmethod
    def join(parts: "list[SampledSteps]") -> "SampledSteps":
        """Concatenate several batches of steps."""
        observations, *others = zip(*parts, strict=True)
        return SampledSteps(Observations.join(observations), *map(np.concatenate, others))


class StepSampler:
    """Watches one policy act, and keeps all its actions and a bounded sample of its inputs."""

    def __init__(self, policy: Policy, rng: np.random.Generator) -> None:
        self.policy, self._rng = policy, rng
        numbers = sum(leaf.size for leaf in policy.layout.observations.inputs)
        self._size = int(np.clip(_MOST_NUMBERS // max(numbers, 1), _FEWEST_STEPS, _MOST_STEPS))
        self._numbers = itertools.count(1)
        self._actions: list[tuple[np.ndarray, np.ndarray]] = []
        # Each step is kept with the probability `_rate`, which halves when too many have been.
        self._sample, self._rate = list[SampledSteps](), 1.0
        self._openings = list[SampledSteps]()
        self._n_sampled = self._n_openings = 0
        self._is_recurrent = policy.actor.state_size > 0

    @property
    def has_acted(self) -> bool:
        return bool(self._actions)

    def watching(self, behaviour: BehaviourPolicy) -> BehaviourPolicy:
        """Return `behaviour`, acting as before, with its steps noted here."""
        return with_hooks(behaviour, after=self._note, memory_size=2)

    def _note(self, steps: RolloutBuffer, rows: np.ndarray, memory: np.ndarray) -> np.ndarray:
        """Note one step of each of `rows`. The memory is its episode's number, and its age."""
        episodes, ages = memory.astype(np.int64).T
        episodes[ages == 0] = list(itertools.islice(self._numbers, (ages == 0).sum()))
        self._actions.append((episodes, on_host(steps.env_actions, rows)))

        def copied(chosen: np.ndarray) -> SampledSteps:
            arrays = (on_host(array, rows[chosen]) for array in steps.observations.arrays)
            masks = on_host(steps.masks, rows[chosen])
            observations = steps.observations.with_arrays(arrays)
            return SampledSteps(observations, masks, episodes[chosen], ages[chosen])

        if (chosen := self._rng.random(len(rows)) < self._rate).any():
            self._sample.append(copied(chosen))
            self._n_sampled += int(chosen.sum())
        while self._n_sampled > self._size:
            kept = self._rng.random(self._n_sampled) < 0.5
            self._sample, self._n_sampled = [self.sample().take(kept)], int(kept.sum())
            self._rate /= 2
        if self._is_recurrent and self._n_openings < self._size:
            is_early = (ages < _LONGEST_SEQUENCE) & (episodes <= self._size // 4)
            self._openings += [copied(is_early)] if is_early.any() else []
            self._n_openings += int(is_early.sum())
        return np.column_stack([episodes, ages + 1])

    def sample(self) -> SampledSteps:
        """Return steps that were drawn evenly from all that the policy took."""
        return SampledSteps.join(self._sample)

    def sequences(self) -> SampledSteps:
        """Return steps on which the policy can be run again, in order of their `ages`.

        A recurrent policy needs its episodes from their start. Any other treats each step as one.
        """
        if self._is_recurrent:
            return SampledSteps.join(self._openings)
        sample = self.sample()
        return sample._replace(episodes=np.arange(len(sample.ages)), ages=0 * sample.ages)

    def episode_actions(self) -> list[np.ndarray]:
        """Return the actions of each agent's episodes, as [steps, width], oldest episode first."""
        episodes, actions = map(np.concatenate, zip(*self._actions, strict=True))
        order = np.argsort(episodes, kind="stable")
        return np.split(actions[order], np.flatnonzero(np.diff(episodes[order])) + 1)
