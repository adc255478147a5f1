"""How far a run has come: all that a checkpoint needs beyond weights and optimisers."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ppo_lightning.rollout.collector import Bookmark
from ppo_lightning.rollout.episodes import Episode

_HANDED_BACK = "_progress"


@dataclass
class RunState:
    seed: int
    env_steps: int = 0
    rollouts: int = 0
    passes: int = 0
    seconds: float = 0.0
    evaluated_at: int = 0
    # The class that has trained it so far, which may have losses of its own.
    trained_by: str = ""
    recent_episodes: list[Episode] = field(default_factory=list)
    # One for each process.
    bookmarks: list[Bookmark] = field(default_factory=list)

    def to_plain(self) -> dict[str, Any]:
        """An ndarray would save and then not load, so each becomes a tensor."""
        bookmarks = [
            {k: torch.tensor(v) if isinstance(v, np.ndarray) else v for k, v in bookmark.items()}
            for bookmark in self.bookmarks
        ]
        return vars(self) | {"bookmarks": bookmarks}


def hand_back(module: Any, state_dict: dict[str, Any], *_: Any) -> None:
    """A hook that lets a child process's progress travel to the caller with its weights."""
    state_dict[_HANDED_BACK] = module._state.to_plain(), module._optimizer_states


def take_back(module: Any, state_dict: dict[str, Any], *_: Any) -> None:
    if _HANDED_BACK in state_dict:
        state, module._optimizer_states = state_dict.pop(_HANDED_BACK)
        module._state = RunState(**state)
