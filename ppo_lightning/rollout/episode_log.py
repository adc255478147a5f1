"""Keeps the steps of evaluation episodes, which can be longer than the buffer that holds them."""

import numpy as np

from ppo_lightning.envs.stepping.buffer import RolloutBuffer
from ppo_lightning.envs.values import to_numpy


class EpisodeLog:
    """Copies out the actions that each of a buffer's first `n_envs` environments has taken."""

    def __init__(self, n_envs: int) -> None:
        self._actions: list[list[np.ndarray]] = [[] for _ in range(n_envs)]

    def add(self, steps: RolloutBuffer) -> None:
        """Keep the steps that the buffer holds. Call it before the buffer is rewound."""
        valid = steps.grid(steps.valid)
        actions = to_numpy(steps.grid(steps.env_actions)[:, : len(self._actions)])
        for env, kept in enumerate(self._actions):
            kept.append(actions[valid[:, env], env])

    def env_actions(self, env: int, length: int) -> np.ndarray:
        """Return one environment's last `length` actions. Earlier ones preceded a restart."""
        actions = np.concatenate(self._actions[env])
        return actions[len(actions) - length :]
