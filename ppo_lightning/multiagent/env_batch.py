"""Runs a batch of multi-agent environments, in this process or in subprocesses."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from ppo_lightning.envs.stepping.base import EnvRunner, SubEnv
from ppo_lightning.envs.stepping.worker_process import unpacked
from ppo_lightning.envs.stepping.workers import EnvProxy, EnvWorker, arrivals
from ppo_lightning.multiagent.env import MultiAgentStep, NextEpisodeSeed
from ppo_lightning.multiagent.groups import AgentGroups
from ppo_lightning.settings.options import EnvOptions

# By environment index: its agents' actions, and the next episode's seed in case this one ends.
JointActions = Mapping[int, tuple[Mapping[int, Any], NextEpisodeSeed | None]]


class MultiAgentSubEnv(SubEnv, Protocol):
    """The interface of one `MultiAgentEnv`, whether it runs in this process or a subprocess."""

    length: int

    def reset(self, seed: int, cutoff: float = math.inf) -> MultiAgentStep: ...

    def step(self, actions: Mapping[int, Any]) -> MultiAgentStep: ...


class MultiAgentRunner(EnvRunner[MultiAgentSubEnv]):
    """Holds a batch of multi-agent environments that run in this process.

    To step them, `submit` their actions, and then call `step` on each environment that `ready`
    returns. That order lets `SubprocessMultiAgentRunner` step them in parallel.
    """

    multi_agent: AgentGroups

    def __init__(
        self,
        sub_envs: Sequence[MultiAgentSubEnv],
        agents: Sequence[Any],
        multi_agent: AgentGroups,
        options: EnvOptions,
        owned: bool,
    ) -> None:
        super().__init__(sub_envs, options.max_episode_steps, owned)
        self.multi_agent, self.agents, self.info_keys = multi_agent, agents, options.info_keys

    def submit(self, actions: JointActions) -> None:
        """Announce the next actions of some environments, so that subprocesses can start."""
        self._submitted = list(actions)

    def ready(self, lockstep: bool) -> list[int]:
        """Return the indices of environments whose actions were submitted, and that can step now.

        There is at least one. With `lockstep`, all the submitted environments are returned.
        """
        return self._submitted


class RemoteMultiAgentEnv(EnvProxy):
    """A proxy for a `WorkerMultiAgentEnv` in a subprocess.

    The worker may reset as soon as an episode ends. A `reset` with the same seed then returns that
    result without another round trip.
    """

    length = 0
    _early_reset: tuple[int, Any] | None = None

    def reset(self, seed: int, cutoff: float = math.inf) -> MultiAgentStep:
        ahead, self._early_reset, self.length = self._early_reset, None, 0
        return unpacked(ahead[1]) if ahead and ahead[0] == seed else self.ask("start", seed, cutoff)

    def step(self, actions: Mapping[int, Any]) -> MultiAgentStep:
        self.length += 1
        step, self._early_reset = self.ask("advance", actions, None)
        return step


class SubprocessMultiAgentRunner(MultiAgentRunner):
    """Steps a batch of multi-agent environments in parallel, in worker subprocesses."""

    def __init__(
        self, sub_envs: Sequence[RemoteMultiAgentEnv], multi_agent: AgentGroups, options: EnvOptions
    ) -> None:
        super().__init__(
            sub_envs, sub_envs[0].ask("possible_agents"), multi_agent, options, owned=True
        )
        self._workers = [sub_env.worker for sub_env in sub_envs]
        self._busy: dict[EnvWorker, list[int]] = {}

    def submit(self, actions: JointActions) -> None:
        for worker in dict.fromkeys(self._workers[env] for env in actions):
            self._busy[worker] = own = [env for env in actions if self._workers[env] is worker]
            worker.send("advance", {env: actions[env] for env in own})

    def ready(self, lockstep: bool) -> list[int]:
        found = arrivals(list(self._busy), math.inf if lockstep else 0)
        return sorted(env for worker in found for env in self._busy.pop(worker))
