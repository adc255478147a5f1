"""Lays out an environment's observation and action spaces as flat arrays, and compares spaces."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, Graph
from gymnasium.spaces import Sequence as SequenceSpace

from ppo_lightning.envs.spaces.actions import ActionLayout
from ppo_lightning.envs.spaces.images import is_image
from ppo_lightning.envs.spaces.leaves import EnvSpaces, MultiAgentSpaces, SpaceLeaf, leaves_of
from ppo_lightning.envs.spaces.observations import ObservationLayout, Observations
from ppo_lightning.envs.spaces.sets import element_space
from ppo_lightning.envs.values import MASK_KEY
from ppo_lightning.errors import PPOError
from ppo_lightning.settings.options import SetOptions, Settings

# The keys of a multi-agent policy's observation: the agent's own, its index, and the global state.
OWN, AGENT, STATE = "own", "agent", "state"


class SetChoice(NamedTuple):
    """A `Discrete` action that picks one element of an observed set, as in a pointer network.

    `number` is the set's index among the observation's sets, and `logits` is the action's slice of
    the policy's logits.
    """

    leaf: SpaceLeaf
    number: int
    logits: slice


class SpaceLayout:
    """Describes how one policy's observations, actions and action masks are stored as arrays.

    `root` is the path to the environment's own observation within the policy's, which for several
    agents holds more. `movers` is the most actions that the policy takes in one step of one
    environment, which exceeds 1 if several agents share it and act at once. `pointers` are the
    actions that pick one element of a variable-size observation.
    """

    def __init__(
        self,
        spaces: EnvSpaces,
        settings: Settings,
        critic_only_keys: Sequence[str] | None = None,
        root: tuple[str, ...] = (),
        movers: int = 1,
    ) -> None:
        if critic_only_keys is None:
            critic_only_keys = settings.network.critic_only_keys
        self.spaces, self.movers, self._settings = spaces, movers, settings
        self.step_keys, self.constraints = settings.step_keys, tuple(settings.constraints)
        self.actions = ActionLayout(spaces.action, settings.network.rescale_actions)
        self.finds_masks = settings.env_options.action_masks and bool(self.actions.segments)
        self.root, mask_path = root, (*root, MASK_KEY) if self.finds_masks else None
        sets = settings.sets
        tables, ordered = self._own_keys(sets.tables), self._ordered_keys(sets)
        if (actor_keys := settings.network.actor_keys) is not None and root:
            actor_keys = [*self._own_keys(actor_keys), AGENT]
        keys = actor_keys, critic_only_keys
        self.observations = ObservationLayout(
            spaces.observation, settings, root, *keys, mask_path, tables, ordered
        )
        if tables and settings.env_options.frame_stack > 1:
            raise PPOError("env_options.frame_stack cannot stack sets.tables. Use network.memory.")
        requested = settings.normalize.observations
        if not isinstance(requested, bool):
            # A central critic's state has no key.
            requested = [
                *self._own_keys(requested),
                *[STATE] * (STATE in critic_only_keys and bool(root)),
            ]
            chosen = self.observations.named(requested, "normalize.observations")
        self.standardized = set(
            self.observations.inputs * requested if isinstance(requested, bool) else chosen
        )
        self.pointers = self.find_pointers(sets.choose_from)

    def _own_keys(self, keys: Sequence[str]) -> list[str]:
        """Translate observation keys in the settings to their keys in this policy's observation.

        A multi-agent policy nests the agent's own observation under a prefix. Keys that its agents
        lack are dropped, since another policy's agents may have them.
        """
        if not self.root:
            return list(keys)
        leaves = leaves_of(self.spaces.observation, "observation")
        keys = [OWN if key == "observation" else f"{OWN}.{key}" for key in keys]
        return [key for key in keys if any(leaf.is_under(key) for leaf in leaves)]

    def _ordered_keys(self, sets: SetOptions) -> list[str]:
        """Return the keys of the `Sequence` observations in which the elements' order matters.

        Each of their elements gets its position as extra features.
        """
        leaves = leaves_of(self.spaces.observation, "observation")
        sequences = [leaf for leaf in leaves if isinstance(leaf.space, SequenceSpace)]
        if sets.ordered is None:
            requested = sets.choose_from or {}
            chosen = self._own_keys(
                [requested] if isinstance(requested, str) else list(requested.values())
            )
            return [leaf.key for leaf in sequences if leaf.key not in chosen]
        # A central critic's state has no key, so it keeps its order unless nothing does.
        of_state = [leaf.key for leaf in sequences if self.root and leaf.is_under(STATE)]
        return self._own_keys(sets.ordered) + of_state * bool(sets.ordered)

    def find_pointers(self, requested: str | Mapping[str, str] | None) -> list[SetChoice]:
        """Return the `Discrete` actions that pick one element of a variable-size observation.

        `requested` is the setting `sets.choose_from`, which names the observation for each action.
        """
        actions, observations = self.actions, self.observations
        choices = {leaf.key: leaf for leaf in actions.leaves if isinstance(leaf.space, Discrete)}
        if isinstance(requested, str):
            if len(choices) != 1 and self._own_keys([requested]):
                raise PPOError(
                    f"sets.choose_from needs one Discrete action, and there is {actions.space}. "
                    "For a Dict action, give a mapping from its keys to sets."
                )
            requested = dict.fromkeys(choices, requested)
        sets = {
            leaf.key: k for leaf, k in observations.set_of.items() if leaf in observations.public
        }
        pointers, starts = [], np.cumsum([0, *actions.segments]).tolist()
        for action, given in (requested or {}).items():
            for key in self._own_keys([given]):
                if action not in choices or key not in sets:
                    raise PPOError(
                        f"sets.choose_from lets {action!r} choose from {given!r}, but the Discrete "
                        f"actions are {list(choices)}, and the sets that the actor sees are "
                        f"{list(sets)}. A padded Box is a set only if sets.tables names it."
                    )
                column = actions.columns[leaf := choices[action]].start
                pointers.append(SetChoice(leaf, sets[key], slice(*starts[column : column + 2])))
        return sorted(pointers, key=lambda pointer: pointer.logits.start)

    @property
    def mapping_for_any_set_size(self) -> np.ndarray:
        """The actions' scale, offset and bounds, with no upper bound on pointer actions.

        A pointer action picks one element of a variable-size observation, and can then pick from
        one of any size.
        """
        mapping = self.actions.mapping.copy()
        for pointer in self.pointers:
            mapping[3, self.actions.columns[pointer.leaf]] = 2**31
        return mapping

    def with_sizes(self, sizes: Mapping[SpaceLeaf, int]) -> "SpaceLayout":
        """Return a copy of this layout in which some `Discrete` actions have other `sizes`."""
        other, space = copy.copy(self), copy.deepcopy(self.actions.space)
        for ours, theirs in zip(self.actions.leaves, leaves_of(space, "action"), strict=True):
            if ours in sizes:
                theirs.space.n = np.int64(sizes[ours])
        other.actions = ActionLayout(space, self._settings.network.rescale_actions)
        other.pointers = other.find_pointers(self._settings.sets.choose_from)
        return other

    def forbid_absent(self, mask: np.ndarray, observations: Observations, row: int) -> None:
        """Mask out the actions that would pick an element that the observation in `row` lacks.

        This applies to actions that pick one element of a variable-size observation. `mask` is
        changed in place.
        """
        for leaf, number, logits in self.pointers:
            indices, own = observations.sets[number][row][:, 0].astype(np.int64), mask[logits]
            if len(indices) and indices[-1] >= len(own):
                raise PPOError(
                    f"{self.observations.sets[number].name} has an element at index {indices[-1]}, "
                    f"past the limit of {leaf.name}, {leaf.space}"
                )
            allowed, own[:] = own[indices], False
            own[indices] = allowed
            if not len(indices):
                name = self.observations.sets[number].name
                raise PPOError(f"{name} is empty, but {leaf.name} must choose from it")

    def mask_in(self, observation: Any) -> Any:
        """Return the action mask in an observation or a batch, the newest if frames are stacked."""
        leaf = self.observations.mask_leaf
        assert leaf is not None
        mask, frame = leaf.pick(observation), leaf.shape[1:]
        if leaf.size == self.actions.n_logits or math.prod(frame) != self.actions.n_logits:
            return mask
        frames: Any = mask if hasattr(mask, "shape") else np.asarray(mask)
        return frames[..., -1, *[slice(None)] * len(frame)]


def require_same(
    ours: EnvSpaces | MultiAgentSpaces,
    theirs: EnvSpaces | MultiAgentSpaces,
    owner: str,
    sets: SetOptions | None = None,
    for_weights: bool = False,
) -> None:
    """Raise unless one policy could serve both its own spaces, `ours`, and `theirs`.

    `owner` names the source of `theirs` in the error. Zero-padded tables that `sets` declares to be
    of variable size, and actions that pick an element of a variable-size observation, may differ in
    size.

    With `for_weights`, networks made for `ours` are to load weights trained for `theirs`. The upper
    bound of an image must then be equal too, because the networks divide by it.
    """
    if isinstance(ours, EnvSpaces) and isinstance(theirs, EnvSpaces):
        for root, own, other in zip(("observation", "action"), ours, theirs, strict=True):
            if _signature(own, root, sets, for_weights) != _signature(
                other, root, sets, for_weights
            ):
                raise PPOError(
                    f"The {root} space of {owner} is {other}, but the policy's is {own}."
                )
        return
    here, there = map(_describe_agents, (ours, theirs))
    if isinstance(ours, EnvSpaces) or isinstance(theirs, EnvSpaces) or here != there:
        raise PPOError(f"The policy is for {here}, but {owner} has {there}.")
    for agent, spaces in ours.agents.items():
        require_same(spaces, theirs.agents[agent], f"{agent} in {owner}", sets, for_weights)
    states = [
        _signature(one, "observation", None, for_weights)
        for one in (ours.state, theirs.state)
        if one is not None
    ]
    if states and states[0] != states[-1]:
        raise PPOError(
            f"The state of {owner} is {theirs.state}, but the central critic's is {ours.state}."
        )


def _describe_agents(spaces: EnvSpaces | MultiAgentSpaces) -> str:
    """Describe an environment's agents for an error message."""
    if isinstance(spaces, EnvSpaces):
        return "one agent"
    return f"{list(spaces.agents)}, who move {'in turns' if spaces.takes_turns else 'at once'}"


def _signature(
    space: Space, root: str, sets: SetOptions | None = None, with_scales: bool = False
) -> list[Any]:
    """Return the properties of a space that a policy depends on, to compare it with another.

    The bounds of a Box of observations are not among them. If `with_scales` is set, an image's
    upper bound is, because the networks divide by it.
    """
    signature: list[Any] = []
    detail: list[Any]
    for leaf in leaves_of(space, root):
        shape, requested = leaf.shape, sets and sets.choose_from
        chooses = isinstance(requested, str) or leaf.key in (requested or ())
        if leaf.varies_in_size:
            kinds = (element_space(leaf.space, of_edges) for of_edges in (False, True))
            detail = [isinstance(leaf.space, Graph), getattr(leaf.space, "stack", None)]
            detail += [None if kind is None else _signature(kind, "element") for kind in kinds]
        elif sets and root == "observation" and any(map(leaf.is_under, sets.tables)):
            shape, detail = shape[1:], []
        elif requested and root == "observation" and leaf.path[-1:] == (MASK_KEY,):
            shape, detail = (), []
        elif root == "action" and chooses and isinstance(leaf.space, Discrete):
            detail = leaf.start.tolist()
        elif not isinstance(leaf.space, Box):
            detail = [type(leaf.space).__name__, leaf.categories.tolist(), leaf.start.tolist()]
        elif root == "action":
            detail = np.array([leaf.space.low, leaf.space.high], np.float64).round(6).tolist()
        else:
            detail = [is_image(leaf), with_scales and is_image(leaf) and leaf.space.high.max()]
        signature.append((leaf.path, shape, detail))
    return signature
