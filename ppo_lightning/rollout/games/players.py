"""Whatever chooses moves, for all the agents that it plays in all the games at once."""

import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from ppo_lightning.envs.games.game import Sight
from ppo_lightning.envs.layout import OWN, STATE, Layout
from ppo_lightning.envs.masks import find_empty_mask, write_mask
from ppo_lightning.envs.observations import Observations
from ppo_lightning.envs.steps import Steps
from ppo_lightning.envs.values import MASK_KEY
from ppo_lightning.errors import diverged
from ppo_lightning.rollout.behaviours import Behaviour

# A player that is not learned from reuses its buffer after this many rounds.
_ROUNDS = 32


class UnusableInput(Exception):
    """The row whose observation or mask is at fault, and what is wrong."""


class Player:
    """In each round, the agents who are due are `show`n their games, and it `decide`s for all.

    To the behaviour, each seat is an environment. An empty seat holds some valid observation, whose
    action is never read.
    """

    def __init__(
        self, layout: Layout, n_games: int, behaviour: Behaviour, rounds: int = _ROUNDS
    ) -> None:
        seats = n_games * layout.movers
        self.steps = steps = Steps(layout, seats, rounds, layout.finds_masks, None)
        steps.add_memory(behaviour.state_size)
        steps.first[:], steps.masks[:] = False, True
        self.action = layout.actions.row_decoder(steps.commands)
        self.has_seen_masks = False
        self._layout, self._begin = layout, behaviour.begin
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
