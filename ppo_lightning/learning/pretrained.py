"""A policy that was trained before the run, and that the run's first statistics would spoil."""

import contextlib
import math
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ppo_lightning.algorithm.losses import approximate_kl
from ppo_lightning.config import NetworkOptions
from ppo_lightning.policy.networks import evaluating
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.record import Rollout

_SAMPLES = 256
# About as far as a whole update moves a policy.
_NOTABLE_KL = 0.02


def weight_signature(network: nn.Module) -> float:
    return sum(float(torch.linalg.vector_norm(p.detach().float())) for p in network.parameters())


def may_be_pretrained(policy: Policy, options: NetworkOptions, first_signature: float) -> bool:
    """Whether the actor has weights other than those that the module drew for it."""
    given = options.encoder, options.memory, options.actor
    return any(isinstance(part, nn.Module) for part in given) or not math.isclose(
        weight_signature(policy.actor), first_signature, rel_tol=1e-5
    )


@contextlib.contextmanager
def warning_if_spoiled(policy: Policy, rollout: Rollout) -> Iterator[None]:
    """Around a change of the observation statistics."""
    before = _log_probs(policy, rollout)
    yield
    if not approximate_kl(_log_probs(policy, rollout) - before).mean() <= _NOTABLE_KL:
        warnings.warn(
            "The actor had its weights before this run, and the run's first observation statistics "
            "have changed how it acts. If it was pre-trained, call fit_statistics(observations) "
            "before pre-training and set normalize.frozen, or turn normalize.observations off.",
            stacklevel=1,
        )


@torch.no_grad()
def _log_probs(policy: Policy, rollout: Rollout) -> Tensor:
    rows = slice(0, rollout.n_samples, math.ceil(rollout.n_samples / _SAMPLES))
    masks, states = (None if t is None else t[rows] for t in (rollout.masks, rollout.states))
    with evaluating(policy):
        distribution, _ = policy.act(
            policy.normalize(rollout.observations.take(rows)), masks, states
        )
    return distribution.log_prob(rollout.actions[rows])
