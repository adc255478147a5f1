"""Self-play: a pool of frozen earlier policies, and evaluation against it and a random player."""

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
from ppo_lightning.multiagent.players import DEFAULT_CAPACITY, BatchedPlayer
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.behaviours import BehaviourPolicy, at_random, by_policy
from ppo_lightning.rollout.state import RunState
from ppo_lightning.settings.options import Settings

# Each pair is a number of episodes, and the share of the agents' variance that may be left in the
# sum of their returns. Returns that only nearly cancel need more episodes to rule out chance.
_SIGNS_OF_RIVALS = ((4, 1e-9), (30, 0.25))


def self_play_state(state: RunState) -> dict[str, Any]:
    """Return self-play's part of the run state: the `pool`, and whether agents `are_rivals`."""
    return state.features.setdefault("multiagent", {"pool": {}, "are_rivals": False})


class OpponentPool:
    """A pool of frozen snapshots of the policies, which serve as opponents in self-play.

    Their weights are kept in the run state. A member is identified by the step at which it was
    frozen.
    """

    def __init__(self, policies: Sequence[Policy], state: RunState) -> None:
        self._policies, self._state = policies, state
        self._weights = self_play_state(state)["pool"]
        self._cached_policy = functools.cache(self._build_policy)

    @property
    def members(self) -> list[int]:
        return list(self._weights)

    def add_snapshot_if_due(self, settings: Settings) -> None:
        """Add the current policies to the pool, if enough steps have passed since the last time.

        Members are spread evenly over `total_timesteps`. If that is raised, the oldest are dropped.
        """
        pool, now, size = self._weights, self._state.env_steps, settings.agents.pool_size
        if pool and now - max(pool) < settings.total_timesteps / size:
            return
        pool[now] = [
            {name: value.detach().to("cpu", copy=True) for name, value in one.state_dict().items()}
            for one in self._policies
        ]
        for oldest in self.members[:-size]:
            del pool[oldest]
            self._cached_policy.cache_clear()

    def player(
        self,
        member: int,
        group: int,
        n_envs: int,
        rng: np.random.Generator,
        capacity: int = DEFAULT_CAPACITY,
    ) -> BatchedPlayer:
        """Return a frozen earlier policy as an opponent, or the oldest if `member` was dropped.

        It samples its actions, because a greedy opponent would repeat one episode.
        """
        policy = self._cached_policy(member if member in self._weights else self.members[0], group)
        return BatchedPlayer(policy.layout, n_envs, by_policy(policy, rng), capacity)

    @torch.inference_mode(False)
    def _build_policy(self, member: int, group: int) -> Policy:
        """Return a frozen copy of a group's policy with a pool member's weights."""
        policy = copy.deepcopy(self._policies[group]).requires_grad_(False).eval()
        policy.load_state_dict(self._weights[member][group])
        return policy


def against_others(
    envs: MultiAgentRunner,
    ours: Sequence[BehaviourPolicy],
    pool: OpponentPool,
    n_episodes: int,
    seed: int,
    cutoff: int,
    rng: np.random.Generator,
) -> tuple[float, float | None]:
    """Return the policies' mean returns against a random player and against the opponent pool.

    They take each side equally often. The second value is None if the pool is empty.
    """
    n_sides, members = len(envs.multi_agent.sides), pool.members
    per_side = math.ceil(n_episodes / n_sides)
    seeds = spawn_seeds(per_side * n_sides, seed, RandomStream.EVALUATION)

    def against(opponents: Opponents) -> float:
        episodes = run_episodes(envs, ours, seeds, cutoff, opponents)
        return statistics.fmean(episode["return"] for episode in episodes)

    randoms = [
        BatchedPlayer(layout, envs.n_envs, at_random(rng)) for layout in envs.multi_agent.layouts
    ]
    pool_player = functools.cache(functools.partial(pool.player, n_envs=envs.n_envs, rng=rng))

    def member_for(episode: int, group: int) -> BatchedPlayer:
        # Spread over the whole pool, even by a few episodes.
        return pool_player(members[episode // n_sides * len(members) // per_side], group)

    return against(lambda _, group: randoms[group]), against(member_for) if members else None


def look_like_rivals(episodes: Sequence[Episode]) -> bool:
    """Return whether the episodes look zero-sum, so that the agents' mean return says nothing."""
    keys = sorted({key for episode in episodes for key in episode if key.startswith(RETURN_OF)})
    if len(keys) < 2 or len(episodes) < 2:
        return False
    returns = np.array([[episode.get(key, 0.0) for episode in episodes] for key in keys])
    together, apart = returns.sum(0).var(), returns.var(1).sum()
    # If the same side always wins, both variances are 0.
    if not returns.sum(0).any() and returns.any():
        return True
    return any(len(episodes) >= n and together < share * apart for n, share in _SIGNS_OF_RIVALS)
