"""Runs a multi-agent environment inside a worker subprocess. Nothing here imports PyTorch."""

import math
import pickle
import time
from collections.abc import Mapping, Sequence
from typing import Any

from ppo_lightning.algorithm.seeds import one_seed
from ppo_lightning.envs.spaces.leaves import MultiAgentSpaces
from ppo_lightning.envs.stepping.worker_process import Pulse, attempt
from ppo_lightning.envs.values import MASK_KEY, RECORD_KEY, SUCCESS_KEYS
from ppo_lightning.multiagent.env import (
    AgentObservation,
    MultiAgentEnv,
    MultiAgentStep,
    NextEpisodeSeed,
)
from ppo_lightning.settings.options import EnvOptions


class WorkerMultiAgentEnv(MultiAgentEnv):
    """The `MultiAgentEnv` inside a worker subprocess, which `RemoteMultiAgentEnv` calls.

    Each reset and step writes its start time to `pulse`, and returns only the info keys in use.
    """

    def __init__(
        self,
        spaces: MultiAgentSpaces,
        options: EnvOptions,
        keys: Sequence[str],
        env: Any,
        pulse: Pulse,
        number: int,
    ) -> None:
        super().__init__(env, spaces, options)
        self._pulse, self._cutoff = pulse, math.inf
        self._keys = MASK_KEY, RECORD_KEY, *SUCCESS_KEYS, *keys

    def possible_agents(self) -> list[Any]:
        return self.agents

    def _trim_infos(self, step: MultiAgentStep) -> MultiAgentStep:
        """Drop the info keys that training does not read, so that less is sent to the parent."""
        for observations_by_agent in (step.to_act, step.departed):
            for index, (seen, info, terminated) in observations_by_agent.items():
                kept = {key: info[key] for key in self._keys if key in info} if info else {}
                observations_by_agent[index] = AgentObservation(seen, kept, terminated)
        return step

    def start(self, seed: int, cutoff: float) -> MultiAgentStep:
        """Reset the environment for the parent process, and return the first observations."""
        self._pulse[1], self._cutoff = time.monotonic(), cutoff
        return self._trim_infos(self.reset(seed, cutoff))

    def advance(
        self, actions: Mapping[int, Any], next_seed: NextEpisodeSeed | None
    ) -> tuple[MultiAgentStep, Any]:
        """Step the environment, and return the result together with any early reset.

        If the episode ends and `next_seed` is given, the environment is reset at once, and the
        second value is that seed with the reset's result or error. Otherwise it is None.
        """
        self._pulse[1] = time.monotonic()
        step = self._trim_infos(self.step(actions))
        if next_seed is None or not step.is_over:
            return step, None
        seed = one_seed(*next_seed)
        return pickle.loads(pickle.dumps(step)), (seed, attempt(self.start, seed, self._cutoff))
