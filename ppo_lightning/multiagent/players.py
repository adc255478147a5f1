"""Whatever chooses moves, for all the agents that it plays in all the games at once."""

import contextlib
import zlib
from typing import Any

import numpy as np

from ppo_lightning.envs.spaces.layout import OWN, STATE, SpaceLayout
from ppo_lightning.envs.spaces.masks import find_empty_mask, write_allowed
from ppo_lightning.envs.spaces.observations import Observations
from ppo_lightning.envs.stepping.buffer import RolloutBuffer
from ppo_lightning.envs.values import MASK_KEY
from ppo_lightning.errors import diverged
from ppo_lightning.multiagent.env import AgentObservation
from ppo_lightning.rollout.behaviours import BehaviourPolicy

# A player that is not learned from reuses its buffer after this many rounds.
ROUNDS = 32


class UnusableObservationError(Exception):
    """The row whose observation or mask is at fault, and what is wrong."""


class BatchedPlayer:
    """The agents who are due are `show`n their games, and it then `decide`s for all of them.

    To the behaviour, each seat is an environment. A move's row follows from its game, its agent and
    its step, so the order in which the games move changes none of them.
    """

    def __init__(
        self, layout: SpaceLayout, n_games: int, behaviour: BehaviourPolicy, rounds: int = ROUNDS
    ) -> None:
        seats = n_games * layout.movers
        self.steps = steps = RolloutBuffer(layout, seats, rounds, layout.finds_masks, None)
        steps.add_memory(behaviour.state_size)
        steps.first[:], steps.masks[:] = False, True
        self.action = layout.actions.row_decoder(steps.env_actions)
        self.has_seen_masks = False
        self._layout, self._begin = layout, behaviour.begin
        self._at_work, self._lap, self._when = contextlib.ExitStack(), -1, np.full(seats, -1)
        inputs = layout.observations.inputs
        (self._place_leaf,) = [leaf for leaf in inputs if leaf.path[0] not in (OWN, STATE)]
        self._own = [leaf for leaf in inputs if leaf.path[0] == OWN]
        self._with_state = [leaf for leaf in inputs if leaf is not self._place_leaf]

    def lay_out(self, target: Observations, row: int, place: int, seen: Any, state: Any) -> None:
        layout = self._layout.observations
        leaves = self._own if state is None else self._with_state
        layout.write(target, row, {OWN: seen, STATE: state}, leaves=leaves)
        target.features[row, layout.columns[self._place_leaf].start] = place

    def show(
        self,
        t: int,
        game: int,
        place: int,
        observed: AgentObservation,
        state: Any,
        memory: np.ndarray | None,
    ) -> int:
        """Gives the row of `steps` that will hold the agent's move."""
        steps, layout = self.steps, self._layout
        lap, t = divmod(t, steps.capacity)
        if lap != self._lap:
            self.finish()
            self._lap, self._acting = lap, self._at_work.enter_context(self._begin(steps))
        seat = game * layout.movers + place % layout.movers
        row, self._when[seat] = t * steps.n_envs + seat, t
        self.lay_out(steps.observations, row, place, observed.observation, state)
        if steps.states.shape[1]:
            steps.states[row] = 0 if memory is None else memory
        if layout.observations.mask_leaf:
            mask = layout.mask_in({OWN: observed.observation})
        else:
            mask = observed.info.get(MASK_KEY) if steps.has_own_masks else None
        write_allowed(layout, steps.masks[row], mask, steps.observations, row)
        self.has_seen_masks |= mask is not None
        return row

    def decide(self) -> None:
        steps, layout = self.steps, self._layout
        if not self._acting.choose(self._when):
            rows, _ = steps.rows_at(self._when)
            fault = layout.observations.find_fault(steps.observations.take(rows))
            if steps.masked:
                fault = fault or find_empty_mask(steps.masks[rows], layout.actions)
            if fault:
                raise UnusableObservationError(rows[fault[0]], fault[1])
            raise diverged("the policy's actions are no longer finite")
        self._when.fill(-1)

    def checksum(self, row: int) -> int:
        """Of what was shown there. It is never 0."""
        features, images, _ = self.steps.observations
        checksum = zlib.crc32(features[row])
        for image in images:
            checksum = zlib.crc32(image[row], checksum)
        return checksum + 1

    def memory_after(self, row: int) -> np.ndarray | None:
        states = self.steps.states
        return states[row + self.steps.n_envs].copy() if states.shape[1] else None

    def finish(self) -> None:
        """An engine may work out the log-probabilities only once it has nothing left to act on."""
        self._at_work.close()
