"""Behaviour cloning: fits the actor to demonstrations, and its action noise to the residuals."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppo_lightning.algorithm.moments import varies
from ppo_lightning.envs.spaces.observations import Observations
from ppo_lightning.errors import PPOError
from ppo_lightning.fused.obstacles import may_use_kernels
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
from ppo_lightning.update.adam import LeanAdam, step_of

if TYPE_CHECKING:
    from ppo_lightning.fused.actor_gradients import ActorGradients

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
    parameters = list(policy.actor.parameters())
    weights = [p for p in parameters if p.requires_grad and p is not policy.actor.log_std]
    most = _MOST_WITH_IMAGES if data.observations.images else _MOST_STEPS
    # For a recurrent policy, a minibatch holds a whole episode.
    size = max(_BATCH_SIZE, is_recurrent * len(starts) / starts.sum())
    steps = int(np.clip(_EPOCHS * len(trained) / size, _FEWEST_STEPS, most))
    optimizer, least, best = LeanAdam(weights, _LEARNING_RATE, fused=True), math.inf, None
    take_step, minibatches = step_of(optimizer), _minibatches(trained, starts, is_recurrent, rng)
    with updating(policy), torch.enable_grad():
        for step in progress(range(1, steps + 1)):
            optimizer.param_groups[0]["lr"] = _LEARNING_RATE * (1 - (step - 1) / steps)
            fit.backward(next(minibatches))
            take_step()
            for parameter in parameters:
                parameter.grad = None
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


def _minibatches(
    rows: np.ndarray, starts: np.ndarray, is_recurrent: bool, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Yield the rows of one random minibatch after another, without end.

    For a recurrent policy they are consecutive from an episode's start, and hold that whole
    episode.
    """
    bounds = np.append(np.flatnonzero(_opens(rows, starts)), len(rows))
    while True:
        if is_recurrent:
            first = rng.integers(len(bounds) - 1)
            yield rows[bounds[first] : max(bounds[first + 1], bounds[first] + _BATCH_SIZE)]
        else:
            yield rng.choice(rows, _BATCH_SIZE)


def _opens(rows: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Flag the `rows` that begin a sequence: at an episode's start, or after a gap."""
    opens = starts[rows]
    opens[0] = True
    opens[1:] |= rows[1:] != rows[:-1] + 1
    return opens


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
        self._kernels: ActorGradients | None = None
        if may_use_kernels(policy) and not self._inputs.sets:
            # Imported here, since it imports Numba.
            from ppo_lightning.fused import actor_gradients

            self._kernels = actor_gradients.ActorGradients.of(policy, self._inputs)

    def _outputs(self, rows: np.ndarray) -> Tensor:
        """Return the actor's outputs for these rows, from zeroed hidden states."""
        policy, states, sequences = self._policy, None, None
        if policy.state_size:
            states = torch.zeros(len(rows), policy.actor.state_size, device=policy.device)
            sequences = SequenceIndex.from_starts(_opens(rows, self._starts), policy.device)
        return policy.step(self._inputs.take(rows), states, sequences)[0]

    def _distribution(self, rows: np.ndarray, outputs: Tensor | None = None) -> Distribution:
        """Return the action distribution for these rows, from the actor's `outputs` if given."""
        policy, masks = self._policy, None if self._masks is None else self._masks[rows]
        outputs = self._outputs(rows) if outputs is None else outputs
        return policy.head(outputs, policy.actor.log_std, masks)

    def loss(self, rows: np.ndarray, outputs: Tensor | None = None) -> Tensor:
        """Return the mean cloning loss on these rows, from the actor's `outputs` if given."""
        return imitation_loss(self._distribution(rows, outputs), self._actions[rows], self._bounds)

    def backward(self, rows: np.ndarray) -> None:
        """Give the actor's weights the gradients of the loss on these rows."""
        if self._kernels is None:
            self.loss(rows).backward()
        else:
            opens = _opens(rows, self._starts)
            self._kernels.backward(rows, opens, lambda outputs: self.loss(rows, outputs))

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
