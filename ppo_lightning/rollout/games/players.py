"""Whatever chooses moves, for all the agents that it plays in all the games at once."""

import functools
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ppo_lightning.envs.games.game import Sight
from ppo_lightning.envs.layout import OWN, STATE, Layout
from ppo_lightning.envs.masks import find_empty_mask, write_mask
from ppo_lightning.envs.observations import Observations
from ppo_lightning.envs.steps import Steps
from ppo_lightning.envs.values import MASK_KEY
from ppo_lightning.errors import diverged
from ppo_lightning.policy.distributions import draw_noise
from ppo_lightning.policy.modes import evaluating
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.acting import act

# A player that is not learned from reuses its buffer after this many rounds.
_ROUNDS = 32


class UnusableInput(Exception):
    """The row whose observation or mask is at fault, and what is wrong."""


class Player:
    """In each round, up to `seats` agents are `show`n the game, and then it `decide`s for all.

    `begin` is an engine's `act`, which takes the seats for environments. An empty seat holds some
    valid observation, whose action is never read.
    """

    def __init__(
        self,
        layout: Layout,
        state_size: int,
        seats: int,
        begin: Callable[[Steps], Iterator[int]],
        rounds: int = _ROUNDS,
    ) -> None:
        self.steps = steps = Steps(layout, seats, rounds, layout.finds_masks, None)
        steps.add_memory(state_size)
        steps.first[:], steps.masks[:] = False, True
        self.action = layout.actions.row_decoder(steps.commands)
        self.has_seen_masks = False
        self._layout, self._begin = layout, begin
        self._ticks: Iterator[int] | None = None
        self._round = self._seated = 0
        inputs = layout.observations.inputs
        (self._place_leaf,) = [leaf for leaf in inputs if leaf.path[0] not in (OWN, STATE)]
        self._own = [leaf for leaf in inputs if leaf.path[0] == OWN]
        self._with_state = [leaf for leaf in inputs if leaf is not self._place_leaf]

    def lay_out(self, target: Observations, row: int, place: int, seen: Any, state: Any) -> None:
        layout = self._layout.observations
        leaves = self._own if state is None else self._with_state
        layout.write(target, row, {OWN: seen, STATE: state}, leaves=leaves)
        target.features[row, layout.columns[self._place_leaf].start] = place

    def show(self, place: int, sight: Sight, state: Any, memory: np.ndarray | None) -> int:
        """Gives the row of `steps` that will hold the agent's move."""
        if self._round == self.steps.capacity:
            self.finish()
        steps, layout = self.steps, self._layout
        row = self._round * steps.n_envs + self._seated
        self._seated += 1
        self.lay_out(steps.observations, row, place, sight.observation, state)
        if steps.states.shape[1]:
            steps.states[row] = 0 if memory is None else memory
        if layout.observations.mask_leaf:
            mask = layout.mask_in({OWN: sight.observation})
        else:
            mask = sight.info.get(MASK_KEY) if steps.masked else None
        if mask is None:
            steps.masks[row] = True
        else:
            write_mask(steps.masks[row], mask, layout.actions)
            self.has_seen_masks = True
        return row

    def decide(self) -> None:
        steps = self.steps
        self._ticks = self._ticks or self._begin(steps)
        if next(self._ticks, None) is None:
            rows, layout = steps.rows(self._round), self._layout
            fault = layout.observations.find_fault(steps.observations.take(rows))
            if steps.masked:
                fault = fault or find_empty_mask(steps.masks[rows], layout.actions)
            if fault:
                raise UnusableInput(rows.start + fault[0], fault[1])
            raise diverged("the policy's actions are no longer finite")
        self._round, self._seated = self._round + 1, 0

    def checksum(self, row: int) -> int:
        """Of what was shown there. It is never 0."""
        features, images = self.steps.observations
        checksum = zlib.crc32(features[row])
        for image in images:
            checksum = zlib.crc32(image[row], checksum)
        return checksum + 1

    def memory_after(self, row: int) -> np.ndarray | None:
        states = self.steps.states
        return states[row + self.steps.n_envs].copy() if states.shape[1] else None

    def finish(self) -> None:
        """An engine may work out the log-probabilities only once it has nothing left to act on."""
        self.steps.idle[:] = True
        if self._ticks:
            next(self._ticks, None)
        self.steps.idle[:] = False
        self._ticks, self._round = None, 0


def player_of(policy: Policy, seats: int, rng: np.random.Generator | None) -> Player:
    """One that is not learned from. Without `rng`, it takes the most likely action."""

    def begin(steps: Steps) -> Iterator[int]:
        noise = draw_noise(steps.layout.actions, len(steps.real), rng) if rng else None
        with evaluating(policy):
            yield from act(policy, steps, noise)

    return Player(policy.layout, policy.actor.state_size, seats, begin)


def random_player(layout: Layout, seats: int, rng: np.random.Generator) -> Player:
    return Player(layout, 0, seats, functools.partial(_act_at_random, rng=rng))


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
