"""Games in progress, advanced a step at a time by whoever plays each agent."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from ppo_lightning.envs.games.game import Game, Games, Turn
from ppo_lightning.envs.games.roster import Roster
from ppo_lightning.envs.values import Episode, raise_at, read_ending
from ppo_lightning.errors import PPOError
from ppo_lightning.rollout.behaviours import Behaviour
from ppo_lightning.rollout.games.players import Player, UnusableInput

# In an `Episode`, each agent's return is under this and the agent's name.
RETURN_OF = "return/"
# From an episode's number and a group's to whoever plays that group against us.
Opponents = Callable[[int, int], Player]


@dataclass
class Match:
    """One episode of `game`, which is the `env`th. Agents go by their places.

    If there is a `side`, the latest policies play only its agents, against `opponent`.
    """

    game: Game
    env: int
    seed: int
    turn: Turn
    side: Sequence[int] = ()
    opponent: int = 0
    returns: dict[int, float] = field(default_factory=dict)
    # Of each agent that has moved, until it leaves.
    memories: dict[int, np.ndarray | None] = field(default_factory=dict)
    reports: list[Episode] = field(default_factory=list)
    # Every command so far, one after another, while there is a wish to replay them.
    commands: list[float] | None = None
    # With them, that of the observation which each move answered.
    checksums: list[int] = field(default_factory=list)

    @classmethod
    def start(cls, games: Games, env: int, seed: int, cutoff: float = math.inf) -> "Match":
        try:
            return cls(game := games.copies[env], env, seed, game.reset(seed, cutoff))
        except (Exception, SystemExit) as error:
            raise_at(f"the reset of environment {env}", error)

    def is_ours(self, agent: int) -> bool:
        return not self.side or agent in self.side

    def play(self, actions: dict[int, Any]) -> None:
        self.turn = turn = self.game.step(actions)
        for agent in actions:
            self.returns.setdefault(agent, 0.0)
        for agent, reward in turn.rewards.items():
            # Some environments go on giving 0 to agents who have never taken part.
            if reward:
                self.returns[agent] = self.returns.get(agent, 0.0) + reward
        for agent, sight in turn.gone.items():
            self.memories.pop(agent, None)
            if self.is_ours(agent):
                self.reports.append(read_ending(sight.info, self.game.options.info_keys))

    def episode(self, names: Sequence[str]) -> Episode:
        """The return, and each number in the last infos, is a mean over our agents."""
        returns = {a: total for a, total in sorted(self.returns.items()) if self.is_ours(a)}
        keys = dict.fromkeys(key for report in self.reports for key in report)
        episode = {k: statistics.fmean(r[k] for r in self.reports if k in r) for k in keys}
        episode["return"] = statistics.fmean(returns.values() or [0.0])
        episode["length"] = float(self.game.length)
        return episode | {RETURN_OF + names[agent]: total for agent, total in returns.items()}


class Witness(Protocol):
    """Hears of each move before it is made, and then of what has followed."""

    def before(self, match: Match, agent: int, row: int) -> None: ...
    def after(self, match: Match, memories: dict[int, np.ndarray | None]) -> None: ...


def advance(
    matches: Sequence[Match],
    roster: Roster,
    player_for: Callable[[Match, int], Player],
    step: int,
    witness: Witness | None = None,
) -> None:
    """One step of each match. `step` is its number, for messages."""
    moves: list[list[tuple[int, Player, int]]] = []
    try:
        for match in matches:
            turn, own = match.turn, []
            for agent, sight in turn.due.items():
                player, memory = player_for(match, agent), match.memories.get(agent)
                row = player.show(roster.roles[agent].place, sight, turn.state, memory)
                own.append((agent, player, row))
            moves.append(own)
    except PPOError as error:
        raise_at(_place(step, match, roster.agents[agent]), error)
    for player in dict.fromkeys(player for own in moves for _, player, _ in own):
        try:
            player.decide()
        except UnusableInput as error:
            row, what = error.args
            for match, own in zip(matches, moves, strict=True):
                for agent in (agent for agent, *seat in own if seat == [player, row]):
                    raise_at(_place(step, match, roster.agents[agent]), PPOError(what))
            raise
    for match, own in zip(matches, moves, strict=True):
        actions = {}
        for agent, player, row in own:
            if witness:
                witness.before(match, agent, row)
            actions[agent], match.memories[agent] = player.action(row), player.memory_after(row)
            if match.commands is not None:
                match.commands += player.steps.commands[row].tolist()
                match.checksums.append(player.checksum(row))
        memories = dict(match.memories)
        try:
            match.play(actions)
            if witness:
                witness.after(match, memories)
        except (Exception, SystemExit) as error:
            raise_at(f"step {step} of environment {match.env}", error)


def _place(step: int, match: Match, agent: str) -> str:
    return f"the start of step {step} of environment {match.env}, for {agent}"


def play_matches(
    games: Games,
    behaviours: Sequence[Behaviour],
    seeds: Sequence[int],
    cutoff: int,
    opponents: Opponents | None = None,
) -> list[Episode]:
    """As `Collector.play_episodes`. Against `opponents`, we take each side in turn."""
    roster, sides, episodes = games.roster, games.roster.sides, []
    pairs = zip(roster.layouts, behaviours, strict=True)
    ours = [Player(layout, games.n_envs, behaviour) for layout, behaviour in pairs]

    def player_for(match: Match, agent: int) -> Player:
        group = roster.roles[agent].group
        if opponents is None or match.is_ours(agent):
            return ours[group]
        return opponents(match.opponent, group)

    for start in range(0, len(seeds), games.n_envs):
        matches = []
        for env, number in enumerate(range(start, len(seeds))[: games.n_envs]):
            matches.append(match := Match.start(games, env, seeds[number], cutoff))
            if opponents:
                match.side, match.opponent = sides[number % len(sides)], number
        while going := [match for match in matches if not match.turn.is_over]:
            advance(going, roster, player_for, going[0].game.length + 1)
        episodes += [match.episode(roster.agents) for match in matches]
    return episodes
