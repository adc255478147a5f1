"""The data that the update learns from, and checks of what the user's overrides return."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ppo_lightning.envs.spaces.observations import Observations
from ppo_lightning.errors import PPOError
from ppo_lightning.policy.outputs import Outputs
from ppo_lightning.rollout.rollout import Rollout


class PreparedRollout(NamedTuple):
    """A rollout with its normalised observations (`inputs`) and its scaled `rewards`.

    A sample that is `terminal` does not bootstrap from the next observation's value.
    """

    rollout: Rollout
    inputs: Observations
    rewards: Tensor
    terminal: Tensor

    def value_pairs(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return each sample's V(s) and V(s'), from the critic's output for every observation."""
        rollout = self.rollout
        values, next_values = outputs[: rollout.n_samples], outputs[rollout.successor]
        if (scales := rollout.value_scales) is None:
            return values.clone(), next_values * ~self.terminal
        return values * scales[:, 0], next_values * scales[:, 1] * ~self.terminal


class AdvantageEstimates(NamedTuple):
    """Each sample's value from the critic, its advantage, and their sum, the critic's target."""

    values: Tensor
    advantages: Tensor
    returns: Tensor


@dataclass(frozen=True)
class Minibatch:
    """The samples of one gradient step, with a row for each.

    Attributes:
        actions: [batch, columns], as in `Rollout`.
        advantages: [batch], scaled as `normalize.advantages` says.
        targets: [batch], what the critic should predict: the raw advantages plus `old_values`.
        old_log_probs: [batch], of the actions under the policy that drew them.
        old_values: [batch], the critic's prediction when the advantages were last estimated.
        masks: [batch, categories], true where an action was allowed, or None.
        rows: [batch], each sample's index in the rollout.
        clip_range: its schedule's value for this rollout, which is infinite if clipping is off.
        ent_coef: its schedule's value for this rollout. Under `update.compile`, it and a finite
            `clip_range` are tensors of one number, so that a new value compiles nothing anew.
    """

    actions: Tensor
    advantages: Tensor
    targets: Tensor
    old_log_probs: Tensor
    old_values: Tensor
    masks: Tensor | None
    rows: Tensor
    clip_range: float
    ent_coef: float
    _rollout: Rollout = field(repr=False)

    @property
    def observations(self) -> Any:
        """The samples' observations, in the form that the networks get.

        A Box is standardised and [batch, size], categories are one-hot, an image is [batch,
        channels, height, width], and a Dict or a Tuple holds those.
        """
        return self._rollout.present(self._rollout.observations.take(self.rows))

    def transformed_observations(self, function: Callable[[Any], Any]) -> Any:
        """Return `observations` as they would be after a change, such as a mirroring.

        Args:
            function: Takes and returns a batch of raw observations, as tensors that are nested like
                the space. Its result is normalised, since the statistics need not be symmetric.
        """
        raw = self._rollout.observations.take(self.rows)
        return self._rollout.present(self._rollout.layout.transformed(raw, function))

    @property
    def next_observations(self) -> Any:
        """The observation that followed each sample, in the same form as `observations`.

        At an episode's end, that is its final observation.
        """
        return self._rollout.present(self._rollout.following(self.rows))


class UserMethods(Protocol):
    """The methods of `PPOModule` that the PPO update calls, and that a user may override."""

    def advantages(
        self, rollout: Rollout, rewards: Tensor, values: Tensor, next_values: Tensor
    ) -> Tensor: ...

    def loss(self, minibatch: Minibatch, outputs: Outputs) -> dict[str, Tensor]: ...


def per_sample(method: str, result: Any, like: Tensor) -> Tensor:
    """Check that a user's `method` returned one number for each sample, and convert the result.

    It becomes a detached tensor with the dtype and the device of `like`.
    """
    shape = getattr(result, "shape", None)
    if shape is None or tuple(shape) != tuple(like.shape):
        found = f"{result!r:.80}" if shape is None else f"shape {tuple(shape)}"
        raise PPOError(
            f"{method}() must return one number for each sample, in shape {tuple(like.shape)}, "
            f"not {found}."
        )
    return torch.as_tensor(result).detach().to(like).contiguous()


def require_scalars(terms: Any) -> None:
    """Raise unless `terms`, which the user's `loss` returned, is a dict of scalar tensors."""
    if not isinstance(terms, Mapping) or not terms:
        raise PPOError(f"loss() must return a dict of named scalar tensors, not {terms!r:.80}.")
    for name, term in terms.items():
        if not isinstance(term, Tensor):
            raise PPOError(f"loss() must give a tensor for {name!r}, not {term!r:.80}.")
        if term.numel() != 1:
            raise PPOError(
                f"loss() must give one number for {name!r}, not shape {tuple(term.shape)}. Take "
                "its mean."
            )
