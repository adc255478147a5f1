"""`Policy`: the actor-critic that training, evaluation, checkpoints and export all share."""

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
from ppo_lightning.policy.shortcut import NumpyShortcut
from ppo_lightning.settings.options import Settings


class Policy(nn.Module):
    """An actor and a critic, with their action head and their normalisation statistics.

    In its methods, `raw` means observations before normalisation, and `inputs` means observations
    after it. A row of `states` is the actor's hidden state followed by the critic's.
    """

    trained_with_masks: Tensor

    def __init__(self, layout: SpaceLayout, settings: Settings) -> None:
        super().__init__()
        self.layout, self.settings = layout, settings
        head = ActionHead(layout.actions, settings.network)
        pointing = PointerHead(layout, head.width, settings.sets.hidden_size)
        self.actor, self.critic = build_networks(layout, settings, pointing.width)
        self.pointing = pointing if layout.pointers else None
        self.head, self.initial_weight_signature = head, weight_signature(self.actor)
        self.nested = ObservationNester(layout.observations, layout.observations.inputs)
        # A user's network may use integers as indices, so they stay raw unless keys are listed.
        observations = layout.observations
        may_index = settings.network.has_custom_modules and settings.normalize.observations is True
        chosen = np.zeros(observations.width, bool)
        for leaf, columns in observations.columns.items():
            chosen[columns] = observations.continuous[columns] & (leaf in layout.standardized)
        indices = np.flatnonzero(observations.integers & may_index)
        self.observation_statistics = ObservationNormalizer(chosen, indices, observations.precise)
        # All the elements of a set share one normaliser.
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
        self.actor_shortcut, self.critic_shortcut = NumpyShortcut(False), NumpyShortcut(True)

    @property
    def device(self) -> torch.device:
        return self.actor.log_std.device

    @property
    def is_frozen(self) -> bool:
        """Whether the actor has no trainable parameter, so nothing may change how it acts."""
        return not any(p.requires_grad and p.numel() for p in self.actor.parameters())

    @property
    def actions_depend_on_batch(self) -> bool:
        """Whether one row's action can depend on the other rows of the batch, if only by rounding.

        That is so with set observations, and with a user's distribution, which samples all rows
        from one random number generator.
        """
        return self.head.has_custom_distribution or bool(self.layout.observations.sets)

    @property
    def all_statistics(self) -> list[Any]:
        """The observation normalisers: the one for the flat features, then one for each set."""
        return [self.observation_statistics, *self.set_statistics]

    def moments_of(self, raw: Observations) -> list[Moments | None]:
        """Return the moments of raw observations, for each normaliser in `all_statistics`.

        An entry is None if there are no rows for it, as when a set had no elements.
        """
        rows = [raw.features] + [
            PackedSets.of(sets, one).table[:, one.n_links :]
            for sets, one in zip(raw.sets, self.layout.observations.sets, strict=True)
        ]
        return [moments_of(torch.as_tensor(one)) if len(one) else None for one in rows]

    def resized(self, layout: SpaceLayout) -> "Policy":
        """Return a policy with the same networks, for actions that pick from sets of other sizes.

        The weights and the observation statistics are shared with this policy.
        """
        settings = self.settings
        # These parts are shared, so that only what has no weights is copied.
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
        """Return a policy whose actions can pick every element of the sets in `raw`.

        That is this policy, or a `resized` one if a set has more elements than the action has
        categories. If the action has a single discrete part, it also gets at least `flags`
        categories, the length of the user's action mask.
        """
        layout, sizes = self.layout, {}
        for leaf, number, _ in layout.pointers:
            places = [int(one[-1, 0]) + 1 for one in raw.sets[number] if len(one)]
            if (size := max([*places, flags * (len(layout.actions.segments) == 1)])) > leaf.space.n:
                sizes[leaf] = size
        return self.resized(layout.with_sizes(sizes)) if sizes else self

    @property
    def has_seen_rewards(self) -> bool:
        """Whether training has seen a nonzero reward. Until then, `reward_scale` is just 1."""
        moments = self.return_statistics.moments
        return bool(moments.samples and (moments.mean[0] or moments.variance[0]))

    def reward_scale(self, incoming: Moments | None = None) -> float:
        """Return the number that rewards are divided by, which is the unit of the critic's values.

        `incoming` holds the moments of a new rollout's returns, which are counted but not stored.
        The scale is 1 if `normalize.rewards` is off.
        """
        if not self._scales_rewards:
            return 1.0
        moments = self.return_statistics.moments
        return return_scale(pool(moments, incoming) if incoming else moments)

    def normalize(self, observations: Observations) -> Observations:
        """Return raw observations normalised with the current statistics, which do not change."""
        return self._normalize(self.all_statistics, observations)

    def _normalize(self, statistics: list[Any], raw: Observations) -> Observations:
        """Normalise the flat features and set elements with `statistics`. Images are unchanged."""
        packed = []
        for sets, set_layout, normalizer in zip(
            raw.sets, self.layout.observations.sets, statistics[1:], strict=True
        ):
            table, *places = vars(PackedSets.of(sets, set_layout)).values()
            links, features = table[:, : set_layout.n_links], table[:, set_layout.n_links :]
            packed.append(
                PackedSets(np.hstack([links, normalizer(features)], dtype=np.float32), *places)
            )
        return Observations(statistics[0].forward(raw.features), raw.images, tuple(packed))

    def presenter(self) -> Callable[[Observations], Any]:
        """Return a function that converts raw observations to the form that the user's code gets.

        The function normalises with a snapshot of the current statistics, so later updates do not
        affect it.
        """
        return functools.partial(self._present, [*map(copy.copy, self.all_statistics)])

    def _present(self, statistics: list[Any], raw: Observations) -> Any:
        """Normalise `raw` with `statistics`, and return float tensors nested like the space.

        An observation that is a single Box, and no image, is flattened to [batch, features].
        """
        nested = self.nested(self._unpacked(self._normalize(statistics, raw.to(self.device))))
        return nested.flatten(1) if isinstance(nested, Tensor) and not raw.images else nested

    def _unpacked(self, inputs: Observations) -> Observations:
        """Return `inputs` with any `PackedSets` converted to `SetElements`, for the encoders."""
        is_packed = inputs.sets and isinstance(inputs.sets[0], PackedSets)
        return unpack(inputs.to(self.device), self.layout.observations) if is_packed else inputs

    def forward(
        self,
        inputs: Observations,
        masks: Tensor | None,
        states: Tensor | None,
        sequences: SequenceIndex | None = None,
    ) -> tuple[Distribution, Tensor]:
        """Return the action distribution pi(.|s) and the values V(s)."""
        outputs, values = self.outputs(inputs, states, sequences)
        return self.head(outputs, self.actor.log_std, masks), values

    def outputs(
        self, inputs: Observations, states: Tensor | None, sequences: SequenceIndex | None
    ) -> tuple[Tensor, Tensor]:
        """Return the actor's raw outputs, such as logits and means, and the values V(s)."""
        encoded = self._encode(inputs := self._unpacked(inputs))
        outputs, _ = self._actor_outputs(inputs, encoded, states, sequences)
        return outputs, self._values(inputs, encoded, states, sequences)

    def values(self, inputs: Observations, states: Tensor | None) -> Tensor:
        """Return the critic's values V(s), in units of scaled reward."""
        inputs = self._unpacked(inputs)
        return self._values(inputs, self._encode(inputs) if self._shares_encoder else None, states)

    def act(
        self,
        inputs: Observations,
        masks: Tensor | None,
        states: Tensor | None,
        sequences: SequenceIndex | None = None,
    ) -> tuple[Distribution, Tensor | None]:
        """Return the action distribution pi(.|s) and the next hidden states.

        If `states` holds only the actor's hidden state, no part of the critic is run.
        """
        outputs, next_states = self.step(inputs, states, sequences)
        return self.head(outputs, self.actor.log_std, masks), next_states

    def step(
        self, inputs: Observations, states: Tensor | None, sequences: SequenceIndex | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the actor's raw outputs, such as logits and means, and the next hidden states.

        The critic's hidden state is advanced too if `states` includes it.
        """
        encoded = self._encode(inputs := self._unpacked(inputs))
        outputs, next_states = self._actor_outputs(inputs, encoded, states, sequences)
        if states is not None and states.shape[1] > self.actor.state_size:
            assert self.critic.memory is not None and next_states is not None
            features = self.critic_features(inputs, encoded)
            _, critic_states = self.critic.memory(features, states[:, self.actor.state_size :])
            next_states = torch.cat([next_states, critic_states], 1)
        return outputs, next_states

    def queries(self, inputs: Observations, states: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return the outputs of the actor's body, and the actor's next hidden states.

        The `PointerHead` is not applied, so an action that picks from a set still has its query
        vector in place of its logits.
        """
        features = self._encode(inputs)
        if self.actor.memory is not None:
            features, states = self.actor.memory(features, states)
        return self.actor(features).flatten(1), states

    def _encode(self, inputs: Observations) -> Tensor:
        """Return the features of the actor's encoder."""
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
        """Return the actor's outputs and next hidden states, from its encoder's `features`."""
        if self.actor.memory is not None and states is not None:
            actor_states = states[:, : self.actor.state_size]
            features, states = self.actor.memory(features, actor_states, sequences)
        if self.pointing is None:
            return _body_outputs(self.actor, features), states
        outputs = self.actor(features).flatten(1)
        return _at_least_float32(self.pointing(outputs, inputs, self.actor.scorers)), states

    def critic_features(self, inputs: Observations, encoded: Tensor | None) -> Tensor:
        """Return the features that enter the critic's recurrent layer, or else its body.

        They come from the critic's own encoder, from the actor's (`encoded`) if the encoder is
        shared, or from both.
        """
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
        """Return the critic's values V(s) for normalised observations.

        `encoded` holds the features from the actor's encoder, in case the critic shares it.
        """
        features = self.critic_features(inputs, encoded)
        if self.critic.memory is not None and states is not None:
            features, _ = self.critic.memory(
                features, states[:, self.actor.state_size :], sequences
            )
        return _body_outputs(self.critic, features).squeeze(1)


def _body_outputs(network: Network, features: Tensor) -> Tensor:
    """Run a network's body, and return the result as [batch, outputs] in at least float32."""
    outputs = network(features)
    return _at_least_float32(
        outputs if outputs.ndim == 2 else outputs.reshape(outputs.shape[0], -1)
    )


def _at_least_float32(outputs: Tensor) -> Tensor:
    """Cast outputs to at least float32: ratios and value targets need more digits than bf16 has."""
    return outputs if outputs.dtype == torch.float64 else outputs.float()
