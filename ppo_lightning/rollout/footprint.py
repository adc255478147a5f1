"""Estimates the RAM that a run needs, and refuses one that cannot fit before it allocates any."""

import itertools

from ppo_lightning.envs.spaces.columns import is_categorical
from ppo_lightning.envs.spaces.layout import SpaceLayout
from ppo_lightning.settings.memory_limit import require_memory
from ppo_lightning.settings.options import NetworkOptions, Settings

# Rewards, flags, indices, values and advantages, with the temporaries that they pass through.
_BYTES_PER_STEP = 120
# In two networks: a float32 weight, its gradient and two Adam moments, and the copy of all but the
# gradient from which a failed update is undone.
_BYTES_PER_WEIGHT = 2 * 4 * 7


def check_footprint(
    settings: Settings, n_envs: int, layout: SpaceLayout | None = None, episode_length: int = 0
) -> None:
    """Raise if the rollout or the networks would not fit in RAM.

    Without a `layout` of the spaces, only what every environment needs is counted.
    """
    options, network = settings.env_options, settings.network
    step = _BYTES_PER_STEP + (
        _array_bytes_per_step(settings, layout) if layout else options.frame_stack
    )
    n_steps = settings.n_steps + episode_length * options.whole_episodes
    overrun = f" + {episode_length:,} for whole_episodes" * (n_steps > settings.n_steps)
    stacked = f", at a frame_stack of {options.frame_stack:,}" * (options.frame_stack > 1)
    detail = (
        f": n_envs ({n_envs:,}) x n_steps ({settings.n_steps:,}{overrun}) x {step:,} bytes a step"
    )
    if layout:
        _check_networks(network, layout)
    require_memory(n_envs * n_steps * step, "A rollout", detail + stacked)


def _check_networks(network: NetworkOptions, layout: SpaceLayout) -> None:
    """Raise if the networks' weights, gradients and optimiser state would not fit in RAM."""
    observations = layout.observations
    require_memory(
        _BYTES_PER_WEIGHT * 1000 * (network.image_features or 0), "network.image_features"
    )
    one_hots = sum(
        int(leaf.categories.sum()) for leaf in observations.columns if is_categorical(leaf)
    )
    inputs = observations.width + one_hots if network.encoder is None else 1
    gates = {"gru": 3, "lstm": 4}[network.memory] if isinstance(network.memory, str) else 0
    recurrent = gates * network.memory_size * (inputs + network.memory_size)
    require_memory(_BYTES_PER_WEIGHT * recurrent, f"network.memory_size {network.memory_size:,}")
    for name in ("hidden_sizes", "critic_hidden_sizes"):
        if (sizes := getattr(network, name)) is None or None not in (network.actor, network.critic):
            continue
        widths = inputs, *sizes, (layout.actions.n_logits + layout.actions.n_gaussian + 1) / 2
        weights = recurrent + sum(a * b for a, b in itertools.pairwise(widths))
        outputs = f" with {layout.actions.n_logits:,} categories" * (layout.actions.n_logits > 1e4)
        require_memory(_BYTES_PER_WEIGHT * weights, f"network.{name} {list(sizes)}{outputs}")


def _array_bytes_per_step(settings: Settings, layout: SpaceLayout) -> int:
    """Return the bytes that one step's observation, hidden state and action take up.

    The buffer and the rollout each hold a copy of all but images, and features have several more.
    """
    observations, network = layout.observations, settings.network
    images = sum(leaf.size * leaf.space.dtype.itemsize for leaf in observations.images)
    states = 8 * network.memory_size * ((network.memory == "gru") + 2 * (network.memory == "lstm"))
    # Two copies as they are stored, the networks' inputs, and the statistics' work in float64.
    feature = 2 * observations.allocate(0).features.itemsize + 4 + 8
    return feature * observations.width + images + 2 * states + 20 * layout.actions.width
