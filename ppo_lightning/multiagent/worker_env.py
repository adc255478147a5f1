"""A multi-agent environment as a subprocess runs it. Nothing here imports PyTorch."""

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

    def _slim(self, turn: MultiAgentStep) -> MultiAgentStep:
        for observations_by_agent in (turn.due, turn.gone):
            for place, (seen, info, terminated) in observations_by_agent.items():
                kept = {key: info[key] for key in self._keys if key in info} if info else {}
                observations_by_agent[place] = AgentObservation(seen, kept, terminated)
        return turn

    def start(self, seed: int, cutoff: float) -> MultiAgentStep:
        self._pulse[1], self._cutoff = time.monotonic(), cutoff
        return self._slim(self.reset(seed, cutoff))

    def advance(
        self, actions: Mapping[int, Any], sequel: NextEpisodeSeed | None
    ) -> tuple[MultiAgentStep, Any]:
        """With a `sequel`, a game that is over is reset at once."""
        self._pulse[1] = time.monotonic()
        turn = self._slim(self.step(actions))
        if sequel is None or not turn.is_over:
            return turn, None
        seed = one_seed(*sequel)
        return pickle.loads(pickle.dumps(turn)), (seed, attempt(self.start, seed, self._cutoff))
