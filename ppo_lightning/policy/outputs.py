"""`Outputs`: the log-probabilities, entropies and values that the networks give for a batch."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ppo_lightning.policy.distributions import CustomDistribution, Distribution


@dataclass(frozen=True)
class Outputs:
    """What the current networks compute for a batch of observations and actions.

    Gradients flow through every field.

    Attributes:
        log_probs: [batch], log pi(a|s) of the actions.
        entropy: [batch], of pi(.|s).
        values: [batch], V(s), in units of scaled reward.
        distribution: pi(.|s), with `log_prob(actions)`, `entropy()` and `mode()`. For categories
            it has `log_probs`, [batch, choices, categories]. For continuous actions it has `mean`,
            `log_std` and `limits`, or is an instance of your `network.distribution`. For both kinds
            at once it has `categoricals` and `continuous`.
        features: [batch, width], the actor's last hidden layer: what enters its last `nn.Linear`.
    """

    log_probs: Tensor
    entropy: Tensor
    values: Tensor
    distribution: Any
    features: Tensor

    @classmethod
    def of(
        cls, distribution: Distribution, actions: Tensor, values: Tensor, features: Any
    ) -> "Outputs":
        """Build the `Outputs` of `actions` under `distribution`.

        A user's distribution is unwrapped, so that the user's code gets an instance of its own
        class.
        """
        shown = distribution.given if isinstance(distribution, CustomDistribution) else distribution
        return cls(distribution.log_prob(actions), distribution.entropy(), values, shown, features)
