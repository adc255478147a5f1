"""Action distributions, made of independent categorical segments and continuous dimensions.

A segment is one discrete choice, such as a `Discrete` action or one entry of a `MultiDiscrete`.
Each distribution returns `log_prob` and `entropy` as [batch], and `mode` and `sample` as [batch,
columns]. `sample` takes its randomness as an argument, from `draw_noise`.
"""

import math
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ppo_lightning.algorithm.noise import DeviceGenerator, colored
from ppo_lightning.algorithm.randomness import seeded_torch
from ppo_lightning.envs.spaces.actions import UNBOUNDED, ActionLayout
from ppo_lightning.envs.spaces.arrays import Array, as_tensor, cast, concatenate
from ppo_lightning.errors import PPOError
from ppo_lightning.settings.options import NetworkOptions
from ppo_lightning.settings.references import resolve

# The logit of a forbidden action. It is finite so that p log p is 0, and not NaN.
FORBIDDEN = -1e30
HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
# No sample lies this many standard deviations from the mean.
_MAX_DEVIATIONS = 12.0


def draw_noise(
    actions: ActionLayout,
    rows: int,
    rng: np.random.Generator | DeviceGenerator,
    n_envs: int = 1,
    exponent: float = 0,
) -> Array:
    """Draw the random numbers that a distribution's `sample` turns into `rows` actions.

    Each row has a uniform number in (0, 1] for each discrete part of the action, and then a
    standard normal for each continuous dimension. With a non-zero `exponent` the noise is coloured,
    which means correlated over time: every `n_envs`th row belongs to the same environment's
    sequence.
    """
    if exponent:
        white = rng.standard_normal((rows // n_envs, n_envs * actions.width))
        noise = cast(colored(white, exponent).reshape(rows, actions.width), np.float32)
        choices = as_tensor(noise[:, : len(actions.segments)], None)
        choices.copy_(torch.special.ndtr(choices).clamp(min=2**-24))
        return noise
    uniform = 1 - rng.random((rows, len(actions.segments)), np.float32)
    return concatenate([uniform, rng.standard_normal((rows, actions.n_gaussian), np.float32)], 1)


class Categoricals(NamedTuple):
    """A batch of independent categorical distributions, one for each discrete part of the action.

    `log_probs` is [batch, segments, categories]. Smaller segments are padded with forbidden
    categories.
    """

    log_probs: Tensor

    def mode(self) -> Tensor:
        return self.log_probs.argmax(-1).float()

    def sample(self, uniform: Tensor) -> Tensor:
        """Return the first allowed category whose cumulative probability reaches `uniform`."""
        probs = self.log_probs.exp()
        cumulative = probs.cumsum(-1)
        if not probs.is_cpu:
            # In a parallel sum, rounding can raise the total at a forbidden category.
            cumulative = (cumulative * (probs > 0)).cummax(-1).values
        goal = uniform.unsqueeze(-1) * cumulative.amax(-1, keepdim=True)
        return (cumulative < goal).sum(-1, dtype=torch.float32)

    def log_prob(self, indices: Tensor) -> Tensor:
        return self.log_probs.gather(-1, indices.long().unsqueeze(-1)).sum((1, 2))

    def entropy(self) -> Tensor:
        """Return the entropy, -sum p log p, summed over the discrete parts of the action."""
        return -(self.log_probs.exp() * self.log_probs).sum((1, 2))


class Gaussians(NamedTuple):
    """A batch of diagonal Gaussian distributions over continuous actions.

    `mean` is [batch, dimensions]. `log_std` is [dimensions], the same in every state. With
    `limits`, the lower and upper action bounds as [2, dimensions], the distribution is censored:
    all samples past a bound count as one outcome, since they give the environment the same action.
    """

    mean: Tensor
    log_std: Tensor
    limits: Tensor | None = None

    def mode(self) -> Tensor:
        return self.mean.float()

    def sample(self, normal: Tensor) -> Tensor:
        return (self.mean + self.log_std.exp() * normal).float()

    def log_prob(self, actions: Tensor) -> Tensor:
        """Return the log-probability of each row of `actions`.

        It is -sum(z^2 / 2 + log std + log(2 pi) / 2), with z = (a - mean) / std. If the
        distribution is censored, a dimension at or past a bound contributes the log-probability of
        that tail instead: log Phi(-u), with u from `_distances`.
        """
        z = (actions - self.mean) / self.log_std.exp()
        terms = -(0.5 * z.square() + (self.log_std + HALF_LOG_2PI))
        if self.limits is not None:
            (low, high), u = self.limits, self._distances(self.limits)
            tails = torch.special.log_ndtr(-torch.where(actions >= high, u[1], u[0]))
            terms = torch.where((actions >= high) | (actions <= low), tails, terms)
        return terms.sum(-1)

    def entropy(self) -> Tensor:
        """Return the entropy, summed over the action's dimensions.

        Each dimension has H = log std + (1 + log(2 pi)) / 2. If the distribution is censored, each
        bound adds -p (H + log p) - u phi(u) / 2, with u from `_distances` and p = Phi(-u).
        """
        terms = self.log_std + (0.5 + HALF_LOG_2PI)
        if self.limits is None:
            return terms.sum().expand(len(self.mean))
        u = self._distances(self.limits)
        log_p, phi = torch.special.log_ndtr(-u), (-0.5 * u.square() - HALF_LOG_2PI).exp()
        return (terms - (log_p.exp() * (terms + log_p) + 0.5 * u * phi).sum(0)).sum(-1)

    def _distances(self, limits: Tensor) -> Tensor:
        """Return u: how many standard deviations each action bound lies beyond the mean.

        The shape is [2, batch, dimensions], with the lower bound first.
        """
        gaps = torch.stack([self.mean - limits[0], limits[1] - self.mean])
        return (gaps / self.log_std.exp()).clamp(-_MAX_DEVIATIONS, _MAX_DEVIATIONS)


class CustomDistribution(NamedTuple):
    """Wraps an instance of the user's `network.distribution` in the built-in interface.

    The instance, `given`, has the methods of a `torch.distributions` object.
    """

    given: Any

    def mode(self) -> Tensor:
        mode = self.given.mode
        return (mode() if callable(mode) else mode).float()

    def sample(self, normal: Tensor) -> Tensor:
        """Sample actions from the user's distribution, with a seed derived from the noise `normal`.

        The user's code draws from torch's global random number generator. Seeding that from the
        run's own noise lets a resumed run draw the same samples.
        """
        with seeded_torch(zlib.crc32(normal.numpy(force=True).tobytes()), normal.device):
            return self.given.sample().float()

    def log_prob(self, actions: Tensor) -> Tensor:
        return _sum_over_dimensions(self.given.log_prob(actions))

    def entropy(self) -> Tensor:
        return _sum_over_dimensions(self.given.entropy())


def _sum_over_dimensions(values: Tensor) -> Tensor:
    """Sum [batch, dimensions] values to [batch]. Values that are already [batch] are unchanged."""
    return values.sum(1) if values.ndim > 1 else values


class MixedDistribution(NamedTuple):
    """The distribution of an action that has both discrete and continuous parts.

    The parts are independent, so their log-probabilities and entropies add.
    """

    categoricals: Categoricals
    continuous: Gaussians | CustomDistribution

    def _split(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Split rows of actions or of noise into their categorical and continuous columns."""
        segments = self.categoricals.log_probs.shape[1]
        return rows[:, :segments], rows[:, segments:]

    def mode(self) -> Tensor:
        return torch.cat([self.categoricals.mode(), self.continuous.mode()], 1)

    def sample(self, noise: Tensor) -> Tensor:
        uniform, normal = self._split(noise)
        return torch.cat([self.categoricals.sample(uniform), self.continuous.sample(normal)], 1)

    def log_prob(self, actions: Tensor) -> Tensor:
        indices, samples = self._split(actions)
        return self.categoricals.log_prob(indices) + self.continuous.log_prob(samples)

    def entropy(self) -> Tensor:
        return self.categoricals.entropy() + self.continuous.entropy()


Distribution = Categoricals | Gaussians | CustomDistribution | MixedDistribution


class ActionHead(nn.Module):
    """Turns the actor's outputs, [batch, width], into an action distribution.

    The outputs hold the logits first, and then the Gaussian means or the parameters of the user's
    `network.distribution`.
    """

    logit_of: Tensor
    cell_of: Tensor
    padding: Tensor
    limits: Tensor | None

    def __init__(self, actions: ActionLayout, options: NetworkOptions) -> None:
        super().__init__()
        self._make: Callable[[Tensor], Any] | None = None
        self._n_logits, self._n_continuous = actions.n_logits, actions.n_gaussian
        if options.distribution is not None:
            self._make = resolve(options.distribution, "network.distribution")
            self._n_continuous = _check_custom_distribution(self._make, actions, options)
        self.width = self._n_logits + self._n_continuous
        self._shape = len(actions.segments), max(actions.segments, default=0)
        self._is_ragged = len(set(actions.segments)) > 1
        sizes = torch.tensor(actions.segments, dtype=torch.long).unsqueeze(1)
        category = torch.arange(self._shape[1])
        logit_of = sizes.cumsum(0) - sizes + torch.minimum(category, sizes - 1)
        self.register_buffer("logit_of", logit_of, persistent=False)
        cells = (category < sizes).flatten().nonzero()[:, 0]
        self.register_buffer("cell_of", cells, persistent=False)
        self.register_buffer("padding", category >= sizes, persistent=False)
        # A missing bound becomes a large finite number, so that gradients stay finite.
        limits = torch.tensor(actions.gaussian_bounds).clamp(-UNBOUNDED, UNBOUNDED)
        self.register_buffer("limits", limits if options.censor_actions else None, persistent=False)

    @property
    def has_custom_distribution(self) -> bool:
        """Whether the user's `network.distribution` replaces the built-in Gaussian."""
        return self._make is not None

    def forward(self, outputs: Tensor, log_std: Tensor, masks: Tensor | None) -> Distribution:
        """Return the action distribution. Categories that `masks` forbids get probability 0."""
        if not self._n_logits:
            return self._continuous(outputs, log_std)
        if not self._n_continuous:
            return self._categoricals(outputs, masks)
        logits, rest = outputs.split([self._n_logits, self._n_continuous], 1)
        return MixedDistribution(self._categoricals(logits, masks), self._continuous(rest, log_std))

    def mode_of(self, outputs: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        """Return the built-in distribution's `mode()` from arrays, without making it."""
        if not self._n_logits:
            return outputs
        logits, rows = outputs[:, : self._n_logits], len(outputs)
        if masks is not None:
            logits = np.where(masks, logits, FORBIDDEN)
        if self._is_ragged:
            # The padding repeats a part's last category, and `argmax` takes the first of equals.
            logits = logits[:, self.logit_of.numpy()]
        chosen = logits.reshape(rows, *self._shape).argmax(2)
        return np.hstack([chosen, outputs[:, self._n_logits :]]) if self._n_continuous else chosen

    def probabilities(self, distribution: Any) -> Tensor:
        """Return the probabilities of the discrete actions, as [batch, logits].

        They sum to 1 within each discrete part of the action.
        """
        table = getattr(distribution, "categoricals", distribution).log_probs.exp().flatten(1)
        return table.index_select(1, self.cell_of) if self._is_ragged else table

    def _continuous(self, outputs: Tensor, log_std: Tensor) -> Gaussians | CustomDistribution:
        """Return the distribution of the continuous actions: the user's, or else a Gaussian."""
        if self._make:
            return CustomDistribution(self._make(outputs))
        return Gaussians(outputs, log_std, self.limits)

    def _categoricals(self, logits: Tensor, masks: Tensor | None) -> Categoricals:
        """Return the masked distribution of the discrete actions.

        Parts of the action with fewer categories are padded with forbidden ones, to one size.
        """
        if masks is not None:
            logits = torch.where(masks, logits, FORBIDDEN)
        if self._is_ragged:
            logits = logits[:, self.logit_of].masked_fill(self.padding, FORBIDDEN)
        return Categoricals(logits.reshape(-1, *self._shape).log_softmax(-1))


def _check_custom_distribution(make: Any, actions: ActionLayout, options: NetworkOptions) -> int:
    """Check the user's `network.distribution` on a dummy batch, and return its input width.

    That width is the number of actor outputs that the distribution reads. Raises `PPOError` if the
    class lacks a method, returns a wrong shape, or conflicts with the action space or other
    settings.
    """
    rows, dimensions = 3, actions.n_gaussian
    if not dimensions:
        raise PPOError(f"network.distribution is for continuous actions; {actions.space} has none.")
    noise = options.log_std_init, options.learn_std, options.max_std, options.censor_actions
    if noise != (NetworkOptions.log_std_init, True, None, False):
        raise PPOError(
            "network.log_std_init, network.learn_std, network.max_std and network.censor_actions "
            "describe the built-in Gaussian, which network.distribution replaces. Leave them out."
        )
    try:
        width = getattr(make, "func", make).outputs_per_dimension * dimensions
        trial = CustomDistribution(make(torch.zeros(rows, width)))
        sample = trial.sample(torch.zeros(1))
        results = sample, trial.mode(), trial.log_prob(sample), trial.entropy()
    except PPOError:
        raise
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise PPOError(
            "network.distribution must be a class with outputs_per_dimension, made from the "
            f"actor's outputs, with sample, mode, log_prob and entropy. It failed with: {error!r}"
        ) from error
    shapes = [(rows, dimensions), (rows, dimensions), (rows,), (rows,)]
    for name, result, shape in zip(
        ("sample", "mode", "log_prob", "entropy"), results, shapes, strict=True
    ):
        if result.shape != shape:
            raise PPOError(
                f"network.distribution's {name} has shape {tuple(result.shape)} for a batch of "
                f"{rows}, and needs {shape}."
            )
    return width
