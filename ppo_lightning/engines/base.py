"""What an engine does for the collector and for `training_step`."""

import abc
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchmetrics import ExplainedVariance

from ppo_lightning.algorithm.schedules import Coefficients
from ppo_lightning.config import Settings
from ppo_lightning.envs.steps import Steps
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.minibatches import Minibatches
from ppo_lightning.rollout.processes import Processes
from ppo_lightning.rollout.record import Rollout

# What a pass measures, each as a mean over its minibatches.
MEASURES = ("policy_gradient_loss", "value_loss", "entropy_loss", "approx_kl", "clip_fraction")
KL = MEASURES.index("approx_kl")
# As in Stable-Baselines3, an update ends once a minibatch's KL passes this many times the target.
KL_MARGIN = 1.5


class Targets(NamedTuple):
    """For each sample: V(s), the advantage A, and the critic's target A + V(s)."""

    values: Tensor
    advantages: Tensor
    returns: Tensor


class PassReport(NamedTuple):
    """`measures` follows `MEASURES`. It stays on the device until the update is over."""

    measures: Tensor
    passed_target_kl: bool


class Engine(abc.ABC):
    name: str

    def __init__(self, policy: Policy, settings: Settings, processes: Processes) -> None:
        self.policy, self.settings, self.processes = policy, settings, processes
        self._explained_variance: Any = ExplainedVariance(sync_on_compute=self.name == "torch")

    @abc.abstractmethod
    def act(self, steps: Steps, noise: np.ndarray) -> Iterator[int]:
        """As `rollout.acting.act`."""

    def prepare(self, rollout: Rollout) -> Rollout:
        """The rollout as the networks see it: normalised, with the statistics frozen."""
        terminal = rollout.terminated
        return rollout.replace(
            observations=self.policy.normalize(rollout.observations),
            rewards=rollout.rewards / self.policy.reward_scale(rollout.return_moments),
            terminated=terminal if self.settings.update.bootstrap else terminal | rollout.truncated,
        )

    @abc.abstractmethod
    def estimate_advantages(self, batch: Rollout) -> Targets:
        """From the critic as it stands."""

    @abc.abstractmethod
    def run_pass(
        self, batch: Rollout, targets: Targets, minibatches: Minibatches, coefficients: Coefficients
    ) -> PassReport:
        """One step of both optimisers for each minibatch."""

    def conclude(self, first_targets: Targets, reports: list[PassReport]) -> dict[str, float]:
        """The update's diagnostics. Afterwards, every process has them and the new weights."""
        measures = torch.stack([report.measures for report in reports])
        means = measures.mean(0)
        # The KL is how far the policy has come, so it is the last pass's.
        means[KL] = measures[-1, KL]
        diagnostics = dict(zip(MEASURES, means.tolist(), strict=True))
        # In float32, returns with a large mean lose their variance to rounding.
        values, _, returns = (tensor.cpu().double() for tensor in first_targets)
        self._explained_variance.reset()
        self._explained_variance.update(values, returns)
        diagnostics["explained_variance"] = float(self._explained_variance.compute())
        return diagnostics | {"passes": len(reports)}

    @abc.abstractmethod
    def weights_are_finite(self) -> bool: ...

    @abc.abstractmethod
    def snapshot(self) -> Callable[[], None]:
        """A function that puts the weights and the optimisers back to how they are now."""

    def close(self) -> None:  # noqa: B027
        """Undo whatever the engine did to the parameters' storage."""
