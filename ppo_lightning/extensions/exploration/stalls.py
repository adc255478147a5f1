"""Discourages actions that change nothing, such as a move of 2048 that shifts no tile.

Sampling gets past such an action at almost no cost, so PPO is slow to unlearn it. But a
deterministic policy sees the same observation again, and repeats the action until the episode ends.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppo_lightning.envs.values import to_numpy
from ppo_lightning.rollout.collector import RolloutStatistics
from ppo_lightning.rollout.rollout import Rollout
from ppo_lightning.update.extension import STALLS, Extension, ExtensionContext

# The penalty is in standard deviations of the advantages. It grows with the share of steps that
# earn a reward, up to this share, since a search must still try actions that seldom do anything.
_PENALTY, _FULL_SHARE = 4, 0.2


class StallPenalty(Extension):
    """Lowers the advantage of each step that left the observation as it was and earned nothing.

    That leaves the best policy as it is, unless waiting can pay. So the penalty ends for good once
    a stalled action has another outcome when it is repeated, or once any reward is negative.
    """

    name = STALLS

    def __init__(self, context: ExtensionContext) -> None:
        self._processes = context.processes
        # The groups of agents for which waiting may pay. It may always avoid a constraint's cost.
        self._exempt = list(range(len(context.policies))) if context.settings.constraints else []
        self._may_pay = dict[int, bool]()

    def shift(self, group: int, rollout: Rollout, undo: ExitStack) -> Tensor | None:
        if group in self._exempt:
            return None
        rewards, actions = to_numpy(rollout.rewards), to_numpy(rollout.actions)
        stalled = (rewards == 0) & ~to_numpy(rollout.terminated) & _is_unchanged(rollout)
        repeats = stalled[:-1] & ~to_numpy(rollout.last)[:-1] & (actions[1:] == actions[:-1]).all(1)
        may_pay = rewards.min() < 0 or not stalled[1:][repeats].all()
        self._may_pay[group] = any(self._processes.exchange(may_pay))
        if self._may_pay[group]:
            return None
        penalty = _PENALTY * min(np.mean(rewards > 0) / _FULL_SHARE, 1)
        return torch.from_numpy(-penalty * stalled).to(rollout.log_probs)

    def commit(self, group: int, seen: Sequence[RolloutStatistics]) -> None:
        if self._may_pay.pop(group, False):
            self._exempt.append(group)

    def state_dict(self) -> dict[str, Any]:
        return {"exempt": list(self._exempt)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._exempt = sorted({*self._exempt, *state["exempt"]})


def _is_unchanged(rollout: Rollout) -> np.ndarray:
    """Return whether each sample's next observation equals its own."""
    same, following = np.ones(rollout.n_samples, bool), to_numpy(rollout.successor)
    for array in map(to_numpy, rollout.observations.arrays):
        rows = array.reshape(len(array), -1)
        same &= (rows[: len(same)] == rows[following]).all(1)
    return same
