"""`check`: a few seconds of random play, and what they show to be wrong with an environment."""

import contextlib
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ppo_lightning.algorithm.randomness import seeded_globals
from ppo_lightning.envs.making.recipe import env_identities
from ppo_lightning.envs.stepping.base import EnvRunner
from ppo_lightning.envs.stepping.restarts import RestartBudget
from ppo_lightning.errors import PPOError
from ppo_lightning.module import PPOModule
from ppo_lightning.rollout.behaviours import at_random
from ppo_lightning.rollout.collector import RolloutSummary
from ppo_lightning.rollout.dataset import collector_for
from ppo_lightning.rollout.independence import SHARED_STATE, share_state
from ppo_lightning.rollout.rollout import Rollout
from ppo_lightning.rollout.state import RunState
from ppo_lightning.tools.symptoms import RolloutSymptoms

# It plays for longer while it has not yet seen the reward vary, or enough episodes end.
_SECONDS, _PATIENT_SECONDS = 2.0, 10.0
_ROLLOUT_SECONDS, _FEWEST_STEPS, _MOST_STEPS = 0.3, 4, 2048
# An action may take some steps to show.
_ENOUGH_TO_COMPARE = 20
_MOST_STEPS_SIDE_BY_SIDE = 512
_UNSEEDED = (
    "Seeding does not repeat: the same seed and the same actions gave other observations or "
    "rewards. Call super().reset(seed=seed), draw only from self.np_random, and let reset clear "
    "all state."
)


@dataclass(frozen=True)
class Check:
    """What `check` has found.

    Attributes:
        problems: A sentence for each. It is empty for a sound environment.
        random_return: The mean return of random play, or NaN if no episode ended.
        steps_per_second: Of random play, with the given vectorisation.
    """

    problems: list[str]
    random_return: float
    steps_per_second: float


def check(env: Any, **settings: Any) -> Check:
    """Play at random for a few seconds, train nothing, and name what would keep PPO from learning.

    Args:
        env: As for `PPOModule`.
        **settings: Arguments of `PPOModule`.
    """
    return check_module(PPOModule(env, **settings))


def check_module(module: PPOModule) -> Check:
    trial = _RandomPlay(module)
    with seeded_globals(0):
        try:
            problems = trial.find_problems()
        except PPOError as error:
            problems = [str(error)]
        except Exception as error:
            problems = [" ".join([f"It raised {error!r}.", *getattr(error, "__notes__", [])])]
    mean = statistics.fmean(trial.returns) if trial.returns else math.nan
    return Check(problems, mean, trial.steps / (trial.seconds or math.inf))


class _RandomPlay:
    def __init__(self, module: PPOModule) -> None:
        self._run, self._policies = module.live_run, list(module.group_policies.values())
        self.returns, self.steps, self.seconds = list[float](), 0, 0.0
        self._n_copies, self._n_steps = 0, _FEWEST_STEPS

    def _opened(self) -> contextlib.closing[EnvRunner]:
        run = self._run
        count = run.source.count(run.settings.n_envs)
        if "n_envs" in run.left_open and run.settings.env_options.vectorization == "sync":
            # With fewer, each gets further into its episodes.
            count = run.source.own_count or 2
        wanted = env_identities(count, run.state.seed, 0, 1)
        return contextlib.closing(
            run.source.open(run.layouts[0], run.multi_agent, wanted, None, RestartBudget())
        )

    def _rollouts(self, envs: EnvRunner, n_steps: int, actions: int) -> Iterator[list[Rollout]]:
        """Always from the same seeds. `actions` is the seed of the random player."""
        changes = {"n_steps": n_steps, "env_options.whole_episodes": False}
        settings = self._run.settings.changed(changes | {"env_options.replay_limit": 0})
        state, player = RunState(self._run.state.seed), at_random(np.random.default_rng(actions))
        collector = collector_for(envs)(envs, self._policies, settings, state, 0)
        acts = [lambda steps, noise: player.begin(steps)] * len(self._policies)
        while True:
            began = time.perf_counter()
            rollouts, self._summary = collector.collect(acts, 0)
            self._took = time.perf_counter() - began
            yield rollouts

    def find_problems(self) -> list[str]:
        try:
            problems = self._find_in_random_play()
        except Exception:
            # Shared state may be the cause.
            if self._shares_state():
                return [SHARED_STATE]
            raise
        return [SHARED_STATE] if self._shares_state() else problems

    def _shares_state(self) -> bool:
        run, source = self._run, self._run.source
        if source.shares_a_process(source.count(run.settings.n_envs)):
            opened = contextlib.closing(source.open_pair(run.layouts[0], run.multi_agent))
        elif self._n_copies > 1 and source.own_count:
            opened = self._opened()
        else:
            return False
        with opened as envs:
            n_steps = min(self._n_steps, _MOST_STEPS_SIDE_BY_SIDE)
            return share_state(envs, collector_for(envs).run_episodes, len(self._policies), n_steps)

    def _find_in_random_play(self) -> list[str]:
        with self._opened() as envs:
            self._n_copies = len(envs.sub_envs)
            next(self._rollouts(envs, _FEWEST_STEPS, 0))
            n_steps = int(np.clip(_FEWEST_STEPS * _ROLLOUT_SECONDS / self._took, 32, _MOST_STEPS))
            self._n_steps = n_steps = n_steps if self._took < 1 else _FEWEST_STEPS
            found = self._compare_repeats(envs, n_steps)
            starts = [next(self._rollouts(envs, 1, 0)) for _ in range(2)]
            others = self._find_symptoms(envs, n_steps)
        # A physics engine may keep caches through a reset, and drift apart only later.
        if found == [_UNSEEDED] and _are_equal(*starts):
            found *= not _are_equal(self._first_of_new(n_steps), self._first_of_new(n_steps))
        return found + others

    def _first_of_new(self, n_steps: int) -> list[Rollout]:
        with self._opened() as envs:
            return next(self._rollouts(envs, n_steps, 0))

    def _find_symptoms(self, envs: EnvRunner, n_steps: int) -> list[str]:
        problems, groups = list[str](), [RolloutSymptoms() for _ in self._policies]
        for rollouts in self._rollouts(envs, n_steps, 2):
            self._count(self._summary)
            for symptoms, rollout in zip(groups, rollouts, strict=True):
                symptoms.add(rollout)
            is_settled = all(symptoms.is_settled for symptoms in groups)
            if self.seconds > (_SECONDS if is_settled else _PATIENT_SECONDS):
                break
        for symptoms, rollout in zip(groups, rollouts, strict=True):
            whose = f"For the group {rollout.group}: " * (len(groups) > 1)
            problems += [whose + problem for problem in symptoms.problems(envs.time_limit)]
        return problems

    def _count(self, summary: RolloutSummary) -> None:
        self.returns += [episode["return"] for episode in summary.episodes]
        self.steps, self.seconds = self.steps + summary.env_steps, self.seconds + self._took

    def _compare_repeats(self, envs: EnvRunner, n_steps: int) -> list[str]:
        if self._run.settings.env_options.vectorization == "envpool":
            # Its resets take no seed.
            return []
        first, again, other = (next(self._rollouts(envs, n_steps, seed)) for seed in (0, 0, 1))
        if not _are_equal(first, again):
            return [_UNSEEDED]
        if n_steps >= _ENOUGH_TO_COMPARE and _are_equal(first, other):
            return [
                "The action is ignored: from the same seed, other actions gave the same "
                f"observations and rewards for {n_steps:,} steps."
            ]
        return []


def _are_equal(ours: Sequence[Rollout], theirs: Sequence[Rollout]) -> bool:
    def outcomes(rollout: Rollout) -> list[torch.Tensor]:
        features, images, sets = rollout.observations
        elements = (torch.from_numpy(np.concatenate(one)) for one in sets)
        return [rollout.rewards, rollout.terminated, features.float(), *images, *elements]

    return all(
        all(map(torch.equal, outcomes(one), outcomes(other)))
        for one, other in zip(ours, theirs, strict=True)
    )
