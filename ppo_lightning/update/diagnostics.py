"""What an update reports of itself."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torchmetrics.functional import explained_variance

from ppo_lightning.algorithm.losses import CLIP_FRACTION, KL, MEASURES
from ppo_lightning.errors import PPOError
from ppo_lightning.rollout.processes import ProcessGroup
from ppo_lightning.update.objective import AdvantageEstimates

_TAKEN = {KL, CLIP_FRACTION, "explained_variance", "loss", "learning_rate", "clip_range", "std"}
_TAKEN |= {"n_updates", "gamma", "gae_lambda"}
Term = TypeVar("Term", Tensor, float)


class EpochReport(NamedTuple):
    """`means` are over its minibatches. They stay on the device until the update is over."""

    means: Mapping[str, Tensor | float]
    passed_target_kl: bool


def own_terms(terms: Mapping[str, Term]) -> dict[str, Term]:
    """Those that the user has added to the loss."""
    for name in _TAKEN.intersection(terms):
        raise PPOError(f"loss() names a term {name!r}, but train/{name} is taken. Rename it.")
    return {name: term for name, term in terms.items() if name not in MEASURES}


def summarize(reports: Sequence[EpochReport]) -> dict[str, float]:
    """Means over the passes. The KL is how far the policy has come, so it is the last pass's."""
    rows = [_on_the_host(report.means) for report in reports]
    return mean_of(rows) | {KL: rows[-1][KL]}


def _on_the_host(means: Mapping[str, Any]) -> dict[str, float]:
    """Each reading of a tensor would wait for its device."""
    found = list(means.values())
    return dict(
        zip(means, torch.stack(found).tolist() if torch.is_tensor(found[0]) else found, strict=True)
    )


def mean_of(rows: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """A name that a row lacks counts as 0 there."""
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: sum(row.get(name, 0.0) for row in rows) / len(rows) for name in names}


def critic_score(targets: AdvantageEstimates, processes: ProcessGroup) -> dict[str, float]:
    """The explained variance of the critic's targets, over all of `processes`."""
    # torchmetrics' own way to pool would hand NCCL tensors on the CPU.
    pairs = processes.exchange(torch.stack([targets.values, targets.returns]).numpy(force=True))
    # In float32, returns with a large mean lose their variance to rounding.
    values, returns = torch.from_numpy(np.concatenate(pairs, 1, dtype=np.float64))
    return {"explained_variance": float(explained_variance(values, returns))}
