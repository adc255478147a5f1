"""The players of `agents.fixed`, who never learn."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np

from ppo_lightning.envs.games.game import Sight
from ppo_lightning.envs.games.roster import Roster
from ppo_lightning.envs.layout import Layout
from ppo_lightning.envs.steps import Acting
from ppo_lightning.errors import PPOError
from ppo_lightning.policy.cast import Part
from ppo_lightning.rollout.behaviours import Behaviour, at_random, by_policy
from ppo_lightning.rollout.games.players import Player

RANDOM = "random"


def fixed_player(
    roster: Roster, agent: int, n_games: int, rng: np.random.Generator, rounds: int
) -> Player:
    given, layout = roster.fixed[agent](), roster.layouts[roster.roles[agent].group]
    if isinstance(given, Part):
        return _Stored(given, n_games, rounds)
    if given == RANDOM:
        return Player(layout, n_games, at_random(rng), rounds)
    return _Scripted(given, layout, n_games, rounds)


class _Stored(Player):
    """A checkpoint's policy takes its most likely move, from the place that it had in its run."""

    def __init__(self, part: Part, n_games: int, rounds: int) -> None:
        super().__init__(part.policy.layout, n_games, by_policy(part.policy, None), rounds)
        self._place = part.place or 0

    def show(self, t: int, game: int, place: int, sight: Sight, state: Any, memory: Any) -> int:
        return super().show(t, game, self._place, sight, None, memory)


class _Scripted(Player):
    """A function of the raw observation moves as soon as it is shown one."""

    def __init__(
        self, rule: Callable[[Any], Any], layout: Layout, n_games: int, rounds: int
    ) -> None:
        has_moved = Behaviour(lambda _: nullcontext(Acting(lambda _: True)))
        super().__init__(layout, n_games, has_moved, rounds)
        self._rule = rule

    def show(self, t: int, game: int, place: int, sight: Sight, state: Any, memory: Any) -> int:
        row, steps = super().show(t, game, place, sight, state, memory), self.steps
        actions, move = steps.layout.actions, self._rule(sight.observation)
        steps.commands[row] = actions.commands_of(move, 1)[0].clip(*actions.mapping[2:])
        if steps.masked and not actions.are_allowed(actions.encode(move, 1), steps.masks[[row]])[0]:
            raise PPOError(f"its fixed player chose {move!r}, which the action mask forbids")
        return row
