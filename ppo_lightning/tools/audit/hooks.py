"""Wraps a behaviour policy, so that code runs around each of its choices.

Every kind of environment hands its observations to a policy through a `RolloutBuffer`. So one hook
serves single environments, subprocesses, batched simulators and several agents.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ppo_lightning.envs.spaces.arrays import like
from ppo_lightning.envs.stepping.buffer import ActionChooser, RolloutBuffer
from ppo_lightning.envs.values import to_numpy
from ppo_lightning.rollout.behaviours import BehaviourPolicy


def due_rows(steps: RolloutBuffer, when: Any) -> np.ndarray:
    """Return the buffer's rows for which step `when` needs an action."""
    times = np.broadcast_to(when, steps.n_envs)
    return (times * steps.n_envs + np.arange(steps.n_envs))[times >= 0]


def with_hooks(
    behaviour: BehaviourPolicy,
    before: Callable[[RolloutBuffer, np.ndarray], None] | None = None,
    after: Callable[[RolloutBuffer, np.ndarray, np.ndarray], np.ndarray] | None = None,
    memory_size: int = 0,
) -> BehaviourPolicy:
    """Return `behaviour` with functions that run before and after it chooses a step's actions.

    Both get the buffer and the rows of the unfinished episodes. `after` also gets `memory_size`
    numbers for each row, and returns those for the agent's next step. They are kept beside a
    recurrent policy's hidden state, so they follow each agent, and are 0 at an episode's start.
    """
    own = behaviour.state_size

    @contextlib.contextmanager
    def begin(steps: RolloutBuffer) -> Iterator[ActionChooser]:
        inner, memory = copy.copy(steps), steps.states[:, own:]
        inner.states = steps.states[:, :own]

        def choose(when: Any) -> bool:
            rows = due_rows(steps, when)
            rows = rows[~steps.idle[rows % steps.n_envs]]
            if before:
                before(steps, rows)
            if not acting.choose(when):
                return False
            if after:
                kept = to_numpy(memory[like(rows, memory)]) * ~steps.first[rows, None]
                kept = after(steps, rows, kept).astype(np.float32)
                memory[like(rows + steps.n_envs, memory)] = like(kept, memory)
            return True

        with behaviour.begin(inner) as acting:
            # All step together, so that the hooks' random numbers do not depend on timing.
            yield ActionChooser(choose, in_step=True)

    return BehaviourPolicy(begin, own + memory_size, behaviour.device)


def on_host(array: Any, rows: np.ndarray) -> np.ndarray:
    """Return a copy of some rows of a buffer's array or tensor, as a NumPy array."""
    return to_numpy(array[like(rows, array)])


def overwrite(array: Any, rows: np.ndarray, values: np.ndarray) -> None:
    """Write `values` into some rows of a buffer's array or tensor, in its dtype."""
    array[like(rows, array)] = like(values.astype(to_numpy(array[:0]).dtype), array)
