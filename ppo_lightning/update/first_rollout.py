"""Checks a run's first rollout for problems with the user's networks or pretrained weights."""

import math

import torch
from torch import Tensor, nn

from ppo_lightning.algorithm.losses import approximate_kl
from ppo_lightning.algorithm.moments import moments_of
from ppo_lightning.envs.spaces.observations import Observations
from ppo_lightning.policy.modes import evaluating
from ppo_lightning.policy.networks import weight_signature
from ppo_lightning.policy.normalization import standardized
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.rollout import Rollout
from ppo_lightning.settings.options import Settings

_SAMPLES = 256
# About as far as a whole update moves a policy.
_NOTABLE_KL = 0.02
# A change in the outputs, as a share of their size. bfloat16 rounds by less.
_NOTABLE_CHANGE = 0.05


@torch.no_grad()
def find_fault(
    policy: Policy, settings: Settings, rollout: Rollout, pretrained: bool
) -> str | None:
    """Return an error message if the actor would train wrongly, or else None.

    Two problems are found: a custom actor that is random or mixes the rows of a batch, and a
    pretrained actor that the first observation statistics would make act differently.
    """
    rows = slice(0, rollout.n_samples, math.ceil(rollout.n_samples / _SAMPLES))
    raw, states = rollout.observations.take(rows), _take(rollout.states, rows)
    with evaluating(policy):
        if settings.network.has_custom_modules and _is_random_or_mixes_rows(policy, raw, states):
            return (
                "The actor gives other outputs for the same observation, even in evaluation mode, "
                "so the probability ratio would be wrong. It must draw no noise, as F.dropout does "
                "without training=self.training, and must not mix the rows of a batch, as "
                "BatchNorm does without running statistics, or attention without batch_first=True."
            )
        if pretrained and not _kl_from_new_statistics(policy, rollout, rows) <= _NOTABLE_KL:
            return (
                "The actor was trained before this run, and the run's first observation statistics "
                "would change how it acts. To keep it as it is, set normalize.frozen to true; "
                "fit_statistics(observations) before pre-training gives it standardised inputs. If "
                "its weights are only a random start, set normalize.frozen to false."
            )
    return None


def _take(tensor: Tensor | None, rows: slice) -> Tensor | None:
    return None if tensor is None else tensor[rows]


def _is_random_or_mixes_rows(policy: Policy, raw: Observations, states: Tensor | None) -> bool:
    """Return whether the actor's output for a row depends on the other rows, or on chance.

    It should depend only on that row's observation and hidden state.
    """
    inputs, some = policy.normalize(raw).to(policy.device), slice(1, max(len(raw.features) // 8, 3))
    together = policy.step(inputs, states)[0]
    if len(together) < 4:
        return False
    apart = policy.step(inputs.take(some), _take(states, some))[0]
    size = together.square().mean().sqrt()
    return bool((together[some] - apart).square().mean().sqrt() > _NOTABLE_CHANGE * size)


def is_pretrained(policy: Policy, settings: Settings) -> bool:
    """Guess whether the actor has pretrained weights but no observation normalisation statistics.

    Starting to normalise would change how such an actor acts. The answer is False if the policy has
    statistics or is frozen, or if the user has set `normalize.frozen` either way.
    """
    is_settled = policy.observation_statistics.moments.samples or policy.is_frozen
    if is_settled or settings.was_given("normalize.frozen"):
        return False
    # Most ways to initialise a layer give it equal biases, and PyTorch's own bounds its weights.
    layers = [one for one in policy.actor.modules() if isinstance(one, nn.Linear)]
    uneven = [one for one in layers if one.bias is not None and one.bias.diff().any()]
    if not math.isclose(
        weight_signature(policy.actor), policy.initial_weight_signature, rel_tol=1e-4
    ):
        # Before a LayerNorm, our first layer starts with uneven biases.
        return len(uneven) > settings.network.layer_norm
    given = settings.network.encoder, settings.network.memory, settings.network.actor
    return any(isinstance(part, nn.Module) for part in given) and any(
        one.weight.abs().max() > 1.01 * one.in_features**-0.5 for one in uneven
    )


def _kl_from_new_statistics(policy: Policy, rollout: Rollout, rows: slice) -> float:
    """Return how far, as a KL, normalising observations by this rollout would move the policy."""
    features = (raw := rollout.observations.take(rows)).features
    inputs = policy.normalize(raw).to(features.device)
    transform = policy.observation_statistics.transform_under(moments_of(features))
    moved = torch.from_numpy(standardized(features.numpy(force=True), transform)).to(
        features.device
    )
    masks, states, actions = (
        _take(rollout.masks, rows),
        _take(rollout.states, rows),
        rollout.actions,
    )
    before, after = (
        policy.act(one, masks, states)[0].log_prob(actions[rows])
        for one in (inputs, inputs._replace(features=moved))
    )
    return float(approximate_kl(after - before).mean())
