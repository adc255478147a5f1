"""The networks with their statistics, shared by training, evaluation, checkpoints and export."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ppo_lightning.algorithm.moments import Moments, pool, return_scale
from ppo_lightning.envs.layout import Layout
from ppo_lightning.envs.observations import Observations
from ppo_lightning.policy.distributions import ActionHead, Distribution
from ppo_lightning.policy.encoders import Nested
from ppo_lightning.policy.memory import Sequences
from ppo_lightning.policy.networks import Network, build_networks, weight_signature
from ppo_lightning.policy.normalization import ObservationNormalizer, RunningMoments
from ppo_lightning.settings.options import Settings


class Policy(nn.Module):
    """`inputs` are normalised observations. A row of `states` is the actor's, then the critic's."""

    trained_with_masks: Tensor

    def __init__(self, layout: Layout, settings: Settings) -> None:
        super().__init__()
        self.layout = layout
        head = ActionHead(layout.actions, settings.network)
        self.actor, self.critic = build_networks(layout, settings.network, head.width)
        self.head, self.first_signature = head, weight_signature(self.actor)
        self.nested = Nested(layout.observations, layout.observations.inputs)
        # A network of the user's may look integers up, unless they have named what to standardise.
        observations = layout.observations
        may_index = settings.network.has_own_parts and settings.normalize.observations is True
        self.observation_statistics = ObservationNormalizer(
            layout.standardized,
            np.flatnonzero(observations.integers & may_index),
            observations.precise,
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

    def reward_scale(self, incoming: Moments | None = None) -> float:
        """The critic's unit of reward, counting the returns of an `incoming` rollout as well."""
        if not self._scales_rewards:
            return 1.0
        moments = self.return_statistics.moments
        return return_scale(pool(moments, incoming) if incoming else moments)

    def normalize(self, observations: Observations) -> Observations:
        return Observations(self.observation_statistics(observations.features), observations.images)

    def presenter(self) -> Callable[[Observations], Any]:
        """From raw observations to a user's code, under the statistics as they are now."""
        return functools.partial(self._present, copy.copy(self.observation_statistics))

    def _present(self, statistics: ObservationNormalizer, raw: Observations) -> Any:
        """Float tensors, nested like the space. A lone Box is flat."""
        features, images = raw.to(self.device)
        nested = self.nested(Observations(statistics(features), images))
        return nested.flatten(1) if isinstance(nested, Tensor) and not images else nested

    def forward(
        self,
        inputs: Observations,
        masks: Tensor | None,
        states: Tensor | None,
        sequences: Sequences | None = None,
    ) -> tuple[Distribution, Tensor]:
        """pi(.|s) and V(s)."""
        outputs, values = self.outputs(inputs, states, sequences)
        return self.head(outputs, self.actor.log_std, masks), values

    def outputs(
        self, inputs: Observations, states: Tensor | None, sequences: Sequences | None
    ) -> tuple[Tensor, Tensor]:
        """The same, with the actor's outputs in place of their distribution."""
        encoded = self._encode(inputs)
        outputs, _ = self._actor_outputs(encoded, states, sequences)
        return outputs, self._values(inputs, encoded, states, sequences)

    def values(self, inputs: Observations, states: Tensor | None) -> Tensor:
        return self._values(inputs, self._encode(inputs) if self._shares_encoder else None, states)

    def act(
        self, inputs: Observations, masks: Tensor | None, states: Tensor | None
    ) -> tuple[Distribution, Tensor | None]:
        """pi(.|s) and the next states. Given the actor's state alone, the critic is not run."""
        outputs, next_states = self.step(inputs, states)
        return self.head(outputs, self.actor.log_std, masks), next_states

    def step(self, inputs: Observations, states: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The same, with the actor's outputs in place of their distribution."""
        encoded = self._encode(inputs)
        outputs, next_states = self._actor_outputs(encoded, states)
        if states is not None and states.shape[1] > self.actor.state_size:
            assert self.critic.memory is not None and next_states is not None
            features = self.critic_features(inputs, encoded)
            _, critic_states = self.critic.memory(features, states[:, self.actor.state_size :])
            next_states = torch.cat([next_states, critic_states], 1)
        return outputs, next_states

    def _encode(self, inputs: Observations) -> Tensor:
        encoder = self.actor.encoder
        assert encoder is not None
        return encoder(inputs)

    def _actor_outputs(
        self, features: Tensor, states: Tensor | None, sequences: Sequences | None = None
    ) -> tuple[Tensor, Tensor | None]:
        if self.actor.memory is not None and states is not None:
            own = states[:, : self.actor.state_size]
            features, states = self.actor.memory(features, own, sequences)
        return _outputs(self.actor, features), states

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
        sequences: Sequences | None = None,
    ) -> Tensor:
        features = self.critic_features(inputs, encoded)
        if self.critic.memory is not None and states is not None:
            features, _ = self.critic.memory(
                features, states[:, self.actor.state_size :], sequences
            )
        return _outputs(self.critic, features).squeeze(1)


def _outputs(network: Network, features: Tensor) -> Tensor:
    """[batch, outputs], in at least float32: ratios and targets need more digits than bf16 has."""
    outputs = network(features)
    if outputs.ndim != 2:
        outputs = outputs.reshape(outputs.shape[0], -1)
    return outputs if outputs.dtype == torch.float64 else outputs.float()
