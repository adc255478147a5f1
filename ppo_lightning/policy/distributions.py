"""The distribution of an action: independent categorical segments and Gaussian dimensions."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ppo_lightning.envs.actions import ActionLayout

# The logit of a forbidden action. It is finite so that p log p is 0, and not NaN.
FORBIDDEN = -1e30
HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


def draw_noise(actions: ActionLayout, rows: int, rng: np.random.Generator) -> np.ndarray:
    """For each row, a uniform in (0, 1] for each segment, then a normal for each dimension."""
    uniform = 1 - rng.random((rows, len(actions.segments)), np.float32)
    return np.hstack([uniform, rng.standard_normal((rows, actions.n_gaussian), np.float32)])


class Categoricals(NamedTuple):
    """`log_probs` is [batch, segments, categories], padded with forbidden categories."""

    log_probs: Tensor

    def mode(self) -> Tensor:
        return self.log_probs.argmax(-1).float()

    def sample(self, uniform: Tensor) -> Tensor:
        """The first allowed category whose cumulative probability reaches the uniform."""
        probs = self.log_probs.exp()
        cumulative = probs.cumsum(-1)
        if not probs.is_cpu:
            # Summed in parallel, the total can creep up at a forbidden category.
            cumulative = (cumulative * (probs > 0)).cummax(-1).values
        goal = uniform.unsqueeze(-1) * cumulative.amax(-1, keepdim=True)
        return (cumulative < goal).sum(-1, dtype=torch.float32)

    def log_prob(self, indices: Tensor) -> Tensor:
        return self.log_probs.gather(-1, indices.long().unsqueeze(-1)).sum((1, 2))

    def entropy(self) -> Tensor:
        """-sum p log p, averaged over the batch."""
        return -(self.log_probs.exp() * self.log_probs).sum() / len(self.log_probs)


class Gaussians(NamedTuple):
    """`mean` is [batch, dimensions]; `log_std` is [dimensions], the same in every state."""

    mean: Tensor
    log_std: Tensor

    def mode(self) -> Tensor:
        return self.mean.float()

    def sample(self, normal: Tensor) -> Tensor:
        return (self.mean + self.log_std.exp() * normal).float()

    def log_prob(self, actions: Tensor) -> Tensor:
        """-sum(z^2 / 2 + log std + log(2 pi) / 2), z = (a - mean) / std."""
        z = (actions - self.mean) / self.log_std.exp()
        return -(0.5 * z.square() + (self.log_std + HALF_LOG_2PI)).sum(-1)

    def entropy(self) -> Tensor:
        return (self.log_std + (0.5 + HALF_LOG_2PI)).sum()


class Mixed(NamedTuple):
    """Both kinds at once. They are independent, so log-probabilities and entropies add."""

    categoricals: Categoricals
    gaussians: Gaussians

    def _split(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        segments = self.categoricals.log_probs.shape[1]
        return rows[:, :segments], rows[:, segments:]

    def mode(self) -> Tensor:
        return torch.cat([self.categoricals.mode(), self.gaussians.mode()], 1)

    def sample(self, noise: Tensor) -> Tensor:
        uniform, normal = self._split(noise)
        return torch.cat([self.categoricals.sample(uniform), self.gaussians.sample(normal)], 1)

    def log_prob(self, actions: Tensor) -> Tensor:
        indices, samples = self._split(actions)
        return self.categoricals.log_prob(indices) + self.gaussians.log_prob(samples)

    def entropy(self) -> Tensor:
        return self.categoricals.entropy() + self.gaussians.entropy()


Distribution = Categoricals | Gaussians | Mixed


class ActionHead(nn.Module):
    """Reads the actor's outputs, [batch, logits + means], as a distribution."""

    logit_of: Tensor
    padding: Tensor

    def __init__(self, actions: ActionLayout) -> None:
        super().__init__()
        self._n_logits, self._n_gaussian = actions.n_logits, actions.n_gaussian
        self._shape = len(actions.segments), max(actions.segments, default=0)
        self._is_ragged = len(set(actions.segments)) > 1
        sizes = torch.tensor(actions.segments, dtype=torch.long).unsqueeze(1)
        category = torch.arange(self._shape[1])
        logit_of = sizes.cumsum(0) - sizes + torch.minimum(category, sizes - 1)
        self.register_buffer("logit_of", logit_of, persistent=False)
        self.register_buffer("padding", category >= sizes, persistent=False)

    def forward(self, outputs: Tensor, log_std: Tensor, masks: Tensor | None) -> Distribution:
        if not self._n_logits:
            return Gaussians(outputs, log_std)
        if not self._n_gaussian:
            return self._categoricals(outputs, masks)
        logits, mean = outputs.split([self._n_logits, self._n_gaussian], 1)
        return Mixed(self._categoricals(logits, masks), Gaussians(mean, log_std))

    def _categoricals(self, logits: Tensor, masks: Tensor | None) -> Categoricals:
        if masks is not None:
            logits = torch.where(masks, logits, FORBIDDEN)
        if self._is_ragged:
            logits = logits[:, self.logit_of].masked_fill(self.padding, FORBIDDEN)
        return Categoricals(logits.reshape(-1, *self._shape).log_softmax(-1))
