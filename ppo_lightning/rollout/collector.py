"""Runs the policy in one process's environments, a rollout at a time."""

import functools
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ppo_lightning.algorithm.moments import Moments, moments_of
from ppo_lightning.algorithm.seeds import Stream, generator, spawn_seeds
from ppo_lightning.envs.arrays import like
from ppo_lightning.envs.checksums import checksum_of, checksums
from ppo_lightning.envs.contract import Envs
from ppo_lightning.envs.single import OtherCourseError, Script
from ppo_lightning.envs.steps import Steps
from ppo_lightning.envs.values import Episode, to_numpy
from ppo_lightning.errors import diverged
from ppo_lightning.policy.distributions import draw_noise
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.episodes import EpisodeTracker
from ppo_lightning.rollout.record import Rollout
from ppo_lightning.rollout.state import Bookmark, Change
from ppo_lightning.settings.options import REPLAY_LIMIT, EnvOptions, Settings

Actor = Callable[[Steps, np.ndarray], Iterator[int]]


class Seen(NamedTuple):
    """Of one group's part of a rollout."""

    samples: int
    observation_moments: Moments | None
    has_masks: bool

    @classmethod
    def of(cls, rollout: Rollout, has_masks: bool) -> "Seen":
        features = rollout.observations.features[: rollout.n_samples]
        return cls(rollout.n_samples, moments_of(features) if len(features) else None, has_masks)


class Summary(NamedTuple):
    """What the other processes, the statistics and the logs need to know of a rollout."""

    env_steps: int
    groups: list[Seen]
    episodes: list[Episode]
    bookmark: Bookmark


def play(envs: Envs, steps: Steps, ticks: Iterator[int], expected: int) -> None:
    """Run the environments on the policy's commands, and raise if either went wrong."""
    envs.run(steps, ticks)
    steps.check()
    if steps.length < expected and not steps.idle.all():
        raise diverged("the policy's actions are no longer finite")


def replay_limit(options: EnvOptions) -> int:
    return REPLAY_LIMIT if options.replay_limit is None else options.replay_limit


class Collector:
    def __init__(
        self, envs: Envs, settings: Settings, policy: Policy, seed: int, rank: int
    ) -> None:
        self._envs, self._settings, self._policy = envs, settings, policy
        self._seed, self._rank = seed, rank
        self._options = settings.env_options
        self._capacity = settings.n_steps
        if self._options.whole_episodes:
            self._capacity += envs.time_limit or self._options.episode_cutoff
        self._steps: Steps | None = None
        self._tracker = EpisodeTracker(envs.n_envs)
        # The steps that each environment has taken, over the whole run.
        self.elapsed = 0
        # For each episode in progress, while it is short enough to replay: a row for each step,
        # with its command and then the checksum of the observation that it answered.
        self._histories: list[np.ndarray] = []

    def _reset(self, number: int) -> Steps:
        n_envs = self._envs.n_envs
        seeds = spawn_seeds(n_envs, self._seed, Stream.ENVIRONMENTS, self._rank, number)
        steps = self._envs.reset(seeds, self._capacity, self._policy.device)
        steps.add_memory(self._policy.state_size)
        steps.elapsed = self.elapsed
        steps.closes_at = self._settings.n_steps - 1 if self._options.whole_episodes else math.inf
        self._tracker = EpisodeTracker(n_envs)
        self._histories = [np.zeros((0, steps.layout.actions.width + 1))] * n_envs
        return steps

    def collect(self, acts: Sequence[Actor], number: int) -> tuple[list[Rollout], Summary]:
        """The run's rollout `number`, counted from 0. There is one group, of one agent."""
        (act,) = acts
        if self._steps is None or self._options.whole_episodes:
            self._steps = self._reset(number)
        steps, rng = self._steps, generator(self._seed, Stream.ACTIONS, self._rank, number)
        steps.reallocate()
        # A very short buffer can hold nothing but reset steps.
        while not steps.grid(steps.real).any():
            if steps.length:
                steps.rewind()
            noise = draw_noise(steps.layout.actions, len(steps.real), rng)
            play(self._envs, steps, act(steps, noise), steps.capacity)
        moves = (
            _moves(steps) if self._envs.can_replay and not self._options.whole_episodes else None
        )
        rollout = Rollout.from_steps(steps)
        episodes = [episode for _, episode in self._tracker.finished(steps)]
        steps.rewind()
        self.elapsed = steps.elapsed
        seen = Seen.of(rollout, steps.masked)
        return [rollout], Summary(seen.samples, [seen], episodes, self._bookmark(steps, moves))

    def _bookmark(self, steps: Steps, moves: np.ndarray | None) -> Bookmark:
        bookmark: Bookmark = {"elapsed": steps.elapsed}
        if self._options.whole_episodes:
            return bookmark
        lengths, limit = self._tracker.lengths.astype(int), replay_limit(self._options)
        if moves is None or not limit:
            cause = "these environments cannot be replayed" if limit else "replay_limit was 0"
            return bookmark | {"lost_because": cause}
        self._histories = [
            _latest(history, moves[:, env], length if length <= limit else 0)
            for env, (history, length) in enumerate(zip(self._histories, lengths, strict=True))
        ]
        if lengths.max() > limit:
            return bookmark | {"lost_because": f"an episode was past replay_limit, {limit:,} steps"}
        if None in (origins := self._envs.origins()):
            return bookmark | {"lost_because": "an environment's np_random is not Gymnasium's"}
        return bookmark | {
            "origins": origins,
            "commands": (history := np.concatenate(self._histories))[:, :-1],
            "checksums": history[:, -1],
            "lengths": lengths,
            "returns": self._tracker.returns.copy(),
            "states": steps.states[steps.rows(0)].copy(),
            "first": steps.first[steps.rows(0)].copy(),
            "fingerprint": _fingerprint(steps),
        }

    def restore(self, bookmark: Bookmark, changes: Sequence[Change]) -> str | None:
        """Go on with the episodes in progress, or give the reason why they cannot be tried."""
        if not self._envs.can_replay:
            return "these environments cannot be replayed"
        lengths, commands = to_numpy(bookmark["lengths"]), to_numpy(bookmark["commands"])
        moves = np.column_stack([commands, to_numpy(bookmark["checksums"])])
        histories, layout = np.split(moves, lengths.cumsum()[:-1]), self._envs.layout
        seen = list(layout.observations.columns), layout.observations.images
        scripts = [
            Script(
                origin,
                [layout.actions.decode(command) for command in history[:, :-1]],
                history[:, -1].astype(np.int64).tolist(),
                functools.partial(checksum_of, *seen),
                [(at - self.elapsed + len(history), name, own[env]) for at, name, own in changes],
            )
            for env, (origin, history) in enumerate(
                zip(bookmark["origins"], histories, strict=True)
            )
        ]
        self._envs.replay_on_reset(scripts)
        steps = self._reset(0)
        if _fingerprint(steps) != bookmark["fingerprint"]:
            raise OtherCourseError
        steps.first[steps.rows(0)] = to_numpy(bookmark.get("first", lengths == 0))
        steps.states[steps.rows(0)] = like(bookmark["states"], steps.states)
        self._tracker.lengths = lengths.astype(float)
        self._tracker.returns = to_numpy(bookmark["returns"]).copy()
        self._steps, self._histories = steps, histories
        return None


def _moves(steps: Steps) -> np.ndarray:
    """[steps, environments, columns], as in a history."""
    seen = checksums(*steps.observations.take(slice(steps.length * steps.n_envs)))
    return np.dstack([steps.grid(steps.commands), steps.grid(seen)])


def _latest(history: np.ndarray, commands: np.ndarray, count: int) -> np.ndarray:
    if count <= len(commands):
        return commands[len(commands) - count :].copy()
    return np.concatenate([history, commands])


def _fingerprint(steps: Steps) -> int:
    features, images = steps.observations.take(steps.rows(0))
    return zlib.crc32(b"".join(array.tobytes() for array in (features.astype("f"), *images)))
