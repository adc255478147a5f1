"""An environment's two spaces, laid out as flat arrays."""

import math
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from ppo_lightning.config import Settings
from ppo_lightning.envs.actions import ActionLayout
from ppo_lightning.envs.observations import ObservationLayout, is_image
from ppo_lightning.envs.spaces import leaves_of
from ppo_lightning.errors import PPOError


class Spaces(NamedTuple):
    observation: Space
    action: Space


class Layout:
    def __init__(self, spaces: Spaces, settings: Settings) -> None:
        self.spaces = spaces
        self.actions = ActionLayout(spaces.action, settings.network.rescale_actions)
        self.finds_masks = settings.env_options.action_masks and bool(self.actions.segments)
        self.observations = ObservationLayout(
            spaces.observation, settings.network.critic_only_keys, self.finds_masks
        )

    def mask_in(self, observation: Any) -> Any:
        """Of an observation with a mask leaf, or a batch. In stacked frames, it is the newest."""
        leaf = self.observations.mask_leaf
        assert leaf is not None
        mask, frame = leaf.pick(observation), leaf.shape[1:]
        if leaf.size == self.actions.n_logits or math.prod(frame) != self.actions.n_logits:
            return mask
        frames: Any = mask if hasattr(mask, "shape") else np.asarray(mask)
        return frames[..., -1, *[slice(None)] * len(frame)]

    def require_same(self, other: Spaces, owner: str) -> None:
        """Refuse spaces that the same policy could not serve."""
        for root, ours, theirs in zip(("observation", "action"), self.spaces, other, strict=True):
            if _signature(ours, root) != _signature(theirs, root):
                raise PPOError(
                    f"The {root} space of {owner} is {theirs}, but the policy's is {ours}."
                )


def _signature(space: Space, root: str) -> list[Any]:
    """All that a policy depends on. The bounds of a Box of observations are no part of it."""
    signature: list[Any] = []
    for leaf in leaves_of(space, root):
        if not isinstance(leaf.space, Box):
            detail = [type(leaf.space).__name__, leaf.categories.tolist(), leaf.start.tolist()]
        elif root == "action":
            detail = np.array([leaf.space.low, leaf.space.high], np.float64).round(6).tolist()
        else:
            detail = [is_image(leaf)]
        signature.append((leaf.path, leaf.shape, detail))
    return signature
