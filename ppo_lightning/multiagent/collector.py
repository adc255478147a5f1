"""Collects rollouts from one process's multi-agent environments, with one policy per group."""

import functools
import itertools
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ppo_lightning.algorithm.seeds import RandomStream, generator, one_seed
from ppo_lightning.envs.spaces.layout import OWN
from ppo_lightning.envs.stepping.single import (
    AttributeSchedule,
    ReplayMismatchError,
    apply_attribute_changes,
)
from ppo_lightning.envs.values import Episode, InfoKeysSeen, read_leaf, to_numpy
from ppo_lightning.multiagent.env import NextEpisodeSeed
from ppo_lightning.multiagent.env_batch import MultiAgentRunner
from ppo_lightning.multiagent.episodes import EpisodeStepper, MultiAgentEpisode, run_episodes
from ppo_lightning.multiagent.players import BatchedPlayer
from ppo_lightning.multiagent.self_play import OpponentPool
from ppo_lightning.multiagent.transitions import TransitionArrays, TransitionBuilder
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.behaviours import BehaviourPolicy, at_random
from ppo_lightning.rollout.collector import Act, CollectedSteps, Collector
from ppo_lightning.rollout.rollout import Rollout
from ppo_lightning.rollout.state import CollectorState, RunState
from ppo_lightning.settings.options import Settings

# With an opponent pool, the remaining episodes are between the current policies.
_SHARE_AGAINST_THE_POOL = 0.5


class _TrainingStepper(EpisodeStepper):
    """Steps multi-agent environments for one rollout, and records the learners' transitions.

    Each environment takes up to `capacity` steps, and goes idle if an episode ends after step
    `closes_at`. Each policy in training has a `TransitionBuilder`, which gets its actions.
    """

    def __init__(
        self,
        envs: MultiAgentRunner,
        cutoff: float,
        lockstep: bool,
        builders: Sequence[TransitionBuilder],
        pool_player: Callable[[int, int], BatchedPlayer],
        seed_key_of: Callable[[int, int], NextEpisodeSeed],
        begin_episode: Callable[[MultiAgentEpisode, NextEpisodeSeed], MultiAgentEpisode],
        capacity: int,
        closes_at: float,
        replay_limit: int,
    ) -> None:
        super().__init__(envs, cutoff, lockstep)
        self._builders = [builders[slot.group] for slot in envs.multi_agent.slots]
        self._pool_player, self._begin_episode, self._slots = (
            pool_player,
            begin_episode,
            envs.multi_agent.slots,
        )
        self._capacity, self._closes_at, self._replay_limit = capacity, closes_at, replay_limit
        self._seed_key_of = seed_key_of
        # Each environment's latest episode, and finished episodes by (last step, environment).
        self.latest, self.episodes = (
            dict[int, MultiAgentEpisode](),
            dict[tuple[int, int], Episode](),
        )

    def player_for(self, episode: MultiAgentEpisode, agent: int) -> BatchedPlayer:
        if episode.is_learner(agent):
            return self._builders[agent].player
        if agent in self.fixed:
            return self.fixed[agent]
        return self._pool_player(episode.opponent, self._slots[agent].group)

    def next_seed(self, episode: MultiAgentEpisode) -> NextEpisodeSeed | None:
        return (
            self._seed_key_of(episode.env, episode.t + 1) if episode.t < self._closes_at else None
        )

    def apply_actions(self, episode: MultiAgentEpisode, actions: dict[int, Any]) -> None:
        """Step the episode, and add its actions, rewards and agents' exits to the rollout."""
        first_env_agent, builders = episode.env * len(self._slots), self._builders
        for agent, player, row in episode.pending_actions:
            if episode.is_learner(agent):
                builders[agent].add_action(
                    first_env_agent + agent, row, agent not in episode.hidden_states
                )
            if episode.env_actions is not None:
                episode.env_actions += player.steps.env_actions[row].tolist()
                # A replay encodes observations only for this run's policies. 0 skips the check.
                episode.checksums.append(0 if agent in self.fixed else player.checksum(row))
        super().apply_actions(episode, actions)
        step = episode.last_step
        for agent, reward in step.rewards.items():
            builders[agent].add_reward(first_env_agent + agent, reward)
        for agent, info_values in episode.info_values.items():
            builders[agent].add_info(first_env_agent + agent, info_values)
        for agent, observed in step.departed.items():
            place, hidden_state = self._slots[agent].place, episode.final_hidden_states[agent]
            builders[agent].close(
                first_env_agent + agent, place, observed, step.state, hidden_state, True
            )

    def after_step(
        self, episode: MultiAgentEpisode, failed: MultiAgentEpisode | None
    ) -> MultiAgentEpisode | None:
        """Record an episode that has ended, start the next, and return the one to step, if any."""
        if failed:
            for agent, builder in enumerate(self._builders):
                builder.discard_open(episode.env * len(self._slots) + agent)
            self._begin_episode(episode, self._seed_key_of(episode.env, episode.t))
        if episode.sub_env.length > self._replay_limit:
            episode.env_actions = None
        if episode.last_step.is_over:
            summary = self.episodes[episode.t, episode.env] = episode.summary(
                self.envs.multi_agent.agents
            )
            if episode.side:
                summary["against_pool"] = summary["return"]
            if (t := episode.t) <= self._closes_at:
                seed_key = self._seed_key_of(episode.env, t)
                episode = MultiAgentEpisode.start(
                    self.envs, episode.env, one_seed(*seed_key), self.cutoff
                )
                self._begin_episode(episode, seed_key)
                episode.t = t
        self.latest[episode.env] = episode
        return None if episode.last_step.is_over or episode.t == self._capacity else episode


class MultiAgentCollector(Collector[MultiAgentRunner]):
    """Collects rollouts from multi-agent environments, one `Rollout` for each group of agents.

    Each episode starts from a seed of its own, so that seed and its actions are all that a resume
    needs to replay it.
    """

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
        self._ongoing: list[MultiAgentEpisode] = []
        self._carried: list[TransitionArrays | None] = [None] * len(policies)

    def _collect_steps(self, acts: Sequence[Act], number: int) -> CollectedSteps:
        if self._pool:
            self._pool.add_snapshot_if_due(self._settings)
            # One opponent for the episodes that begin now, so that its actions are batched.
            rng = generator(self._seed, RandomStream.OPPONENTS, self._rank, number)
            self._opponent = int(rng.choice(self._pool.members))
        episodes, env_steps = list[tuple[int, Episode]](), 0
        # In a very short rollout, no transition may be complete yet.
        for attempt in itertools.count():
            env_steps += self._step_envs(acts, (self._rank, number, attempt), episodes)
            rollouts = self._build_rollouts()
            if any(rollout.n_samples for rollout in rollouts):
                break
        keys = InfoKeysSeen()
        for builder in self._builders:
            keys.absorb(builder.keys_seen)
        has_masks = [builder.player.has_seen_masks for builder in self._builders]
        return CollectedSteps(rollouts, has_masks, episodes, env_steps, keys)

    def _seed_key(self, env: int, t: int) -> NextEpisodeSeed:
        """Return the integers that determine the seed of an episode starting at rollout step `t`.

        They include the number of crashes, so that a run does not repeat the episode that crashed.
        """
        crashes = range(1, self._state.crashes + 1)
        return self._seed, RandomStream.ENVIRONMENTS, self._rank, env, self.elapsed + t, *crashes

    def _begin_episode(
        self, episode: MultiAgentEpisode, seed_key: NextEpisodeSeed
    ) -> MultiAgentEpisode:
        """Start recording a new episode's actions, and draw whether it faces the opponent pool."""
        episode.env_actions = []
        if self._pool:
            # The first draw is the episode's seed.
            (rng := generator(*seed_key)).integers(2**31)
            if rng.random() < _SHARE_AGAINST_THE_POOL:
                episode.side = self._sides[rng.integers(len(self._sides))]
                episode.opponent = self._opponent
        return episode

    def _step_envs(
        self, acts: Sequence[Act], rollout_key: tuple[int, ...], episodes: list[tuple[int, Episode]]
    ) -> int:
        """Step the environments into new transition builders, and return the number of steps.

        Each episode that finishes is appended to `episodes`, with its environment's index.
        """
        envs = self._envs
        self._ongoing = self._ongoing or [
            self._begin_episode(
                MultiAgentEpisode.start(envs, env, one_seed(*start), self._cutoff), start
            )
            for env, start in enumerate(self._seed_key(env, 0) for env in range(envs.n_envs))
        ]
        self._builders = [
            TransitionBuilder(self._learning_player(group, act, rollout_key), self._carried[group])
            for group, act in enumerate(acts)
        ]

        @functools.cache
        def pool_player(member: int, group: int) -> BatchedPlayer:
            assert self._pool is not None
            rng = generator(self._seed, RandomStream.OPPONENTS, *rollout_key, member, group)
            return self._pool.player(member, group, envs.n_envs, rng, self._capacity)

        lockstep = bool(self._multi_agent.fixed) or any(
            one.actions_depend_on_batch for one in self._policies
        )
        limits = self._capacity, self._closes_at, self._replay_limit
        stepper = _TrainingStepper(
            envs,
            self._cutoff,
            lockstep,
            self._builders,
            pool_player,
            self._seed_key,
            self._begin_episode,
            *limits,
        )
        stepper.elapsed = self.elapsed
        stepper.create_fixed_players(
            generator(self._seed, RandomStream.FIXED, *rollout_key), self._capacity
        )
        for episode in self._ongoing:
            episode.t = 0
        try:
            stepper.run(self._ongoing)
        finally:
            for builder in self._builders:
                builder.player.finish()
        latest = [stepper.latest[env] for env in range(envs.n_envs)]
        self._ongoing = [episode for episode in latest if not episode.last_step.is_over]
        self.elapsed += max(episode.t for episode in latest)
        episodes += [(env, stepper.episodes[t, env]) for t, env in sorted(stepper.episodes)]
        return sum(episode.t for episode in latest)

    def _learning_player(self, group: int, act: Act, rollout_key: tuple[int, ...]) -> BatchedPlayer:
        """Return the player that samples actions from a group's current policy."""
        policy, rng = (
            self._policies[group],
            generator(self._seed, RandomStream.ACTIONS, *rollout_key, group),
        )
        behaviour = BehaviourPolicy(
            lambda steps: act(steps, self._noise(steps, rng)), policy.state_size
        )
        return BatchedPlayer(policy.layout, self._envs.n_envs, behaviour, self._capacity)

    def _build_rollouts(self) -> list[Rollout]:
        """Return each group's `Rollout`, and keep its open transitions for the next one."""
        slots, n_agents = self._multi_agent.slots, self._n_agents
        for episode in self._ongoing:
            for agent, observed in episode.last_step.to_act.items():
                (group, place), hidden_state = slots[agent], episode.hidden_states.get(agent)
                env_agent = episode.env * n_agents + agent
                self._builders[group].close(
                    env_agent, place, observed, episode.last_step.state, hidden_state, False
                )
        groups = np.tile([slot.group for slot in slots], self._envs.n_envs)
        rollouts = []
        for group, name in enumerate(self._multi_agent.groups):
            env_agents = np.flatnonzero(groups == group)
            rollout, self._carried[group] = self._builders[group].build_rollout(
                self._multi_agent.agents, env_agents
            )
            rollouts.append(rollout.replace(group=name))
        return rollouts

    def _lengths(self) -> np.ndarray:
        return np.array([episode.sub_env.length for episode in self._ongoing])

    def _in_progress(self) -> CollectorState:
        ongoing = [
            {
                "seed": episode.seed,
                "side": list(episode.side),
                "opponent": episode.opponent,
                "commands": np.array(episode.env_actions, np.float64),
                "checksums": np.array(episode.checksums, np.int64),
                "memories": dict(episode.hidden_states),
                "fingerprint": self._fingerprint(episode),
            }
            for episode in self._ongoing
        ]
        return {
            "matches": ongoing,
            "carried": list(self._carried),
            "opponents": self._settings.agents.opponents,
        }

    def _fingerprint(self, episode: MultiAgentEpisode) -> int:
        """Return a checksum of an episode's current observations and returns, to check a replay."""
        parts = [repr((list(episode.last_step.to_act), sorted(episode.returns.items()))).encode()]
        for agent, observed in episode.last_step.to_act.items():
            layout = self._multi_agent.layouts[self._multi_agent.slots[agent].group].observations
            own = [leaf for leaf in layout.inputs if leaf.path[0] == OWN and leaf.size]
            parts += [read_leaf(leaf, {OWN: observed.observation}).tobytes() for leaf in own]
        return zlib.crc32(b"".join(parts))

    def _replay(
        self, collector_state: CollectorState, changes: Sequence[AttributeSchedule]
    ) -> str | None:
        if collector_state["opponents"] != self._settings.agents.opponents:
            return "agents.opponents has changed"
        lengths = to_numpy(collector_state["lengths"]).tolist()
        stored_episodes = zip(collector_state["matches"], lengths, changes, strict=True)
        self._ongoing = [self._replay_episode(env, *one) for env, one in enumerate(stored_episodes)]
        self._carried = list(collector_state["carried"])
        return None

    def _replay_episode(
        self, env: int, stored: dict[str, Any], length: int, changes: AttributeSchedule
    ) -> MultiAgentEpisode:
        """Restore one episode in progress, by resetting with its seed and repeating its actions.

        It raises `ReplayMismatchError` if the environment does not give the stored observations.
        """
        sub_env, multi_agent = self._envs.sub_envs[env], self._multi_agent
        # These players never act. They only encode observations, for the checksums.
        readers = [
            BatchedPlayer(one, 1, at_random(np.random.default_rng(0)), 1)
            for one in multi_agent.layouts
        ]
        apply_attribute_changes(sub_env.assign, changes, -1)
        episode = MultiAgentEpisode.start(self._envs, env, stored["seed"])
        episode.side, episode.opponent = stored["side"], stored["opponent"]
        episode.env_actions = to_numpy(stored["commands"]).tolist()
        env_actions, expected = (
            iter(episode.env_actions),
            iter(to_numpy(stored["checksums"]).tolist()),
        )
        for t in range(length):
            apply_attribute_changes(sub_env.assign, changes, t)
            try:
                actions = {}
                for agent, observed in episode.last_step.to_act.items():
                    group, place = multi_agent.slots[agent]
                    seen = readers[group].steps.observations
                    readers[group].write_observation(
                        seen, 0, place, observed.observation, episode.last_step.state
                    )
                    episode.checksums.append(readers[group].checksum(0))
                    if next(expected) not in (0, episode.checksums[-1]):
                        raise ReplayMismatchError
                    layout = multi_agent.layouts[group].actions
                    actions[agent] = layout.decode(np.fromiter(env_actions, float, layout.width))
                episode.step(actions)
            except Exception:
                # If the replay has diverged, an action that was legal may no longer be.
                raise ReplayMismatchError from None
        apply_attribute_changes(sub_env.assign, changes, length)
        hidden_states = stored["memories"].items()
        episode.hidden_states = {
            agent: m if m is None else to_numpy(m) for agent, m in hidden_states
        }
        if self._fingerprint(episode) != stored["fingerprint"]:
            raise ReplayMismatchError
        return episode
