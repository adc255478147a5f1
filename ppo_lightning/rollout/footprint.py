"""Refuse a run that cannot fit in memory, before it allocates anything."""

import itertools

import psutil

from ppo_lightning.config import Settings
from ppo_lightning.envs.layout import Layout
from ppo_lightning.errors import PPOError

# Rewards, flags, indices, values and advantages, with the temporaries that they pass through.
_BYTES_PER_STEP = 120


def check_footprint(
    settings: Settings, n_envs: int, layout: Layout | None = None, episode_length: int = 0
) -> None:
    """Without a `layout`, it counts only what every environment needs."""
    available = psutil.virtual_memory().total
    step = _BYTES_PER_STEP + (_wide_bytes(settings, layout) if layout else 0)
    n_steps = settings.n_steps + episode_length * settings.env_options.whole_episodes
    if (needed := n_envs * n_steps * step) > available:
        overrun = f" + {episode_length:,} for whole_episodes" * (n_steps > settings.n_steps)
        raise PPOError(
            f"A rollout needs at least {needed / 2**30:,.1f} GiB of memory: n_envs ({n_envs:,}) x "
            f"n_steps ({settings.n_steps:,}{overrun}) x {step:,} bytes a step. This machine has "
            f"{available / 2**30:,.1f} GiB. Lower n_envs or n_steps."
        )
    sizes = settings.network.hidden_sizes
    widths = (layout.observations.width if layout else 1, *sizes, 1)
    # Two networks, each with float32 weights, gradients and two Adam moments.
    if (needed := 32 * sum(a * b for a, b in itertools.pairwise(widths))) > available:
        raise PPOError(
            f"network.hidden_sizes {list(sizes)} needs at least {needed / 2**30:,.1f} GiB of "
            f"memory. This machine has {available / 2**30:,.1f} GiB."
        )


def _wide_bytes(settings: Settings, layout: Layout) -> int:
    """The buffer and the rollout each hold a copy of all but images; features a third."""
    observations, network = layout.observations, settings.network
    images = sum(leaf.size * leaf.space.dtype.itemsize for leaf in observations.images)
    states = 8 * network.memory_size * ((network.memory == "gru") + 2 * (network.memory == "lstm"))
    return 12 * observations.width + images + 2 * states + 20 * layout.actions.width
