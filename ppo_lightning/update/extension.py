"""The interface through which an optional feature takes part in the update."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from ppo_lightning.envs.values import to_numpy
from ppo_lightning.errors import PPOError
from ppo_lightning.policy.outputs import Outputs
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.collector import RolloutStatistics, RolloutSummary
from ppo_lightning.rollout.processes import ProcessGroup
from ppo_lightning.rollout.rollout import Rollout
from ppo_lightning.rollout.state import RunState
from ppo_lightning.settings.options import Settings
from ppo_lightning.torch_private import tree_leaves
from ppo_lightning.update.objective import Minibatch, UserMethods, require_scalars

# The names under which the built-in extensions are stored.
NOVELTY, CONSTRAINTS, CLONE_PENALTY = "novelty", "constraints", "clone_penalty"
TEACHER, SMOOTHNESS, STALLS = "teacher", "smoothness", "stalls"
_PLAIN_TYPES = bool, int, float, str, bytes, type(None)


@dataclass
class ExtensionContext:
    """The parts of a run that an extension may use.

    Attributes:
        policies: One for each group of agents. With a single agent, there is one.
        settings: The settings in force.
        state: The run's seed and counters, such as `env_steps` and `rollouts`.
        processes: Lets the processes of a distributed run exchange values.
        n_agents: How many agents the policies control in one environment.
        extensions: All of the run's extensions by name, once they have been made.
    """

    policies: Sequence[Policy]
    settings: Settings
    state: RunState
    processes: ProcessGroup
    n_agents: int
    extensions: dict[str, "Extension"] = field(default_factory=dict)


class Extension:
    """An optional part of the update, such as an exploration bonus, with state of its own.

    For each rollout, the methods are called in the order in which they stand here. Those that take
    a `group` are called once for each policy, with this process's samples. An update may fail and
    be undone, so change what `state_dict` returns only in `commit` and `end_rollout`. Only the
    first process's state is saved, so in a distributed run all must keep the same.

    Attributes:
        name: The key of its state in a checkpoint.
    """

    name: ClassVar[str]

    def bonus(
        self, group: int, rollout: Rollout, rewards: np.ndarray, scale: float
    ) -> np.ndarray | None:
        """Return what to add to each sample's scaled reward, in shape [samples], or None.

        Args:
            group: The index of the policy whose rollout this is. With one agent, it is 0.
            rollout: The samples. `rollout.following(slice(None))` gives their next observations,
                as the environment gave them.
            rewards: [samples], divided by `scale`, and with the bonuses of earlier extensions.
            scale: What the environment's rewards have been divided by.
        """
        return None

    def shift(self, group: int, rollout: Rollout, undo: ExitStack) -> Tensor | None:
        """Return an amount to add to each sample's advantage, or None to leave them alone.

        It is in standard deviations of the advantages, and does not enter the critic's targets. If
        the update fails, the callbacks in `undo` are run.
        """
        return None

    def loss(self, group: int, minibatch: Minibatch, outputs: Outputs) -> dict[str, Tensor]:
        """Return named terms to add to a minibatch's loss, as `PPOModule.loss` does."""
        return {}

    def conclude(self, group: int) -> dict[str, float]:
        """Finish the update after its last epoch, and return numbers to log under `train/`."""
        return {}

    def commit(self, group: int, seen: Sequence[RolloutStatistics]) -> None:
        """Update the extension's state, now that the update of that group's policy has succeeded.

        `seen` holds the statistics of each process's rollout.
        """

    def end_rollout(self, summaries: Sequence[RolloutSummary]) -> None:
        """Do any work that is due after a rollout's update, given each process's summary of it.

        The run's counters, such as `env_steps`, already include the rollout.
        """

    def state_dict(self) -> dict[str, Any]:
        """Return all that a resume needs, as plain Python values and tensors."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned. It is not called in a new run."""


class ExtendedObjective:
    """The module's `advantages` and `loss` for one policy, with the terms that extensions add."""

    def __init__(self, module: UserMethods, extensions: Sequence[Extension], group: int) -> None:
        self._module, self._extensions, self._group = module, extensions, group

    def advantages(
        self, rollout: Rollout, rewards: Tensor, values: Tensor, next_values: Tensor
    ) -> Tensor:
        return self._module.advantages(rollout, rewards, values, next_values)

    def loss(self, minibatch: Minibatch, outputs: Outputs) -> dict[str, Tensor]:
        require_scalars(terms := self._module.loss(minibatch, outputs))
        for extension in self._extensions:
            more = extension.loss(self._group, minibatch, outputs)
            for name in more.keys() & terms.keys():
                raise PPOError(
                    f"{type(extension).__name__}.loss() names a term {name!r}, which is taken."
                )
            terms = {**terms, **more}
        return terms


def checked_bonus(extension: Extension, bonus: Any, rewards: np.ndarray) -> np.ndarray:
    """Return an extension's bonus as an array, or refuse a wrong shape or a value of NaN."""
    array, method = to_numpy(bonus), f"{type(extension).__name__}.bonus()"
    if array.shape != rewards.shape:
        raise PPOError(f"{method} must return shape {rewards.shape}, not {array.shape}.")
    if not np.isfinite(array).all():
        raise PPOError(f"{method} returned {array[~np.isfinite(array)][0]} for a sample.")
    return array


def checked_state(extension: Extension) -> dict[str, Any]:
    """Return an extension's state, or refuse one with which no checkpoint would load again."""
    state = extension.state_dict()
    for value in tree_leaves(state):
        if not (isinstance(value, Tensor) or type(value) in _PLAIN_TYPES):
            raise PPOError(
                f"{type(extension).__name__}.state_dict() holds a {type(value).__name__}, which a "
                "checkpoint cannot load. Use tensors and plain Python values."
            )
    return state


def built_in_extensions(context: ExtensionContext) -> list[Extension]:
    """Return the extensions that the run's settings ask for, and import only those."""
    found: list[Extension] = []
    if context.settings.exploration.novelty != 0:
        from ppo_lightning.extensions.exploration.novelty import NoveltyBonus

        found.append(NoveltyBonus(context))
    if context.settings.exploration.avoid_stalls:
        from ppo_lightning.extensions.exploration.stalls import StallPenalty

        found.append(StallPenalty(context))
    if context.settings.constraints:
        from ppo_lightning.extensions.constraints.lagrangian import Lagrangian

        found.append(Lagrangian(context))
    if CLONE_PENALTY in context.state.features:
        from ppo_lightning.extensions.cloning.kl_penalty import CloneKLPenalty

        found.append(CloneKLPenalty(context))
    if TEACHER in context.state.features:
        from ppo_lightning.extensions.cloning.distillation import Distillation

        found.append(Distillation(context))
    if context.settings.update.max_action_rate:
        from ppo_lightning.extensions.smoothness.penalty import ActionRatePenalty

        found.append(ActionRatePenalty(context))
    return found
