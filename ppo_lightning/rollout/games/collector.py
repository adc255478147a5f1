"""Runs the groups' policies in one process's games, a rollout at a time."""

import itertools
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ppo_lightning.algorithm.seeds import Stream, generator
from ppo_lightning.envs.games.batch import Games
from ppo_lightning.envs.games.roster import Roster
from ppo_lightning.envs.layout import OWN
from ppo_lightning.envs.single import OtherCourseError
from ppo_lightning.envs.steps import Steps
from ppo_lightning.envs.values import Episode, read_leaf, to_numpy
from ppo_lightning.errors import PPOError
from ppo_lightning.policy.distributions import draw_noise
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.collector import Actor, Seen, Summary, replay_limit
from ppo_lightning.rollout.games.ledger import Ledger, Moves
from ppo_lightning.rollout.games.matches import Match, advance, seats_for
from ppo_lightning.rollout.games.players import Player, player_of, random_player
from ppo_lightning.rollout.games.pool import Pool
from ppo_lightning.rollout.record import Rollout
from ppo_lightning.rollout.state import Bookmark, Change, RunState
from ppo_lightning.settings.options import Settings

# With a pool, the other episodes are between the latest policies.
_SHARE_AGAINST_THE_POOL = 0.5


class GameCollector:
    """Each episode starts from a seed of its own, so its commands are all that a replay needs."""

    def __init__(
        self,
        games: Games,
        roster: Roster,
        policies: Sequence[Policy],
        settings: Settings,
        state: RunState,
        rank: int,
    ) -> None:
        self._games, self._roster, self._policies = games, roster, policies
        self._settings, self._seed, self._rank = settings, state.seed, rank
        self._pool = Pool(policies, state) if settings.agents.opponents == "pool" else None
        self._sides, self._n_agents = roster.sides, len(roster.agents)
        self._matches: list[Match] = []
        self._carried: list[Moves | None] = [None] * len(policies)
        self._begun: set[int] = set()
        self.elapsed = 0

    def collect(self, acts: Sequence[Actor], number: int) -> tuple[list[Rollout], Summary]:
        """The run's rollout `number`, counted from 0, with a part for each group."""
        if self._pool:
            self._pool.grow(self._settings)
            # One opponent for the episodes that begin now, so that its moves come in batches.
            rng = generator(self._seed, Stream.OPPONENTS, self._rank, number)
            self._opponent = int(rng.choice(self._pool.members))
        self._matches = self._matches or [self._start(env) for env in range(len(self._games))]
        episodes: list[Episode] = []
        before = self.elapsed
        # In a very short rollout, no transition may be whole yet.
        for attempt in itertools.count():
            rollouts = self._play(acts, (self._rank, number, attempt), episodes)
            if any(rollout.n_samples for rollout in rollouts):
                break
        groups = [
            Seen.of(rollout, ledger.player.has_seen_masks)
            for rollout, ledger in zip(rollouts, self._ledgers, strict=True)
        ]
        env_steps = (self.elapsed - before) * len(self._games)
        return rollouts, Summary(env_steps, groups, episodes, self._bookmark())

    def _start(self, env: int) -> Match:
        rng = generator(self._seed, Stream.ENVIRONMENTS, self._rank, env, self.elapsed)
        match = Match.start(self._games[env], env, int(rng.integers(2**31)))
        match.commands = []
        if self._pool and rng.random() < _SHARE_AGAINST_THE_POOL:
            match.side, match.opponent = self._sides[rng.integers(len(self._sides))], self._opponent
        return match

    def _play(
        self, acts: Sequence[Actor], place: tuple[int, ...], episodes: list[Episode]
    ) -> list[Rollout]:
        roster, options, n_games = self._roster, self._settings.env_options, len(self._games)
        self._ledgers = [
            Ledger(self._learning_player(group, act, place), self._carried[group], self._begun)
            for group, act in enumerate(acts)
        ]
        frozen: dict[tuple[int, int], Player] = {}

        def player_for(match: Match, agent: int) -> Player:
            group = roster.roles[agent].group
            if self._pool is None or match.is_ours(agent):
                return self._ledgers[group].player
            if (key := (match.opponent, group)) not in frozen:
                rng = generator(self._seed, Stream.OPPONENTS, *place, *key)
                seats = seats_for(roster, group, n_games)
                frozen[key] = player_of(self._pool.policy(*key), seats, rng)
            return frozen[key]

        for _ in range(self._settings.n_steps):
            self.elapsed += 1
            advance(self._matches, roster, player_for, options.info_keys, self.elapsed, self)
            for env, match in enumerate(self._matches):
                if match.turn.is_over:
                    episodes.append(episode := match.episode(roster.agents))
                    if match.side:
                        episode["against_pool"] = episode["return"]
                    self._matches[env] = self._start(env)
                elif match.game.length > replay_limit(options):
                    match.commands = None
        for player in frozen.values():
            player.finish()
        return self._settle()

    def _learning_player(self, group: int, act: Actor, place: tuple[int, ...]) -> Player:
        def begin(steps: Steps) -> Iterator[int]:
            rng = generator(self._seed, Stream.ACTIONS, *place, group)
            return act(steps, draw_noise(steps.layout.actions, len(steps.real), rng))

        policy, seats = self._policies[group], seats_for(self._roster, group, len(self._games))
        return Player(policy.layout, policy.state_size, seats, begin, self._settings.n_steps)

    def before(self, match: Match, agent: int, row: int) -> None:
        if match.is_ours(agent):
            ledger = self._ledgers[self._roster.roles[agent].group]
            ledger.move(match.env * self._n_agents + agent, row)

    def after(self, match: Match, memories: dict[int, np.ndarray | None]) -> None:
        turn, roles, first_seat = match.turn, self._roster.roles, match.env * self._n_agents
        for agent, reward in turn.rewards.items():
            self._ledgers[roles[agent].group].reward(first_seat + agent, reward)
        for agent, sight in turn.gone.items():
            (group, place), memory = roles[agent], memories.get(agent)
            self._ledgers[group].close(first_seat + agent, place, sight, turn.state, memory, True)
        if turn.is_over:
            for seat in self._begun.intersection(range(first_seat, first_seat + self._n_agents)):
                raise PPOError(
                    f"{self._roster.agents[seat - first_seat]} has left env.agents, but is neither "
                    "terminated nor truncated"
                )

    def _settle(self) -> list[Rollout]:
        roles, n_agents = self._roster.roles, self._n_agents
        for match in self._matches:
            for agent, sight in match.turn.due.items():
                (group, place), memory = roles[agent], match.memories.get(agent)
                seat = match.env * n_agents + agent
                self._ledgers[group].close(seat, place, sight, match.turn.state, memory, False)
        groups = np.tile([role.group for role in roles], len(self._games))
        rollouts = []
        for group, (name, ledger) in enumerate(
            zip(self._roster.groups, self._ledgers, strict=True)
        ):
            seats = np.flatnonzero(groups == group)
            rollout, self._carried[group] = ledger.settle(self._roster.agents, seats)
            rollouts.append(rollout.replace(group=name))
        return rollouts

    def _bookmark(self) -> Bookmark:
        bookmark: Bookmark = {"elapsed": self.elapsed}
        limit = replay_limit(self._settings.env_options)
        if not limit or any(match.commands is None for match in self._matches):
            cause = f"an episode was past replay_limit, {limit:,} steps"
            return bookmark | {"lost_because": cause if limit else "replay_limit was 0"}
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
        return bookmark | {
            "matches": matches,
            "lengths": np.array([match.game.length for match in self._matches]),
            "carried": list(self._carried),
            "begun": sorted(self._begun),
            "opponents": self._settings.agents.opponents,
        }

    def _fingerprint(self, match: Match) -> int:
        parts = [repr((list(match.turn.due), sorted(match.returns.items()))).encode()]
        for agent, sight in match.turn.due.items():
            layout = self._roster.layouts[self._roster.roles[agent].group].observations
            own = [leaf for leaf in layout.inputs if leaf.path[0] == OWN]
            parts += [read_leaf(leaf, {OWN: sight.observation}).tobytes() for leaf in own]
        return zlib.crc32(b"".join(parts))

    def restore(self, bookmark: Bookmark, changes: Sequence[Change]) -> str | None:
        """Go on with the episodes in progress, or give the reason why they cannot be tried."""
        if bookmark["opponents"] != self._settings.agents.opponents:
            return "agents.opponents has changed"
        episodes = zip(bookmark["matches"], to_numpy(bookmark["lengths"]).tolist(), strict=True)
        self._matches = [self._replay(env, *one, changes) for env, one in enumerate(episodes)]
        self._carried = list(bookmark["carried"])
        self._begun = set(bookmark["begun"])
        return None

    def _replay(
        self, env: int, stored: dict[str, Any], length: int, changes: Sequence[Change]
    ) -> Match:
        game, roster = self._games[env], self._roster
        # They only lay the observations out.
        readers = [random_player(one, 1, np.random.default_rng(0)) for one in roster.layouts]

        def make_changes(played: int) -> None:
            for at, name, values in changes:
                if max(at - self.elapsed + length, -1) == played:
                    game.assign(name, values[env])

        make_changes(-1)
        match = Match.start(game, env, stored["seed"])
        match.side, match.opponent = stored["side"], stored["opponent"]
        match.commands = to_numpy(stored["commands"]).tolist()
        commands, expected = iter(match.commands), iter(to_numpy(stored["checksums"]).tolist())
        for played in range(length):
            make_changes(played)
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
                match.play(actions, self._settings.env_options.info_keys)
            except Exception:
                # On another course, a move that was legal may not be.
                raise OtherCourseError from None
        make_changes(length)
        memories = stored["memories"].items()
        match.memories = {agent: m if m is None else to_numpy(m) for agent, m in memories}
        if self._fingerprint(match) != stored["fingerprint"]:
            raise OtherCourseError
        return match
