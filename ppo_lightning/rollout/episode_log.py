"""Keeps the steps of evaluation episodes, which can be longer than the buffer that holds them."""

import numpy as np

from ppo_lightning.envs.stepping.buffer import RolloutBuffer
from ppo_lightning.envs.values import to_numpy
from ppo_lightning.rollout.trajectories import Trajectories, recorded_steps

_ENV_ACTIONS = "env_actions"


class EpisodeLog:
    """Copies out the actions that each of a buffer's first `n_envs` environments has taken.

    If it `records`, it also keeps the observations, the rewards and the flags of those steps.
    """

    def __init__(self, n_envs: int, records: bool = False) -> None:
        self._records = records
        self._parts: list[list[dict[str, np.ndarray]]] = [[] for _ in range(n_envs)]

    def add(self, steps: RolloutBuffer) -> None:
        """Keep the steps that the buffer holds. Call it before the buffer is rewound."""
        valid = steps.grid(steps.valid)
        columns = {_ENV_ACTIONS: to_numpy(steps.env_actions[: valid.size])}
        if self._records:
            columns |= recorded_steps(steps)
        grids = {name: steps.grid(column) for name, column in columns.items()}
        for env, parts in enumerate(self._parts):
            parts.append({name: grid[valid[:, env], env] for name, grid in grids.items()})

    def env_actions(self, env: int, length: int) -> np.ndarray:
        """Return the actions of one environment's episode, which took `length` steps."""
        return self._column(_ENV_ACTIONS, env, length)

    def trajectory(self, env: int, length: int) -> Trajectories:
        """Return the recorded steps of one environment's episode, which took `length` steps."""
        names = [name for name in self._parts[env][0] if name != _ENV_ACTIONS]
        steps = {name: self._column(name, env, length) for name in names}
        # An episode that the evaluation has cut short has no flag of its own.
        steps["truncated"][-1:] |= ~steps["terminated"][-1:]
        steps["episode_starts"][:1] = True
        return steps

    def _column(self, name: str, env: int, length: int) -> np.ndarray:
        """Return one environment's last `length` values. Earlier ones preceded a restart."""
        values = np.concatenate([part[name] for part in self._parts[env]])
        return values[len(values) - length :]
