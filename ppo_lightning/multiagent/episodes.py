"""Games in progress, advanced a step at a time by whoever plays each agent."""

import abc
import math
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ppo_lightning.algorithm.seeds import RandomStream, generator
from ppo_lightning.envs.values import (
    COST,
    RETURN_OF,
    UNREPORTED,
    Episode,
    raise_at,
    read_ending,
    read_numbers,
)
from ppo_lightning.errors import PPOError
from ppo_lightning.multiagent.env import MultiAgentStep, NextEpisodeSeed
from ppo_lightning.multiagent.env_batch import MultiAgentRunner, MultiAgentSubEnv
from ppo_lightning.multiagent.fixed_players import fixed_player
from ppo_lightning.multiagent.players import ROUNDS, BatchedPlayer, UnusableObservationError
from ppo_lightning.rollout.behaviours import BehaviourPolicy

# From an episode's number and a group's to whoever plays that group against us.
Opponents = Callable[[int, int], BatchedPlayer]


@dataclass
class MultiAgentEpisode:
    """One episode of the `env`th of the `games`, at step `t` of its players' buffers.

    Agents go by their places. If there is a `side`, the latest policies play only its agents,
    against `opponent`.
    """

    games: MultiAgentRunner
    env: int
    seed: int
    turn: MultiAgentStep
    t: int = 0
    side: Sequence[int] = ()
    opponent: int = 0
    returns: dict[int, float] = field(default_factory=dict)
    # Of each agent that has moved, until it leaves.
    memories: dict[int, np.ndarray | None] = field(default_factory=dict)
    movers: set[int] = field(default_factory=set)
    left_with: dict[int, np.ndarray | None] = field(default_factory=dict)
    # The numbers that the latest step has shown to those who had moved, and the costs so far.
    numbers: dict[int, dict[str, float]] = field(default_factory=dict)
    costs: Counter[str] = field(default_factory=Counter)
    reports: list[Episode] = field(default_factory=list)
    # Every command so far, one after another, while there is a wish to replay them.
    env_actions: list[float] | None = None
    # With them, that of the observation which each move answered.
    checksums: list[int] = field(default_factory=list)

    # Each agent that is due, with its player and the row of its move there.
    moves: list[tuple[int, BatchedPlayer, int]] = field(default_factory=list)

    @classmethod
    def start(
        cls,
        games: MultiAgentRunner,
        env: int,
        seed: int,
        cutoff: float = math.inf,
        failure: Any = None,
    ) -> "MultiAgentEpisode":
        """After a `failure`, which is its place and its error, the game is first made anew."""

        def start(seed: int) -> MultiAgentEpisode:
            return cls(games, env, seed, games.sub_envs[env].reset(seed, cutoff))

        if failure is None:
            try:
                return start(seed)
            except (Exception, SystemExit) as error:
                failure = f"the reset of environment {env}", error
        return games.recover(env, *failure, start)  # type: ignore[call-arg]

    @property
    def game(self) -> MultiAgentSubEnv:
        return self.games.sub_envs[self.env]

    def is_ours(self, agent: int) -> bool:
        return (not self.side or agent in self.side) and agent not in self.games.multi_agent.fixed

    def play(self, actions: dict[int, Any]) -> None:
        self.turn = turn = self.game.step(actions)
        self.movers.update(actions)
        for agent in actions:
            self.returns.setdefault(agent, 0.0)
        for agent, reward in turn.rewards.items():
            # Some environments go on giving 0 to agents who have never taken part.
            if reward:
                self.returns[agent] = self.returns.get(agent, 0.0) + reward
        if keys := self.games.multi_agent.layouts[0].step_keys:
            self.numbers = {
                agent: read_numbers(observed.info, keys)
                for agent, observed in (turn.due | turn.gone).items()
                if agent in self.movers and self.is_ours(agent)
            }
            for numbers in self.numbers.values():
                self.costs.update(numbers)
        self.movers.difference_update(turn.gone)
        for agent, observed in turn.gone.items():
            self.left_with[agent] = self.memories.pop(agent, None)
            if self.is_ours(agent):
                self.reports.append(read_ending(observed.info, self.games.info_keys))

    def episode(self, names: Sequence[str]) -> Episode:
        """The return, and each number in the last infos, is a mean over our agents."""
        returns = {a: total for a, total in sorted(self.returns.items()) if self.is_ours(a)}
        keys = dict.fromkeys(key for report in self.reports for key in report)
        episode = {k: statistics.fmean(r[k] for r in self.reports if k in r) for k in keys}
        episode["return"] = statistics.fmean(returns.values() or [0.0])
        episode["length"] = float(self.game.length)
        for key in self.games.multi_agent.layouts[0].constraints:
            episode[COST + key] = self.costs[key] / max(len(returns), 1)
        returns |= {
            a: total for a, total in self.returns.items() if a in self.games.multi_agent.fixed
        }
        return episode | {RETURN_OF + names[agent]: total for agent, total in returns.items()}


class EpisodeStepper(abc.ABC):
    """Plays matches on, each at its own pace unless they must go `in_step`."""

    def __init__(self, games: MultiAgentRunner, cutoff: float, in_step: bool) -> None:
        self.games, self.cutoff, self._in_step = games, cutoff, in_step
        # For messages: the steps before `t` was 0.
        self.elapsed, self.fixed = 0, dict[int, BatchedPlayer]()

    def seat_the_fixed(self, rng: np.random.Generator, rounds: int = ROUNDS) -> None:
        multi_agent, n_games = self.games.multi_agent, self.games.n_envs
        self.fixed = {
            agent: fixed_player(multi_agent, agent, n_games, rng, rounds)
            for agent in multi_agent.fixed
        }

    @abc.abstractmethod
    def player_for(self, match: MultiAgentEpisode, agent: int) -> BatchedPlayer: ...

    @abc.abstractmethod
    def follow(
        self, match: MultiAgentEpisode, broken: MultiAgentEpisode | None
    ) -> MultiAgentEpisode | None:
        """After each step: the one to move next. `match` replaces any that is `broken`."""

    def sequel(self, match: MultiAgentEpisode) -> NextEpisodeSeed | None:
        """The episode that is to start if the next step ends this one."""
        return None

    def carry_out(self, match: MultiAgentEpisode, actions: dict[int, Any]) -> None:
        for agent, player, row in match.moves:
            match.memories[agent] = player.memory_after(row)
        match.play(actions)

    def play(self, due: Sequence[MultiAgentEpisode]) -> None:
        waiting: dict[int, tuple[MultiAgentEpisode, dict[int, Any]]] = {}
        while due or waiting:
            chosen = self._choose(due)
            waiting |= chosen
            self.games.submit(
                {env: (actions, self.sequel(match)) for env, (match, actions) in chosen.items()}
            )
            ready = [self._step(*waiting.pop(env)) for env in self.games.ready(self._in_step)]
            due = [match for match in ready if match]

    def _step(self, match: MultiAgentEpisode, actions: dict[int, Any]) -> MultiAgentEpisode | None:
        broken = None
        try:
            self.carry_out(match, actions)
        except (Exception, SystemExit) as error:
            failure = f"step {self.elapsed + match.t + 1} of environment {match.env}", error
            broken, match = (
                match,
                MultiAgentEpisode.start(self.games, match.env, 0, self.cutoff, failure),
            )
        match.t = (broken or match).t + 1
        return self.follow(match, broken)

    def _choose(
        self, matches: Sequence[MultiAgentEpisode]
    ) -> dict[int, tuple[MultiAgentEpisode, dict[int, Any]]]:
        roles = self.games.multi_agent.roles
        try:
            for match in matches:
                turn, match.moves = match.turn, []
                for agent, observed in turn.due.items():
                    player, memory = self.player_for(match, agent), match.memories.get(agent)
                    seen = roles[agent].place, observed, turn.state, memory
                    match.moves.append((agent, player, player.show(match.t, match.env, *seen)))
        except PPOError as error:
            raise_at(self._place(match, agent), error)
        for player in dict.fromkeys(player for match in matches for _, player, _ in match.moves):
            try:
                player.decide()
            except UnusableObservationError as error:
                row, what = error.args
                for match in matches:
                    for agent in (agent for agent, *seat in match.moves if seat == [player, row]):
                        raise_at(self._place(match, agent), PPOError(what))
                raise
        return {
            match.env: (match, {agent: player.action(row) for agent, player, row in match.moves})
            for match in matches
        }

    def _place(self, match: MultiAgentEpisode, agent: int) -> str:
        step, name = self.elapsed + match.t + 1, self.games.multi_agent.agents[agent]
        return f"the start of step {step} of environment {match.env}, for {name}"


class _EvaluationStepper(EpisodeStepper):
    def __init__(
        self,
        games: MultiAgentRunner,
        behaviours: Sequence[BehaviourPolicy],
        cutoff: int,
        opponents: Opponents | None,
    ) -> None:
        super().__init__(games, cutoff, in_step=True)
        pairs = zip(games.multi_agent.layouts, behaviours, strict=True)
        self._ours = [BatchedPlayer(layout, games.n_envs, behaviour) for layout, behaviour in pairs]
        self._opponents, self.finished = opponents, dict[int, MultiAgentEpisode]()

    def player_for(self, match: MultiAgentEpisode, agent: int) -> BatchedPlayer:
        group = self.games.multi_agent.roles[agent].group
        if agent in self.fixed:
            return self.fixed[agent]
        if self._opponents is None or match.is_ours(agent):
            return self._ours[group]
        return self._opponents(match.opponent, group)

    def follow(
        self, match: MultiAgentEpisode, broken: MultiAgentEpisode | None
    ) -> MultiAgentEpisode | None:
        if broken:
            match.side, match.opponent = broken.side, broken.opponent
        self.finished[match.env] = match
        return None if match.turn.is_over else match


def run_episodes(
    games: MultiAgentRunner,
    behaviours: Sequence[BehaviourPolicy],
    seeds: Sequence[int],
    cutoff: int,
    opponents: Opponents | None = None,
) -> list[Episode]:
    """As `Collector.play_episodes`. Against `opponents`, we take each side in turn."""
    table, sides, episodes, t = (
        _EvaluationStepper(games, behaviours, cutoff, opponents),
        games.multi_agent.sides,
        [],
        0,
    )
    table.seat_the_fixed(generator(seeds[0], RandomStream.FIXED))
    for start in range(0, len(seeds), games.n_envs):
        matches, table.elapsed = [], -t
        for env, number in enumerate(range(start, len(seeds))[: games.n_envs]):
            matches.append(match := MultiAgentEpisode.start(games, env, seeds[number], cutoff))
            match.t = t
            if opponents:
                match.side, match.opponent = sides[number % len(sides)], number
        table.play(matches)
        for ended in (table.finished[match.env] for match in matches):
            unreported = {*games.multi_agent.layouts[0].constraints} - ended.costs.keys()
            episodes.append(
                ended.episode(games.multi_agent.agents)
                | {UNREPORTED + key: 1 for key in unreported}
            )
        # Earlier steps would have the same noise again.
        t = max(match.t for match in table.finished.values())
    return episodes
