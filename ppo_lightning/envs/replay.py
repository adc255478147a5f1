"""Restore an episode in progress by playing it again: many environments do not pickle."""

from typing import Any, NamedTuple

import gymnasium
import numpy as np

from ppo_lightning.errors import no_attribute


class Script(NamedTuple):
    """`origin` is the seed of the episode's reset, or the generator's state just before it.

    Each of `changes` is an attribute's name and value, after the number of actions that had been
    played when it was set. Below 0 is before the reset.
    """

    origin: int | dict[str, Any]
    actions: list[Any]
    changes: list[tuple[int, str, Any]]


class Replayable(gymnasium.Wrapper):
    """Remembers each episode's origin. Given a `script`, its next reset plays that instead."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self.origin: int | dict[str, Any] | None = None
        self.script: Script | None = None

    def find(self, name: str) -> Any:
        """The attribute of the environment or of a wrapper, or None."""
        return self.env.get_wrapper_attr(name) if self.env.has_wrapper_attr(name) else None

    def call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if not self.env.has_wrapper_attr(name):
            raise no_attribute(name)
        value = self.env.get_wrapper_attr(name)
        return value(*args, **kwargs) if callable(value) else value

    def assign(self, name: str, value: Any) -> None:
        # Gymnasium would put a misspelt name on the outermost wrapper, where nothing reads it.
        if not self.env.has_wrapper_attr(name):
            raise no_attribute(name)
        self.env.set_wrapper_attr(name, value)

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
        self._make_changes(script, -1)
        outcome = self.env.reset(seed=None if isinstance(origin, dict) else origin)
        self._make_changes(script, 0)
        for played, action in enumerate(script.actions, 1):
            try:
                observation, _, terminated, truncated, info = self.env.step(action)
            except Exception:
                # On another course, a move that was legal may not be.
                return None
            if terminated or truncated:
                return None
            outcome = observation, info
            self._make_changes(script, played)
        return outcome

    def _make_changes(self, script: Script, played: int) -> None:
        for when, name, value in script.changes:
            if max(when, -1) == played:
                self.assign(name, value)
