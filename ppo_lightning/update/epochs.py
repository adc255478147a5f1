"""One pass over a rollout: the minibatch loop, whichever engine does the arithmetic.

With the default loss and no image, the fused engine runs it as one kernel: `updating.run_pass`.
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
    """All that one pass learns from."""

    batch: PreparedRollout
    targets: AdvantageEstimates
    minibatches: MinibatchOrder
    coefficients: ScheduledValues
    settings: Settings

    @property
    def max_kl(self) -> float:
        return _KL_MARGIN * (self.settings.target_kl or math.inf)

    @property
    def share(self) -> float:
        """This process's weight in a mean over processes, which may hold unequal samples."""
        rollout = self.batch.rollout
        return rollout.n_samples * len(rollout.shares) / sum(rollout.shares)


class MinibatchBackend(Protocol):
    """An engine's arithmetic for the minibatches of one pass."""

    def forward(self, k: int) -> None:
        """The networks and the loss, on minibatch `k`."""

    def kl(self) -> Tensor | float:
        """How far the policy has moved on that minibatch. On a device, reading it waits."""

    def backward(self) -> None:
        """The loss's gradient, as a mean over the processes."""

    def step(self) -> None:
        """Clip the gradient, and step the optimisers."""

    def means(self) -> dict[str, Tensor] | dict[str, float]:
        """What the minibatches so far have measured."""


def run_minibatches(
    backend: MinibatchBackend, epoch_data: EpochData, processes: ProcessGroup
) -> EpochReport:
    """Take a gradient step on each minibatch, until the policy has moved too far."""
    passed, max_kl, share = False, epoch_data.max_kl, epoch_data.share
    for k in range(len(epoch_data.minibatches.bounds) - 1):
        backend.forward(k)
        if passed := max_kl < math.inf and bool(processes.mean(backend.kl() * share) > max_kl):
            break
        backend.backward()
        backend.step()
    return EpochReport({name: mean * share for name, mean in backend.means().items()}, passed)
