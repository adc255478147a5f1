"""Runs the groups' policies in one process's games, a rollout at a time."""

import functools
import itertools
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from ppo_lightning.algorithm.seeds import Stream, generator
from ppo_lightning.envs.games.game import Games
from ppo_lightning.envs.layout import OWN
from ppo_lightning.envs.single import OtherCourseError, Schedule, make_changes
from ppo_lightning.envs.values import Episode, read_leaf, to_numpy
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.behaviours import Behaviour, at_random, noise_for
from ppo_lightning.rollout.collector import Actor, Collector, Played
from ppo_lightning.rollout.games.ledger import Ledger, Moves
from ppo_lightning.rollout.games.matches import Match, advance, play_matches
from ppo_lightning.rollout.games.players import Player
from ppo_lightning.rollout.games.pool import Pool
from ppo_lightning.rollout.record import Rollout
from ppo_lightning.rollout.state import Bookmark, SavedRun
from ppo_lightning.settings.options import Settings

# With a pool, the other episodes are between the latest policies.
_SHARE_AGAINST_THE_POOL = 0.5


class GameCollector(Collector[Games]):
    """Each episode starts from a seed of its own, so its commands are all that a replay needs."""

    play_episodes = staticmethod(play_matches)

    def __init__(
        self,
        envs: Games,
        policies: Sequence[Policy],
        settings: Settings,
        state: SavedRun,
        rank: int,
    ) -> None:
        super().__init__(envs, policies, settings, state, rank)
        self._pool = Pool(policies, state) if settings.agents.opponents == "pool" else None
        self._roster, self._sides, self._n_agents = envs.roster, envs.roster.sides, len(envs.agents)
        self._matches: list[Match] = []
        self._carried: list[Moves | None] = [None] * len(policies)

    def _play(self, acts: Sequence[Actor], number: int) -> Played:
        if self._pool:
            self._pool.grow(self._settings)
            # One opponent for the episodes that begin now, so that its moves come in batches.
            rng = generator(self._seed, Stream.OPPONENTS, self._rank, number)
            self._opponent = int(rng.choice(self._pool.members))
        episodes, env_steps = list[Episode](), 0
        # In a very short rollout, no transition may be whole yet.
        for attempt in itertools.count():
            env_steps += self._advance(acts, (self._rank, number, attempt), episodes)
            rollouts = self._settle()
            if any(rollout.n_samples for rollout in rollouts):
                break
        has_masks = [ledger.player.has_seen_masks for ledger in self._ledgers]
        return Played(rollouts, has_masks, episodes, env_steps)

    def _start(self, env: int) -> Match:
        rng = generator(self._seed, Stream.ENVIRONMENTS, self._rank, env, self.elapsed)
        match = Match.start(self._envs, env, int(rng.integers(2**31)), self._cutoff)
        match.commands = []
        if self._pool and rng.random() < _SHARE_AGAINST_THE_POOL:
            match.side, match.opponent = self._sides[rng.integers(len(self._sides))], self._opponent
        return match

    def _advance(
        self, acts: Sequence[Actor], place: tuple[int, ...], episodes: list[Episode]
    ) -> int:
        """Fill new ledgers, and add to `episodes`. Gives the number of environment steps."""
        roster, n_games, env_steps = self._roster, self._envs.n_envs, 0
        self._matches = self._matches or [self._start(env) for env in range(n_games)]
        self._ledgers = [
            Ledger(self._learning_player(group, act, place), self._carried[group])
            for group, act in enumerate(acts)
        ]

        @functools.cache
        def frozen(member: int, group: int) -> Player:
            assert self._pool is not None
            rng = generator(self._seed, Stream.OPPONENTS, *place, member, group)
            return self._pool.player(member, group, n_games, rng)

        def player_for(match: Match, agent: int) -> Player:
            group = roster.roles[agent].group
            if match.is_ours(agent):
                return self._ledgers[group].player
            return frozen(match.opponent, group)

        for t in range(self._capacity):
            self.elapsed, env_steps = self.elapsed + 1, env_steps + len(self._matches)
            advance(self._matches, roster, player_for, self.elapsed, self)
            going = []
            for match in self._matches:
                if match.game.length > self._replay_limit:
                    match.commands = None
                if not match.turn.is_over:
                    going.append(match)
                    continue
                episodes.append(episode := match.episode(roster.agents))
                if match.side:
                    episode["against_pool"] = episode["return"]
                if t < self._closes_at:
                    going.append(self._start(match.env))
            self._matches = going
            if not going:
                break
        return env_steps

    def _learning_player(self, group: int, act: Actor, place: tuple[int, ...]) -> Player:
        policy, rng = self._policies[group], generator(self._seed, Stream.ACTIONS, *place, group)
        behaviour = Behaviour(lambda steps: act(steps, noise_for(steps, rng)), policy.state_size)
        return Player(policy.layout, self._envs.n_envs, behaviour, self._capacity)

    def before(self, match: Match, agent: int, row: int) -> None:
        if match.is_ours(agent):
            ledger = self._ledgers[self._roster.roles[agent].group]
            ledger.move(match.env * self._n_agents + agent, row, agent not in match.memories)

    def after(self, match: Match, memories: dict[int, np.ndarray | None]) -> None:
        turn, roles, first_seat = match.turn, self._roster.roles, match.env * self._n_agents
        for agent, reward in turn.rewards.items():
            self._ledgers[roles[agent].group].reward(first_seat + agent, reward)
        for agent, sight in turn.gone.items():
            (group, place), memory = roles[agent], memories.get(agent)
            self._ledgers[group].close(first_seat + agent, place, sight, turn.state, memory, True)

    def _settle(self) -> list[Rollout]:
        roles, n_agents = self._roster.roles, self._n_agents
        for match in self._matches:
            for agent, sight in match.turn.due.items():
                (group, place), memory = roles[agent], match.memories.get(agent)
                seat = match.env * n_agents + agent
                self._ledgers[group].close(seat, place, sight, match.turn.state, memory, False)
        groups = np.tile([role.group for role in roles], self._envs.n_envs)
        rollouts = []
        for group, name in enumerate(self._roster.groups):
            seats = np.flatnonzero(groups == group)
            rollout, self._carried[group] = self._ledgers[group].settle(self._roster.agents, seats)
            rollouts.append(rollout.replace(group=name))
        return rollouts

    def _lengths(self) -> np.ndarray:
        return np.array([match.game.length for match in self._matches])

    def _in_progress(self) -> Bookmark:
        matches = [
            {
                "seed": match.seed,
                "side": list(match.side),
                "opponent": match.opponent,
                "commands": np.array(match.commands, np.float64),
                "checksums": np.array(match.checksums, np.int64),
                "memories": dict(match.memories),
                "fingerprint": self._fingerprint(match),
            }
            for match in self._matches
        ]
        return {
            "matches": matches,
            "carried": list(self._carried),
            "opponents": self._settings.agents.opponents,
        }

    def _fingerprint(self, match: Match) -> int:
        parts = [repr((list(match.turn.due), sorted(match.returns.items()))).encode()]
        for agent, sight in match.turn.due.items():
            layout = self._roster.layouts[self._roster.roles[agent].group].observations
            own = [leaf for leaf in layout.inputs if leaf.path[0] == OWN]
            parts += [read_leaf(leaf, {OWN: sight.observation}).tobytes() for leaf in own]
        return zlib.crc32(b"".join(parts))

    def _replay(self, bookmark: Bookmark, changes: Sequence[Schedule]) -> str | None:
        if bookmark["opponents"] != self._settings.agents.opponents:
            return "agents.opponents has changed"
        lengths = to_numpy(bookmark["lengths"]).tolist()
        episodes = zip(bookmark["matches"], lengths, changes, strict=True)
        self._matches = [self._replay_match(env, *one) for env, one in enumerate(episodes)]
        self._carried = list(bookmark["carried"])
        return None

    def _replay_match(
        self, env: int, stored: dict[str, Any], length: int, changes: Schedule
    ) -> Match:
        game, roster = self._envs.copies[env], self._roster
        # They only lay the observations out.
        readers = [Player(one, 1, at_random(np.random.default_rng(0)), 1) for one in roster.layouts]
        make_changes(game.assign, changes, -1)
        match = Match.start(self._envs, env, stored["seed"])
        match.side, match.opponent = stored["side"], stored["opponent"]
        match.commands = to_numpy(stored["commands"]).tolist()
        commands, expected = iter(match.commands), iter(to_numpy(stored["checksums"]).tolist())
        for played in range(length):
            make_changes(game.assign, changes, played)
            try:
                actions = {}
                for agent, sight in match.turn.due.items():
                    group, place = roster.roles[agent]
                    seen = readers[group].steps.observations
                    readers[group].lay_out(seen, 0, place, sight.observation, match.turn.state)
                    match.checksums.append(readers[group].checksum(0))
                    if next(expected) not in (0, match.checksums[-1]):
                        raise OtherCourseError
                    layout = roster.layouts[group].actions
                    actions[agent] = layout.decode(np.fromiter(commands, float, layout.width))
                match.play(actions)
            except Exception:
                # On another course, a move that was legal may not be.
                raise OtherCourseError from None
        make_changes(game.assign, changes, length)
        memories = stored["memories"].items()
        match.memories = {agent: m if m is None else to_numpy(m) for agent, m in memories}
        if self._fingerprint(match) != stored["fingerprint"]:
            raise OtherCourseError
        return match
