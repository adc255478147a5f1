"""The one class through which the core uses PettingZoo's environments."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ppo_lightning.envs.games.game import Game
from ppo_lightning.envs.games.games import Games, RemoteGame, SubprocessGames
from ppo_lightning.envs.games.roster import Roster
from ppo_lightning.envs.games.served import ServedGame
from ppo_lightning.envs.making import Making, Recipe
from ppo_lightning.envs.workers import Remote, start_remotes
from ppo_lightning.envs.wrappers import Watcher
from ppo_lightning.errors import PPOError
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.behaviours import Behaviour
from ppo_lightning.rollout.games.collector import GameCollector
from ppo_lightning.rollout.games.fixed import RANDOM
from ppo_lightning.rollout.games.pool import Pool, against_others, look_like_rivals, self_play_state
from ppo_lightning.rollout.games.saved_players import FixedPlayer
from ppo_lightning.rollout.state import SavedRun
from ppo_lightning.settings.options import Settings


class PettingZooSetup(Roster):
    """Implements the core's `MultiAgentSetup`, where its methods are described."""

    collector = GameCollector

    def load_fixed_players(self, settings: Settings, loads_now: bool) -> None:
        if settings.demonstrations is not None:
            raise PPOError(
                "demonstrations are for a single agent. In a game, see agents.fixed and init_from."
            )
        for index, player in self.given_players.items():
            self.fixed[index] = FixedPlayer(player, self.agents[index], self.spaces, settings)
            if loads_now:
                self.fixed[index]()

    def _players_from_checkpoints(self) -> list[FixedPlayer]:
        return [
            one
            for one in self.fixed.values()
            if isinstance(one, FixedPlayer) and isinstance(one.given, str) and one.given != RANDOM
        ]

    def opponent_digests(self) -> dict[str, str | None]:
        return {player.given: player.digest for player in self._players_from_checkpoints()}

    def require_opponent_digests(self, digests: Mapping[str, str | None]) -> None:
        for player in self._players_from_checkpoints():
            player.require_digest(digests.get(player.given))

    def drive_here(
        self, recipe: Recipe, made: Iterable[tuple[Any, Any]], watch: Watcher | None
    ) -> Games:
        games = [Game(env, self.spaces, recipe.options, watch, remake) for env, remake in made]
        return Games(games, games[0].agents, self, recipe.options, owned=not recipe.is_instance)

    def drive_in_workers(
        self, recipe: Recipe, makings: Sequence[Making], first: Remote | None
    ) -> Games:
        keys = self.layouts[0].step_keys
        served = functools.partial(ServedGame, self.spaces, recipe.options, keys)
        games = start_remotes(RemoteGame, recipe, makings, served, first)
        return SubprocessGames(games, self, recipe.options)

    def end_rollout(self, state: SavedRun) -> None:
        # Against a fixed player, the return is a score as it stands.
        if not (self.given_players or self.are_rivals(state)):
            own = self_play_state(state)
            own["are_rivals"] = bool(own["pool"]) or look_like_rivals(state.recent_episodes)

    def are_rivals(self, state: SavedRun) -> bool:
        return bool(self_play_state(state)["are_rivals"])

    def score_against_others(
        self,
        envs: Games,
        policies: Sequence[Policy],
        ours: Sequence[Behaviour],
        state: SavedRun,
        n_episodes: int,
        *how: Any,
    ) -> tuple[float, float | None]:
        return against_others(envs, ours, Pool(policies, state), n_episodes, *how)
