"""Behaviour cloning: fits the actor to demonstrations, and its action noise to the residuals."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppo_lightning.algorithm.moments import varies
from ppo_lightning.envs.spaces.observations import Observations
from ppo_lightning.errors import PPOError
from ppo_lightning.policy.distributions import (
    FORBIDDEN,
    Categoricals,
    Distribution,
    Gaussians,
    MixedDistribution,
)
from ppo_lightning.policy.memory import SequenceIndex
from ppo_lightning.policy.modes import updating
from ppo_lightning.policy.policy import Policy

_HELD_OUT, _MOST_HELD_OUT, _BATCH_SIZE, _LEARNING_RATE = 0.1, 4096, 256, 3e-3
# A clone's small errors add up along an episode, so a close fit pays. Image steps are slow.
_EPOCHS, _FEWEST_STEPS, _MOST_STEPS, _MOST_WITH_IMAGES, _CHECKS = 200, 300, 12_000, 3_000, 20
# PPO needs noise to learn by, even after a demonstrator that has none.
_LEAST_STD, _LABEL_SMOOTHING = 0.05, 0.1


class Demonstrations(NamedTuple):
    """An expert's steps: raw observations, with actions encoded as the policy outputs them.

    `starts` flags each episode's first step, and is None if the data does not say.
    """

    observations: Observations
    actions: np.ndarray
    masks: np.ndarray | None
    starts: np.ndarray | None


def clone(
    policy: Policy,
    data: Demonstrations,
    rng: np.random.Generator,
    progress: Callable[[range], Iterator[int]],
) -> str:
    """Train the actor to imitate the demonstrations, and return a report of how well it fits.

    The weights that do best on the validation set are kept.
    """
    is_recurrent = bool(policy.state_size)
    if is_recurrent and data.starts is None:
        raise PPOError(
            "With network.memory, the demonstrations must say where their episodes begin. Add "
            "episode_starts, or dones, or terminations and truncations."
        )
    starts = np.arange(len(data.actions)) == 0 if data.starts is None else data.starts
    fit, (trained, held_out) = _CloningFit(policy, data, starts), _split(starts, is_recurrent, rng)
    held_out = held_out[:_MOST_HELD_OUT]
    weights = [
        p for p in policy.actor.parameters() if p.requires_grad and p is not policy.actor.log_std
    ]
    most = _MOST_WITH_IMAGES if data.observations.images else _MOST_STEPS
    # For a recurrent policy, a minibatch holds a whole episode.
    size = max(_BATCH_SIZE, is_recurrent * len(starts) / starts.sum())
    steps = int(np.clip(_EPOCHS * len(trained) / size, _FEWEST_STEPS, most))
    optimizer, least, best = torch.optim.Adam(weights, _LEARNING_RATE, fused=True), math.inf, None
    with updating(policy), torch.enable_grad():
        for step in progress(range(1, steps + 1)):
            optimizer.param_groups[0]["lr"] = _LEARNING_RATE * (1 - (step - 1) / steps)
            fit.loss(_minibatch(trained, starts, is_recurrent, rng)).backward()
            optimizer.step()
            policy.zero_grad()
            if (steps - step) % (steps // _CHECKS) == 0:
                with torch.no_grad():
                    if (loss := float(fit.loss(held_out))) < least:
                        least, best = loss, copy.deepcopy(policy.actor.state_dict())
        policy.actor.load_state_dict(best or policy.actor.state_dict())
        return fit.fit_std_and_report(held_out)


def standardize_like(policy: Policy, observations: Observations) -> None:
    """Initialise the policy's empty observation statistics from the demonstrations.

    A column that never varied in the data may vary later, so it gets a variance of 1.
    """
    for statistics, moments in zip(
        policy.all_statistics, policy.moments_of(observations), strict=True
    ):
        if moments and not statistics.moments.samples:
            variance = np.where(varies(moments, False), moments.variance, 1.0)
            statistics.assign(moments._replace(variance=variance))


def _split(
    starts: np.ndarray, is_recurrent: bool, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Split the demonstrations' rows into training and validation sets.

    Whole episodes stay together, because neighbouring steps are correlated. With few episodes, runs
    of consecutive steps are used instead.
    """
    units = starts.cumsum() - 1
    if units[-1] < 4 and not (is_recurrent and units[-1]):
        units = np.arange(len(starts)) * min(20, len(starts)) // len(starts)
    count = units[-1] + 1
    is_held = np.isin(units, rng.choice(count, math.ceil(_HELD_OUT * count), replace=False))
    return np.flatnonzero(~is_held), np.flatnonzero(is_held)


def _minibatch(
    rows: np.ndarray, starts: np.ndarray, is_recurrent: bool, rng: np.random.Generator
) -> np.ndarray:
    """Sample the rows of one minibatch.

    For a recurrent policy they are consecutive from an episode's start, and hold that whole
    episode.
    """
    if not is_recurrent:
        return rng.choice(rows, _BATCH_SIZE)
    openings = np.flatnonzero(starts[rows] | (np.diff(rows, prepend=-2) > 1))
    first = rng.integers(len(openings))
    end = max(np.append(openings, len(rows))[first + 1], openings[first] + _BATCH_SIZE)
    return rows[openings[first] : end]


def _errors(mean: Tensor, actions: Tensor, bounds: Tensor) -> Tensor:
    """Return the mean action minus the demonstrated one.

    A mean past a bound is clipped, so its error is 0 where the demonstration is at that bound.
    """
    errors, (low, high) = mean - actions, bounds
    return errors * ~(((actions >= high) & (errors > 0)) | ((actions <= low) & (errors < 0)))


def imitation_loss(distribution: Distribution, actions: Tensor, bounds: Tensor) -> Tensor:
    """Return how far a batch of distributions is from an expert's actions, on average.

    It is the distance to the mean for Gaussian actions, whose `bounds` are [2, dimensions];
    cross-entropy with label smoothing for discrete ones; and the negative log-likelihood for any
    other distribution.
    """
    terms = []
    indices, numbers = actions.tensor_split([actions.shape[1] - bounds.shape[1]], 1)
    for part in distribution if isinstance(distribution, MixedDistribution) else [distribution]:
        if isinstance(part, Gaussians):
            # The mean's own error, since a likelihood would depend on the noise.
            terms.append(_errors(part.mean, numbers, bounds).square().sum(1).add(1e-4).sqrt())
        elif isinstance(part, Categoricals):
            allowed = part.log_probs > FORBIDDEN / 2
            even = ((part.log_probs * allowed).sum(2) / allowed.sum(2)).sum(1)
            terms.append(-torch.lerp(part.log_prob(indices), even, _LABEL_SMOOTHING))
        else:
            terms.append(-part.log_prob(numbers))
    return torch.stack(terms).sum(0).mean()


class _CloningFit:
    """Holds demonstrations on the policy's device, and computes the cloning loss on their rows."""

    def __init__(self, policy: Policy, data: Demonstrations, starts: np.ndarray) -> None:
        self._policy, self._starts, device = policy, starts, policy.device
        self._inputs = policy.normalize(data.observations).to(device)
        self._actions = torch.from_numpy(data.actions).to(device)
        self._masks = None if data.masks is None else torch.from_numpy(data.masks).to(device)
        self._segments = len(policy.layout.actions.segments)
        self._bounds = torch.from_numpy(policy.layout.actions.gaussian_bounds).to(device)

    def _distribution(self, rows: np.ndarray) -> Distribution:
        """Return the policy's action distribution for these rows, from zeroed hidden states."""
        policy, states, sequences = self._policy, None, None
        if policy.state_size:
            states = torch.zeros(len(rows), policy.actor.state_size, device=policy.device)
            opens = self._starts[rows] | (np.diff(rows, prepend=-2) != 1)
            sequences = SequenceIndex.from_starts(opens, policy.device)
        masks = None if self._masks is None else self._masks[rows]
        return policy.act(self._inputs.take(rows), masks, states, sequences)[0]

    def loss(self, rows: np.ndarray) -> Tensor:
        """Return the mean cloning loss on these rows."""
        return imitation_loss(self._distribution(rows), self._actions[rows], self._bounds)

    @torch.no_grad()
    def fit_std_and_report(self, rows: np.ndarray) -> str:
        """Set a trainable `log_std` from the errors on these rows, and return a summary."""
        mode, actions, found = self._distribution(rows).mode(), self._actions[rows], []
        if segments := self._segments:
            share = (mode[:, :segments] == actions[:, :segments]).all(1).float().mean()
            found.append(f"it makes the same choice in {share:.1%} of them")
        if actions.shape[1] > segments:
            errors = (
                _errors(mode[:, segments:], actions[:, segments:], self._bounds).square().mean(0)
            )
            spread = actions[:, segments:].var(0, correction=0).sum()
            found.append(
                f"it explains {1 - errors.sum() / (spread + 1e-12):.1%} of the actions' variance"
            )
            if (log_std := self._policy.actor.log_std).requires_grad:
                log_std.copy_(errors.sqrt().clamp(min=_LEAST_STD).log())
        counts = f"Cloned {len(self._starts):,} steps. On {len(rows):,} held-out ones"
        return f"{counts}, {' and '.join(found)}."
