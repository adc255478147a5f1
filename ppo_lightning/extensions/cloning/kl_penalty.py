"""Protects a cloned policy early in PPO, with a critic warm-up and a KL penalty that fades."""

import copy
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from ppo_lightning.algorithm.schedules import linear
from ppo_lightning.policy.modes import evaluating
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.rollout import Rollout
from ppo_lightning.update.extension import CLONE_PENALTY, Extension, ExtensionContext

# The schedule of the weight of KL(pi || clone), over `total_timesteps`.
_KL_COEFFICIENT = (0.1, 0.0, 0.0)
# Only the critic learns for this share of the run, but for no more rollouts than this.
_WARM_UP_SHARE, _WARM_UP_ROLLOUTS = 0.1, 5
_CHUNK_SIZE = 512


class CloneKLPenalty(Extension):
    """Keeps a policy near its behaviour clone early in the run, by a KL penalty that fades.

    During the first rollouts the actor's updates are undone, so that the critic learns first.
    """

    name = CLONE_PENALTY

    def __init__(self, context: ExtensionContext) -> None:
        (self._policy,), self._settings = context.policies, context.settings
        self._state = context.state
        self._clone: Policy | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self._weights}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._weights = state["weights"]

    @torch.no_grad()
    def shift(self, group: int, rollout: Rollout, undo: ExitStack) -> Tensor | None:
        """Return a penalty for straying from the behaviour-cloned policy, to add to the advantages.

        It is -c log(pi / clone), whose policy gradient is that of -c times the KL divergence of pi
        from the clone. The result is None while the critic warms up, or once c has faded to 0.
        """
        state = self._state
        progress = state.env_steps / self._settings.total_timesteps
        waits = progress < _WARM_UP_SHARE and state.rollouts < _WARM_UP_ROLLOUTS
        self._held = {p: p.clone() for p in self._policy.actor.parameters()} if waits else {}
        if waits or not (coefficient := linear(_KL_COEFFICIENT, progress)):
            return None
        if self._clone is None:
            self._clone = copy.deepcopy(self._policy)
            self._clone.load_state_dict(self._weights)
        log_probs, inputs = [], self._clone.normalize(rollout.observations)
        with evaluating(self._clone):
            for start in range(0, rollout.n_samples, _CHUNK_SIZE):
                rows = slice(start, min(start + _CHUNK_SIZE, rollout.n_samples))
                masks, states = (
                    x if x is None else x[rows] for x in (rollout.masks, rollout.states)
                )
                distribution, _ = self._clone.act(inputs.take(rows), masks, states)
                log_probs.append(distribution.log_prob(rollout.actions[rows]))
        return -coefficient * (rollout.log_probs - torch.cat(log_probs)).clamp(-20, 20)

    @torch.no_grad()
    def conclude(self, group: int) -> dict[str, float]:
        """Undo the update of the actor's weights, if the critic is still warming up."""
        # Adam's moments are kept, so that the actor's first real steps are of the usual size.
        for parameter, held in self._held.items():
            parameter.copy_(held)
        return {}
