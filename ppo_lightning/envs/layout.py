"""An environment's two spaces, laid out as flat arrays."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from ppo_lightning.envs.actions import ActionLayout
from ppo_lightning.envs.observations import ObservationLayout, is_image
from ppo_lightning.envs.spaces import GameSpaces, Spaces, leaves_of
from ppo_lightning.envs.values import MASK_KEY
from ppo_lightning.errors import PPOError
from ppo_lightning.settings.options import Settings

# The keys of what the policy of a group of agents observes.
OWN, AGENT, STATE = "own", "agent", "state"


class Layout:
    """What the environment gives is at the path `root` of the observation.

    In one step of one environment, the policy makes at most `movers` moves.
    """

    def __init__(
        self,
        spaces: Spaces,
        settings: Settings,
        critic_only_keys: Sequence[str] | None = None,
        root: tuple[str, ...] = (),
        movers: int = 1,
    ) -> None:
        if critic_only_keys is None:
            critic_only_keys = settings.network.critic_only_keys
        self.spaces, self.movers = spaces, movers
        self.actions = ActionLayout(spaces.action, settings.network.rescale_actions)
        self.finds_masks = settings.env_options.action_masks and bool(self.actions.segments)
        self.root, mask_path = root, (*root, MASK_KEY) if self.finds_masks else None
        self.observations = ObservationLayout(
            spaces.observation, critic_only_keys, mask_path, settings.network.mask_as_input
        )
        self.standardized = self._columns_to_standardize(settings.normalize.observations)

    def _columns_to_standardize(self, wish: bool | Sequence[str]) -> np.ndarray:
        layout = self.observations
        if isinstance(wish, bool):
            return layout.continuous & wish
        keys = wish
        if self.root:
            # Another group may have the rest, and a central critic's state has no key.
            keys = [OWN if key == "observation" else f"{OWN}.{key}" for key in wish] + [STATE]
            keys = [key for key in keys if any(leaf.is_under(key) for leaf in layout.inputs)]
        chosen = np.zeros(layout.width, bool)
        for leaf in layout.named(keys, "normalize.observations"):
            chosen[layout.columns.get(leaf, slice(0))] = True
        return layout.continuous & chosen

    def mask_in(self, observation: Any) -> Any:
        """Of an observation with a mask leaf, or a batch. In stacked frames, it is the newest."""
        leaf = self.observations.mask_leaf
        assert leaf is not None
        mask, frame = leaf.pick(observation), leaf.shape[1:]
        if leaf.size == self.actions.n_logits or math.prod(frame) != self.actions.n_logits:
            return mask
        frames: Any = mask if hasattr(mask, "shape") else np.asarray(mask)
        return frames[..., -1, *[slice(None)] * len(frame)]


def require_same(ours: Spaces | GameSpaces, theirs: Spaces | GameSpaces, owner: str) -> None:
    """Refuse spaces that the same policies could not serve."""
    if isinstance(ours, Spaces) and isinstance(theirs, Spaces):
        for root, own, other in zip(("observation", "action"), ours, theirs, strict=True):
            if _signature(own, root) != _signature(other, root):
                raise PPOError(
                    f"The {root} space of {owner} is {other}, but the policy's is {own}."
                )
        return
    here, there = map(_describe_agents, (ours, theirs))
    if isinstance(ours, Spaces) or isinstance(theirs, Spaces) or here != there:
        raise PPOError(f"The policy is for {here}, but {owner} has {there}.")
    for agent, spaces in ours.agents.items():
        require_same(spaces, theirs.agents[agent], f"{agent} in {owner}")
    states = [
        _signature(one, "observation") for one in (ours.state, theirs.state) if one is not None
    ]
    if states and states[0] != states[-1]:
        raise PPOError(
            f"The state of {owner} is {theirs.state}, but the central critic's is {ours.state}."
        )


def _describe_agents(spaces: Spaces | GameSpaces) -> str:
    if isinstance(spaces, Spaces):
        return "one agent"
    return f"{list(spaces.agents)}, who move {'in turns' if spaces.takes_turns else 'at once'}"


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
