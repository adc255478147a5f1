"""Score a user's rule, a function from the raw observation to an action, as a policy is scored."""

import contextlib
from collections.abc import Callable
from typing import Any

from ppo_lightning.algorithm.seeds import Stream, spawn_seeds
from ppo_lightning.envs.layout import GameSpaces
from ppo_lightning.envs.making import is_batch
from ppo_lightning.envs.single import SingleEnv
from ppo_lightning.envs.source import EnvSource
from ppo_lightning.envs.values import read_reward
from ppo_lightning.errors import PPOError


def play_rule(
    source: EnvSource, rule: Callable[[Any], Any], n_episodes: int, seed: int
) -> list[float]:
    """The returns of the episodes that `evaluate` plays with the same seed."""
    source.probe()
    if isinstance(source.spaces(), GameSpaces):
        raise PPOError("A rule plays one agent, so it cannot be compared in a PettingZoo game.")
    if source.options.vectorization not in ("sync", "async"):
        raise PPOError("A rule cannot replay a batch's episodes. Set vectorization to sync.")
    limit = max(source.time_limit or 0, source.options.episode_cutoff)
    with contextlib.closing(source.make_one()) as made:
        if is_batch(made):
            raise PPOError("A rule cannot replay a VectorEnv's episodes. Give one environment.")
        env = SingleEnv(made, ())
        seeds = spawn_seeds(n_episodes, seed, Stream.EVALUATION)
        return [_play_episode(env, rule, episode_seed, limit) for episode_seed in seeds]


def _play_episode(env: SingleEnv, rule: Callable[[Any], Any], seed: int, limit: int) -> float:
    (observation, _), total = env.reset(seed), 0.0
    for _ in range(limit):
        observation, reward, terminated, truncated, info = env.stepper()(rule(observation))
        total += read_reward(reward)
        if terminated or truncated:
            report, restart = env.end_episode(info, goes_on=False)
            if report is not None or restart is None:
                return (report or {}).get("return", total)
            observation, _ = restart
    return total
