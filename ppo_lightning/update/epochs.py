"""The minibatch loop of one PPO epoch, with its early stop, which both engines share.

With the default loss and no image, the fused engine instead runs the whole loop as one kernel:
`run_epoch` in fused/kernels/updating.py.
"""

import math
from typing import NamedTuple, Protocol

from torch import Tensor

from ppo_lightning.algorithm.schedules import ScheduledValues
from ppo_lightning.rollout.minibatches import MinibatchOrder
from ppo_lightning.rollout.processes import ProcessGroup
from ppo_lightning.settings.options import Settings
from ppo_lightning.update.diagnostics import EpochReport
from ppo_lightning.update.objective import AdvantageEstimates, PreparedRollout

# As in Stable-Baselines3, an update ends once a minibatch's KL passes this many times the target.
_KL_MARGIN = 1.5


class EpochData(NamedTuple):
    """The inputs of one epoch: the rollout, its advantages, the minibatches and the settings."""

    batch: PreparedRollout
    targets: AdvantageEstimates
    minibatches: MinibatchOrder
    coefficients: ScheduledValues
    settings: Settings

    @property
    def max_kl(self) -> float:
        """The KL divergence on a minibatch above which the update stops early."""
        return _KL_MARGIN * (self.settings.target_kl or math.inf)

    @property
    def share(self) -> float:
        """This process's weight in a mean over processes, which may hold unequal samples."""
        rollout = self.batch.rollout
        return rollout.n_samples * len(rollout.shares) / sum(rollout.shares)


class MinibatchBackend(Protocol):
    """The forward pass, backward pass and optimiser step that `run_minibatches` calls.

    Each way to compute the update, with PyTorch or with compiled kernels, implements them.
    """

    def forward(self, k: int) -> None:
        """Run the networks and compute the loss on minibatch `k`."""

    def kl(self) -> Tensor | float:
        """Return the approximate KL from the old policy on the latest minibatch."""

    def stop_if(self, is_past_limit: Tensor | bool) -> bool:
        """End the update if the flag is set, and return whether the loop is to be left.

        Reading a flag on an accelerator would wait for it. The loop then runs on, and its remaining
        steps change nothing.
        """

    def backward(self) -> None:
        """Compute the loss's gradient, averaged over the processes."""

    def step(self) -> None:
        """Clip the gradient, and step the optimisers."""

    def means(self) -> dict[str, Tensor] | dict[str, float]:
        """Return each metric's mean over the minibatches so far."""


def run_minibatches(
    backend: MinibatchBackend, epoch_data: EpochData, processes: ProcessGroup
) -> EpochReport:
    """Take a gradient step on each minibatch, and stop early if the KL exceeds `max_kl`."""
    exceeded, max_kl, share = False, epoch_data.max_kl, epoch_data.share
    for k in range(len(epoch_data.minibatches.bounds) - 1):
        backend.forward(k)
        if exceeded := max_kl < math.inf and backend.stop_if(
            processes.mean(backend.kl() * share) > max_kl
        ):
            break
        backend.backward()
        backend.step()
    return EpochReport({name: mean * share for name, mean in backend.means().items()}, exceeded)
