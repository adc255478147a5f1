"""Whom rivals play against: frozen earlier policies, and a random player."""

import copy
import functools
import math
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ppo_lightning.algorithm.seeds import RandomStream, spawn_seeds
from ppo_lightning.envs.values import RETURN_OF, Episode
from ppo_lightning.multiagent.env_batch import MultiAgentRunner
from ppo_lightning.multiagent.episodes import Opponents, run_episodes
from ppo_lightning.multiagent.players import ROUNDS, BatchedPlayer
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.behaviours import BehaviourPolicy, at_random, by_policy
from ppo_lightning.rollout.state import RunState
from ppo_lightning.settings.options import Settings

# Returns that cancel exactly show rivals soon. Where they only nearly do, chance takes longer to
# rule out. Each pair is a number of episodes, and the share of the variance that may be left.
_SIGNS_OF_RIVALS = ((4, 1e-9), (30, 0.25))


def self_play_state(state: RunState) -> dict[str, Any]:
    """Return this feature's part of the run's state: the `pool`, and whether agents `are_rivals`."""
    return state.features.setdefault("multiagent", {"pool": {}, "are_rivals": False})


class OpponentPool:
    """Its weights are in the run's state, by the step at which they were frozen."""

    def __init__(self, policies: Sequence[Policy], state: RunState) -> None:
        self._policies, self._state = policies, state
        self._weights = self_play_state(state)["pool"]
        self._thaw = functools.cache(self._copy)

    @property
    def members(self) -> list[int]:
        return list(self._weights)

    def grow(self, settings: Settings) -> None:
        """Members are spread evenly over the budget. If that is raised, the oldest make room."""
        pool, now, size = self._weights, self._state.env_steps, settings.agents.pool_size
        if pool and now - max(pool) < settings.total_timesteps / size:
            return
        pool[now] = [
            {name: value.detach().to("cpu", copy=True) for name, value in one.state_dict().items()}
            for one in self._policies
        ]
        for oldest in self.members[:-size]:
            del pool[oldest]
            self._thaw.cache_clear()

    def player(
        self, member: int, group: int, n_games: int, rng: np.random.Generator, rounds: int = ROUNDS
    ) -> BatchedPlayer:
        """It samples its moves, or it would play only one game."""
        policy = self._thaw(member if member in self._weights else self.members[0], group)
        return BatchedPlayer(policy.layout, n_games, by_policy(policy, rng), rounds)

    @torch.inference_mode(False)
    def _copy(self, member: int, group: int) -> Policy:
        policy = copy.deepcopy(self._policies[group]).requires_grad_(False).eval()
        policy.load_state_dict(self._weights[member][group])
        return policy


def against_others(
    games: MultiAgentRunner,
    ours: Sequence[BehaviourPolicy],
    pool: OpponentPool,
    n_episodes: int,
    seed: int,
    cutoff: int,
    rng: np.random.Generator,
) -> tuple[float, float | None]:
    """Our mean return against a random player and against the pool, playing each side equally."""
    n_sides, members = len(games.multi_agent.sides), pool.members
    per_side = math.ceil(n_episodes / n_sides)
    seeds = spawn_seeds(per_side * n_sides, seed, RandomStream.EVALUATION)

    def against(opponents: Opponents) -> float:
        episodes = run_episodes(games, ours, seeds, cutoff, opponents)
        return statistics.fmean(episode["return"] for episode in episodes)

    randoms = [
        BatchedPlayer(layout, games.n_envs, at_random(rng)) for layout in games.multi_agent.layouts
    ]
    frozen = functools.cache(functools.partial(pool.player, n_games=games.n_envs, rng=rng))

    def member_for(episode: int, group: int) -> BatchedPlayer:
        # Spread over the whole pool, even by a few episodes.
        return frozen(members[episode // n_sides * len(members) // per_side], group)

    return against(lambda _, group: randoms[group]), against(member_for) if members else None


def look_like_rivals(episodes: Sequence[Episode]) -> bool:
    """Whether what one agent gains, the others lose, so that their mean return says nothing."""
    keys = sorted({key for episode in episodes for key in episode if key.startswith(RETURN_OF)})
    if len(keys) < 2 or len(episodes) < 2:
        return False
    returns = np.array([[episode.get(key, 0.0) for episode in episodes] for key in keys])
    together, apart = returns.sum(0).var(), returns.var(1).sum()
    # A game that the same side always wins varies in neither way.
    if not returns.sum(0).any() and returns.any():
        return True
    return any(len(episodes) >= n and together < share * apart for n, share in _SIGNS_OF_RIVALS)
