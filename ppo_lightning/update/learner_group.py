"""Defines `LearnerGroup`, which coordinates the updates of all of a run's policies."""

import contextlib
import copy
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence

from ppo_lightning.algorithm.losses import KL
from ppo_lightning.algorithm.randomness import seeded_globals
from ppo_lightning.algorithm.schedules import coefficients_at
from ppo_lightning.algorithm.seeds import RandomStream, one_seed
from ppo_lightning.envs.spaces.images import require_known_channels
from ppo_lightning.errors import PPOError
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.collector import RolloutSummary
from ppo_lightning.rollout.episodes import EPISODE_WINDOW, with_first_returns
from ppo_lightning.rollout.processes import ProcessGroup
from ppo_lightning.rollout.rollout import Rollout
from ppo_lightning.rollout.state import RunState
from ppo_lightning.settings.options import Settings
from ppo_lightning.update.adapter import TrainerAdapter
from ppo_lightning.update.diagnostics import mean_of
from ppo_lightning.update.engine import snapshot
from ppo_lightning.update.extension import (
    ExtendedObjective,
    Extension,
    ExtensionContext,
    checked_state,
)
from ppo_lightning.update.learner import Learner
from ppo_lightning.update.learning_rates import LearningRates
from ppo_lightning.update.optimizers import OptimizerSync


class LearnerGroup:
    """Holds a `Learner` for each group of agents, with their learning rates and extensions.

    With a single agent, there is one learner. For each rollout, the training loop calls
    `begin_rollout`, collects the rollout, runs the update within `updating`, and calls `commit`.
    """

    def __init__(
        self,
        policies: Mapping[str, Policy],
        settings: Settings,
        state: RunState,
        adapter: TrainerAdapter,
        processes: ProcessGroup,
        agents: int,
        configure_extensions: Callable[[ExtensionContext], Sequence[Extension]],
    ) -> None:
        """Make a `Learner` for each policy, and the update's optional parts (extensions).

        `agents` is the number of agents that the policies control.
        """
        self.policies, self.settings, self._state = dict(policies), settings, state
        self._adapter, self._processes = adapter, processes
        is_new = not (state.rollouts or state.arrived_trained)
        for policy in policies.values():
            if is_new and not settings.was_given("network.rescale_actions"):
                policy.layout.actions.refuse_huge_ranges()
            require_known_channels(policy.layout.observations.images, settings.network.channels)
        self.rates = LearningRates(adapter, settings.learning_rate, state)
        context = ExtensionContext(list(policies.values()), settings, state, processes, agents)
        self.extensions = context.extensions
        for extension in configure_extensions(context):
            if not isinstance(getattr(extension, "name", None), str):
                raise PPOError(f"Give {type(extension).__name__} a name to store its state under.")
            if extension.name in self.extensions:
                raise PPOError(f"Two extensions are named {extension.name!r}. Rename one.")
            self.extensions[extension.name] = extension
            if extension.name in state.features:
                extension.load_state_dict(state.features[extension.name])
        extensions, self.learners = list(self.extensions.values()), list[Learner]()
        with_terms = [one for one in extensions if type(one).loss is not Extension.loss]
        for number, (name, policy) in enumerate(policies.items()):
            own = adapter.for_group(name, policies)
            if with_terms:
                own = own.with_objective(ExtendedObjective(own.objective, with_terms, number))
            self.learners.append(Learner(policy, number, settings, state, own, processes))
            self.learners[-1].extensions = extensions
        self._optimizer_sync = OptimizerSync(
            adapter.model, list(policies.values()), settings, adapter.optimizers, processes
        )

    def begin_rollout(self) -> None:
        """Set the learning rates and the other scheduled values for the next rollout."""
        coefficients = coefficients_at(self.settings, self._state.env_steps)
        factors = {
            parameter: rate
            for one in self.learners
            if (rate := one.adaptive.actor_rate) != 1
            for parameter in one.policy.actor.parameters()
        }
        self.rates.begin_rollout(coefficients.learning_rate, factors)
        for learner in self.learners:
            learner.begin_rollout(coefficients)

    @contextlib.contextmanager
    def updating(self, rollouts: Sequence[Rollout]) -> Iterator[list[tuple[Learner, Rollout]]]:
        """Open an update, and yield each learner with the rollout that it is to learn from.

        If the update fails, diverges or is interrupted, all that it did is undone. A group that has
        no samples in some process skips the update.
        """
        state, adapter, device = self._state, self._adapter, self.learners[0].policy.device
        pairs = zip(self.learners, rollouts, strict=True)
        learning_pairs = [(learner, rollout) for learner, rollout in pairs if min(rollout.shares)]
        for rollout in rollouts:
            if min(rollout.shares) == 0 < max(rollout.shares):
                warnings.warn(
                    f"In some process, the group {rollout.group} took no action in a rollout, so "
                    "it has skipped that update. Raise n_steps.",
                    stacklevel=1,
                )
        with contextlib.ExitStack() as undo:
            if len(learning_pairs) > 1:
                undo.callback(snapshot(adapter))
            elif adapter.overrides("rewards") or adapter.overrides("advantages"):
                # These methods may train a subclass's own networks, which an engine does not track.
                undo.callback(
                    adapter.model.load_state_dict, copy.deepcopy(adapter.model.state_dict())
                )
            for learner, _ in learning_pairs:
                learner.begin_update(undo, self._optimizer_sync)
            seed = one_seed(state.seed, RandomStream.UPDATES, self._processes.rank, state.rollouts)
            with seeded_globals(seed, device):
                yield learning_pairs
            for learner, _ in learning_pairs:
                learner.conclude()
            undo.pop_all()

    @property
    def diagnostics(self) -> dict[str, float]:
        """The latest update's metrics. With several policies: their means, then each one's own."""
        pairs = zip(self.policies, self.learners, strict=True)
        by_group = {group: learner.diagnostics for group, learner in pairs if learner.diagnostics}
        if len(self.learners) == 1:
            return self.learners[0].diagnostics
        names = dict.fromkeys(name for own in by_group.values() for name in own)
        means = {n: mean_of([own for own in by_group.values() if n in own])[n] for n in names}
        return means | {f"{n}/{group}": own[n] for group, own in by_group.items() for n in own}

    def commit(self, summaries: Sequence[RolloutSummary]) -> None:
        """Add each process's rollout to the run's statistics and counters, after the update.

        This also steps the learning-rate schedulers, and stores the extensions' state.
        """
        state = self._state
        state.collector_states = [summary.collector_state for summary in summaries]
        for number, learner in enumerate(self.learners):
            learner.commit([summary.groups[number] for summary in summaries])
        state.env_steps += sum(summary.env_steps for summary in summaries)
        state.restarts += sum(summary.restarts for summary in summaries)
        # A run resumed from an earlier release's checkpoint lacks its first returns for good.
        if state.first_returns or not state.rollouts:
            returns = [one for summary in summaries for one in summary.returns_by_env]
            state.first_returns = with_first_returns(state.first_returns, returns)
        state.episodes += sum(len(summary.episodes) for summary in summaries)
        lacked = set[str]().union(state.sparse_costs, *(one.sparse_keys for one in summaries))
        state.sparse_costs = sorted(lacked & self.settings.constraints.keys())
        state.total_kl += self.diagnostics.get(KL, 0.0)
        # Each process's latest episodes, so that none crowds the others out of the window.
        share = math.ceil(EPISODE_WINDOW / len(summaries))
        episodes = [episode for summary in summaries for episode in summary.episodes[-share:]]
        state.recent_episodes = (state.recent_episodes + episodes)[-EPISODE_WINDOW:]
        for extension in self.extensions.values():
            extension.end_rollout(summaries)
        state.rollouts += 1
        state.passes += max(learner.passes for learner in self.learners)
        self._adapter.step_schedulers()
        self.rates.end_rollout()
        self._store_extensions()

    def store_state(self) -> None:
        """Copy into the run's state what a checkpoint needs of the learning rates and extensions.

        That is which rates the user has fixed, and the state of each optional part of the update,
        such as an exploration bonus.
        """
        self.rates.notice_changes()
        self._store_extensions()

    def _store_extensions(self) -> None:
        self._state.features |= {name: checked_state(one) for name, one in self.extensions.items()}
