"""The games that one process plays side by side."""

import contextlib
from collections.abc import Sequence
from typing import Any

from ppo_lightning.envs.attributes import plain_attributes
from ppo_lightning.envs.games.game import Game
from ppo_lightning.errors import PPOError


class Games(list[Game]):
    """To `module.envs`, it answers as `Envs` does."""

    def __init__(self, games: Sequence[Game], owned: bool) -> None:
        super().__init__(games)
        self.n_envs, self._owned = len(games), owned
        if len({id(game.env.unwrapped) for game in games}) < len(games):
            raise PPOError(
                "env returns the same environment each time. Let the factory make a new one, or "
                "pass the one instance itself."
            )

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        return tuple(game.call(name, args, kwargs) for game in self)

    def set_attr(self, name: str, values: Sequence[Any]) -> None:
        for game, value in zip(self, values, strict=True):
            game.assign(name, value)

    def attributes(self) -> list[dict[str, Any]]:
        return [plain_attributes(game.layers()) for game in self]

    def close(self) -> None:
        with contextlib.ExitStack() as closing:
            for game in self if self._owned else ():
                closing.callback(game.env.close)
