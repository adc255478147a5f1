"""Configures frame stacking for an imported model, to start episodes as `VecFrameStack` does."""

from typing import Any

import numpy as np
from gymnasium.spaces import Box

from ppo_lightning.envs.making.recipe import EnvIdentity
from ppo_lightning.envs.making.source import EnvSource
from ppo_lightning.envs.spaces.leaves import EnvSpaces, SpaceLeaf, assemble, leaves_of
from ppo_lightning.sb3.model_file import SB3Model, cannot_import
from ppo_lightning.sb3.vec_normalize import VecNormalizeStatistics
from ppo_lightning.settings.options import EnvOptions, Settings


def frame_stack_settings(
    model: SB3Model, statistics: VecNormalizeStatistics, env: Any, options: EnvOptions
) -> dict[str, Any]:
    """Return the setting changes that start a frame stack as an imported SB3 model saw it.

    Our `frame_stack` repeats an episode's first frame, where `VecFrameStack` pads with zeros. So it
    is replaced by Gymnasium's `FrameStackObservation`, with matching padding.
    """
    if options.frame_stack == 1:
        return {}
    unstacked = Settings(env_options=options.changed({"frame_stack": 1, "ignore_keys": ()}))
    spaces = EnvSource(env, unstacked, EnvIdentity(0, 0)).spaces()
    if not isinstance(spaces, EnvSpaces):
        return {}
    frames = leaves_of(spaces.observation, "observation")
    shapes = {leaf.path: leaf.shape for leaf in leaves_of(model.spaces.observation, "observation")}
    if any(shapes.get(leaf.path) == (options.frame_stack, *leaf.shape) for leaf in frames):
        # The model was trained with Gymnasium's frame stack, since only that adds an axis.
        return {}
    blanks = [_blank(leaf, statistics) for leaf in frames]
    padding = assemble(spaces.observation, (blank.tolist() for blank in blanks))
    wrapper = {
        "class_path": "gymnasium.wrappers.FrameStackObservation",
        "init_args": {
            "stack_size": options.frame_stack,
            "padding_type": padding if any(blank.any() for blank in blanks) else "zero",
        },
    }
    return {"env_options.frame_stack": 1, "env_options.wrappers": [*options.wrappers, wrapper]}


def _blank(leaf: SpaceLeaf, statistics: VecNormalizeStatistics) -> np.ndarray:
    """Return the raw frame that reproduces the zeros with which `VecFrameStack` pads an episode.

    It is the frame that `VecNormalize` turns into zeros, or plain zeros if that was not used.
    """
    space, moments = leaf.space, statistics.observations.get(leaf.path)
    if not isinstance(space, Box):
        return np.zeros(leaf.shape, int)
    if moments is None or moments.mean.shape != leaf.shape:
        blank = np.zeros(leaf.shape, space.dtype)
    elif space.dtype.kind == "f":
        # The mean starts from 0, so that of a constant may lie just outside its bounds.
        inside = moments.mean.clip(space.low, space.high)
        is_near = abs(inside - moments.mean) <= 0.01 * np.sqrt(moments.variance)
        blank = np.where(is_near, inside, moments.mean).astype(space.dtype)
    else:
        raise cannot_import(
            f"VecFrameStack cut the normalised {leaf.name} to whole numbers, as it is {space}"
        )
    if blank not in space:
        raise cannot_import(
            f"VecFrameStack starts an episode with frames of {blank!s:.80}, outside {leaf.name}, "
            f"which is {space}",
            "Give env bounds that include them",
        )
    return blank
