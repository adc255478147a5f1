"""The experience that one update learns from."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppo_lightning.algorithm.moments import Moments
from ppo_lightning.envs.observations import Observations
from ppo_lightning.envs.steps import Steps

_PER_SAMPLE = ("masks", "actions", "log_probs", "rewards", "terminated", "truncated", "last")


class Rollout(SimpleNamespace):
    """Real transitions, one trajectory after another. A trajectory never crosses an episode.

    Tensors have a row for each sample. `observations` and `states` have further rows, for where
    each trajectory stopped short of termination; `successor` is the row that each sample led to.

    It is no dataclass, since Lightning would copy one and round it to the training precision.
    """

    observations: Observations
    states: Tensor | None
    successor: Tensor
    masks: Tensor | None
    actions: Tensor
    log_probs: Tensor
    rewards: Tensor
    terminated: Tensor
    truncated: Tensor
    last: Tensor
    # On the host: the length of each trajectory.
    lengths: np.ndarray
    # Over all processes: the samples that each updates on, and the discounted returns' moments.
    shares: tuple[int, ...]
    return_moments: Moments

    @property
    def n_samples(self) -> int:
        return len(self.actions)

    def replace(self, **changes: Any) -> "Rollout":
        return Rollout(**{**vars(self), **changes})

    def to(self, device: torch.device, **_: Any) -> "Rollout":
        moved = {
            name: value.to(device) for name, value in vars(self).items() if hasattr(value, "to")
        }
        return self.replace(**moved)

    @classmethod
    def from_steps(cls, steps: Steps) -> "Rollout":
        n_envs = steps.n_envs
        env, t = np.nonzero(steps.grid(steps.real).T)
        rows = t * n_envs + env
        last = steps.terminated[rows] | steps.truncated[rows] | (t == steps.length - 1)
        cut_short = last & ~steps.terminated[rows]
        successor = np.where(last, 0, np.arange(1, len(rows) + 1))
        successor[cut_short] = len(rows) + np.arange(cut_short.sum())
        observed = np.concatenate([rows, rows[cut_short] + n_envs])

        final_rows, finals = steps.finals()
        observations = steps.give_away(observed)
        # Where a reset has overwritten the observation to bootstrap from, put the kept one back.
        kept = np.flatnonzero(~steps.terminated[final_rows])
        place = np.zeros(len(steps.real), np.int64)
        place[rows] = successor
        observations.put(place[final_rows[kept]], finals.take(kept))

        def tensor(array: Any) -> Tensor:
            return torch.as_tensor(array, device=steps.device)

        states = None
        if steps.states.shape[1]:
            states = tensor(steps.states[observed])
            states[np.flatnonzero(steps.first[rows])] = 0
        return cls(
            observations=observations.to(steps.device),
            states=states,
            successor=tensor(successor),
            masks=tensor(steps.masks[rows]) if steps.masked else None,
            actions=tensor(steps.actions[rows]),
            log_probs=tensor(steps.log_probs[rows]),
            rewards=tensor(steps.rewards[rows].astype(np.float32)),
            terminated=tensor(steps.terminated[rows]),
            truncated=tensor(steps.truncated[rows]),
            last=tensor(last),
            lengths=np.diff(np.flatnonzero(last), prepend=-1),
            shares=(len(rows),),
        )


def join(rollouts: Sequence[Rollout]) -> Rollout:
    """One rollout from those of several processes, which hold arrays, and no image or memory."""
    total = sum(rollout.n_samples for rollout in rollouts)
    samples, extras, successors = [], [], []
    start, extra_start = 0, total
    for rollout in rollouts:
        count, features, successor = (
            rollout.n_samples,
            rollout.observations.features,
            rollout.successor,
        )
        samples.append(features[:count])
        extras.append(features[count:])
        successors.append(successor + np.where(successor < count, start, extra_start - count))
        start, extra_start = start + count, extra_start + len(features) - count
    present = [name for name in _PER_SAMPLE if getattr(rollouts[0], name) is not None]

    def cat(arrays: Sequence[Any]) -> Tensor:
        return torch.from_numpy(np.concatenate(arrays))

    return rollouts[0].replace(
        observations=Observations(cat(samples + extras), ()),
        successor=cat(successors),
        lengths=np.concatenate([rollout.lengths for rollout in rollouts]),
        shares=(total,),
        **{name: cat([getattr(rollout, name) for rollout in rollouts]) for name in present},
    )
