"""Tracks multi-agent episodes in progress, and steps them with the player of each agent."""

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
from ppo_lightning.multiagent.players import (
    DEFAULT_CAPACITY,
    BatchedPlayer,
    UnusableObservationError,
)
from ppo_lightning.rollout.action_rate import action_changes
from ppo_lightning.rollout.behaviours import BehaviourPolicy

# Maps an episode's number and a group's index to the opponent that controls that group.
Opponents = Callable[[int, int], BatchedPlayer]


@dataclass
class MultiAgentEpisode:
    """The state of one episode in progress in a multi-agent environment.

    Agents are keyed by their indices in `possible_agents`.

    Attributes:
        envs: The batch that holds the environment.
        env: The environment's index in that batch.
        seed: The seed of the episode's reset.
        last_step: The result of the latest step or reset.
        t: The current step in the players' buffers.
        side: If it is not empty, the current policies control only these agents.
        opponent: Identifies the opponent that controls the agents outside `side`.
        returns: Each agent's return so far.
        hidden_states: The recurrent state of each agent that has acted and not yet left.
        active_agents: The agents that have acted and not yet left.
        final_hidden_states: The recurrent state with which each agent left.
        info_values: The tracked numbers in the latest info of each learner that had acted.
        costs: The sums of those numbers so far, by key.
        final_infos: The numbers in the last info of each learner that has left.
        env_actions: All actions so far, flattened, or None if the episode is not to be replayed.
        checksums: For each of those actions, the checksum of the observation that it answered.
        pending_actions: Each agent that acts next, with its player and its row in that player's
            buffer.
        learner_actions: In an evaluation, the actions that each learner has taken.
    """

    envs: MultiAgentRunner
    env: int
    seed: int
    last_step: MultiAgentStep
    t: int = 0
    side: Sequence[int] = ()
    opponent: int = 0
    returns: dict[int, float] = field(default_factory=dict)
    hidden_states: dict[int, np.ndarray | None] = field(default_factory=dict)
    active_agents: set[int] = field(default_factory=set)
    final_hidden_states: dict[int, np.ndarray | None] = field(default_factory=dict)
    info_values: dict[int, dict[str, float]] = field(default_factory=dict)
    costs: Counter[str] = field(default_factory=Counter)
    final_infos: list[Episode] = field(default_factory=list)
    env_actions: list[float] | None = None
    checksums: list[int] = field(default_factory=list)
    pending_actions: list[tuple[int, BatchedPlayer, int]] = field(default_factory=list)
    learner_actions: dict[int, list[np.ndarray]] = field(default_factory=dict)

    @classmethod
    def start(
        cls,
        envs: MultiAgentRunner,
        env: int,
        seed: int,
        cutoff: float = math.inf,
        failure: Any = None,
    ) -> "MultiAgentEpisode":
        """Reset an environment, and return its new episode.

        If the reset fails, or an earlier `failure` is given as (where it happened, the error), the
        environment is recreated and gets a fresh seed, as far as restarts are allowed.
        """

        def start(seed: int) -> MultiAgentEpisode:
            return cls(envs, env, seed, envs.sub_envs[env].reset(seed, cutoff))

        if failure is None:
            try:
                return start(seed)
            except (Exception, SystemExit) as error:
                failure = f"the reset of environment {env}", error
        return envs.recover(env, *failure, start)  # type: ignore[call-arg]

    @property
    def sub_env(self) -> MultiAgentSubEnv:
        return self.envs.sub_envs[self.env]

    def is_learner(self, agent: int) -> bool:
        """Return whether a current policy controls the agent, not an opponent or fixed player."""
        return (not self.side or agent in self.side) and agent not in self.envs.multi_agent.fixed

    def step(self, actions: dict[int, Any]) -> None:
        """Step the environment, and update the returns, the costs and the set of active agents."""
        self.last_step = step = self.sub_env.step(actions)
        self.active_agents.update(actions)
        for agent in actions:
            self.returns.setdefault(agent, 0.0)
        for agent, reward in step.rewards.items():
            # Some environments go on giving 0 to agents who have never taken part.
            if reward:
                self.returns[agent] = self.returns.get(agent, 0.0) + reward
        if keys := self.envs.multi_agent.layouts[0].step_keys:
            self.info_values = {
                agent: read_numbers(observed.info, keys)
                for agent, observed in (step.to_act | step.departed).items()
                if agent in self.active_agents and self.is_learner(agent)
            }
            for info_values in self.info_values.values():
                self.costs.update(info_values)
        self.active_agents.difference_update(step.departed)
        for agent, observed in step.departed.items():
            self.final_hidden_states[agent] = self.hidden_states.pop(agent, None)
            if self.is_learner(agent):
                self.final_infos.append(read_ending(observed.info, self.envs.info_keys))

    def summary(self, names: Sequence[str]) -> Episode:
        """Return the episode's statistics: its return, length, costs and final info values.

        All but the length are means over the learners. The return of each learner and each fixed
        player is also given, under its name.
        """
        returns = {a: total for a, total in sorted(self.returns.items()) if self.is_learner(a)}
        keys = dict.fromkeys(key for info in self.final_infos for key in info)
        summary = {k: statistics.fmean(r[k] for r in self.final_infos if k in r) for k in keys}
        summary["return"] = statistics.fmean(returns.values() or [0.0])
        summary["length"] = float(self.sub_env.length)
        for key in self.envs.multi_agent.layouts[0].constraints:
            summary[COST + key] = self.costs[key] / max(len(returns), 1)
        returns |= {
            a: total for a, total in self.returns.items() if a in self.envs.multi_agent.fixed
        }
        return summary | {RETURN_OF + names[agent]: total for agent, total in returns.items()}

    def action_changes(self) -> Episode:
        """Return the totals behind the action rate, over each learner's own consecutive actions."""
        totals, multi_agent = Counter[str](), self.envs.multi_agent
        for agent, actions in self.learner_actions.items():
            layout = multi_agent.layouts[multi_agent.slots[agent].group]
            totals.update(action_changes(layout.actions, np.stack(actions)))
        return dict(totals)


class EpisodeStepper(abc.ABC):
    """The loop that steps a batch of multi-agent episodes, for training and for evaluation.

    Each environment advances at its own pace, unless `lockstep` makes all wait for each other. A
    subclass says who controls each agent, and what happens after a step.
    """

    def __init__(self, envs: MultiAgentRunner, cutoff: float, lockstep: bool) -> None:
        self.envs, self.cutoff, self._lockstep = envs, cutoff, lockstep
        # `elapsed` counts the steps before `t` was 0, for error messages.
        self.elapsed, self.fixed = 0, dict[int, BatchedPlayer]()

    def create_fixed_players(
        self, rng: np.random.Generator, capacity: int = DEFAULT_CAPACITY
    ) -> None:
        """Create a player for each agent in `agents.fixed`."""
        multi_agent, n_envs = self.envs.multi_agent, self.envs.n_envs
        self.fixed = {
            agent: fixed_player(multi_agent, agent, n_envs, rng, capacity)
            for agent in multi_agent.fixed
        }

    @abc.abstractmethod
    def player_for(self, episode: MultiAgentEpisode, agent: int) -> BatchedPlayer:
        """Return the player that chooses this agent's actions in this episode."""

    @abc.abstractmethod
    def after_step(
        self, episode: MultiAgentEpisode, failed: MultiAgentEpisode | None
    ) -> MultiAgentEpisode | None:
        """Handle the result of a step, and return the episode to step next, or None to stop.

        If the step raised, `failed` is the episode that was lost, and `episode` is its replacement.
        """

    def next_seed(self, episode: MultiAgentEpisode) -> NextEpisodeSeed | None:
        """Return the seed arguments of the episode to start if the next step ends this one."""
        return None

    def apply_actions(self, episode: MultiAgentEpisode, actions: dict[int, Any]) -> None:
        """Store the acting agents' new hidden states, and step the episode with their actions."""
        for agent, player, row in episode.pending_actions:
            episode.hidden_states[agent] = player.hidden_state_after(row)
        episode.step(actions)

    def run(self, pending: Sequence[MultiAgentEpisode]) -> None:
        """Step the episodes until `after_step` has returned None for every environment."""
        waiting: dict[int, tuple[MultiAgentEpisode, dict[int, Any]]] = {}
        while pending or waiting:
            chosen = self._choose_actions(pending)
            waiting |= chosen
            self.envs.submit(
                {
                    env: (actions, self.next_seed(episode))
                    for env, (episode, actions) in chosen.items()
                }
            )
            ready = [self._step(*waiting.pop(env)) for env in self.envs.ready(self._lockstep)]
            pending = [episode for episode in ready if episode]

    def _step(
        self, episode: MultiAgentEpisode, actions: dict[int, Any]
    ) -> MultiAgentEpisode | None:
        """Step one episode, restart its environment if that fails, and call `after_step`."""
        failed = None
        try:
            self.apply_actions(episode, actions)
        except (Exception, SystemExit) as error:
            failure = f"step {self.elapsed + episode.t + 1} of environment {episode.env}", error
            failed, episode = (
                episode,
                MultiAgentEpisode.start(self.envs, episode.env, 0, self.cutoff, failure),
            )
        episode.t = (failed or episode).t + 1
        return self.after_step(episode, failed)

    def _choose_actions(
        self, ongoing: Sequence[MultiAgentEpisode]
    ) -> dict[int, tuple[MultiAgentEpisode, dict[int, Any]]]:
        """Return each episode with its agents' actions, by environment, in one batch per player."""
        slots = self.envs.multi_agent.slots
        try:
            for episode in ongoing:
                step, episode.pending_actions = episode.last_step, []
                for agent, observed in step.to_act.items():
                    player, hidden_state = (
                        self.player_for(episode, agent),
                        episode.hidden_states.get(agent),
                    )
                    seen = slots[agent].place, observed, step.state, hidden_state
                    episode.pending_actions.append(
                        (agent, player, player.show(episode.t, episode.env, *seen))
                    )
        except PPOError as error:
            raise_at(self._describe_step(episode, agent), error)
        for player in dict.fromkeys(
            player for episode in ongoing for _, player, _ in episode.pending_actions
        ):
            try:
                player.decide()
            except UnusableObservationError as error:
                row, what = error.args
                for episode in ongoing:
                    for agent in (
                        agent
                        for agent, *source in episode.pending_actions
                        if source == [player, row]
                    ):
                        raise_at(self._describe_step(episode, agent), PPOError(what))
                raise
        return {
            episode.env: (
                episode,
                {agent: player.action(row) for agent, player, row in episode.pending_actions},
            )
            for episode in ongoing
        }

    def _describe_step(self, episode: MultiAgentEpisode, agent: int) -> str:
        """Return the step, the environment and the agent in words, for an error message."""
        step, name = self.elapsed + episode.t + 1, self.envs.multi_agent.agents[agent]
        return f"the start of step {step} of environment {episode.env}, for {name}"


class _EvaluationStepper(EpisodeStepper):
    """Steps evaluation episodes to their ends in lockstep, and keeps them in `finished`."""

    def __init__(
        self,
        envs: MultiAgentRunner,
        behaviours: Sequence[BehaviourPolicy],
        cutoff: int,
        opponents: Opponents | None,
    ) -> None:
        super().__init__(envs, cutoff, lockstep=True)
        pairs = zip(envs.multi_agent.layouts, behaviours, strict=True)
        self._ours = [BatchedPlayer(layout, envs.n_envs, behaviour) for layout, behaviour in pairs]
        self._opponents, self.finished = opponents, dict[int, MultiAgentEpisode]()

    def player_for(self, episode: MultiAgentEpisode, agent: int) -> BatchedPlayer:
        group = self.envs.multi_agent.slots[agent].group
        if agent in self.fixed:
            return self.fixed[agent]
        if self._opponents is None or episode.is_learner(agent):
            return self._ours[group]
        return self._opponents(episode.opponent, group)

    def apply_actions(self, episode: MultiAgentEpisode, actions: dict[int, Any]) -> None:
        for agent, player, row in episode.pending_actions:
            if episode.is_learner(agent):
                taken = episode.learner_actions.setdefault(agent, [])
                taken.append(player.steps.env_actions[row].copy())
        super().apply_actions(episode, actions)

    def after_step(
        self, episode: MultiAgentEpisode, failed: MultiAgentEpisode | None
    ) -> MultiAgentEpisode | None:
        if failed:
            episode.side, episode.opponent = failed.side, failed.opponent
        self.finished[episode.env] = episode
        return None if episode.last_step.is_over else episode


def run_episodes(
    envs: MultiAgentRunner,
    behaviours: Sequence[BehaviourPolicy],
    seeds: Sequence[int],
    cutoff: int,
    opponents: Opponents | None = None,
) -> list[Episode]:
    """Run one multi-agent evaluation episode from each seed, and return each one's statistics.

    This implements `Collector.run_episodes`. If there are `opponents`, the evaluated policies
    (`behaviours`) play each side of the game in turn.
    """
    stepper, sides, episodes, t = (
        _EvaluationStepper(envs, behaviours, cutoff, opponents),
        envs.multi_agent.sides,
        [],
        0,
    )
    stepper.create_fixed_players(generator(seeds[0], RandomStream.FIXED))
    for start in range(0, len(seeds), envs.n_envs):
        ongoing, stepper.elapsed = [], -t
        for env, number in enumerate(range(start, len(seeds))[: envs.n_envs]):
            ongoing.append(episode := MultiAgentEpisode.start(envs, env, seeds[number], cutoff))
            episode.t = t
            if opponents:
                episode.side, episode.opponent = sides[number % len(sides)], number
        stepper.run(ongoing)
        for ended in (stepper.finished[episode.env] for episode in ongoing):
            unreported = {*envs.multi_agent.layouts[0].constraints} - ended.costs.keys()
            episodes.append(
                ended.summary(envs.multi_agent.agents)
                | ended.action_changes()
                | {UNREPORTED + key: 1 for key in unreported}
            )
        # Reusing earlier buffer steps would repeat their action noise.
        t = max(episode.t for episode in stepper.finished.values())
    return episodes
