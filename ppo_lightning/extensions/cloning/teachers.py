"""Teachers, which say what to do in the states of a student's rollout: a policy or a function."""

from collections.abc import Callable, Mapping
from operator import itemgetter
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from ppo_lightning.checkpoint.content import stored_spaces
from ppo_lightning.checkpoint.file import read_checkpoint
from ppo_lightning.checkpoint.migrations import SECTION, upgrade
from ppo_lightning.checkpoint.policies import CUSTOM_PARTS, stored_policies
from ppo_lightning.envs.spaces.arrays import like
from ppo_lightning.envs.spaces.layout import SpaceLayout, require_same
from ppo_lightning.envs.spaces.leaves import EnvSpaces, SpaceLeaf, assemble
from ppo_lightning.envs.spaces.observations import Observations
from ppo_lightning.envs.values import to_numpy
from ppo_lightning.errors import PPOError
from ppo_lightning.policy.modes import evaluating
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.rollout import Rollout
from ppo_lightning.settings.logged_steps import TeacherSnapshot
from ppo_lightning.settings.options import Settings
from ppo_lightning.torch_private import tree_map_only

_CHUNK_SIZE = 4096


class Teacher(Protocol):
    """Labels a student's samples with the actions that it would have taken."""

    def label(self, rollout: Rollout, carried: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return an action for each sample, in the student's encoding, and what to carry on.

        `carried` is that second result from the rollout before: a recurrent teacher's states.
        """


def is_teacher(given: Any) -> bool:
    """Return whether `demonstrations` is a trained policy: a module, a checkpoint or a run."""
    if isinstance(given, str):
        return given.endswith(".ckpt") or Path(given).expanduser().is_dir()
    return isinstance(given, TeacherSnapshot)


def checkpoint_of(given: str | TeacherSnapshot) -> dict[str, Any]:
    """Return as much of a teacher's checkpoint as its policy needs, for the student to store."""
    whole = given.checkpoint if isinstance(given, TeacherSnapshot) else read_checkpoint(given)
    if not isinstance(stored_spaces(whole), EnvSpaces):
        raise PPOError("The teacher in demonstrations controls several agents, and not one.")
    section = {key: whole[SECTION][key] for key in ("format_version", "spaces", "precision")}
    weights = {k: v for k, v in whole["state_dict"].items() if k.startswith("policy.")}
    return {
        "hyper_parameters": whole["hyper_parameters"],
        "state_dict": weights,
        SECTION: section | {"run": {"seed": 0}},
    }


def policy_of(checkpoint: dict[str, Any], settings: Settings) -> Policy:
    """Rebuild a teacher's policy. A network of the user's own must come from a given module."""
    upgrade(checkpoint)
    given = settings.demonstrations
    network = given.network if isinstance(given, TeacherSnapshot) else settings.network
    for name in CUSTOM_PARTS:
        is_custom = isinstance(checkpoint["hyper_parameters"]["network"][name], Mapping)
        if is_custom and isinstance(getattr(network, name), str | None):
            raise PPOError(
                f"The teacher has your own network.{name}, which is never imported unasked. Load "
                "it with PPOModule.load_from_checkpoint, and give that module as demonstrations."
            )
    (policy,) = stored_policies(checkpoint, Settings(network=network))[1].values()
    return policy


def with_the_teachers_keys(settings: Settings) -> Settings:
    """Keep the ignored observation keys that a teacher needs, and hide them from the actor."""
    ignored = settings.env_options.ignore_keys
    if not (ignored and is_teacher(settings.demonstrations)):
        return settings
    seen = policy_of(checkpoint_of(settings.demonstrations), settings).layout.observations.public
    needed = [key for key in ignored if any(leaf.is_under(key) for leaf in seen)]
    changes = {
        "env_options.ignore_keys": [key for key in ignored if key not in needed],
        "network.critic_only_keys": [*settings.network.critic_only_keys, *needed],
    }
    return settings.changed(changes) if needed else settings


class PolicyTeacher:
    """Labels a rollout with a trained policy's most likely actions.

    It reads its own observation keys from the student's rollout, including those that only the
    student's critic sees.
    """

    def __init__(self, policy: Policy, student: Policy) -> None:
        self._policy, self._student = policy.to(student.device), student.layout
        theirs, ours = policy.layout, student.layout
        require_same(
            EnvSpaces(ours.spaces.observation, ours.spaces.action),
            EnvSpaces(ours.spaces.observation, theirs.spaces.action),
            "the teacher",
        )
        self._own_leaf = {leaf: self._find(leaf) for leaf in theirs.observations.public}

    def _find(self, wanted: SpaceLeaf) -> SpaceLeaf:
        """Return the part of the student's observation that is the teacher's `wanted`, or raise."""
        theirs, ours = self._policy.layout.observations, self._student.observations

        def form(layout: Any, leaf: SpaceLeaf) -> Any:
            widths = [one.empty.shape for one in layout.sets if one.leaf is leaf]
            return leaf.path, leaf.shape, type(leaf.space), leaf in layout.images, widths

        for leaf in ours.inputs:
            if form(ours, leaf) == form(theirs, wanted):
                return leaf
        raise PPOError(
            f"The teacher sees {wanted.name}, {wanted.space}, which the student's observation "
            f"lacks: it is {ours.space}. Train both in one environment, and hide keys from the "
            "student with network.actor_keys."
        )

    def _inputs(self, raw: Observations) -> Observations:
        """Return the student's raw observations as the teacher's normalised inputs."""
        theirs, ours = self._policy.layout.observations, self._student.observations
        blank = theirs.allocate(0)
        features = raw.features.new_zeros((len(raw.features), theirs.width))
        # What only the teacher's critic saw is never read, so it stays blank.
        images, sets = list(blank.images), [one.allocate(len(features)) for one in theirs.sets]
        for leaf, own in self._own_leaf.items():
            if leaf in theirs.columns:
                features[:, theirs.columns[leaf]] = raw.features[:, ours.columns[own]]
            elif leaf in theirs.images:
                images[theirs.images.index(leaf)] = raw.images[ours.images.index(own)]
            else:
                count, start = sum(one.leaf is leaf for one in theirs.sets), theirs.set_of[leaf]
                sets[start : start + count] = raw.sets[ours.set_of[own] :][:count]
        inputs = self._policy.normalize(Observations(features, tuple(images), tuple(sets)))
        return inputs.to(features.device)

    @torch.no_grad()
    def label(self, rollout: Rollout, carried: Tensor | None) -> tuple[Tensor, Tensor | None]:
        policy, grid, labels = self._policy, rollout.reward_grid, torch.zeros_like(rollout.actions)

        def act(rows: Any, states: Tensor | None) -> Any:
            masks = None if rollout.masks is None else rollout.masks[rows]
            inputs = self._inputs(rollout.observations.take(rows))
            distribution, states = policy.act(inputs, masks, states)
            labels[rows] = distribution.mode().to(labels)
            return states

        with evaluating(policy):
            if not (size := policy.actor.state_size):
                for start in range(0, rollout.n_samples, _CHUNK_SIZE):
                    act(slice(start, min(start + _CHUNK_SIZE, rollout.n_samples)), None)
                return self._in_the_students_units(labels), None
            states = torch.zeros(grid.valid.shape[1], size, device=labels.device)
            if carried is not None and carried.shape == states.shape:
                states.copy_(carried)
            # The samples are ordered by environment, and then by time.
            rows = (grid.valid.T.cumsum() - 1).reshape(grid.valid.T.shape).T
            for valid, first, own_rows in zip(grid.valid, grid.first, rows, strict=True):
                states *= like(~first[:, None], states)
                if len(envs := like(np.flatnonzero(valid), states)):
                    states[envs] = act(like(own_rows[valid], states), states[envs]).to(states)
        return self._in_the_students_units(labels), states.cpu()

    def _in_the_students_units(self, labels: Tensor) -> Tensor:
        """Clip the teacher's actions as the environment would, and encode them as the student's."""
        theirs, ours = self._policy.layout.actions, self._student.actions
        own_mapping, (scale, offset, *_) = (
            like(one.mapping, labels).to(labels) for one in (theirs, ours)
        )
        return (theirs.to_env_actions(labels, own_mapping) - offset) / scale.where(scale != 0, 1)


class FunctionTeacher:
    """Labels a rollout by calling a function on each observation, one trajectory after another."""

    def __init__(self, function: Callable[[Any], Any], layout: SpaceLayout) -> None:
        self._function, self._layout = function, layout

    @staticmethod
    def can_serve(layout: SpaceLayout, settings: Settings) -> bool:
        """Return whether a rollout holds all that the environment showed, to give it back."""
        mask = layout.observations.mask_leaf
        is_mask_whole = mask is None or mask.size == layout.actions.n_logits
        return is_mask_whole and not (layout.observations.sets or settings.env_options.ignore_keys)

    def label(self, rollout: Rollout, carried: Tensor | None) -> tuple[Tensor, Tensor | None]:
        layout, actions, count = self._layout.observations, self._layout.actions, rollout.n_samples
        parts = layout.parts_of(rollout.observations.take(slice(count)))
        if layout.mask_leaf and rollout.masks is not None:
            parts[layout.mask_leaf] = rollout.masks.reshape(count, *layout.mask_leaf.shape)
        arrays = (to_numpy(parts[leaf]).astype(leaf.space.dtype) for leaf in layout.leaves)
        batch = assemble(layout.space, arrays)
        labels = np.zeros((count, actions.width))
        for row in range(count):
            action = self._function(tree_map_only(np.ndarray, itemgetter(row), batch))
            try:
                labels[row] = actions.env_actions_of(action, 1)[0].clip(*actions.mapping[2:])
            except PPOError as error:
                raise PPOError(f"In a result of the demonstrations' function, {error}") from None
        encoded = actions.encode(actions.decode(labels), count)
        masks = None if rollout.masks is None else to_numpy(rollout.masks)
        if masks is not None and not actions.are_allowed(encoded, masks).all():
            raise PPOError("The demonstrations' function chose an action that the mask forbids.")
        return like(encoded, rollout.actions).to(rollout.actions), None
