"""Restore an episode in progress by playing it again: many environments do not pickle."""

from typing import Any, NamedTuple

import gymnasium
import numpy as np


class Script(NamedTuple):
    """`origin` is the seed of the episode's reset, or the generator's state just before it."""

    origin: int | dict[str, Any]
    actions: list[Any]


class Replayable(gymnasium.Wrapper):
    """Remembers each episode's origin. Given a `script`, its next reset plays that instead."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self.origin: int | dict[str, Any] | None = None
        self.script: Script | None = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        script, self.script = self.script, None
        if script is not None and (outcome := self._play(script)) is not None:
            return outcome
        self.origin = self._generator_state() if seed is None else seed
        return self.env.reset(seed=seed)

    def _generator_state(self) -> dict[str, Any] | None:
        bits = getattr(self.unwrapped.np_random, "bit_generator", None)
        return dict(bits.state) if isinstance(bits, np.random.PCG64) else None

    def _play(self, script: Script) -> Any:
        """None if the episode takes another course."""
        self.origin = origin = script.origin
        if isinstance(origin, dict):
            bits = np.random.PCG64()
            bits.state = origin  # type: ignore[assignment]
            self.unwrapped.np_random = np.random.Generator(bits)
        outcome = self.env.reset(seed=None if isinstance(origin, dict) else origin)
        for action in script.actions:
            try:
                observation, _, terminated, truncated, info = self.env.step(action)
            except Exception:
                # On another course, a move that was legal may not be.
                return None
            if terminated or truncated:
                return None
            outcome = observation, info
        return outcome
