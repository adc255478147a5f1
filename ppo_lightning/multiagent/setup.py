"""The one class through which the core uses PettingZoo's environments."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ppo_lightning.envs.making.recipe import EnvIdentity, EnvRecipe
from ppo_lightning.envs.making.wrappers import Watcher
from ppo_lightning.envs.stepping.workers import EnvProxy, start_remotes
from ppo_lightning.errors import PPOError
from ppo_lightning.multiagent.collector import MultiAgentCollector
from ppo_lightning.multiagent.env import MultiAgentEnv
from ppo_lightning.multiagent.env_batch import (
    MultiAgentRunner,
    RemoteMultiAgentEnv,
    SubprocessMultiAgentRunner,
)
from ppo_lightning.multiagent.fixed_players import RANDOM
from ppo_lightning.multiagent.groups import AgentGroups
from ppo_lightning.multiagent.player_loading import FixedPlayerLoader
from ppo_lightning.multiagent.self_play import (
    OpponentPool,
    against_others,
    look_like_rivals,
    self_play_state,
)
from ppo_lightning.multiagent.worker_env import WorkerMultiAgentEnv
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.behaviours import BehaviourPolicy
from ppo_lightning.rollout.state import RunState
from ppo_lightning.settings.options import Settings


class PettingZooSetup(AgentGroups):
    """Gives training the agent groups, runners, collector and opponents of a PettingZoo run.

    It implements `MultiAgentSetup`, where its methods are described.
    """

    collector = MultiAgentCollector

    def load_fixed_players(self, settings: Settings, loads_now: bool) -> None:
        if settings.demonstrations is not None:
            raise PPOError(
                "demonstrations are for a single agent. In a multi-agent environment, see "
                "agents.fixed and init_from."
            )
        for index, player in self.given_players.items():
            self.fixed[index] = FixedPlayerLoader(player, self.agents[index], self.spaces, settings)
            if loads_now:
                self.fixed[index]()

    def _players_from_checkpoints(self) -> list[FixedPlayerLoader]:
        """Return the loaders of the fixed players that are given as checkpoint paths."""
        return [
            one
            for one in self.fixed.values()
            if isinstance(one, FixedPlayerLoader)
            and isinstance(one.given, str)
            and one.given != RANDOM
        ]

    def opponent_digests(self) -> dict[str, str | None]:
        return {player.given: player.digest for player in self._players_from_checkpoints()}

    def require_opponent_digests(self, digests: Mapping[str, str | None]) -> None:
        for player in self._players_from_checkpoints():
            player.require_digest(digests.get(player.given))

    def make_local_runner(
        self, recipe: EnvRecipe, made: Iterable[tuple[Any, Any]], watch: Watcher | None
    ) -> MultiAgentRunner:
        sub_envs = [
            MultiAgentEnv(env, self.spaces, recipe.options, watch, remake) for env, remake in made
        ]
        return MultiAgentRunner(
            sub_envs, sub_envs[0].agents, self, recipe.options, owned=not recipe.is_instance
        )

    def make_subprocess_runner(
        self, recipe: EnvRecipe, env_identities: Sequence[EnvIdentity], first: EnvProxy | None
    ) -> MultiAgentRunner:
        keys = self.layouts[0].step_keys
        served = functools.partial(WorkerMultiAgentEnv, self.spaces, recipe.options, keys)
        sub_envs = start_remotes(RemoteMultiAgentEnv, recipe, env_identities, served, first)
        return SubprocessMultiAgentRunner(sub_envs, self, recipe.options)

    def end_rollout(self, state: RunState) -> None:
        # Against a fixed player, the return already measures progress.
        if not (self.given_players or self.are_rivals(state)):
            own = self_play_state(state)
            own["are_rivals"] = bool(own["pool"]) or look_like_rivals(state.recent_episodes)

    def are_rivals(self, state: RunState) -> bool:
        return bool(self_play_state(state)["are_rivals"])

    def score_against_others(
        self,
        envs: MultiAgentRunner,
        policies: Sequence[Policy],
        ours: Sequence[BehaviourPolicy],
        state: RunState,
        n_episodes: int,
        *how: Any,
    ) -> tuple[float, float | None]:
        return against_others(envs, ours, OpponentPool(policies, state), n_episodes, *how)
