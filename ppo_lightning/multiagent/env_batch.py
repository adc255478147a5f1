"""The games that one process plays side by side, here or in subprocesses."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from ppo_lightning.envs.stepping.base import EnvRunner, SubEnv
from ppo_lightning.envs.stepping.worker_process import unpacked
from ppo_lightning.envs.stepping.workers import EnvProxy, EnvWorker, arrivals
from ppo_lightning.multiagent.env import MultiAgentStep, NextEpisodeSeed
from ppo_lightning.multiagent.groups import AgentGroups
from ppo_lightning.settings.options import EnvOptions

# By the game's number: its agents' actions, and any episode that is to follow.
JointActions = Mapping[int, tuple[Mapping[int, Any], NextEpisodeSeed | None]]


class MultiAgentSubEnv(SubEnv, Protocol):
    """A `MultiAgentEnv`, here or in a subprocess."""

    length: int

    def reset(self, seed: int, cutoff: float = math.inf) -> MultiAgentStep: ...

    def step(self, actions: Mapping[int, Any]) -> MultiAgentStep: ...


class MultiAgentRunner(EnvRunner[MultiAgentSubEnv]):
    """A game's `step` is called once its moves have been `submit`ted and it is `ready`."""

    multi_agent: AgentGroups

    def __init__(
        self,
        games: Sequence[MultiAgentSubEnv],
        agents: Sequence[Any],
        multi_agent: AgentGroups,
        options: EnvOptions,
        owned: bool,
    ) -> None:
        super().__init__(games, options.max_episode_steps, owned)
        self.multi_agent, self.agents, self.info_keys = multi_agent, agents, options.info_keys

    def submit(self, moves: JointActions) -> None:
        self._submitted = list(moves)

    def ready(self, in_step: bool) -> list[int]:
        """At least one, or `in_step` all."""
        return self._submitted


class RemoteMultiAgentEnv(EnvProxy):
    length = 0
    _next: tuple[int, Any] | None = None

    def reset(self, seed: int, cutoff: float = math.inf) -> MultiAgentStep:
        ahead, self._next, self.length = self._next, None, 0
        return unpacked(ahead[1]) if ahead and ahead[0] == seed else self.ask("start", seed, cutoff)

    def step(self, actions: Mapping[int, Any]) -> MultiAgentStep:
        self.length += 1
        turn, self._next = self.ask("advance", actions, None)
        return turn


class SubprocessMultiAgentRunner(MultiAgentRunner):
    def __init__(
        self, games: Sequence[RemoteMultiAgentEnv], multi_agent: AgentGroups, options: EnvOptions
    ) -> None:
        super().__init__(games, games[0].ask("possible_agents"), multi_agent, options, owned=True)
        self._workers = [game.worker for game in games]
        self._busy: dict[EnvWorker, list[int]] = {}

    def submit(self, moves: JointActions) -> None:
        for worker in dict.fromkeys(self._workers[env] for env in moves):
            self._busy[worker] = own = [env for env in moves if self._workers[env] is worker]
            worker.send("advance", {env: moves[env] for env in own})

    def ready(self, in_step: bool) -> list[int]:
        found = arrivals(list(self._busy), math.inf if in_step else 0)
        return sorted(env for worker in found for env in self._busy.pop(worker))
