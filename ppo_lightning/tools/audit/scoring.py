"""Runs the episodes of an audit: one evaluation for each row, all from the same seeds."""

import contextlib
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from tqdm.auto import tqdm

from ppo_lightning.algorithm.randomness import seeded_globals
from ppo_lightning.algorithm.seeds import RandomStream, generator, one_seed
from ppo_lightning.envs.stepping.base import EnvRunner
from ppo_lightning.errors import PPOError
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.behaviours import BehaviourPolicy, at_random
from ppo_lightning.rollout.evaluation import MAX_ENVS, Evaluation, episode_seeds, evaluate_in
from ppo_lightning.rollout.trajectories import fits_in_arrays
from ppo_lightning.run.evaluator import PolicyEvaluator
from ppo_lightning.tools.audit.baselines import row_by_row
from ppo_lightning.tools.audit.disturbances import SensorNoise, delayed
from ppo_lightning.tools.audit.plan import AuditPlan
from ppo_lightning.tools.audit.result import (
    DELAYS,
    EVALUATION,
    NOISE,
    NOISE_LEVEL,
    NOMINAL,
    RANDOM,
    AuditedEpisode,
)
from ppo_lightning.tools.audit.sampling import StepSampler

# By default, a row has as many episodes as take about this many steps, within these limits.
_STEPS_PER_ROW, _FEWEST_EPISODES, _MOST_EPISODES = 10_000, 20, 1_000
_N_WORST = 5
# Takes a group's number and its behaviour policy, and returns the one that acts in its place.
StandIn = Callable[[int, BehaviourPolicy], BehaviourPolicy]


@dataclass
class _OpenEnvs:
    """An evaluator's running environments, with the policies that fit them."""

    evaluator: PolicyEvaluator
    runner: EnvRunner
    policies: Sequence[Policy]
    seed: int

    @property
    def batch_size(self) -> int:
        """The number of environments in a batch, or 0 if they are separate."""
        return 0 if self.runner.sub_envs else self.runner.n_envs

    @property
    def are_single(self) -> bool:
        """Whether the environments are separate, and have one agent each."""
        return not (self.batch_size or self.runner.multi_agent)

    def score(self, n_episodes: int, stand_in: StandIn | None = None) -> Evaluation:
        """Run the audit's first episodes with the policies, or with what stands in for them."""
        run = self.evaluator.run
        return evaluate_in(
            self.runner,
            self.policies,
            run.state,
            n_episodes,
            self.seed,
            run.settings.evaluation.deterministic,
            run.settings.env_options.episode_cutoff,
            max_steps=None,
            substitute=lambda ours: [*map(stand_in, range(len(ours)), ours)] if stand_in else ours,
        )


class RowScorer:
    """Scores the policies, and what they are compared with, in each environment of a plan.

    Attributes:
        returns: The rows that have been scored, as in `Audit.returns`.
        held_out: The rows of random actions and of the baselines in the evaluation environment.
        samplers: What each policy did in the nominal episodes, by its group's number. A group whose
            agents are all fixed has none.
        worst_episodes: The nominal episodes with the lowest returns, the worst first.
        notes: A sentence for each row that was left out.
    """

    def __init__(
        self, plan: AuditPlan, policies: Sequence[Policy], n_episodes: int | None, seed: int
    ) -> None:
        self._plan, self._settings = plan, plan.nominal.run.settings
        self.policies, self._n_episodes, self._seed = policies, n_episodes or 0, seed
        self.returns, self.held_out = dict[str, Evaluation](), dict[str, Evaluation]()
        self.samplers, self.notes = dict[int, StepSampler](), list[str]()
        self.worst_episodes = list[AuditedEpisode]()

    def score_all(self) -> None:
        """Run every row, with a progress bar."""
        plan = self._plan
        per_env = 2 + len(plan.baselines)
        total = per_env * (2 if plan.held_out else 1) + len(DELAYS) + 1 + len(plan.varied)
        with tqdm(desc="audit", total=total, unit="row") as self._bar:
            # One set of environments serves all these rows, since a simulator may be slow to make.
            with self._opened(plan.nominal) as envs:
                self.policies = envs.policies
                self._n_episodes = self._n_episodes or self._default_count(envs)
                self._score_nominal(envs)
                self._score_delays(envs)
                self._score_noise(envs)
                self._score_others(envs, self.returns)
            self._score_raw_baselines(envs, self.returns)
            for name, evaluator in plan.varied.items():
                with self._opened(evaluator) as envs:
                    self._score(envs, self.returns, name)
            if plan.held_out:
                with self._opened(plan.held_out) as envs:
                    self._score(envs, self.returns, EVALUATION)
                    self._score_others(envs, self.held_out)
                self._score_raw_baselines(envs, self.held_out)
            self._bar.total = self._bar.n
            self._bar.set_postfix_str("")

    @contextlib.contextmanager
    def _opened(self, evaluator: PolicyEvaluator) -> Iterator[_OpenEnvs]:
        """Make an evaluator's environments, and close them afterwards."""
        with evaluator.opened(self.policies, self._n_episodes or MAX_ENVS, self._seed) as opened:
            yield _OpenEnvs(evaluator, *opened, self._seed)

    def _default_count(self, envs: _OpenEnvs) -> int:
        """Return how many episodes a row should have, from the lengths of a few trial episodes."""
        trials = (envs.score(envs.runner.n_envs, who) for who in (None, self._at_random))
        length = max(statistics.fmean(trial.lengths) for trial in trials)
        # A batch runs all its environments anyway.
        count = min(max(math.ceil(_STEPS_PER_ROW / length), envs.batch_size), _MOST_EPISODES)
        return max(count, _FEWEST_EPISODES, self._settings.evaluation.n_episodes)

    @contextlib.contextmanager
    def _row(self, name: str) -> Iterator[None]:
        """Show the row that is being scored in the progress bar, and name it in any error."""
        self._bar.set_postfix_str(name)
        try:
            yield
        except PPOError as error:
            raise PPOError(f"In the audit's row {name}: {error}") from error
        except Exception as error:
            error.add_note(f"This happened in the audit's row {name}.")
            raise
        self._bar.update()

    def _score(
        self, envs: _OpenEnvs, rows: dict[str, Evaluation], name: str, who: StandIn | None = None
    ) -> None:
        """Score one row, and add it to `rows`."""
        with self._row(name):
            rows[name] = envs.score(self._n_episodes, who)

    def _rng(self, *place: int) -> np.random.Generator:
        return generator(self._seed, RandomStream.AUDIT, *place)

    def _at_random(self, group: int, _: BehaviourPolicy) -> BehaviourPolicy:
        return at_random(self._rng(0, group))

    def _score_nominal(self, envs: _OpenEnvs) -> None:
        """Score the undisturbed policies, keep a sample of their steps, and find the worst ones."""
        samplers = [StepSampler(policy.layout, self._rng(1)) for policy in envs.policies]
        self._score(envs, self.returns, NOMINAL, lambda group, own: samplers[group].watching(own))
        self.samplers = {group: one for group, one in enumerate(samplers) if one.has_acted}
        nominal, seeds = self.returns[NOMINAL], episode_seeds(self._n_episodes, self._seed)
        takes_seeds = self._settings.env_options.vectorization != "envpool"
        for number in np.argsort(nominal.returns, kind="stable")[:_N_WORST].tolist():
            # A batch is reset as a whole, with the seed of its first episode.
            place = number % envs.batch_size if envs.batch_size else None
            seed = seeds[number - (place or 0)] if takes_seeds else None
            episode = AuditedEpisode(nominal.returns[number], nominal.lengths[number], seed, place)
            self.worst_episodes.append(episode)

    def _score_delays(self, envs: _OpenEnvs) -> None:
        """Score the policies with their actions delayed, unless an action can be forbidden."""
        if any(sampler.has_masks for sampler in self.samplers.values()):
            self.notes.append(
                f"{' and '.join(DELAYS)} are left out: an action that arrives late may be one that "
                "is no longer allowed."
            )
            return

        def late(steps: int, group: int, own: BehaviourPolicy) -> BehaviourPolicy:
            return delayed(own, envs.policies[group].layout, steps)

        for name, steps in DELAYS.items():
            self._score(envs, self.returns, name, partial(late, steps))

    def _score_noise(self, envs: _OpenEnvs) -> None:
        """Score the policies with noise on their observations, if those hold real numbers."""
        noises = {
            group: SensorNoise(sampler.layout, sampler.sample().observations, NOISE_LEVEL)
            for group, sampler in self.samplers.items()
        }

        def noisy(group: int, own: BehaviourPolicy) -> BehaviourPolicy:
            return noises[group].added_to(own, self._rng(2, group)) if group in noises else own

        if any(noise.changes_anything for noise in noises.values()):
            self._score(envs, self.returns, NOISE, noisy)
        else:
            self.notes.append(f"{NOISE} is left out: the actor sees no real number that varies.")

    def _score_others(self, envs: _OpenEnvs, rows: dict[str, Evaluation]) -> None:
        """Score random actions, and the baselines if they cannot have an environment of their own."""
        self._score(envs, rows, RANDOM, self._at_random)
        if envs.are_single or not self._plan.baselines:
            return
        if all(fits_in_arrays(policy.layout) for policy in envs.policies):
            for name, rule in self._plan.baselines.items():
                self._score(envs, rows, name, partial(_instead, row_by_row(rule)))
        elif rows is self.returns:
            self.notes.append(
                "The baselines are left out: in a batch or with several agents, a function cannot "
                "be given a Sequence or a Graph."
            )

    def _score_raw_baselines(self, envs: _OpenEnvs, rows: dict[str, Evaluation]) -> None:
        """Score each baseline in an environment of its own, on the observations as they come.

        `envs` must be closed by now, since the user's environment may be one instance.
        """
        for name, rule in self._plan.baselines.items() if envs.are_single else ():
            with self._row(name), seeded_globals(one_seed(self._seed, RandomStream.AUDIT, 3)):
                rows[name] = envs.evaluator.score_rule(rule, self._n_episodes, self._seed)


def _instead(other: BehaviourPolicy, *_: object) -> BehaviourPolicy:
    """Return `other`, whichever policy it is to stand in for."""
    return other
