"""Runs a user's function as the policy of a batch of environments, or of several agents."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ppo_lightning.envs.spaces.layout import OWN
from ppo_lightning.envs.spaces.leaves import assemble
from ppo_lightning.envs.stepping.buffer import ActionChooser, RolloutBuffer
from ppo_lightning.rollout.behaviours import BehaviourPolicy
from ppo_lightning.rollout.trajectories import observed_arrays
from ppo_lightning.tools.audit.hooks import due_rows, overwrite


def row_by_row(rule: Callable[[Any], Any]) -> BehaviourPolicy:
    """Wrap `rule` so that it is called with each environment's or each agent's own observation.

    That observation is rebuilt from the rollout buffer, as NumPy values, so its parts must have
    fixed shapes.
    """

    def choose(steps: RolloutBuffer, when: Any) -> bool:
        # A batch also steps the environments that have finished, so they too need valid actions.
        layout, rows = steps.layout, due_rows(steps, when)
        leaves, actions = layout.observations.leaves, layout.actions
        arrays = observed_arrays(steps, slice(rows[0], rows[-1] + 1))
        chosen = []
        for place in rows - rows[0]:
            parts = (arrays[leaf][place] if leaf in arrays else None for leaf in leaves)
            observation = assemble(layout.observations.space, parts)
            action = rule(observation[OWN] if layout.root else observation)
            chosen.append(actions.env_actions_of(action, 1)[0])
        overwrite(steps.env_actions, rows, np.stack(chosen))
        return True

    return BehaviourPolicy(
        lambda steps: contextlib.nullcontext(ActionChooser(partial(choose, steps), in_step=True))
    )
