"""Observations whose changes no network here could see."""

import warnings

import numpy as np

from ppo_lightning.algorithm.moments import Moments
from ppo_lightning.envs.observations import ObservationLayout

# Standardising magnifies at most 1e4 times. Below the lower of these lies a simulator's round-off.
_FAINT = 1e-13, 1e-6
# From here on, float32 has steps of a hundredth or more.
_COARSE = 2**17


def warn_of_invisible_changes(layout: ObservationLayout, seen: Moments) -> None:
    """`seen` is of a rollout's features, which are float32."""
    size, spread = abs(seen.mean), np.sqrt(seen.variance)
    spacing = np.spacing(size.astype(np.float32))
    is_faint = (spread > _FAINT[0]) & (spread < _FAINT[1]) & (size < 1e3 * spread)
    is_coarse = (size >= _COARSE) & (spread < spacing)
    for leaf, columns in layout.columns.items():
        if not layout.continuous[columns].all():
            continue
        was_rounded = not np.can_cast(leaf.space.dtype, np.float32)
        for place in np.flatnonzero((is_faint | is_coarse & was_rounded)[columns])[:1]:
            column, name = columns.start + place, leaf.name + f"[{place}]" * (leaf.size > 1)
            fault = (
                f"varies by only {spread[column]:.1g}, too little to learn from. Scale it up"
                if is_faint[column]
                else f"is near {seen.mean[column]:.2g}, where float32 loses changes below "
                f"{spacing[column]:.2g}. If those matter, subtract an offset"
            )
            warnings.warn(f"{name} {fault} in the environment.", stacklevel=1)
