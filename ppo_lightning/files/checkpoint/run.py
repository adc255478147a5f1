"""What a module keeps of its run, besides the weights, from one fit to the next."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ppo_lightning.algorithm.seeds import Stream, one_seed
from ppo_lightning.envs.games.roster import Roster
from ppo_lightning.envs.layout import GameSpaces, Layout, Spaces
from ppo_lightning.envs.source import EnvSource
from ppo_lightning.errors import PPOError
from ppo_lightning.files.checkpoint.migrations import SECTION
from ppo_lightning.rollout.state import RunState
from ppo_lightning.settings.options import Settings

_PROGRESS = "_progress"


@dataclass
class Run:
    source: EnvSource
    spaces: Spaces | GameSpaces
    # With one agent, there is no roster and one layout.
    roster: Roster | None
    layouts: Sequence[Layout]
    state: RunState
    # The settings that the user left to a preset.
    left_open: Sequence[str]
    # As under a checkpoint's keys, for a fit that goes on without one.
    optimizer_states: list[dict[str, Any]] = field(default_factory=list)
    lr_schedulers: list[dict[str, Any]] = field(default_factory=list)
    _seeds_drawn: Counter[int] = field(default_factory=Counter)

    def next_seed(self) -> int:
        """Another for each `seeded` block. A resumed run draws what the unbroken one would."""
        rollouts = self.state.rollouts
        self._seeds_drawn = Counter({rollouts: self._seeds_drawn[rollouts] + 1})
        place = rollouts, self._seeds_drawn[rollouts]
        return one_seed(self.state.seed, Stream.SUBCLASS, *place)

    def restore(self, checkpoint: Mapping[str, Any]) -> None:
        self.state = RunState.from_plain(checkpoint[SECTION]["run"])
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

    def evaluation_source(self, settings: Settings, in_training: bool) -> EnvSource:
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
