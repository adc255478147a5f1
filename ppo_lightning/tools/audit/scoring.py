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
from ppo_lightning.tools.audit.plan import AuditPlan, naming_errors
from ppo_lightning.tools.audit.result import (
    DELAYS,
    NOISE_LEVEL,
    NOMINAL,
    RANDOM,
    AuditedEpisode,
    reference_name,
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
        """Whether the user's `env` makes one environment at a time, with one agent."""
        is_batched = self.batch_size or self.evaluator.run.source.is_batched
        return not (is_batched or self.runner.multi_agent)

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
        references: Those of random actions and the baselines in the other environments.
        samplers: What each policy did in the nominal episodes, by its group's number. A group whose
            agents are all fixed has none.
        worst_episodes: The nominal episodes with the lowest returns, the worst first.
    """

    def __init__(
        self, plan: AuditPlan, policies: Sequence[Policy], n_episodes: int | None, seed: int
    ) -> None:
        self._plan, self._settings = plan, plan.evaluators[NOMINAL].run.settings
        self._policies, self._n_episodes, self._seed = policies, n_episodes or 0, seed
        self.returns, self.references = dict[str, Evaluation](), dict[str, Evaluation]()
        self.samplers, self.worst_episodes = dict[int, StepSampler](), list[AuditedEpisode]()

    def score_all(self) -> None:
        """Run every row, with a progress bar."""
        plan = self._plan
        total = len(plan.evaluators) * (2 + len(plan.baselines)) + len(plan.disturbed)
        with tqdm(desc="audit", total=total, unit="row") as self._bar:
            for row, evaluator in plan.evaluators.items():
                self._score_environment(row, evaluator)
            self._bar.set_postfix_str("")

    def _score_environment(self, row: str, evaluator: PolicyEvaluator) -> None:
        """Score the policies, random actions and the baselines in the environment of `row`."""
        references = self.returns if row == NOMINAL else self.references
        rules = {reference_name(name, row): rule for name, rule in self._plan.baselines.items()}
        # One set of environments serves all its rows, since a simulator may be slow to make.
        with self._opened(evaluator) as envs:
            if rules and not (
                envs.are_single or all(fits_in_arrays(p.layout) for p in envs.policies)
            ):
                raise PPOError(
                    "In a batch or with several agents, a function cannot be given a Sequence or "
                    "a Graph. Leave baselines out."
                )
            if row == NOMINAL:
                self._n_episodes = self._n_episodes or self._default_count(envs)
                self._score_nominal(envs)
            else:
                self._score(envs, self.returns, row)
            self._score(envs, references, reference_name(RANDOM, row), self._at_random)
            for name in self._plan.disturbed if row == NOMINAL else ():
                self._score(envs, self.returns, name, partial(self._disturbed, name))
            for name, rule in () if envs.are_single else rules.items():
                self._score(envs, references, name, partial(_instead, row_by_row(rule)))
        # Where it can, a function gets the raw observations of one episode after another. The
        # environments above are closed first, since the user's may be one instance.
        for name, rule in rules.items() if envs.are_single else ():
            with self._row(name), seeded_globals(one_seed(self._seed, RandomStream.AUDIT, 3)):
                references[name] = evaluator.score_rule(rule, self._n_episodes, self._seed)

    @contextlib.contextmanager
    def _opened(self, evaluator: PolicyEvaluator) -> Iterator[_OpenEnvs]:
        """Make an evaluator's environments, and close them afterwards."""
        with evaluator.opened(self._policies, self._n_episodes or MAX_ENVS, self._seed) as opened:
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
        with naming_errors(f"Scoring the row {name:.80}"):
            yield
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
        samplers = [StepSampler(policy, self._rng(1)) for policy in envs.policies]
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

    def _disturbed(self, row: str, group: int, own: BehaviourPolicy) -> BehaviourPolicy:
        """Return a group's behaviour policy with the delay or the noise that `row` names."""
        if (sampler := self.samplers.get(group)) is None:
            return own
        if row in DELAYS:
            return delayed(own, sampler.policy.layout, DELAYS[row])
        noise = SensorNoise(sampler.policy.layout, sampler.sample().observations, NOISE_LEVEL)
        return noise.added_to(own, self._rng(2, group))


def _instead(other: BehaviourPolicy, *_: object) -> BehaviourPolicy:
    """Return `other`, whichever policy it is to stand in for."""
    return other
