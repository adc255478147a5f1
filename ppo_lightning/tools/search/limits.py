"""Checks the numbers of trials, seeds and jobs against their upper limits.

Nothing here imports PyTorch, so the command line reports a bad number at once.
"""

from typing import Any

from ppo_lightning.errors import PPOError
from ppo_lightning.settings.rules import integer

_LIMITS = {"trials": 10_000, "seeds": 1_000, "jobs": 256}


def read_counts(**counts: Any) -> list[int]:
    """Return the given `trials`, `seeds` or `jobs` as positive integers within their limits."""
    read = {name: integer(1).apply(name, count) for name, count in counts.items()}
    for name, count in read.items():
        if count > _LIMITS[name]:
            raise PPOError(f"{name} is {count:,}, and the limit is {_LIMITS[name]:,}. Lower it.")
    return list(read.values())
