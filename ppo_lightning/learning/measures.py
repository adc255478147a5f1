"""What an update reports of itself."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torchmetrics.functional import explained_variance

from ppo_lightning.errors import PPOError
from ppo_lightning.learning.objective import Targets
from ppo_lightning.rollout.processes import Processes

# What a pass measures, each as a mean over its minibatches. The first three are the default loss's
# terms, without their coefficients.
MEASURES = ("policy_gradient_loss", "value_loss", "entropy_loss", "approx_kl", "clip_fraction")
POLICY_LOSS, VALUE_LOSS, ENTROPY_LOSS, KL, CLIP_FRACTION = MEASURES
_TAKEN = {KL, CLIP_FRACTION, "explained_variance", "loss", "learning_rate", "clip_range", "std"}
_TAKEN |= {"n_updates"}
# As in Stable-Baselines3, an update ends once a minibatch's KL passes this many times the target.
KL_MARGIN = 1.5
Term = TypeVar("Term", Tensor, float)


class PassReport(NamedTuple):
    """`values` has one for each of `names`. It stays on the device until the update is over."""

    names: Sequence[str]
    values: Tensor
    passed_target_kl: bool


def own_terms(terms: Mapping[str, Term]) -> dict[str, Term]:
    """Those that the user has added to the loss."""
    for name in _TAKEN.intersection(terms):
        raise PPOError(f"loss() names a term {name!r}, but train/{name} is taken. Rename it.")
    return {name: term for name, term in terms.items() if name not in MEASURES}


def summarize(reports: Sequence[PassReport]) -> dict[str, float]:
    """Means over the passes. The KL is how far the policy has come, so it is the last pass's."""
    rows = [dict(zip(report.names, report.values.tolist(), strict=True)) for report in reports]
    return mean_of(rows) | {KL: rows[-1][KL]}


def mean_of(rows: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """A name that a row lacks counts as 0 there."""
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: sum(row.get(name, 0.0) for row in rows) / len(rows) for name in names}


def critic_score(targets: Targets, processes: Processes) -> dict[str, float]:
    """The explained variance of the critic's targets, over all of `processes`."""
    # torchmetrics' own way to pool would hand NCCL tensors on the CPU.
    pairs = processes.exchange(torch.stack([targets.values, targets.returns]).numpy(force=True))
    # In float32, returns with a large mean lose their variance to rounding.
    values, returns = torch.from_numpy(np.concatenate(pairs, 1, dtype=np.float64))
    return {"explained_variance": float(explained_variance(values, returns))}
