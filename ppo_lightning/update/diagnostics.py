"""Computes the metrics of an update, which are logged under `train/`."""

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

# Metrics under `train/`, whose names a term of the user's loss must not take.
_RESERVED_NAMES = {
    KL,
    CLIP_FRACTION,
    "explained_variance",
    "loss",
    "learning_rate",
    "clip_range",
    "std",
}
_RESERVED_NAMES |= {"n_updates", "gamma", "gae_lambda"}
Term = TypeVar("Term", Tensor, float)


class EpochReport(NamedTuple):
    """The metrics of one epoch, and whether it stopped early because of `target_kl`.

    `means` are over the epoch's minibatches. They stay on the device until the update is over.
    """

    means: Mapping[str, Tensor | float]
    passed_target_kl: bool


def custom_terms(terms: Mapping[str, Term]) -> dict[str, Term]:
    """Return the loss terms that the user has added to PPO's own, for logging.

    Raise if one has the name of a built-in `train/` metric.
    """
    for name in _RESERVED_NAMES.intersection(terms):
        raise PPOError(f"loss() names a term {name!r}, but train/{name} is taken. Rename it.")
    return {name: term for name, term in terms.items() if name not in MEASURES}


def summarize(reports: Sequence[EpochReport]) -> dict[str, float]:
    """Return each metric's mean over an update's epochs.

    The KL is the last epoch's instead, because it says how far the policy has moved in all.
    """
    values: Any = [value for report in reports for value in report.means.values()]
    # One transfer, since each read would wait for the device.
    numbers = iter(torch.stack(values).tolist() if torch.is_tensor(values[0]) else values)
    rows = [{name: next(numbers) for name in report.means} for report in reports]
    return mean_of(rows) | {KL: rows[-1][KL]}


def mean_of(rows: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Return the mean of each named value over `rows`. A row that lacks a name counts as 0."""
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: sum(row.get(name, 0.0) for row in rows) / len(rows) for name in names}


def pooled_explained_variance(
    targets: AdvantageEstimates, processes: ProcessGroup
) -> dict[str, float]:
    """Return the share of its targets' variance that the critic explains, over all processes."""
    # torchmetrics' own way to pool would hand NCCL tensors on the CPU.
    pairs = processes.exchange(torch.stack([targets.values, targets.returns]).numpy(force=True))
    # In float32, returns with a large mean lose their variance to rounding.
    values, returns = torch.from_numpy(np.concatenate(pairs, 1, dtype=np.float64))
    return {"explained_variance": float(explained_variance(values, returns))}
