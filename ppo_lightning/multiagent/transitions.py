"""One group's moves, as the transitions of a `Rollout`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ppo_lightning.envs.spaces.observations import Observations
from ppo_lightning.envs.values import InfoKeysSeen, to_numpy
from ppo_lightning.errors import PPOError
from ppo_lightning.multiagent.env import AgentObservation
from ppo_lightning.multiagent.players import BatchedPlayer
from ppo_lightning.rollout.episodes import RewardGrid
from ppo_lightning.rollout.rollout import Rollout

# Arrays by name, with a row for each move. Images are `image_0`, `image_1` and so on.
MoveArrays = dict[str, np.ndarray]
_OPEN, _LOST = -1, -2


class _FinalObservation(NamedTuple):
    """What followed a `move`, where no further move did."""

    move: int
    observations: Observations
    memory: np.ndarray | None
    terminated: bool
    truncated: bool


class TransitionBuilder:
    """A transition runs from an agent's move to its next, and gathers every reward in between.

    So at a rollout's end, some are still open. Those are `carried` into the next rollout, with the
    log-probabilities of the policy that made them. A `seat` is one agent of one environment, as
    `env * n_agents + agent`.
    """

    def __init__(self, player: BatchedPlayer, carried: MoveArrays | None) -> None:
        self.player = player
        self._carried = {name: _revived(array) for name, array in (carried or {}).items()}
        self._seats: list[int]
        self._rewards: list[float]
        self._first: list[bool]
        self._seats, self._rewards, self._first = (
            self._carried[name].tolist() if carried else []
            for name in ("seats", "rewards", "first")
        )
        self._keys, self.keys_seen = player.steps.layout.step_keys, InfoKeysSeen()
        self._infos = dict(enumerate(self._carried.get("infos", [])))
        self._next = [_OPEN] * len(self._seats)
        self._open: dict[int, int] = {seat: move for move, seat in enumerate(self._seats)}
        self._rows: list[int] = []
        self._finals: list[_FinalObservation] = []

    def move(self, seat: int, row: int, is_first: bool) -> None:
        move = len(self._seats)
        if seat in self._open:
            self._next[self._open[seat]] = move
        self._open[seat] = move
        self._first.append(is_first)
        self._seats.append(seat)
        self._rows.append(row)
        self._rewards.append(0.0)
        self._next.append(_OPEN)

    def reward(self, seat: int, reward: float) -> None:
        if seat in self._open:
            self._rewards[self._open[seat]] += reward

    def inform(self, seat: int, numbers: Mapping[str, float]) -> None:
        """Of the info that has followed the seat's open move."""
        if seat in self._open:
            self.keys_seen.note(self._keys, numbers)
            self._infos[self._open[seat]] = [numbers.get(key, 0.0) for key in self._keys]

    def lose(self, seat: int) -> None:
        """Its game has failed. The trajectory stops before its open move, as at a rollout's end."""
        if (move := self._open.pop(seat, None)) is not None:
            self._next[move] = _LOST

    def close(
        self,
        seat: int,
        place: int,
        observed: AgentObservation,
        state: Any,
        memory: Any,
        has_left: bool,
    ) -> None:
        """The seat's open transition ends in `observed`: its agent has left, or the rollout ends."""
        if (move := self._open.pop(seat, None)) is None:
            return
        seen = self.player.steps.layout.observations.allocate(1)
        if observed.observation is not None:
            self.player.lay_out(seen, 0, place, observed.observation, state)
        truncated = has_left and not observed.terminated
        self._finals.append(_FinalObservation(move, seen, memory, observed.terminated, truncated))

    def _moves(self) -> MoveArrays:
        steps, rows = self.player.steps, np.array(self._rows, np.int64)
        arrays = _named(steps.observations) | {
            name: getattr(steps, name) for name in ("masks", "states", "actions", "log_probs")
        }
        moves = {name: array[rows] for name, array in arrays.items()}
        if self._carried:
            moves = {
                name: np.concatenate([self._carried[name], new]) for name, new in moves.items()
            }
        infos = np.zeros((len(self._seats), len(self._keys)))
        for move, numbers in self._infos.items():
            infos[move] = numbers if len(numbers) == len(self._keys) else 0
        return moves | {
            "infos": infos,
            "seats": np.array(self._seats, np.int64),
            "rewards": np.array(self._rewards, np.float64),
            "first": np.array(self._first, bool),
        }

    def settle(self, agents: Sequence[str], seats: np.ndarray) -> tuple[Rollout, MoveArrays]:
        """The whole transitions, and the moves to carry. `seats` are the group's, in order."""
        moves, finals, count = self._moves(), self._finals, len(self._seats)
        following = np.array(self._next, np.int64)
        terminated, truncated = np.zeros((2, count), bool)
        states = np.zeros((count + len(finals), moves["states"].shape[1]), np.float32)
        states[:count] = moves["states"]
        for row, final in enumerate(finals, count):
            following[final.move], states[row] = row, 0 if final.memory is None else final.memory
            terminated[final.move], truncated[final.move] = final.terminated, final.truncated
        like = self.player.steps.observations
        own = like.with_arrays(moves[name] for name in _named(like))
        seen = Observations.join([own, *(final.observations for final in finals)])
        if fault := self.player.steps.layout.observations.find_fault(seen):
            move = fault[0] if fault[0] < count else finals[fault[0] - count].move
            env, agent = divmod(self._seats[move], len(agents))
            raise PPOError(f"In environment {env}, for {agents[agent]}, {fault[1]}.")

        is_open, is_whole = (
            following == _OPEN,
            np.append(following >= 0, np.zeros(len(finals), bool)),
        )
        whole = np.flatnonzero(is_whole)
        order = whole[np.argsort(moves["seats"][whole], kind="stable")]
        last = ~is_whole[following := following[order]]
        rollout = Rollout.of(
            moves | {"states": states, "terminated": terminated, "truncated": truncated},
            order,
            following,
            last,
            seen.take(following[last]),
            seen.take,
            self._keys,
            agents=torch.from_numpy(moves["seats"][order] % len(agents)),
            reward_grid=_grid(moves, order, seats),
        )
        return rollout, {name: _storable(array[is_open]) for name, array in moves.items()}


def _storable(array: np.ndarray) -> Any:
    return list(array) if array.dtype == object else array


def _revived(stored: Any) -> np.ndarray:
    is_of_sets = isinstance(stored, list)
    return np.fromiter(map(to_numpy, stored), object) if is_of_sets else to_numpy(stored)


def _named(observations: Observations) -> MoveArrays:
    images = {f"image_{number}": image for number, image in enumerate(observations.images)}
    sets = {f"set_{number}": one for number, one in enumerate(observations.sets)}
    return {"features": observations.features} | images | sets


def _grid(moves: MoveArrays, order: np.ndarray, seats: np.ndarray) -> RewardGrid:
    """With a column for each seat, which is filled from the top."""
    columns = np.searchsorted(seats, moves["seats"][order])
    depths = np.arange(len(order)) - np.searchsorted(columns, columns)
    shape = depths.max(initial=0) + 1, len(seats)
    grid = RewardGrid(np.zeros(shape), np.zeros(shape, bool), np.zeros(shape, bool))
    for array, values in zip(
        grid, (moves["rewards"][order], moves["first"][order], 1), strict=True
    ):
        array[depths, columns] = values
    grid.first[0] |= ~grid.valid[0]
    return grid
