"""Evaluates, records or shows a run's policy, and chooses the environments and seeds for that."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ppo_lightning.algorithm.seeds import RandomStream, one_seed
from ppo_lightning.envs.making.recipe import EnvIdentity, env_identities, naming
from ppo_lightning.envs.making.source import EnvSource
from ppo_lightning.envs.multi_agent import MultiAgentSetup
from ppo_lightning.envs.spaces.layout import require_same
from ppo_lightning.envs.stepping.base import EnvRunner
from ppo_lightning.envs.stepping.restarts import RestartBudget
from ppo_lightning.errors import PPOError
from ppo_lightning.policy.agents import lay_out
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.dataset import RolloutSource
from ppo_lightning.rollout.evaluation import (
    MAX_ENVS,
    Evaluation,
    Substitution,
    as_behaviour_policies,
    evaluate,
    evaluate_in,
    evaluate_rule,
)
from ppo_lightning.run.live import LiveRun
from ppo_lightning.run.video import record
from ppo_lightning.settings.options import DEFAULT_N_ENVS, N_EPISODES, EvaluationOptions
from ppo_lightning.settings.rules import BOOLEAN, KEYWORDS, integer


@dataclass
class PolicyEvaluator:
    """Runs episodes to evaluate, record or show a policy, as the run's settings describe them.

    If `elsewhere` is given, its `env` and `kwargs` replace those of the `evaluation` settings.
    """

    run: LiveRun
    elsewhere: EvaluationOptions | None = None

    def moved_to(self, env: Any, kwargs: Mapping[str, Any] | None) -> "PolicyEvaluator":
        """Return an evaluator for the `env` and `kwargs` of `PPOModule.evaluate`.

        Without an `env`, it keeps that of the settings. Without either, it is this one.
        """
        if env is None and kwargs is None:
            return self
        kwargs = KEYWORDS.apply("kwargs", {} if kwargs is None else kwargs)
        env = self._place.env if env is None else env
        return PolicyEvaluator(self.run, EvaluationOptions(env=env, kwargs=kwargs))

    @property
    def _place(self) -> EvaluationOptions:
        """The options whose `env` and `kwargs` say where the episodes run."""
        return self.elsewhere or self.run.as_loaded or self.run.settings.evaluation

    def evaluate(
        self,
        policies: Sequence[Policy],
        n_episodes: int | None,
        seed: int | None,
        deterministic: bool | None,
        rollout_source: RolloutSource | None,
        max_steps: int | None = None,
        as_in_training: bool = False,
        record: bool = False,
        substitute: Substitution = list,
    ) -> Evaluation:
        """Evaluate the policies in new environments, or in the training ones if those are reused.

        `rollout_source` holds the current fit's training environments, and is None outside a fit.
        With `as_in_training`, the environments are made as for training, whatever the `evaluation`
        settings say. With `record`, the result holds every step. `substitute` can replace what
        chooses the actions.
        """
        options, in_training = self.run.settings.evaluation, rollout_source is not None
        n_episodes = options.n_episodes if n_episodes is None else n_episodes
        n_episodes = N_EPISODES.apply("n_episodes", n_episodes)
        seed = integer(0).apply("seed", self._seed(in_training) if seed is None else seed)
        deterministic = options.deterministic if deterministic is None else deterministic
        how = (
            n_episodes,
            seed,
            deterministic,
            self.run.settings.env_options.episode_cutoff,
            max_steps,
            BOOLEAN.apply("record", record),
            substitute,
        )
        if rollout_source and self.borrows_training_envs(as_in_training):
            return evaluate_in(rollout_source.lend(), policies, self.run.state, *how)
        with self.opened(policies, n_episodes, seed, rollout_source, as_in_training) as opened:
            envs, resized = opened
            return evaluate_in(envs, resized, self.run.state, *how)

    @contextlib.contextmanager
    def opened(
        self,
        policies: Sequence[Policy],
        n_episodes: int,
        seed: int,
        rollout_source: RolloutSource | None = None,
        as_in_training: bool = False,
    ) -> Iterator[tuple[EnvRunner, Sequence[Policy]]]:
        """Yield new environments for an evaluation, and the policies resized for their sets."""
        in_training = rollout_source is not None
        # No more environments than in training: a simulator's may share one world, or a licence.
        wanted = self._env_identities(min(n_episodes, self._n_envs, MAX_ENVS), seed, in_training)
        restarts = RestartBudget(self.run.settings.env_options.max_restarts, seed)
        source, restarts = (
            self.run.source if as_in_training else self.source(in_training),
            rollout_source.restarts if rollout_source else restarts,
        )
        multi_agent, policies = self._resized_for(source, policies)
        # Under `Trainer.test`, a simulator would make tensors that it could not change afterwards.
        with torch.inference_mode(False):
            envs = source.open(policies[0].layout, multi_agent, wanted, None, restarts)
        with contextlib.closing(envs):
            yield envs, policies

    def _resized_for(
        self, source: EnvSource, policies: Sequence[Policy]
    ) -> tuple[MultiAgentSetup | None, Sequence[Policy]]:
        """Return the multi-agent setup and the policies, resized for the environment of `source`.

        The sets in that environment's observations may be larger than those of training.
        """
        sets = self.run.settings.sets
        if not (sets.choose_from or sets.tables):
            return self.run.multi_agent, policies
        require_same(self.run.spaces, spaces := source.probe().spaces, "the environment", sets)
        multi_agent, layouts = lay_out(spaces, self.run.settings)
        if multi_agent and self.run.multi_agent:
            multi_agent.fixed = self.run.multi_agent.fixed
        return multi_agent, [*map(Policy.resized, policies, layouts)]

    def borrows_training_envs(self, as_in_training: bool) -> bool:
        """Return whether an evaluation during a fit runs in the training environments.

        It does if the run reuses them. One that the user did not ask for also does if more
        environments cannot be made freely, because it must work with any `env`.
        """
        if self.elsewhere and (self.elsewhere.env is not None or self.elsewhere.kwargs):
            return False
        options = self.run.settings.evaluation
        is_unasked = as_in_training or (
            self.run.is_scored_unasked and not (options.every or options.env or options.kwargs)
        )
        return self.run.reuses_envs or (is_unasked and not self.run.source.can_make_extra_envs)

    def stepping_together(self, as_in_training: bool) -> int:
        """Return how many environments step together in an evaluation, however few its episodes."""
        source = self.run.source
        if self.borrows_training_envs(as_in_training):
            return self._n_envs if source.is_batched or as_in_training else 1
        return source.fixed_n_envs or (min(self._n_envs, MAX_ENVS) if source.is_batched else 1)

    def test_seed(self) -> int:
        """Return the seed of test episodes, which differ from those that chose `best.ckpt`."""
        return one_seed(self._seed(in_training=False), RandomStream.TEST)

    @property
    def _n_envs(self) -> int:
        return self.run.source.fixed_n_envs or self.run.settings.n_envs or DEFAULT_N_ENVS

    def _env_identities(self, count: int, seed: int, in_training: bool) -> list[EnvIdentity]:
        """Return the indices and seeds of `count` evaluation environments.

        During training, their indices follow those of the training environments.
        """
        processes, seed = self.run.processes, one_seed(seed, RandomStream.EVALUATION, 3)
        skip = self._n_envs * in_training
        return env_identities(
            count, seed, processes.rank * in_training, processes.count if in_training else 1, skip
        )

    def record(
        self,
        policies: Sequence[Policy],
        path: Path,
        n_episodes: int,
        max_steps: int | None = None,
        in_training: bool = False,
    ) -> Evaluation:
        """Record the first `n_episodes` evaluation episodes as a video, and return the results."""
        n_episodes = N_EPISODES.apply("n_episodes", n_episodes)
        source, seed = self.source(in_training), self._seed(in_training)
        how = n_episodes, seed, self.run.settings.evaluation.deterministic, max_steps
        index = self._env_identities(1, seed, in_training)[0].number
        multi_agent, policies = self._resized_for(source, policies)
        return record(policies, multi_agent, source, path, *how, index)

    def show(self, policies: Sequence[Policy], n_episodes: int) -> Evaluation:
        """Run episodes in the environment's own window, with `render_mode="human"`."""
        source, seed = self.source(False), self._seed(False)
        multi_agent, policies = self._resized_for(source, policies)
        how = N_EPISODES.apply("n_episodes", n_episodes), seed, source.options.episode_cutoff
        with naming("Rendering", source.env):
            envs = source.drive(source.make_renderable("human"), policies[0].layout, multi_agent)
            with (
                contextlib.closing(envs),
                as_behaviour_policies(
                    policies, seed, self.run.settings.evaluation.deterministic
                ) as (ours, _),
            ):
                return evaluate(envs, ours, *how)

    def score_rule(
        self, rule: Callable[[Any], Any], n_episodes: int | None = None, seed: int | None = None
    ) -> Evaluation:
        """Evaluate `rule`, a function from observation to action, in place of the policy."""
        source, seed = self.source(False), self._seed(False) if seed is None else seed
        n_episodes = n_episodes or self.run.settings.evaluation.n_episodes
        layout = lay_out(source.probe().spaces, self.run.settings)[1][0]
        return evaluate_rule(source, layout, rule, n_episodes, seed)

    def _seed(self, in_training: bool) -> int:
        """Return the default seed of an evaluation's episodes.

        During training it is the run's own seed, whatever seed a resume names, so that every
        evaluation has the same episodes. Otherwise a `seed` setting comes first.
        """
        given = self.run.settings.seed
        return self.run.state.seed if given is None or in_training else given

    def source(self, in_training: bool) -> EnvSource:
        """Return the factory of evaluation environments, using `evaluation.env` and its kwargs."""
        settings, evaluation = self.run.settings, self._place
        env, prefix = evaluation.env, "" if self.elsewhere else "evaluation."
        if (
            in_training
            and self.run.source.is_instance
            and (env is None or env is self.run.source.env)
        ):
            raise PPOError(
                "env is an instance, which is never copied, so evaluating during training needs an "
                "environment of its own in evaluation.env, or else evaluation.reuse_envs."
            )
        options, own = settings.env_options, evaluation.kwargs
        if env is None and not own:
            return self.run.source
        setting, env = ("env", self.run.source.env) if env is None else (f"{prefix}env", env)
        if own and not (isinstance(env, str) or callable(env)):
            raise PPOError(f"{setting} is an instance, so {prefix}kwargs cannot apply to it.")
        if not in_training:
            self.run.source.release()
        settings = settings.changed({"env_options.kwargs": {**options.kwargs, **own}})
        (first,) = self._env_identities(1, self._seed(in_training), in_training)
        return EnvSource(env, settings, first, setting, self.run.source.device)
