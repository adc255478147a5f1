"""The networks with their statistics, shared by training, evaluation, checkpoints and export."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ppo_lightning.algorithm.moments import Moments, moments_of, pool, return_scale
from ppo_lightning.envs.spaces.layout import SpaceLayout
from ppo_lightning.envs.spaces.observations import Observations
from ppo_lightning.envs.spaces.sets import PackedSets
from ppo_lightning.policy.distributions import ActionHead, Distribution
from ppo_lightning.policy.inputs import ObservationNester
from ppo_lightning.policy.memory import SequenceIndex
from ppo_lightning.policy.networks import Network, build_networks, weight_signature
from ppo_lightning.policy.normalization import ObservationNormalizer, RunningMoments
from ppo_lightning.policy.sets import PointerHead, unpack
from ppo_lightning.settings.options import Settings


class Policy(nn.Module):
    """`inputs` are normalised observations. A row of `states` is the actor's, then the critic's."""

    trained_with_masks: Tensor

    def __init__(self, layout: SpaceLayout, settings: Settings) -> None:
        super().__init__()
        self.layout, self.settings = layout, settings
        head = ActionHead(layout.actions, settings.network)
        pointing = PointerHead(layout, head.width, settings.sets.hidden_size)
        self.actor, self.critic = build_networks(layout, settings, pointing.width)
        self.pointing = pointing if layout.pointers else None
        self.head, self.first_signature = head, weight_signature(self.actor)
        self.nested = ObservationNester(layout.observations, layout.observations.inputs)
        # A network of the user's may look integers up, unless they have named what to standardise.
        observations = layout.observations
        may_index = settings.network.has_own_parts and settings.normalize.observations is True
        chosen = np.zeros(observations.width, bool)
        for leaf, columns in observations.columns.items():
            chosen[columns] = observations.continuous[columns] & (leaf in layout.standardized)
        indices = np.flatnonzero(observations.integers & may_index)
        self.observation_statistics = ObservationNormalizer(chosen, indices, observations.precise)
        # A set's elements share theirs.
        self.set_statistics = nn.ModuleList(
            ObservationNormalizer(
                one.continuous & (one.leaf in layout.standardized), indices[:0], one.precise
            )
            for one in observations.sets
        )
        self.return_statistics = RunningMoments(1)
        self.register_buffer("trained_with_masks", torch.tensor(False))
        self.state_size = self.actor.state_size + self.critic.state_size
        self._shares_encoder = settings.network.share_encoder
        self._scales_rewards = settings.normalize.rewards

    @property
    def device(self) -> torch.device:
        return self.actor.log_std.device

    @property
    def is_frozen(self) -> bool:
        """Whether the actor is, so that nothing may change how it acts."""
        return not any(p.requires_grad and p.numel() for p in self.actor.parameters())

    @property
    def mixes_its_batch(self) -> bool:
        """Whether a row's action can depend on the other rows, if only by rounding.

        A user's distribution draws for them all from one generator.
        """
        return self.head.has_own_distribution or bool(self.layout.observations.sets)

    @property
    def all_statistics(self) -> list[Any]:
        return [self.observation_statistics, *self.set_statistics]

    def moments_of(self, raw: Observations) -> list[Moments | None]:
        """For each of `all_statistics`. A set may have had no element."""
        rows = [raw.features] + [
            PackedSets.of(sets, one).table[:, one.n_links :]
            for sets, one in zip(raw.sets, self.layout.observations.sets, strict=True)
        ]
        return [moments_of(torch.as_tensor(one)) if len(one) else None for one in rows]

    def resized(self, layout: SpaceLayout) -> "Policy":
        """With the same networks, for actions that pick from sets of other sizes."""
        settings = self.settings
        # Only what has no weights is copied.
        kept = (self.actor, self.critic, self.nested, self.layout, *self.all_statistics)
        other = copy.deepcopy(self, {id(part): part for part in kept})
        other.layout, other.head = (
            layout,
            ActionHead(layout.actions, settings.network).to(self.device),
        )
        if self.pointing:
            other.pointing = PointerHead(layout, other.head.width, settings.sets.hidden_size)
        return other

    def with_room_for(self, raw: Observations, flags: int = 0) -> "Policy":
        """One whose actions reach every place in those sets. A lone action has a mask's `flags`."""
        layout, sizes = self.layout, {}
        for leaf, number, _ in layout.pointers:
            places = [int(one[-1, 0]) + 1 for one in raw.sets[number] if len(one)]
            if (size := max([*places, flags * (len(layout.actions.segments) == 1)])) > leaf.space.n:
                sizes[leaf] = size
        return self.resized(layout.with_sizes(sizes)) if sizes else self

    def reward_scale(self, incoming: Moments | None = None) -> float:
        """The critic's unit of reward, counting the returns of an `incoming` rollout as well."""
        if not self._scales_rewards:
            return 1.0
        moments = self.return_statistics.moments
        return return_scale(pool(moments, incoming) if incoming else moments)

    def normalize(self, observations: Observations) -> Observations:
        return self._normalize(self.all_statistics, observations)

    def _normalize(self, statistics: list[Any], raw: Observations) -> Observations:
        packed = []
        for sets, one, own in zip(
            raw.sets, self.layout.observations.sets, statistics[1:], strict=True
        ):
            table, *places = vars(PackedSets.of(sets, one)).values()
            links, features = np.split(table, [one.n_links], 1)
            packed.append(PackedSets(np.hstack([links, own(features)], dtype=np.float32), *places))
        return Observations(statistics[0].forward(raw.features), raw.images, tuple(packed))

    def presenter(self) -> Callable[[Observations], Any]:
        """From raw observations to a user's code, under the statistics as they are now."""
        return functools.partial(self._present, [*map(copy.copy, self.all_statistics)])

    def _present(self, statistics: list[Any], raw: Observations) -> Any:
        """Float tensors, nested like the space. A lone Box is flat."""
        nested = self.nested(self._unpacked(self._normalize(statistics, raw.to(self.device))))
        return nested.flatten(1) if isinstance(nested, Tensor) and not raw.images else nested

    def _unpacked(self, inputs: Observations) -> Observations:
        is_packed = inputs.sets and isinstance(inputs.sets[0], PackedSets)
        return unpack(inputs.to(self.device), self.layout.observations) if is_packed else inputs

    def forward(
        self,
        inputs: Observations,
        masks: Tensor | None,
        states: Tensor | None,
        sequences: SequenceIndex | None = None,
    ) -> tuple[Distribution, Tensor]:
        """pi(.|s) and V(s)."""
        outputs, values = self.outputs(inputs, states, sequences)
        return self.head(outputs, self.actor.log_std, masks), values

    def outputs(
        self, inputs: Observations, states: Tensor | None, sequences: SequenceIndex | None
    ) -> tuple[Tensor, Tensor]:
        """The same, with the actor's outputs in place of their distribution."""
        encoded = self._encode(inputs := self._unpacked(inputs))
        outputs, _ = self._actor_outputs(inputs, encoded, states, sequences)
        return outputs, self._values(inputs, encoded, states, sequences)

    def values(self, inputs: Observations, states: Tensor | None) -> Tensor:
        inputs = self._unpacked(inputs)
        return self._values(inputs, self._encode(inputs) if self._shares_encoder else None, states)

    def act(
        self,
        inputs: Observations,
        masks: Tensor | None,
        states: Tensor | None,
        sequences: SequenceIndex | None = None,
    ) -> tuple[Distribution, Tensor | None]:
        """pi(.|s) and the next states. Given the actor's state alone, the critic is not run."""
        outputs, next_states = self.step(inputs, states, sequences)
        return self.head(outputs, self.actor.log_std, masks), next_states

    def step(
        self, inputs: Observations, states: Tensor | None, sequences: SequenceIndex | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The same, with the actor's outputs in place of their distribution."""
        encoded = self._encode(inputs := self._unpacked(inputs))
        outputs, next_states = self._actor_outputs(inputs, encoded, states, sequences)
        if states is not None and states.shape[1] > self.actor.state_size:
            assert self.critic.memory is not None and next_states is not None
            features = self.critic_features(inputs, encoded)
            _, critic_states = self.critic.memory(features, states[:, self.actor.state_size :])
            next_states = torch.cat([next_states, critic_states], 1)
        return outputs, next_states

    def queries(self, inputs: Observations, states: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """What the actor's body gives before any `pointing`, and the actor's next states."""
        features = self._encode(inputs)
        if self.actor.memory is not None:
            features, states = self.actor.memory(features, states)
        return self.actor(features).flatten(1), states

    def _encode(self, inputs: Observations) -> Tensor:
        encoder = self.actor.encoder
        assert encoder is not None
        return encoder(inputs)

    def _actor_outputs(
        self,
        inputs: Observations,
        features: Tensor,
        states: Tensor | None,
        sequences: SequenceIndex | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        if self.actor.memory is not None and states is not None:
            own = states[:, : self.actor.state_size]
            features, states = self.actor.memory(features, own, sequences)
        if self.pointing is None:
            return _outputs(self.actor, features), states
        outputs = self.actor(features).flatten(1)
        return _precise(self.pointing(outputs, inputs, self.actor.scorers)), states

    def critic_features(self, inputs: Observations, encoded: Tensor | None) -> Tensor:
        if self.critic.encoder is None:
            assert encoded is not None
            return encoded
        own = self.critic.encoder(inputs)
        return torch.cat([encoded, own], 1) if self._shares_encoder and encoded is not None else own

    def _values(
        self,
        inputs: Observations,
        encoded: Tensor | None,
        states: Tensor | None,
        sequences: SequenceIndex | None = None,
    ) -> Tensor:
        features = self.critic_features(inputs, encoded)
        if self.critic.memory is not None and states is not None:
            features, _ = self.critic.memory(
                features, states[:, self.actor.state_size :], sequences
            )
        return _outputs(self.critic, features).squeeze(1)


def _outputs(network: Network, features: Tensor) -> Tensor:
    """[batch, outputs]."""
    outputs = network(features)
    return _precise(outputs if outputs.ndim == 2 else outputs.reshape(outputs.shape[0], -1))


def _precise(outputs: Tensor) -> Tensor:
    """In at least float32: ratios and targets need more digits than bf16 has."""
    return outputs if outputs.dtype == torch.float64 else outputs.float()
