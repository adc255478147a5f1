"""Score the groups' policies: among themselves, and where they are rivals, against others."""

import contextlib
import dataclasses
import math
import statistics
from collections.abc import Callable, Sequence

from ppo_lightning.algorithm.randomness import seeded_globals
from ppo_lightning.algorithm.seeds import Stream, generator, one_seed, spawn_seeds
from ppo_lightning.envs.games.batch import Games
from ppo_lightning.envs.games.roster import Roster
from ppo_lightning.envs.source import EnvSource
from ppo_lightning.envs.values import Episode
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.evaluation import MAX_ENVS, Evaluation, warn_if_cut
from ppo_lightning.rollout.games.matches import RETURN_OF, Match, advance, seats_for
from ppo_lightning.rollout.games.players import Player, player_of, random_player
from ppo_lightning.rollout.games.pool import Pool
from ppo_lightning.rollout.state import RunState

# From an episode's number and a group's to whoever plays that group against us.
Opponents = Callable[[int, int], Player]


def evaluate_game(
    source: EnvSource,
    roster: Roster,
    policies: Sequence[Policy],
    state: RunState,
    n_episodes: int,
    n_envs: int,
    seed: int,
    deterministic: bool,
) -> Evaluation:
    with seeded_globals(one_seed(seed, Stream.EVALUATION, 2), policies[0].device):
        games = source.open_games(roster, min(n_episodes, n_envs, MAX_ENVS), seed, cutoff=True)
        with contextlib.closing(games):
            contest = Contest(
                games, roster, policies, source.options.info_keys, seed, deterministic
            )
            evaluation = contest.among_themselves(n_episodes)
            if not source.time_limit:
                warn_if_cut(evaluation, source.options.episode_cutoff)
            if not state.are_rivals:
                return evaluation
            pool = Pool(policies, state)
            return dataclasses.replace(
                evaluation,
                against_random=contest.against_random(n_episodes),
                against_pool=contest.against_pool(n_episodes, pool) if pool.members else None,
            )


class Contest:
    """Episode k always has the same seed, however many games there are."""

    def __init__(
        self,
        games: Games,
        roster: Roster,
        policies: Sequence[Policy],
        info_keys: Sequence[str],
        seed: int,
        deterministic: bool,
    ) -> None:
        self._games, self._roster, self._policies = games, roster, policies
        self._info_keys, self._seed = info_keys, seed
        self._seats = [seats_for(roster, group, len(games)) for group in range(len(policies))]
        self._rng = generator(seed, Stream.EVALUATION, 1)
        self._own_rng = None if deterministic else self._rng

    def among_themselves(self, n_episodes: int) -> Evaluation:
        """An agent that plays in some episodes has a return of 0 in the others."""
        episodes = self._play(n_episodes, None)
        keys = {
            agent: RETURN_OF + name
            for agent, name in zip(self._games[0].agents, self._roster.agents, strict=True)
            if any(RETURN_OF + name in episode for episode in episodes)
        }
        for episode in episodes:
            episode["return"] = statistics.fmean(episode.get(key, 0.0) for key in keys.values())
        by_agent = {
            agent: statistics.fmean(episode.get(key, 0.0) for episode in episodes)
            for agent, key in keys.items()
        }
        return dataclasses.replace(Evaluation.of(episodes), by_agent=by_agent)

    def against_random(self, n_episodes: int) -> float:
        layouts = zip(self._roster.layouts, self._seats, strict=True)
        players = [random_player(layout, seats, self._rng) for layout, seats in layouts]
        return self._against(n_episodes, lambda _, group: players[group])

    def against_pool(self, n_episodes: int, pool: Pool) -> float:
        """Its members sample their moves, or each would play only one game."""
        members, n_sides = pool.members, len(self._roster.sides)
        players: dict[tuple[int, int], Player] = {}

        def opponent(episode: int, group: int) -> Player:
            # Spread over the whole pool, even by a few episodes.
            member = members[episode // n_sides * len(members) // math.ceil(n_episodes / n_sides)]
            if (member, group) not in players:
                policy = pool.policy(member, group)
                players[member, group] = player_of(policy, self._seats[group], self._rng)
            return players[member, group]

        return self._against(n_episodes, opponent)

    def _against(self, n_episodes: int, opponents: Opponents) -> float:
        """Our mean return, with as many episodes on each side."""
        n_sides = len(self._roster.sides)
        episodes = self._play(math.ceil(n_episodes / n_sides) * n_sides, opponents)
        return statistics.fmean(episode["return"] for episode in episodes)

    def _play(self, n_episodes: int, opponents: Opponents | None) -> list[Episode]:
        roster, sides = self._roster, self._roster.sides
        seeds = spawn_seeds(n_episodes, self._seed, Stream.EVALUATION)
        pairs = zip(self._policies, self._seats, strict=True)
        ours = [player_of(policy, seats, self._own_rng) for policy, seats in pairs]

        def player_for(match: Match, agent: int) -> Player:
            group = roster.roles[agent].group
            if opponents is None or match.is_ours(agent):
                return ours[group]
            return opponents(match.opponent, group)

        episodes = []
        with contextlib.ExitStack() as finishing:
            for player in ours:
                finishing.callback(player.finish)
            for start in range(0, n_episodes, len(self._games)):
                matches = []
                for env, number in enumerate(range(start, n_episodes)[: len(self._games)]):
                    matches.append(match := Match.start(self._games[env], env, seeds[number]))
                    if opponents:
                        match.side, match.opponent = sides[number % len(sides)], number
                while going := [match for match in matches if not match.turn.is_over]:
                    advance(going, roster, player_for, self._info_keys, going[0].game.length + 1)
                episodes += [match.episode(roster.agents) for match in matches]
        return episodes
