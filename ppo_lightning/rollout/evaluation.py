"""Score a policy on whole episodes."""

import contextlib
import itertools
import math
import statistics
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ppo_lightning.algorithm.randomness import seeded_globals
from ppo_lightning.algorithm.seeds import Stream, generator, one_seed, spawn_seeds
from ppo_lightning.envs.contract import Envs
from ppo_lightning.envs.source import EnvSource
from ppo_lightning.envs.values import Episode
from ppo_lightning.policy.distributions import draw_noise
from ppo_lightning.policy.modes import evaluating
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.acting import act
from ppo_lightning.rollout.collector import play
from ppo_lightning.rollout.episodes import EpisodeTracker

_BUFFER_STEPS = 100
MAX_ENVS = 10


@dataclass(frozen=True)
class Evaluation:
    """The outcome of whole episodes.

    Attributes:
        returns: Each episode's return. With several agents, it is the mean over them.
        lengths: Each episode's number of steps.
        success_rate: The mean of `is_success` in the episodes' last info, or None without it.
        info: The mean of each of `env_options.info_keys` that the last infos held.
        by_agent: With several agents, each one's mean return.
        against_random: Where agents are rivals, the mean return against a random player.
        against_pool: The same against the pool of earlier policies, if there is one.
    """

    returns: list[float]
    lengths: list[int]
    success_rate: float | None
    info: dict[str, float] = field(default_factory=dict)
    by_agent: dict[Any, float] = field(default_factory=dict)
    against_random: float | None = None
    against_pool: float | None = None

    @classmethod
    def of(cls, episodes: Sequence[Episode]) -> "Evaluation":
        keys = dict.fromkeys(key for one in episodes for key in one if key.startswith("info/"))
        info = {
            key.removeprefix("info/"): statistics.fmean(one[key] for one in episodes if key in one)
            for key in keys
        }
        returns, lengths = ([one[key] for one in episodes] for key in ("return", "length"))
        return cls(returns, list(map(int, lengths)), info.pop("is_success", None), info)

    @property
    def mean_return(self) -> float:
        """The mean of `returns`."""
        return statistics.fmean(self.returns)

    @property
    def confidence_interval(self) -> tuple[float, float]:
        """Student's 95% interval for the mean return. One episode bounds nothing."""
        from scipy.special import stdtrit

        count = len(self.returns)
        if count < 2:
            return -math.inf, math.inf
        margin = (
            float(stdtrit(count - 1, 0.975)) * statistics.stdev(self.returns) / math.sqrt(count)
        )
        return self.mean_return - margin, self.mean_return + margin


def score_of(evaluation: Evaluation) -> float:
    """What tells a better policy from a worse one."""
    against_random = evaluation.against_random
    return evaluation.mean_return if against_random is None else against_random


def evaluate_in(
    source: EnvSource, policy: Policy, n_episodes: int, n_envs: int, seed: int, deterministic: bool
) -> Evaluation:
    """In fresh environments, so that the score depends on nothing but the policy and the seed."""
    # An environment may draw from the global generators, which training's environments share.
    with seeded_globals(one_seed(seed, Stream.EVALUATION, 2), policy.device):
        envs = source.open(policy.layout, min(n_episodes, n_envs, MAX_ENVS), seed, update=None)
        with contextlib.closing(envs):
            return evaluate(
                policy, envs, n_episodes, seed, deterministic, source.options.episode_cutoff
            )


def evaluate(
    policy: Policy,
    envs: Envs,
    n_episodes: int,
    seed: int,
    deterministic: bool,
    cutoff: int,
    max_steps: int | None = None,
) -> Evaluation:
    """In each round every environment plays one episode, so that short ones are not favoured.

    Episode k always has the same seed, however many environments there are. An episode ends at
    `max_steps` if that is given, or else at `cutoff` if it has no time limit.
    """
    rounds = math.ceil(n_episodes / envs.n_envs)
    seeds = spawn_seeds(rounds * envs.n_envs, seed, Stream.EVALUATION)
    rng = None if deterministic else generator(seed, Stream.EVALUATION, 1)
    # A time limit ends episodes by itself, but may count each life of a game anew.
    limit = max_steps or max(envs.time_limit or 0, cutoff)
    episodes: list[Episode] = []
    with evaluating(policy):
        for start in range(0, n_episodes, envs.n_envs):
            round_seeds = seeds[start : start + envs.n_envs]
            episodes += _play_round(policy, envs, round_seeds, n_episodes - start, rng, limit)
    evaluation = Evaluation.of(episodes)
    if not (max_steps or envs.time_limit):
        warn_if_cut(evaluation, cutoff)
    return evaluation


def warn_if_cut(evaluation: Evaluation, cutoff: int) -> None:
    if cutoff in evaluation.lengths:
        warnings.warn(
            f"The environment has no time limit, so an episode was cut at {cutoff:,} steps "
            "(env_options.episode_cutoff).",
            stacklevel=5,
        )


def _play_round(
    policy: Policy,
    envs: Envs,
    seeds: list[int],
    wanted: int,
    rng: np.random.Generator | None,
    cutoff: int,
) -> list[Episode]:
    steps = envs.reset(seeds, _BUFFER_STEPS, policy.device)
    steps.add_memory(policy.actor.state_size)
    steps.closes_at = 0
    for env in range(wanted, envs.n_envs):
        steps.retire(env, 0)
    tracker = EpisodeTracker(envs.n_envs)
    finished: dict[int, Episode] = {}
    while not steps.idle.all() and steps.elapsed < cutoff:
        count = min(steps.capacity, cutoff - steps.elapsed)
        noise = draw_noise(steps.layout.actions, len(steps.real), rng) if rng else None
        play(envs, steps, itertools.islice(act(policy, steps, noise), count), count)
        finished.update(tracker.finished(steps))
        steps.rewind()
    return [
        finished.get(env, {"return": float(tracker.returns[env]), "length": tracker.lengths[env]})
        for env in range(min(wanted, envs.n_envs))
    ]
