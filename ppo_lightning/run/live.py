"""A run as it stands in memory. A checkpoint holds its `state`, and the rest is made anew."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import Any

from ppo_lightning.algorithm.seeds import Stream, one_seed
from ppo_lightning.envs.games.roster import Roster
from ppo_lightning.envs.layout import GameSpaces, Layout, Spaces
from ppo_lightning.envs.source import EnvSource
from ppo_lightning.errors import PPOError
from ppo_lightning.files.checkpoint import content
from ppo_lightning.files.checkpoint.migrations import SECTION
from ppo_lightning.files.video import record
from ppo_lightning.learning.preset import OF_THE_WEIGHTS, stored_values
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.evaluation import Evaluation, evaluate_in, play_rule
from ppo_lightning.rollout.processes import Processes
from ppo_lightning.rollout.state import SavedRun
from ppo_lightning.settings.options import DEFAULT_N_ENVS, N_EPISODES, Settings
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
        in_training: bool,
    ) -> Evaluation:
        options, source = self.settings.evaluation, self.evaluation_source(in_training)
        n_episodes = options.n_episodes if n_episodes is None else n_episodes
        how = (
            N_EPISODES.apply("n_episodes", n_episodes),
            # Copies of a simulator may share one world, or a licence.
            self.source.own_count or self.settings.n_envs or DEFAULT_N_ENVS,
            integer(0).apply("seed", self._evaluation_seed(in_training) if seed is None else seed),
            options.deterministic if deterministic is None else deterministic,
        )
        return evaluate_in(source, self.roster, policies, self.state, *how)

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
        return record(policies, self.roster, source, path, *how)

    def returns_of_rule(self, rule: Callable[[Any], Any]) -> list[float]:
        """A function of the observation plays them, in place of the policy."""
        source, seed = self.evaluation_source(False), self._evaluation_seed(False)
        return play_rule(source, self.layouts[0], rule, self.settings.evaluation.n_episodes, seed)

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
                "environment of its own in evaluation.env."
            )
        options, own = settings.env_options, settings.evaluation.kwargs
        if env is None and not own:
            return self.source
        setting, env = ("env", self.source.env) if env is None else ("evaluation.env", env)
        if own and not (isinstance(env, str) or callable(env)):
            raise PPOError(f"{setting} is an instance, so evaluation.kwargs cannot apply to it.")
        options = options.changed({"kwargs": {**options.kwargs, **own}})
        return EnvSource(env, options, setting, settings.agents.critic == "central")
