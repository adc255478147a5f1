"""Stores each observation as a row of features, with its images and sets beside it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Graph
from gymnasium.spaces import Sequence as SequenceSpace

from ppo_lightning.envs.spaces.arrays import Array, as_tensor, concatenate, like, zeros
from ppo_lightning.envs.spaces.columns import ColumnLayout
from ppo_lightning.envs.spaces.images import is_camera, is_image, with_channels
from ppo_lightning.envs.spaces.leaves import SpaceLeaf, assemble, leaves_of
from ppo_lightning.envs.spaces.sets import PackedSets, SetLayout
from ppo_lightning.envs.values import read_leaf, require_shape, require_storable, to_numpy
from ppo_lightning.errors import PPOError
from ppo_lightning.settings.options import Settings

# Up to this many columns are stored as float64, which costs little. Environments often return
# float64 under a float32 space.
_FEW_COLUMNS = 256


class Observations(NamedTuple):
    """A batch of observations, split into flat features, images and variable-size sets.

    `features` is [rows, columns]. Each image is [rows, ...], in the environment's own layout and
    dtype. Each of `sets` holds a Sequence, Graph or padded table: as an array of objects, or once
    it is normalised, as `PackedSets`.
    """

    features: Array
    images: tuple[Array, ...] = ()
    sets: tuple[Any, ...] = ()

    def take(self, rows: Any) -> "Observations":
        """Return the observations at `rows`."""
        images = self.images and tuple(image[rows] for image in self.images)
        sets = self.sets and tuple(one[_index_for(one, rows)] for one in self.sets)
        return Observations(self.features[rows], images, sets)

    def put(self, rows: Any, source: "Observations") -> None:
        """Overwrite the observations at `rows` with `source`."""
        for own, other in zip(self.arrays, source.arrays, strict=True):
            own[rows] = like(other, own) if torch.is_tensor(own) else other

    def zero_non_finite(self) -> Array:
        """Overwrite each NaN and infinity with 0, and return flags for the rows that had one."""
        tensors = [as_tensor(array, None) for array in (self.features, *self.images)]
        floats = [tensor for tensor in tensors if tensor.is_floating_point()]
        is_finite = torch.stack([tensor.isfinite().flatten(1).all(1) for tensor in floats]).all(0)
        for tensor in floats:
            tensor.nan_to_num_(0, 0, 0)
        return like(~is_finite, self.features)

    @property
    def arrays(self) -> tuple[Array, ...]:
        return self.features, *self.images, *self.sets

    def with_arrays(self, arrays: Iterable[Array]) -> "Observations":
        """Group a flat list of arrays into features, images and sets, as this batch is grouped."""
        features, *rest = arrays
        return Observations(
            features, *map(tuple, (rest[: len(self.images)], rest[len(self.images) :]))
        )

    @staticmethod
    def join(parts: Sequence["Observations"]) -> "Observations":
        """Concatenate several batches of observations."""
        same = zip(*(part.arrays for part in parts), strict=True)
        return parts[0].with_arrays(map(concatenate, same))

    def to(self, device: torch.device | None) -> "Observations":
        """Return the observations as tensors on `device`.

        With None they stay where they are, and share storage with their source.
        """
        images = self.images and tuple(as_tensor(one, device) for one in self.images)
        sets = self.sets and tuple(
            s.to(device) if isinstance(s, PackedSets) else s for s in self.sets
        )
        return Observations(as_tensor(self.features, device), images, sets)


def _index_for(sets: Any, rows: Any) -> Any:
    """Return the index `rows` in a form that suits a batch of variable-size observations.

    A tensor index is converted if the batch is a NumPy array.
    """
    return to_numpy(rows) if isinstance(sets, np.ndarray) and torch.is_tensor(rows) else rows


def observed_leaves(space: Space, root: tuple[str, ...], frame_stack: int) -> list[SpaceLeaf]:
    """Return an observation space's innermost subspaces, marking those that are frame stacks.

    Only those under the path `root`, the environment's own observation, are stacked.
    """
    return [
        replace(leaf, is_frame_stack=frame_stack > 1 and leaf.path[: len(root)] == root)
        for leaf in leaves_of(space, "observation")
    ]


class ObservationLayout(ColumnLayout):
    """Maps each part of an observation space to flat features, an image or a variable-size set.

    The environment's own observation is at the path `root`. In a multi-agent environment, the
    agent's index and a central critic's state lie beside it. `inputs` are the parts that the
    networks get, and `public` are those of them that the actor may see.
    """

    def __init__(
        self,
        space: Space,
        settings: Settings,
        root: tuple[str, ...],
        actor_keys: Sequence[str] | None,
        critic_only_keys: Sequence[str],
        mask_path: tuple[str, ...] | None,
        tables: Sequence[str],
        ordered: Sequence[str],
    ) -> None:
        self.space = space
        network = settings.network

        def gets_cnn(leaf: SpaceLeaf) -> bool:
            return is_image(leaf) or (network.cameras is not False and is_camera(leaf))

        self.leaves = [
            with_channels(leaf, network.channels) if gets_cnn(leaf) else leaf
            for leaf in observed_leaves(space, root, settings.env_options.frame_stack)
        ]
        masks = [leaf for leaf in self.leaves if leaf.path == mask_path]
        self.mask_leaf = masks[0] if masks else None
        # A mask is not also an input, unless that is asked for or there is no other.
        others = [leaf for leaf in self.leaves if leaf not in masks]
        is_alone = not any(leaf.path[: len(root)] == root for leaf in others)
        self.inputs = self.leaves if is_alone or settings.network.mask_as_input else others
        self.critic_only = self.named(critic_only_keys, "network.critic_only_keys")
        if actor_keys is not None:
            shown = {*self.named(actor_keys, "network.actor_keys")} - {*self.critic_only}
            self.critic_only = [leaf for leaf in self.inputs if leaf not in shown]
        self.public = [leaf for leaf in self.inputs if leaf not in self.critic_only]
        if not sum(leaf.size or leaf.varies_in_size for leaf in self.public):
            raise PPOError(
                f"The actor would observe nothing of {space}. Check the observation space, "
                "network.actor_keys and network.critic_only_keys."
            )
        tabled = self.named(tables, "sets.tables")
        for leaf in tabled:
            if not (isinstance(leaf.space, Box) and len(leaf.shape) == 2):
                raise PPOError(f"sets.tables names {leaf.name}, which is no 2-D Box: {leaf.space}.")
        in_order = self.named(ordered, "sets.ordered")
        for leaf in in_order:
            if not isinstance(leaf.space, SequenceSpace):
                raise PPOError(
                    f"sets.ordered names {leaf.name}, which is no Sequence: {leaf.space}."
                )
        # A graph's edges follow its nodes.
        self.sets = [
            SetLayout(leaf, settings.sets, are_edges, leaf in in_order)
            for leaf in self.inputs
            if leaf.varies_in_size or leaf in tabled
            for are_edges in (False, True)[: 1 + isinstance(leaf.space, Graph)]
        ]
        self.set_of = {one.leaf: k for k, one in enumerate(self.sets) if not one.are_edges}
        fixed = [leaf for leaf in self.inputs if leaf not in self.set_of]
        self.images = [leaf for leaf in fixed if gets_cnn(leaf)]
        super().__init__([leaf for leaf in fixed if leaf not in self.images])
        # The observation's shape if it is already a flat row of features, or else None.
        is_vector = isinstance(space, Box) and space.shape == (self.width,)
        self.vector_shape = (self.width,) if is_vector else None

    def named(self, keys: Sequence[str], setting: str) -> list[SpaceLeaf]:
        """Return the parts of the observation space that the dotted `keys` select.

        Only parts that the networks get count. A key that selects none raises an error that names
        `setting`.
        """
        names = {leaf: leaf.key for leaf in self.inputs}
        matched: set[SpaceLeaf] = set()
        for key in keys:
            found = {leaf for leaf in self.inputs if leaf.is_under(key)}
            if not found:
                raise PPOError(
                    f"{setting} names {key!r}, but the observation has only: "
                    f"{', '.join(names.values())}."
                )
            matched |= found
        return [leaf for leaf in self.inputs if leaf in matched]

    def allocate(self, rows: int, device: torch.device | None = None) -> Observations:
        """Return zeroed storage for `rows` observations.

        A `device` is given for a simulator that works in tensors, whose dtype is that of its space.
        """
        images = (zeros((rows, *leaf.shape), leaf.space.dtype, device) for leaf in self.images)
        is_exact = self.precise.any() or (device is None and self.width <= _FEW_COLUMNS)
        features = zeros((rows, self.width), np.float64 if is_exact else np.float32, device)
        return Observations(features, tuple(images), tuple(one.allocate(rows) for one in self.sets))

    def write(
        self,
        target: Observations,
        rows: int | slice,
        observation: Any,
        batch: tuple[int, ...] = (),
        leaves: Sequence[SpaceLeaf] | None = None,
    ) -> None:
        """Copy one observation into a row, or `batch=(n,)` of them into a slice of rows."""
        if self.is_plain(observation, batch) and type(target.features) is np.ndarray:
            target.features[rows] = observation
            return
        for leaf in self.inputs if leaves is None else leaves:
            if leaf in self.set_of:
                for one, sets in zip(self.sets, target.sets, strict=True):
                    if one.leaf is leaf:
                        one.write(sets, rows, observation, batch)
                continue
            value = read_leaf(leaf, observation, lambda part: like(part, target.features))
            require_shape(leaf, value, batch)
            if leaf not in self.columns:
                require_storable(leaf, value)
                target.images[self.images.index(leaf)][rows] = value
                continue
            value = value.reshape(*batch, leaf.size)
            if leaf in self.starts:
                value = value - like(self.starts[leaf], value)
            target.features[rows, self.columns[leaf]] = value

    def parts_of(self, observations: Observations) -> dict[SpaceLeaf, Array]:
        """Return the values of each input but the sets, in the shape that the environment gives."""
        parts, features = (
            dict(zip(self.images, observations.images, strict=True)),
            observations.features,
        )
        for leaf, columns in self.columns.items():
            part = features[:, columns] + like(leaf.start, features)
            parts[leaf] = part.reshape(len(features), *leaf.shape)
        return parts

    def transformed(
        self, observations: Observations, function: Callable[[Any], Any]
    ) -> Observations:
        """Return a batch of observations after `function` has been applied to them.

        The function gets and returns tensors, nested as the environment gives them.
        """
        if self.sets:
            raise PPOError("Observations that hold a set cannot be transformed.")
        result, count = (
            observations.with_arrays(a.clone() for a in observations.arrays),
            len(observations.features),
        )
        parts = self.parts_of(observations)
        given = assemble(self.space, (parts.get(leaf) for leaf in self.leaves))
        self.write(result, slice(None), function(given), (count,))
        return result

    def batch_in(self, observation: Any) -> tuple[int, ...]:
        """Return the batch shape of a user's input: (n,) for a batch, or () for one observation."""
        leaf = self.public[0]
        if leaf in self.set_of:
            return self.sets[self.set_of[leaf]].batch_in(observation)
        shape = read_leaf(leaf, observation).shape
        return shape[: len(shape) > len(leaf.shape)]

    def is_plain(self, observation: Any, batch: tuple[int, ...]) -> bool:
        """Return whether `observation` is an array that can be stored as features unchanged."""
        is_numbers = type(observation) is np.ndarray and observation.dtype.kind in "biuf"
        return is_numbers and bool(self.vector_shape) and observation.shape == (*batch, self.width)

    def find_fault(self, observations: Observations) -> tuple[int, str] | None:
        """Find the first observation with a NaN, an infinity or an invalid category.

        Return its row and what is wrong, or None. Variable-size parts are not checked here, because
        each is checked as it is written.
        """
        faults = [fault] if (fault := self.find_unusable(observations.features)) else []
        for leaf, image in zip(self.images, observations.images, strict=True):
            if leaf.space.dtype.kind == "f":
                finite = torch.as_tensor(image).isfinite().flatten(1).all(1)
                if not finite.all():
                    faults.append((int(finite.int().argmin()), f"{leaf.name} holds NaN or inf"))
        return min(faults, default=None)
