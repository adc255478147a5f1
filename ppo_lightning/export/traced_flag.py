"""Computes the flag for an unfamiliar observation in an ONNX or a .pt2 file."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ppo_lightning.export.traced_sets import tensors_of
from ppo_lightning.policy.familiarity import FamiliarRange, lies_outside
from ppo_lightning.policy.policy import Policy


def unfamiliar_rows(policy: Policy, observation: Any, ranges: Sequence[FamiliarRange]) -> Tensor:
    """Return whether each raw observation of a batch has a value outside its familiar range."""
    return torch.stack([_count_outside(policy, observation, one) for one in ranges]).sum(0) > 0


def _count_outside(policy: Policy, observation: Any, familiar: FamiliarRange) -> Tensor:
    """Return how many values of one part of each observation are unfamiliar, as [batch].

    It is a sum, since runtimes differ on `any` over an empty set.
    """
    leaf, _, limits, number = familiar
    if number is None:
        values, is_table = leaf.pick(observation).unsqueeze(1), False
    else:
        layout = policy.layout.observations.sets[number]
        values, is_table = (
            tensors_of(layout, observation)[layout.parts.index(leaf)],
            layout.is_table,
        )
    # Some runtimes have no float64, so it is used only where it has to be.
    dtype = torch.float64 if policy.observation_statistics.needs_float64.any() else torch.float32
    # As [batch, elements, features].
    values = values.to(dtype).unsqueeze(-1).flatten(2)
    outside = lies_outside(values, torch.tensor(limits, dtype=dtype))
    if is_table:
        # An element that is all zeros is padding.
        outside = outside & (values != 0).any(2, keepdim=True)
    return outside.float().sum((1, 2))
