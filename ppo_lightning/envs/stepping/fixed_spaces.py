"""Detects an environment whose spaces change while it runs. This module imports no PyTorch."""

from collections.abc import Callable, Iterable
from typing import Any

from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

from ppo_lightning.errors import PPOError

# Checking every step would slow a quick environment by a tenth.
_CHECKED_STEPS = 64
_ADVICE = {
    "action": "Declare one space that holds every action, and forbid the illegal ones with an "
    "action mask: an action_masks() method, or info['action_mask']. For a continuous range that "
    "moves, keep the Box fixed and rescale the action in step.",
    "observation": "Declare one space that holds every observation. For a number of items that "
    "varies, use a Sequence space.",
}


class FixedSpaces:
    """Checks that an environment's spaces stay equal to those that it started with.

    `read` returns pairs of a kind, "action" or "observation", and the current space. Replacing a
    space with an equal one is allowed.
    """

    def __init__(self, read: Callable[[], Iterable[tuple[str, Any]]]) -> None:
        self._read, self._steps = read, 0
        self._first = [_space_summary(space, kind) for kind, space in read()]

    @property
    def checks_steps(self) -> bool:
        """Whether the environment is so new that its spaces are checked for change each step."""
        return self._steps < _CHECKED_STEPS

    def after_step(self) -> None:
        """Count an environment step, and raise if the environment's spaces have changed.

        They are checked after each of the first steps, and then periodically.
        """
        self._steps += 1
        if self._steps < _CHECKED_STEPS or not self._steps % _CHECKED_STEPS:
            self.check()

    def check(self) -> None:
        """Raise if a space differs from the one that the environment started with."""
        for (kind, space), first in zip(self._read(), self._first, strict=True):
            if _space_summary(space, kind) != first:
                raise PPOError(
                    f"{kind}_space has changed to {space!s:.80}, but a policy is built for the "
                    f"space that the environment starts with. {_ADVICE[kind]}"
                )


def _space_summary(space: Any, kind: str) -> Any:
    """Return a copy of the properties of a space that a policy depends on, for comparison.

    The bounds of an observation are not among them.
    """
    # `isinstance` is slow for the abstract classes Dict and Tuple, so they come last.
    if isinstance(space, Box):
        return (space.low.tolist(), space.high.tolist()) if kind == "action" else space.shape
    if isinstance(space, Discrete):
        return "Discrete", int(space.n), int(space.start)
    if isinstance(space, MultiDiscrete):
        return "MultiDiscrete", space.nvec.tolist(), space.start.tolist()
    if isinstance(space, Dict):
        return {key: _space_summary(child, kind) for key, child in space.spaces.items()}
    if isinstance(space, Tuple):
        return [_space_summary(child, kind) for child in space.spaces]
    return type(space), getattr(space, "shape", None)
