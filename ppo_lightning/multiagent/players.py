"""Chooses actions in one batch for all the agents that a policy controls, in all environments."""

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

# A player whose actions are not trained on reuses its buffer after this many steps.
DEFAULT_CAPACITY = 32


class UnusableObservationError(Exception):
    """Raised for an invalid observation or action mask, with the buffer row and the reason."""


class BatchedPlayer:
    """Runs one behaviour policy for many agents in many environments, in one batch.

    Call `show` for each agent that must act, then `decide` once, and read each result with
    `action(row)`. To the behaviour policy, each column of the buffer `steps` is an environment. An
    action's row depends only on its environment, agent and step, so the order in which environments
    are stepped changes no action.
    """

    def __init__(
        self,
        layout: SpaceLayout,
        n_envs: int,
        behaviour: BehaviourPolicy,
        capacity: int = DEFAULT_CAPACITY,
    ) -> None:
        n_columns = n_envs * layout.movers
        self.steps = steps = RolloutBuffer(layout, n_columns, capacity, layout.finds_masks, None)
        steps.add_memory(behaviour.state_size)
        steps.first[:], steps.masks[:] = False, True
        self.action = layout.actions.row_decoder(steps.env_actions)
        self.has_seen_masks = False
        self._layout, self._begin = layout, behaviour.begin
        self._exit_stack, self._lap, self._pending_steps = (
            contextlib.ExitStack(),
            -1,
            np.full(n_columns, -1),
        )
        inputs = layout.observations.inputs
        (self._place_leaf,) = [leaf for leaf in inputs if leaf.path[0] not in (OWN, STATE)]
        self._own = [leaf for leaf in inputs if leaf.path[0] == OWN]
        self._with_state = [leaf for leaf in inputs if leaf is not self._place_leaf]

    def write_observation(
        self, target: Observations, row: int, place: int, seen: Any, state: Any
    ) -> None:
        """Write an agent's observation, its index in its group and any global state into a row."""
        layout = self._layout.observations
        leaves = self._own if state is None else self._with_state
        layout.write(target, row, {OWN: seen, STATE: state}, leaves=leaves)
        target.features[row, layout.columns[self._place_leaf].start] = place

    def show(
        self,
        t: int,
        env: int,
        place: int,
        observed: AgentObservation,
        state: Any,
        hidden_state: np.ndarray | None,
    ) -> int:
        """Queue one agent's observation for the next batch of actions that `decide` chooses.

        Returns the row of the buffer `steps` that will hold the agent's action.
        """
        steps, layout = self.steps, self._layout
        lap, t = divmod(t, steps.capacity)
        if lap != self._lap:
            self.finish()
            self._lap, self._acting = lap, self._exit_stack.enter_context(self._begin(steps))
        column = env * layout.movers + place % layout.movers
        row, self._pending_steps[column] = t * steps.n_envs + column, t
        self.write_observation(steps.observations, row, place, observed.observation, state)
        if steps.states.shape[1]:
            steps.states[row] = 0 if hidden_state is None else hidden_state
        if layout.observations.mask_leaf:
            mask = layout.mask_in({OWN: observed.observation})
        else:
            mask = observed.info.get(MASK_KEY) if steps.has_own_masks else None
        write_allowed(layout, steps.masks[row], mask, steps.observations, row)
        self.has_seen_masks |= mask is not None
        return row

    def decide(self) -> None:
        """Choose an action for every observation queued by `show`, or raise if one is unusable."""
        steps, layout = self.steps, self._layout
        if not self._acting.choose(self._pending_steps):
            rows, _ = steps.rows_at(self._pending_steps)
            fault = layout.observations.find_fault(steps.observations.take(rows))
            if steps.masked:
                fault = fault or find_empty_mask(steps.masks[rows], layout.actions)
            if fault:
                raise UnusableObservationError(rows[fault[0]], fault[1])
            raise diverged("the policy's actions are no longer finite")
        self._pending_steps.fill(-1)

    def checksum(self, row: int) -> int:
        """Return a nonzero checksum of a buffered observation, to verify an episode's replay."""
        features, images, _ = self.steps.observations
        checksum = zlib.crc32(features[row])
        for image in images:
            checksum = zlib.crc32(image[row], checksum)
        return checksum + 1

    def hidden_state_after(self, row: int) -> np.ndarray | None:
        """Return a copy of an agent's recurrent state after the action in this row of the buffer.

        The result is None if the policy is not recurrent.
        """
        states = self.steps.states
        return states[row + self.steps.n_envs].copy() if states.shape[1] else None

    def finish(self) -> None:
        """Finish choosing actions, so that the policy completes what it writes to the step buffer.

        Call it before reading log-probabilities, because a backend may compute them only then.
        """
        self._exit_stack.close()
