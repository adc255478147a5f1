"""How far a run has come: all that a checkpoint needs beyond weights and optimisers."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ppo_lightning.rollout.collector import Bookmark
from ppo_lightning.rollout.episodes import Episode


@dataclass
class RunState:
    seed: int
    env_steps: int = 0
    rollouts: int = 0
    passes: int = 0
    seconds: float = 0.0
    evaluated_at: int = 0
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
