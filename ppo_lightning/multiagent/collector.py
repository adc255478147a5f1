"""Runs the groups' policies in one process's games, a rollout at a time."""

import functools
import itertools
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ppo_lightning.algorithm.seeds import RandomStream, generator, one_seed
from ppo_lightning.envs.spaces.layout import OWN
from ppo_lightning.envs.stepping.single import AttributeSchedule, ReplayMismatchError, make_changes
from ppo_lightning.envs.values import Episode, InfoKeysSeen, read_leaf, to_numpy
from ppo_lightning.multiagent.env import NextEpisodeSeed
from ppo_lightning.multiagent.env_batch import MultiAgentRunner
from ppo_lightning.multiagent.episodes import EpisodeStepper, MultiAgentEpisode, run_episodes
from ppo_lightning.multiagent.players import BatchedPlayer
from ppo_lightning.multiagent.self_play import OpponentPool
from ppo_lightning.multiagent.transitions import MoveArrays, TransitionBuilder
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.behaviours import BehaviourPolicy, at_random
from ppo_lightning.rollout.collector import Act, CollectedSteps, Collector
from ppo_lightning.rollout.rollout import Rollout
from ppo_lightning.rollout.state import CollectorState, RunState
from ppo_lightning.settings.options import Settings

# With a pool, the other episodes are between the latest policies.
_SHARE_AGAINST_THE_POOL = 0.5


class _TrainingStepper(EpisodeStepper):
    """Each game takes `capacity` steps, and the moves of the latest policies go into `builders`."""

    def __init__(
        self,
        games: MultiAgentRunner,
        cutoff: float,
        in_step: bool,
        builders: Sequence[TransitionBuilder],
        frozen: Callable[[int, int], BatchedPlayer],
        place: Callable[[int, int], NextEpisodeSeed],
        seated: Callable[[MultiAgentEpisode, NextEpisodeSeed], MultiAgentEpisode],
        capacity: int,
        closes_at: float,
        replay_limit: int,
    ) -> None:
        super().__init__(games, cutoff, in_step)
        self._builders = [builders[role.group] for role in games.multi_agent.roles]
        self._frozen, self._seated, self._roles = frozen, seated, games.multi_agent.roles
        self._capacity, self._closes_at, self._replay_limit = capacity, closes_at, replay_limit
        self._place_of = place
        # By game, and by the step and the game of their ends.
        self.latest, self.episodes = (
            dict[int, MultiAgentEpisode](),
            dict[tuple[int, int], Episode](),
        )

    def player_for(self, match: MultiAgentEpisode, agent: int) -> BatchedPlayer:
        if match.is_ours(agent):
            return self._builders[agent].player
        if agent in self.fixed:
            return self.fixed[agent]
        return self._frozen(match.opponent, self._roles[agent].group)

    def sequel(self, match: MultiAgentEpisode) -> NextEpisodeSeed | None:
        return self._place_of(match.env, match.t + 1) if match.t < self._closes_at else None

    def carry_out(self, match: MultiAgentEpisode, actions: dict[int, Any]) -> None:
        first_seat, builders = match.env * len(self._roles), self._builders
        for agent, player, row in match.moves:
            if match.is_ours(agent):
                builders[agent].move(first_seat + agent, row, agent not in match.memories)
            if match.env_actions is not None:
                match.env_actions += player.steps.env_actions[row].tolist()
                # A replay lays out only what our own policies would see.
                match.checksums.append(0 if agent in self.fixed else player.checksum(row))
        super().carry_out(match, actions)
        turn = match.turn
        for agent, reward in turn.rewards.items():
            builders[agent].reward(first_seat + agent, reward)
        for agent, numbers in match.numbers.items():
            builders[agent].inform(first_seat + agent, numbers)
        for agent, observed in turn.gone.items():
            place, memory = self._roles[agent].place, match.left_with[agent]
            builders[agent].close(first_seat + agent, place, observed, turn.state, memory, True)

    def follow(
        self, match: MultiAgentEpisode, broken: MultiAgentEpisode | None
    ) -> MultiAgentEpisode | None:
        if broken:
            for agent, builder in enumerate(self._builders):
                builder.lose(match.env * len(self._roles) + agent)
            self._seated(match, self._place_of(match.env, match.t))
        if match.game.length > self._replay_limit:
            match.env_actions = None
        if match.turn.is_over:
            episode = self.episodes[match.t, match.env] = match.episode(
                self.games.multi_agent.agents
            )
            if match.side:
                episode["against_pool"] = episode["return"]
            if (t := match.t) <= self._closes_at:
                place = self._place_of(match.env, t)
                match = MultiAgentEpisode.start(
                    self.games, match.env, one_seed(*place), self.cutoff
                )
                self._seated(match, place)
                match.t = t
        self.latest[match.env] = match
        return None if match.turn.is_over or match.t == self._capacity else match


class MultiAgentCollector(Collector[MultiAgentRunner]):
    """Each episode starts from a seed of its own, so its commands are all that a replay needs."""

    run_episodes = staticmethod(run_episodes)

    def __init__(
        self,
        envs: MultiAgentRunner,
        policies: Sequence[Policy],
        settings: Settings,
        state: RunState,
        rank: int,
    ) -> None:
        super().__init__(envs, policies, settings, state, rank)
        self._pool = OpponentPool(policies, state) if settings.agents.opponents == "pool" else None
        self._multi_agent, self._sides, self._n_agents = (
            envs.multi_agent,
            envs.multi_agent.sides,
            len(envs.agents),
        )
        self._matches: list[MultiAgentEpisode] = []
        self._carried: list[MoveArrays | None] = [None] * len(policies)

    def _play(self, acts: Sequence[Act], number: int) -> CollectedSteps:
        if self._pool:
            self._pool.grow(self._settings)
            # One opponent for the episodes that begin now, so that its moves come in batches.
            rng = generator(self._seed, RandomStream.OPPONENTS, self._rank, number)
            self._opponent = int(rng.choice(self._pool.members))
        episodes, env_steps = list[tuple[int, Episode]](), 0
        # In a very short rollout, no transition may be whole yet.
        for attempt in itertools.count():
            env_steps += self._advance(acts, (self._rank, number, attempt), episodes)
            rollouts = self._settle()
            if any(rollout.n_samples for rollout in rollouts):
                break
        keys = InfoKeysSeen()
        for builder in self._builders:
            keys.absorb(builder.keys_seen)
        has_masks = [builder.player.has_seen_masks for builder in self._builders]
        return CollectedSteps(rollouts, has_masks, episodes, env_steps, keys)

    def _place(self, env: int, t: int) -> NextEpisodeSeed:
        """Of the episode that starts at step `t` of this rollout. After a crash, it is another."""
        crashes = range(1, self._state.crashes + 1)
        return self._seed, RandomStream.ENVIRONMENTS, self._rank, env, self.elapsed + t, *crashes

    def _seated(self, match: MultiAgentEpisode, place: NextEpisodeSeed) -> MultiAgentEpisode:
        match.env_actions = []
        if self._pool:
            # The first draw is the episode's seed.
            (rng := generator(*place)).integers(2**31)
            if rng.random() < _SHARE_AGAINST_THE_POOL:
                match.side = self._sides[rng.integers(len(self._sides))]
                match.opponent = self._opponent
        return match

    def _advance(
        self, acts: Sequence[Act], place: tuple[int, ...], episodes: list[tuple[int, Episode]]
    ) -> int:
        """Fill new ledgers, and add to `episodes`. Gives the number of environment steps."""
        games = self._envs
        self._matches = self._matches or [
            self._seated(MultiAgentEpisode.start(games, env, one_seed(*start), self._cutoff), start)
            for env, start in enumerate(self._place(env, 0) for env in range(games.n_envs))
        ]
        self._builders = [
            TransitionBuilder(self._learning_player(group, act, place), self._carried[group])
            for group, act in enumerate(acts)
        ]

        @functools.cache
        def frozen(member: int, group: int) -> BatchedPlayer:
            assert self._pool is not None
            rng = generator(self._seed, RandomStream.OPPONENTS, *place, member, group)
            return self._pool.player(member, group, games.n_envs, rng, self._capacity)

        in_step = bool(self._multi_agent.fixed) or any(
            one.mixes_its_batch for one in self._policies
        )
        limits = self._capacity, self._closes_at, self._replay_limit
        table = _TrainingStepper(
            games, self._cutoff, in_step, self._builders, frozen, self._place, self._seated, *limits
        )
        table.elapsed = self.elapsed
        table.seat_the_fixed(generator(self._seed, RandomStream.FIXED, *place), self._capacity)
        for match in self._matches:
            match.t = 0
        try:
            table.play(self._matches)
        finally:
            for builder in self._builders:
                builder.player.finish()
        latest = [table.latest[env] for env in range(games.n_envs)]
        self._matches = [match for match in latest if not match.turn.is_over]
        self.elapsed += max(match.t for match in latest)
        episodes += [(env, table.episodes[t, env]) for t, env in sorted(table.episodes)]
        return sum(match.t for match in latest)

    def _learning_player(self, group: int, act: Act, place: tuple[int, ...]) -> BatchedPlayer:
        policy, rng = (
            self._policies[group],
            generator(self._seed, RandomStream.ACTIONS, *place, group),
        )
        behaviour = BehaviourPolicy(
            lambda steps: act(steps, self._noise(steps, rng)), policy.state_size
        )
        return BatchedPlayer(policy.layout, self._envs.n_envs, behaviour, self._capacity)

    def _settle(self) -> list[Rollout]:
        roles, n_agents = self._multi_agent.roles, self._n_agents
        for match in self._matches:
            for agent, observed in match.turn.due.items():
                (group, place), memory = roles[agent], match.memories.get(agent)
                seat = match.env * n_agents + agent
                self._builders[group].close(seat, place, observed, match.turn.state, memory, False)
        groups = np.tile([role.group for role in roles], self._envs.n_envs)
        rollouts = []
        for group, name in enumerate(self._multi_agent.groups):
            seats = np.flatnonzero(groups == group)
            rollout, self._carried[group] = self._builders[group].settle(
                self._multi_agent.agents, seats
            )
            rollouts.append(rollout.replace(group=name))
        return rollouts

    def _lengths(self) -> np.ndarray:
        return np.array([match.game.length for match in self._matches])

    def _in_progress(self) -> CollectorState:
        matches = [
            {
                "seed": match.seed,
                "side": list(match.side),
                "opponent": match.opponent,
                "commands": np.array(match.env_actions, np.float64),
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

    def _fingerprint(self, match: MultiAgentEpisode) -> int:
        parts = [repr((list(match.turn.due), sorted(match.returns.items()))).encode()]
        for agent, observed in match.turn.due.items():
            layout = self._multi_agent.layouts[self._multi_agent.roles[agent].group].observations
            own = [leaf for leaf in layout.inputs if leaf.path[0] == OWN and leaf.size]
            parts += [read_leaf(leaf, {OWN: observed.observation}).tobytes() for leaf in own]
        return zlib.crc32(b"".join(parts))

    def _replay(
        self, collector_state: CollectorState, changes: Sequence[AttributeSchedule]
    ) -> str | None:
        if collector_state["opponents"] != self._settings.agents.opponents:
            return "agents.opponents has changed"
        lengths = to_numpy(collector_state["lengths"]).tolist()
        episodes = zip(collector_state["matches"], lengths, changes, strict=True)
        self._matches = [self._replay_match(env, *one) for env, one in enumerate(episodes)]
        self._carried = list(collector_state["carried"])
        return None

    def _replay_match(
        self, env: int, stored: dict[str, Any], length: int, changes: AttributeSchedule
    ) -> MultiAgentEpisode:
        game, multi_agent = self._envs.sub_envs[env], self._multi_agent
        # They only lay the observations out.
        readers = [
            BatchedPlayer(one, 1, at_random(np.random.default_rng(0)), 1)
            for one in multi_agent.layouts
        ]
        make_changes(game.assign, changes, -1)
        match = MultiAgentEpisode.start(self._envs, env, stored["seed"])
        match.side, match.opponent = stored["side"], stored["opponent"]
        match.env_actions = to_numpy(stored["commands"]).tolist()
        env_actions, expected = (
            iter(match.env_actions),
            iter(to_numpy(stored["checksums"]).tolist()),
        )
        for played in range(length):
            make_changes(game.assign, changes, played)
            try:
                actions = {}
                for agent, observed in match.turn.due.items():
                    group, place = multi_agent.roles[agent]
                    seen = readers[group].steps.observations
                    readers[group].lay_out(seen, 0, place, observed.observation, match.turn.state)
                    match.checksums.append(readers[group].checksum(0))
                    if next(expected) not in (0, match.checksums[-1]):
                        raise ReplayMismatchError
                    layout = multi_agent.layouts[group].actions
                    actions[agent] = layout.decode(np.fromiter(env_actions, float, layout.width))
                match.play(actions)
            except Exception:
                # On another course, a move that was legal may not be.
                raise ReplayMismatchError from None
        make_changes(game.assign, changes, length)
        memories = stored["memories"].items()
        match.memories = {agent: m if m is None else to_numpy(m) for agent, m in memories}
        if self._fingerprint(match) != stored["fingerprint"]:
            raise ReplayMismatchError
        return match
