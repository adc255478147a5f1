"""A run as it stands in memory. A checkpoint holds its `state`, and the rest is made anew."""

import contextlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import Any

from ppo_lightning.algorithm.seeds import Stream, one_seed
from ppo_lightning.envs.games.roster import Roster
from ppo_lightning.envs.layout import Layout, require_same
from ppo_lightning.envs.making import Making, makings, naming
from ppo_lightning.envs.restarts import Restarts
from ppo_lightning.envs.source import EnvSource
from ppo_lightning.envs.spaces import GameSpaces, Spaces
from ppo_lightning.errors import PPOError
from ppo_lightning.files.checkpoint import content
from ppo_lightning.files.checkpoint.migrations import SECTION
from ppo_lightning.files.video import record
from ppo_lightning.learning.preset import stored_values
from ppo_lightning.policy.cast import lay_out
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.evaluation import (
    MAX_ENVS,
    Evaluation,
    evaluate,
    evaluate_in,
    play_rule,
    playing,
)
from ppo_lightning.rollout.experience import Experience
from ppo_lightning.rollout.processes import Processes
from ppo_lightning.rollout.state import SavedRun
from ppo_lightning.settings.options import DEFAULT_N_ENVS, N_EPISODES, OF_THE_WEIGHTS, Settings
from ppo_lightning.settings.rules import integer

_PROGRESS = "_progress"


@dataclass
class LiveRun:
    """A module has one, which it shares with the callbacks of each of its fits."""

    settings: Settings
    source: EnvSource
    spaces: Spaces | GameSpaces
    # With one agent, there is no roster and one layout.
    roster: Roster | None
    layouts: Sequence[Layout]
    state: SavedRun
    # The settings that the user left to a preset.
    left_open: Sequence[str]
    # Until a fit begins, this is what the launcher's variables say.
    processes: Processes
    # As under a checkpoint's keys, for a fit that goes on without one.
    optimizer_states: list[dict[str, Any]] = field(default_factory=list)
    lr_schedulers: list[dict[str, Any]] = field(default_factory=list)
    _seeds_drawn: Counter[int] = field(default_factory=Counter)

    def begin_fit(self) -> None:
        """These attributes are those of one fit."""
        self.processes = Processes()
        # The environment steps of the rollout that has been collected, and is not yet committed.
        self.incoming_steps = 0
        # Of the latest rollout: its update's diagnostics, and then its whole row of metrics.
        self.diagnostics: dict[str, float] = {}
        self.row: dict[str, float] = {}
        self.evaluation: Evaluation | None = None
        # True once there are weights and optimisers worth saving, and while they are whole.
        self.can_save = False

    @property
    def budget_is_spent(self) -> bool:
        return self.state.env_steps >= self.settings.total_timesteps

    def next_seed(self) -> int:
        """Another for each `seeded` block. A resumed run draws what the unbroken one would."""
        rollouts = self.state.rollouts
        self._seeds_drawn = Counter({rollouts: self._seeds_drawn[rollouts] + 1})
        place = rollouts, self._seeds_drawn[rollouts]
        return one_seed(self.state.seed, Stream.SUBCLASS, *place)

    # Saving and restoring

    def plain_settings(self) -> dict[str, Any]:
        """The arguments of `PPOModule`, as they are logged and stored."""
        arguments = {"env": self.source.env, **vars(self.settings), "seed": self.state.seed}
        return content.plain_arguments(arguments)

    def keep_presets_choices(self, stored: Mapping[str, Any]) -> bool:
        """Go on as the run began, whatever the preset would choose today.

        Returns whether that calls for other networks.
        """
        before, of_the_weights = self.settings, attrgetter(*OF_THE_WEIGHTS)
        if values := stored_values(stored, self.left_open):
            values["preset"] = stored["preset"]
            self.settings = before.changed(content.vetted(values, allow_import=()))
        return of_the_weights(self.settings) != of_the_weights(before)

    def restore(self, checkpoint: Mapping[str, Any]) -> None:
        self.state = SavedRun.from_plain(checkpoint[SECTION]["run"])
        self.optimizer_states = checkpoint.get("optimizer_states", [])
        self.lr_schedulers = checkpoint.get("lr_schedulers", [])

    def add_progress_to(self, module: object, state_dict: dict[str, Any], *_: object) -> None:
        """A hook that lets a child process's progress travel to the caller with its weights."""
        state_dict[_PROGRESS] = {
            SECTION: {"run": self.state.to_plain()},
            "optimizer_states": self.optimizer_states,
            "lr_schedulers": self.lr_schedulers,
        }

    def take_progress_from(self, module: object, state_dict: dict[str, Any], *_: object) -> None:
        if _PROGRESS in state_dict:
            self.restore(state_dict.pop(_PROGRESS))

    # Playing the episodes of an evaluation

    def evaluate(
        self,
        policies: Sequence[Policy],
        n_episodes: int | None,
        seed: int | None,
        deterministic: bool | None,
        experience: Experience | None,
        max_steps: int | None = None,
    ) -> Evaluation:
        """In fresh environments, unless those of the fit's `experience` are to be reused."""
        options, in_training = self.settings.evaluation, experience is not None
        n_episodes = options.n_episodes if n_episodes is None else n_episodes
        n_episodes = N_EPISODES.apply("n_episodes", n_episodes)
        seed = integer(0).apply(
            "seed", self._evaluation_seed(in_training) if seed is None else seed
        )
        deterministic = options.deterministic if deterministic is None else deterministic
        how = n_episodes, seed, deterministic, self.settings.env_options.episode_cutoff, max_steps
        if experience and (options.reuse_envs or self._has_no_others):
            return evaluate_in(experience.lend(), policies, self.state, *how)
        # Copies of a simulator may share one world, or a licence.
        wanted = self._evaluation_makings(
            min(n_episodes, self._n_envs, MAX_ENVS), seed, in_training
        )
        restarts = Restarts(self.settings.env_options.max_restarts, seed)
        source, restarts = (
            self.evaluation_source(in_training),
            experience.restarts if experience else restarts,
        )
        roster, policies = self._suited_to(source, policies)
        envs = source.open(policies[0].layout, roster, wanted, None, restarts)
        with contextlib.closing(envs):
            return evaluate_in(envs, policies, self.state, *how)

    def _suited_to(
        self, source: EnvSource, policies: Sequence[Policy]
    ) -> tuple[Roster | None, Sequence[Policy]]:
        """Its sets may be larger than those of training."""
        sets = self.settings.sets
        if not (sets.choose_from or sets.tables):
            return self.roster, policies
        require_same(self.spaces, spaces := source.probe().spaces, "the environment", sets)
        roster, layouts = lay_out(spaces, self.settings)
        if roster and self.roster:
            roster.fixed = self.roster.fixed
        return roster, [*map(Policy.resized, policies, layouts)]

    @property
    def _has_no_others(self) -> bool:
        """A policy that arrives trained is scored unasked, so that must work with any `env`."""
        options = self.settings.evaluation
        is_unasked = self.state.arrived_trained and not (
            options.every or options.env or options.kwargs
        )
        return is_unasked and not self.source.is_plentiful

    @property
    def _n_envs(self) -> int:
        return self.source.own_count or self.settings.n_envs or DEFAULT_N_ENVS

    def _evaluation_makings(self, count: int, seed: int, in_training: bool) -> list[Making]:
        """In training, their indices follow those of the training environments."""
        processes, seed = self.processes, one_seed(seed, Stream.EVALUATION, 3)
        skip = self._n_envs * in_training
        return makings(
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
        """Film the first of them."""
        n_episodes = N_EPISODES.apply("n_episodes", n_episodes)
        source, seed = self.evaluation_source(in_training), self._evaluation_seed(in_training)
        how = n_episodes, seed, self.settings.evaluation.deterministic, max_steps
        index = self._evaluation_makings(1, seed, in_training)[0].number
        roster, policies = self._suited_to(source, policies)
        return record(policies, roster, source, path, *how, index)

    def show(self, policies: Sequence[Policy], n_episodes: int) -> Evaluation:
        """In the environment's own window, which it draws by itself."""
        source, seed = self.evaluation_source(False), self._evaluation_seed(False)
        roster, policies = self._suited_to(source, policies)
        with naming("Rendering", source.env):
            envs = source.drive([source.make_renderable("human")], policies[0].layout, roster)
            with (
                contextlib.closing(envs),
                playing(policies, seed, self.settings.evaluation.deterministic) as (ours, _),
            ):
                return evaluate(
                    envs,
                    ours,
                    N_EPISODES.apply("n_episodes", n_episodes),
                    seed,
                    source.options.episode_cutoff,
                )

    def score_rule(self, rule: Callable[[Any], Any]) -> Evaluation:
        """A function of the observation plays them, in place of the policy."""
        source, seed = self.evaluation_source(False), self._evaluation_seed(False)
        layout = lay_out(source.probe().spaces, self.settings)[1][0]
        return play_rule(source, layout, rule, self.settings.evaluation.n_episodes, seed)

    def _evaluation_seed(self, in_training: bool) -> int:
        """Every evaluation of a run plays the same episodes, whatever seed a resume names."""
        given = self.settings.seed
        return self.state.seed if given is None or in_training else given

    def evaluation_source(self, in_training: bool) -> EnvSource:
        settings = self.settings
        env = settings.evaluation.env
        if in_training and self.source.is_instance and (env is None or env is self.source.env):
            raise PPOError(
                "env is an instance, which is never copied, so evaluating during training needs an "
                "environment of its own in evaluation.env, or else evaluation.reuse_envs."
            )
        options, own = settings.env_options, settings.evaluation.kwargs
        if env is None and not own:
            return self.source
        setting, env = ("env", self.source.env) if env is None else ("evaluation.env", env)
        if own and not (isinstance(env, str) or callable(env)):
            raise PPOError(f"{setting} is an instance, so evaluation.kwargs cannot apply to it.")
        if not in_training:
            self.source.release()
        settings = settings.changed({"env_options.kwargs": {**options.kwargs, **own}})
        (first,) = self._evaluation_makings(1, self._evaluation_seed(in_training), in_training)
        return EnvSource(env, settings, first, setting)
