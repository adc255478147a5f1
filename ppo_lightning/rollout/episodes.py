"""Returns and lengths of episodes, which run on from one buffer of steps to the next."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ppo_lightning.algorithm.advantages import discounted_sum
from ppo_lightning.envs.steps import Steps
from ppo_lightning.errors import PPOError

# "return" and "length", then "info/KEY" for each number that the last info reported.
Episode = dict[str, float]


class EpisodeTracker:
    """The totals so far of each environment's episode in progress."""

    def __init__(self, n_envs: int) -> None:
        self.returns, self.lengths, self.discounted = np.zeros((3, n_envs))

    def finished(self, steps: Steps) -> list[tuple[int, Episode]]:
        """Count in `steps`. Gives each episode that ended there, with its environment."""
        returns = steps.grid(steps.rewards).cumsum(0)
        lengths = steps.grid(steps.real).cumsum(0)
        episodes = []
        for row, info in steps.endings:
            t, env = divmod(row, steps.n_envs)
            episode = {
                "return": float(self.returns[env] + returns[t, env]),
                "length": float(self.lengths[env] + lengths[t, env]),
            }
            self.returns[env], self.lengths[env] = -returns[t, env], -lengths[t, env]
            episodes.append((env, episode | _reported(info) if info else episode))
        self.returns = self.returns + returns[-1]
        self.lengths = self.lengths + lengths[-1]
        return episodes

    def discounted_returns(self, steps: Steps, gamma: float) -> np.ndarray:
        """G[t] = r[t] + gamma G[t - 1] since the episode began, for each real step."""
        rewards = np.vstack([self.discounted, steps.grid(steps.rewards)])
        carried = np.vstack([np.zeros(steps.n_envs), gamma * ~steps.grid(steps.first)])
        returns = discounted_sum(rewards[::-1], carried[::-1])[::-1]
        self.discounted = returns[-1].copy()
        return returns[1:][steps.grid(steps.real)]


def _reported(info: dict[str, Any]) -> Episode:
    reported = {}
    for key, value in info.items():
        if key == "episode":
            if isinstance(value, Mapping) and "r" in value:
                reported["return"] = _number("episode", value["r"])
        elif value is not None:
            reported[f"info/{key}"] = _number(key, value)
    return reported


def _number(key: str, value: Any) -> float:
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        raise PPOError(
            f"info[{key!r}] must be one number to be logged, not {value!r:.80}."
        ) from None
