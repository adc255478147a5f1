"""Implements `check`, which finds faults in an environment from seconds of random actions."""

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

# The longer time applies until the reward has varied and enough episodes have ended.
_SECONDS, _PATIENT_SECONDS = 2.0, 10.0
_ROLLOUT_SECONDS, _FEWEST_STEPS, _MOST_STEPS = 0.3, 4, 2048
# An action may take some steps to have a visible effect.
_ENOUGH_TO_COMPARE = 20
_MOST_STEPS_SIDE_BY_SIDE = 512
_UNSEEDED = (
    "Seeding does not repeat: the same seed and the same actions gave other observations or "
    "rewards. Call super().reset(seed=seed), draw only from self.np_random, and let reset clear "
    "all state."
)


@dataclass(frozen=True)
class Check:
    """The result of `check`: the problems found in an environment, and a random baseline.

    Attributes:
        problems: A message for each problem. It is empty for a sound environment.
        random_return: The mean return of random actions, or NaN if no episode ended.
        steps_per_second: The speed of stepping with random actions, with the given vectorisation.
    """

    problems: list[str]
    random_return: float
    steps_per_second: float


def check(env: Any, **settings: Any) -> Check:
    """Take random actions for a few seconds, and report what would keep PPO from learning.

    Nothing is trained.

    Args:
        env: The environment, in any form that `PPOModule` takes.
        **settings: Arguments of `PPOModule`.
    """
    return check_module(PPOModule(env, **settings))


def check_module(module: PPOModule) -> Check:
    """Run `check` on a module's environment. An exception there is reported as a problem."""
    checker = _RandomActionChecker(module)
    with seeded_globals(0):
        try:
            problems = checker.find_problems()
        except PPOError as error:
            problems = [str(error)]
        except Exception as error:
            problems = [
                " ".join([f"The check raised {error!r}.", *getattr(error, "__notes__", [])])
            ]
    mean = statistics.fmean(checker.returns) if checker.returns else math.nan
    return Check(problems, mean, checker.steps / (checker.seconds or math.inf))


class _RandomActionChecker:
    """Collects rollouts with random actions in a module's environment, and looks for faults.

    It also records the episodes' returns, the steps taken and the seconds that they took.
    """

    def __init__(self, module: PPOModule) -> None:
        self._run, self._policies = module.live_run, list(module.group_policies.values())
        self.returns, self.steps, self.seconds = list[float](), 0, 0.0
        self._n_envs, self._n_steps = 0, _FEWEST_STEPS

    def _opened(self) -> contextlib.closing[EnvRunner]:
        """Open the sub-environments, in a context manager that closes them."""
        run = self._run
        count = run.source.count(run.settings.n_envs)
        if "n_envs" in run.left_open and run.source.options.vectorization == "sync":
            # With fewer sub-environments, each gets further into its episodes.
            count = run.source.fixed_n_envs or 2
        wanted = env_identities(count, run.state.seed, 0, 1)
        return contextlib.closing(
            run.source.open(run.layouts[0], run.multi_agent, wanted, None, RestartBudget())
        )

    def _rollouts(self, envs: EnvRunner, n_steps: int, action_seed: int) -> Iterator[list[Rollout]]:
        """Yield random-action rollouts without end, as a list with one for each policy.

        Every call starts from the same environment seeds. `action_seed` seeds the random actions.
        """
        changes = {"n_steps": n_steps, "env_options.whole_episodes": False}
        settings = self._run.settings.changed(changes | {"env_options.replay_limit": 0})
        state, player = (
            RunState(self._run.state.seed),
            at_random(np.random.default_rng(action_seed)),
        )
        collector = collector_for(envs)(envs, self._policies, settings, state, 0)
        acts = [lambda steps, noise: player.begin(steps)] * len(self._policies)
        while True:
            began = time.perf_counter()
            rollouts, self._summary = collector.collect(acts, 0)
            self._rollout_seconds = time.perf_counter() - began
            yield rollouts

    def find_problems(self) -> list[str]:
        """Run every check, and return a message for each problem.

        State shared between sub-environments is reported alone, as it may cause the others.
        """
        try:
            problems = self._find_with_random_actions()
        except Exception:
            # Shared state may be the cause.
            if self._shares_state():
                return [SHARED_STATE]
            raise
        return [SHARED_STATE] if self._shares_state() else problems

    def _shares_state(self) -> bool:
        """Return whether stepping one sub-environment changes what happens in another."""
        run, source = self._run, self._run.source
        if source.shares_a_process(source.count(run.settings.n_envs)):
            opened = contextlib.closing(source.open_pair(run.layouts[0], run.multi_agent))
        elif self._n_envs > 1 and source.fixed_n_envs:
            opened = self._opened()
        else:
            return False
        with opened as envs:
            n_steps = min(self._n_steps, _MOST_STEPS_SIDE_BY_SIDE)
            return share_state(envs, collector_for(envs).run_episodes, len(self._policies), n_steps)

    def _find_with_random_actions(self) -> list[str]:
        """Return the problems with seeding, actions, observations, rewards and episode ends."""
        with self._opened() as envs:
            self._n_envs = len(envs.sub_envs)
            next(self._rollouts(envs, _FEWEST_STEPS, 0))
            n_steps = int(
                np.clip(_FEWEST_STEPS * _ROLLOUT_SECONDS / self._rollout_seconds, 32, _MOST_STEPS)
            )
            self._n_steps = n_steps = n_steps if self._rollout_seconds < 1 else _FEWEST_STEPS
            found = self._compare_repeats(envs, n_steps)
            starts = [next(self._rollouts(envs, 1, 0)) for _ in range(2)]
            others = self._find_symptoms(envs, n_steps)
        # A physics engine may keep caches through a reset, and drift apart only later.
        if found == [_UNSEEDED] and _are_equal(*starts):
            found *= not _are_equal(
                self._rollouts_of_new_envs(n_steps), self._rollouts_of_new_envs(n_steps)
            )
        return found + others

    def _rollouts_of_new_envs(self, n_steps: int) -> list[Rollout]:
        """Return the first rollouts of newly created environments."""
        with self._opened() as envs:
            return next(self._rollouts(envs, n_steps, 0))

    def _find_symptoms(self, envs: EnvRunner, n_steps: int) -> list[str]:
        """Collect random-action rollouts for a few seconds, and return a message for each fault.

        The faults are frozen observations, constant rewards, episodes that never end, and a time
        limit that is reported as a termination.
        """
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
        """Add a rollout's episode returns, steps and duration to the totals."""
        self.returns += [episode["return"] for episode in summary.episodes]
        self.steps, self.seconds = (
            self.steps + summary.env_steps,
            self.seconds + self._rollout_seconds,
        )

    def _compare_repeats(self, envs: EnvRunner, n_steps: int) -> list[str]:
        """Return a problem if a seed does not reproduce its rollout, or actions are ignored."""
        if self._run.settings.env_options.vectorization == "envpool":
            # EnvPool's resets take no seed.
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
    """Return whether two lists of rollouts have the same observations, rewards and terminations."""

    def outcomes(rollout: Rollout) -> list[torch.Tensor]:
        features, images, sets = rollout.observations
        elements = (torch.from_numpy(np.concatenate(one)) for one in sets)
        return [rollout.rewards, rollout.terminated, features.float(), *images, *elements]

    return all(
        all(map(torch.equal, outcomes(one), outcomes(other)))
        for one, other in zip(ours, theirs, strict=True)
    )
