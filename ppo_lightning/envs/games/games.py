"""The games that one process plays side by side, here or in subprocesses."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from ppo_lightning.envs.contract import Copy, Envs
from ppo_lightning.envs.games.game import Sequel, Turn
from ppo_lightning.envs.games.roster import Roster
from ppo_lightning.envs.worker import unpacked
from ppo_lightning.envs.workers import Remote, Worker, arrivals
from ppo_lightning.settings.options import EnvOptions

# By the game's number: its agents' actions, and any episode that is to follow.
Moves = Mapping[int, tuple[Mapping[int, Any], Sequel | None]]


class Played(Copy, Protocol):
    """A `Game`, here or in a subprocess."""

    length: int

    def reset(self, seed: int, cutoff: float = math.inf) -> Turn: ...

    def step(self, actions: Mapping[int, Any]) -> Turn: ...


class Games(Envs[Played]):
    """A game's `step` is called once its moves have been `submit`ted and it is `ready`."""

    roster: Roster

    def __init__(
        self,
        games: Sequence[Played],
        agents: Sequence[Any],
        roster: Roster,
        options: EnvOptions,
        owned: bool,
    ) -> None:
        super().__init__(games, options.max_episode_steps, owned)
        self.roster, self.agents, self.info_keys = roster, agents, options.info_keys

    def submit(self, moves: Moves) -> None:
        self._submitted = list(moves)

    def ready(self, in_step: bool) -> list[int]:
        """At least one, or `in_step` all."""
        return self._submitted


class RemoteGame(Remote):
    length = 0
    _next: tuple[int, Any] | None = None

    def reset(self, seed: int, cutoff: float = math.inf) -> Turn:
        ahead, self._next, self.length = self._next, None, 0
        return unpacked(ahead[1]) if ahead and ahead[0] == seed else self.ask("start", seed, cutoff)

    def step(self, actions: Mapping[int, Any]) -> Turn:
        self.length += 1
        turn, self._next = self.ask("advance", actions, None)
        return turn


class SubprocessGames(Games):
    def __init__(self, games: Sequence[RemoteGame], roster: Roster, options: EnvOptions) -> None:
        super().__init__(games, games[0].ask("possible_agents"), roster, options, owned=True)
        self._workers = [game.worker for game in games]
        self._busy: dict[Worker, list[int]] = {}

    def submit(self, moves: Moves) -> None:
        for worker in dict.fromkeys(self._workers[env] for env in moves):
            self._busy[worker] = own = [env for env in moves if self._workers[env] is worker]
            worker.send("advance", {env: moves[env] for env in own})

    def ready(self, in_step: bool) -> list[int]:
        found = arrivals(list(self._busy), math.inf if in_step else 0)
        return sorted(env for worker in found for env in self._busy.pop(worker))
