"""Holds a run's state in memory. A checkpoint stores `LiveRun.state`, and the rest is rebuilt."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from ppo_lightning.algorithm.cost_bounds import CostEstimate
from ppo_lightning.algorithm.seeds import RandomStream, one_seed
from ppo_lightning.checkpoint import content
from ppo_lightning.checkpoint.migrations import SECTION
from ppo_lightning.envs.making.source import EnvSource
from ppo_lightning.envs.multi_agent import MultiAgentSetup
from ppo_lightning.envs.spaces.layout import SpaceLayout
from ppo_lightning.envs.spaces.leaves import EnvSpaces, MultiAgentSpaces
from ppo_lightning.policy.agents import lay_out
from ppo_lightning.rollout.evaluation import (
    Evaluation,
)
from ppo_lightning.rollout.processes import ProcessGroup
from ppo_lightning.rollout.state import RunState
from ppo_lightning.settings.options import PRESET_NETWORK_SETTINGS, EvaluationOptions, Settings
from ppo_lightning.update.preset import stored_values

_PROGRESS = "_progress"
# The settings that, if left at None, are inferred from the spaces.
INFERRED_FROM_SPACES = ("network.channels", "network.cameras", "sets.ordered")


def _observation_formats(layout: SpaceLayout) -> list[Any]:
    """Return what the settings have decided about how the networks read an observation.

    That is which parts are images and where their channels are, which sets are ordered, and which
    parts the actor sees.
    """
    observations = layout.observations
    return [
        [(leaf.path, leaf.channels_first) for leaf in observations.images],
        [one.is_ordered for one in observations.sets],
        [leaf.path for leaf in observations.public],
    ]


@dataclass
class LiveRun:
    """A training run in memory: its settings, environment source, spaces and progress.

    Each `PPOModule` has one, which it shares with the callbacks of each of its fits.
    """

    settings: Settings
    source: EnvSource
    spaces: EnvSpaces | MultiAgentSpaces
    # With one agent, `multi_agent` is None and there is one layout.
    multi_agent: MultiAgentSetup | None
    layouts: Sequence[SpaceLayout]
    state: RunState
    # The settings that the user left to a preset.
    left_open: Sequence[str]
    # Until a fit begins, this is what the launcher's variables say.
    processes: ProcessGroup
    # The same state as a checkpoint holds under these keys, for a fit that continues without one.
    optimizer_states: list[dict[str, Any]] = field(default_factory=list)
    lr_schedulers: list[dict[str, Any]] = field(default_factory=list)
    # The evaluation options of a policy that was loaded with another environment. They last only
    # until a fit, which uses the stored options so that its evaluation stays held out.
    as_loaded: EvaluationOptions | None = None
    # The settings that the user left to a simulator's conventions.
    left_to_env: Sequence[str] = ()
    # A simulator's observation groups, if nothing has said which of them the actor may see.
    unassigned_groups: Sequence[str] = ()
    # Whether the user is known to have asked for the Trainer's accelerator.
    is_device_chosen: bool = False
    # What the preset would have chosen without demonstrations, where that differs.
    choices_from_scratch: dict[str, Any] = field(default_factory=dict)
    # Whether the user has given a `learning_rate` that the run has not yet trained with.
    has_new_rate: bool = False
    # Whether the evaluation's environment has been made once, and suits the policy.
    is_evaluation_checked: bool = False
    _seeds_drawn: Counter[int] = field(default_factory=Counter)

    def begin_fit(self) -> None:
        """Create or reset the attributes that last for only one fit."""
        self.processes, self.as_loaded = ProcessGroup(), None
        # The environment steps of the rollout that has been collected, and is not yet committed.
        self.incoming_steps = 0
        # The diagnostics of the latest update, and the latest rollout's whole row of metrics.
        self.diagnostics: dict[str, float] = {}
        self.row: dict[str, float] = {}
        # What a simulator logged during the latest rollout.
        self.env_logs: dict[str, float] = {}
        # The latest evaluation, and what it and any further episodes showed of each constraint.
        self.evaluation: Evaluation | None = None
        self.cost_estimates: dict[str, CostEstimate] = {}
        # True once there are weights and optimisers worth saving, except in mid-update or mid-save.
        self.can_save = False

    @property
    def budget_is_spent(self) -> bool:
        return self.state.env_steps >= self.settings.total_timesteps

    @property
    def reuses_envs(self) -> bool:
        """Whether an evaluation during training runs in the training environments.

        A batched simulator is reused unasked, since many allow no second instance.
        """
        options = self.settings.evaluation
        has_own_env = options.env is not None or bool(options.kwargs)
        return options.reuse_envs or (self.source.is_one_simulator and not has_own_env)

    @property
    def are_rivals(self) -> bool:
        """Whether the agents compete against each other, so that their mean return says nothing."""
        return self.multi_agent is not None and self.multi_agent.are_rivals(self.state)

    @property
    def excess(self) -> float:
        """How far the latest evaluation is from showing that the policy meets its cost constraints.

        It is 0 if all are shown to hold, and otherwise the worst constraint's shortfall. That
        includes `update.max_action_rate`. It is used to rank policies for `best.ckpt`.
        """
        excesses = [one.excess for one in self.cost_estimates.values()]
        limit, evaluation = self.settings.update.max_action_rate, self.evaluation
        if limit and evaluation and evaluation.action_rate:
            excesses.append(evaluation.action_rate / limit - 1)
        return max([0.0, *excesses])

    @property
    def is_scored_unasked(self) -> bool:
        """Whether the policy is evaluated although the user may not have set `evaluation.every`.

        That is so if it was already trained when the run began, or has cost constraints.
        """
        return self.state.arrived_trained or bool(self.settings.constraints)

    def next_seed(self) -> int:
        """Return a new seed for a `PPOModule.seeded` block.

        A resumed run draws the same seeds as an uninterrupted one.
        """
        rollouts = self.state.rollouts
        self._seeds_drawn = Counter({rollouts: self._seeds_drawn[rollouts] + 1})
        place = rollouts, self._seeds_drawn[rollouts]
        return one_seed(self.state.seed, RandomStream.SUBCLASS, *place)

    # Saving and restoring

    def plain_settings(self) -> dict[str, Any]:
        """Return the arguments of `PPOModule` as the plain values that are logged and stored."""
        arguments = {"env": self.source.env, **vars(self.settings), "seed": self.state.seed}
        return content.plain_arguments(arguments)

    def keep_presets_choices(self, checkpoint: Mapping[str, Any]) -> bool:
        """On a resume, take from the checkpoint the settings that the library chose for the user.

        The run then continues as it began, whatever the library would choose today from its preset
        of hyperparameters or from the spaces. Returns whether the networks must be rebuilt.
        """
        stored = checkpoint["hyper_parameters"]
        before, of_the_weights = self.settings, attrgetter(*PRESET_NETWORK_SETTINGS)
        if values := stored_values(stored, self.left_open):
            values["preset"] = stored["preset"]
            overruled = content.overruled_switches(checkpoint, before, self.left_open)
            values |= dict.fromkeys(overruled, False)
            self.settings = before.changed(content.vetted(values, allow_import=()))
        formats_changed = self._keep_observation_formats(stored)
        return formats_changed or of_the_weights(self.settings) != of_the_weights(before)

    def _keep_observation_formats(self, stored: Mapping[str, Any]) -> bool:
        """Adopt a checkpoint's values for what is inferred from the spaces or from a simulator.

        An example is `network.channels`. Settings that the user gave are kept. Returns whether that
        has changed how the networks read an observation.
        """
        names = [name for name in INFERRED_FROM_SPACES if attrgetter(name)(self.settings) is None]
        values = {k: v for k, v in stored_values(stored, names).items() if v is not None}
        values |= stored_values(stored, self.left_to_env)
        self.unassigned_groups = ()
        if not values:
            return False
        self.settings = self.settings.changed(values)
        multi_agent, layouts = lay_out(self.spaces, self.settings)
        if [*map(_observation_formats, layouts)] == [*map(_observation_formats, self.layouts)]:
            return False
        if multi_agent and self.multi_agent:
            multi_agent.fixed = self.multi_agent.fixed
        self.multi_agent, self.layouts = multi_agent, layouts
        return True

    def restore(self, checkpoint: Mapping[str, Any]) -> None:
        """Take the run's progress, and its optimisers' and schedulers' state, from a checkpoint."""
        self.state = RunState.from_plain(checkpoint[SECTION]["run"])
        self.optimizer_states = checkpoint.get("optimizer_states", [])
        self.lr_schedulers = checkpoint.get("lr_schedulers", [])

    def add_progress_to(self, module: object, state_dict: dict[str, Any], *_: object) -> None:
        """Add the run's counters and optimiser state to the module's `state_dict`, as a hook.

        When a fit runs in a child process, as with ddp_spawn, only the `state_dict` goes back to
        the parent. There, `take_progress_from` reads these entries.
        """
        state_dict[_PROGRESS] = {
            SECTION: {"run": self.state.to_plain()},
            "optimizer_states": self.optimizer_states,
            "lr_schedulers": self.lr_schedulers,
        }

    def take_progress_from(self, module: object, state_dict: dict[str, Any], *_: object) -> None:
        """Restore the run's counters and optimiser state from a child process's `state_dict`.

        `add_progress_to` puts them there under strategies such as ddp_spawn. They are removed, so
        that the weights can load.
        """
        if _PROGRESS in state_dict:
            self.restore(state_dict.pop(_PROGRESS))
