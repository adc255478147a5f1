"""Assembles the actions and rewards of one group's agents into the transitions of a `Rollout`."""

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

# Arrays by name, with a row for each transition. Images are `image_0`, `image_1` and so on.
TransitionArrays = dict[str, np.ndarray]
# In place of a next transition's index: there is none yet, or the environment has failed.
_OPEN, _LOST = -1, -2


class _FinalObservation(NamedTuple):
    """The observation that ends a transition, when no further action of that agent follows."""

    transition: int
    observations: Observations
    hidden_state: np.ndarray | None
    terminated: bool
    truncated: bool


class TransitionBuilder:
    """Builds one group's `Rollout` from actions and rewards that arrive agent by agent.

    A transition runs from an agent's action to its next, and sums every reward in between. So at a
    rollout's end, some are still open. Those are `carried` into the next rollout, with the
    log-probabilities of the policy that chose their actions.

    An `env_agent` is one agent of one environment, numbered `env * n_agents + agent`. The arrays,
    which checkpoints store, hold these numbers under the key "seats".
    """

    def __init__(self, player: BatchedPlayer, carried: TransitionArrays | None) -> None:
        self.player = player
        self._carried = {name: _from_stored(array) for name, array in (carried or {}).items()}
        self._env_agents: list[int]
        self._rewards: list[float]
        self._first: list[bool]
        self._env_agents, self._rewards, self._first = (
            self._carried[name].tolist() if carried else []
            for name in ("seats", "rewards", "first")
        )
        self._keys, self.keys_seen = player.steps.layout.step_keys, InfoKeysSeen()
        self._infos = dict(enumerate(self._carried.get("infos", [])))
        self._next = [_OPEN] * len(self._env_agents)
        self._open: dict[int, int] = {
            env_agent: transition for transition, env_agent in enumerate(self._env_agents)
        }
        self._rows: list[int] = []
        self._finals: list[_FinalObservation] = []

    def add_action(self, env_agent: int, row: int, is_first: bool) -> None:
        """Start a transition for an agent's new action, and complete the agent's previous one.

        `row` is where the action lies in the step buffer of the policy that chose it.
        """
        transition = len(self._env_agents)
        if env_agent in self._open:
            self._next[self._open[env_agent]] = transition
        self._open[env_agent] = transition
        self._first.append(is_first)
        self._env_agents.append(env_agent)
        self._rows.append(row)
        self._rewards.append(0.0)
        self._next.append(_OPEN)

    def add_reward(self, env_agent: int, reward: float) -> None:
        """Add a reward to the agent's open transition, if it has one."""
        if env_agent in self._open:
            self._rewards[self._open[env_agent]] += reward

    def add_info(self, env_agent: int, numbers: Mapping[str, float]) -> None:
        """Record the numbers of the info that followed the agent's latest action."""
        if env_agent in self._open:
            self.keys_seen.note(self._keys, numbers)
            self._infos[self._open[env_agent]] = [numbers.get(key, 0.0) for key in self._keys]

    def discard_open(self, env_agent: int) -> None:
        """Drop the agent's open transition, because its environment has failed.

        The trajectory stops before that transition, as at a rollout's end.
        """
        if (transition := self._open.pop(env_agent, None)) is not None:
            self._next[transition] = _LOST

    def close(
        self,
        env_agent: int,
        place: int,
        observed: AgentObservation,
        state: Any,
        hidden_state: Any,
        has_left: bool,
    ) -> None:
        """Complete an agent's pending transition, with `observed` as its next observation.

        This is for when no action follows: the agent leaves the episode, or the rollout ends.
        """
        if (transition := self._open.pop(env_agent, None)) is None:
            return
        seen = self.player.steps.layout.observations.allocate(1)
        if observed.observation is not None:
            self.player.write_observation(seen, 0, place, observed.observation, state)
        truncated = has_left and not observed.terminated
        self._finals.append(
            _FinalObservation(transition, seen, hidden_state, observed.terminated, truncated)
        )

    def _arrays(self) -> TransitionArrays:
        """Return the arrays of all transitions so far, with the carried ones first."""
        steps, rows = self.player.steps, np.array(self._rows, np.int64)
        arrays = _named(steps.observations) | {
            name: getattr(steps, name) for name in ("masks", "states", "actions", "log_probs")
        }
        data = {name: array[rows] for name, array in arrays.items()}
        if self._carried:
            data = {name: np.concatenate([self._carried[name], new]) for name, new in data.items()}
        infos = np.zeros((len(self._env_agents), len(self._keys)))
        for transition, numbers in self._infos.items():
            infos[transition] = numbers if len(numbers) == len(self._keys) else 0
        return data | {
            "infos": infos,
            "seats": np.array(self._env_agents, np.int64),
            "rewards": np.array(self._rewards, np.float64),
            "first": np.array(self._first, bool),
        }

    def build_rollout(
        self, agents: Sequence[str], env_agents: np.ndarray
    ) -> tuple[Rollout, TransitionArrays]:
        """Return a `Rollout` of the complete transitions, and the open ones to carry over.

        `env_agents` lists all of the group's agents in all environments, in ascending order.
        """
        data, finals, count = self._arrays(), self._finals, len(self._env_agents)
        following = np.array(self._next, np.int64)
        terminated, truncated = np.zeros((2, count), bool)
        states = np.zeros((count + len(finals), data["states"].shape[1]), np.float32)
        states[:count] = data["states"]
        for row, final in enumerate(finals, count):
            following[final.transition], states[row] = (
                row,
                0 if final.hidden_state is None else final.hidden_state,
            )
            terminated[final.transition], truncated[final.transition] = (
                final.terminated,
                final.truncated,
            )
        like = self.player.steps.observations
        own = like.with_arrays(data[name] for name in _named(like))
        seen = Observations.join([own, *(final.observations for final in finals)])
        if fault := self.player.steps.layout.observations.find_fault(seen):
            transition = fault[0] if fault[0] < count else finals[fault[0] - count].transition
            env, agent = divmod(self._env_agents[transition], len(agents))
            raise PPOError(f"In environment {env}, for {agents[agent]}, {fault[1]}.")

        is_open, is_complete = (
            following == _OPEN,
            np.append(following >= 0, np.zeros(len(finals), bool)),
        )
        complete = np.flatnonzero(is_complete)
        order = complete[np.argsort(data["seats"][complete], kind="stable")]
        last = ~is_complete[following := following[order]]
        rollout = Rollout.of(
            data | {"states": states, "terminated": terminated, "truncated": truncated},
            order,
            following,
            last,
            seen.take(following[last]),
            seen.take,
            self._keys,
            agents=torch.from_numpy(data["seats"][order] % len(agents)),
            reward_grid=_reward_grid(data, order, env_agents),
        )
        return rollout, {name: _storable(array[is_open]) for name, array in data.items()}


def _storable(array: np.ndarray) -> Any:
    """Return an array in a form that a checkpoint can hold: an array of objects becomes a list."""
    return list(array) if array.dtype == object else array


def _from_stored(stored: Any) -> np.ndarray:
    """Convert transition data from its form in a checkpoint back to a NumPy array.

    A list becomes an array of objects. This is the inverse of `_storable`.
    """
    is_of_sets = isinstance(stored, list)
    return np.fromiter(map(to_numpy, stored), object) if is_of_sets else to_numpy(stored)


def _named(observations: Observations) -> TransitionArrays:
    """Return the arrays of a batch of observations, by name."""
    images = {f"image_{number}": image for number, image in enumerate(observations.images)}
    sets = {f"set_{number}": one for number, one in enumerate(observations.sets)}
    return {"features": observations.features} | images | sets


def _reward_grid(data: TransitionArrays, order: np.ndarray, env_agents: np.ndarray) -> RewardGrid:
    """Return a multi-agent rollout's rewards as a grid, with a column per environment and agent.

    Each column holds that agent's rewards in order, from the top row down.
    """
    columns = np.searchsorted(env_agents, data["seats"][order])
    depths = np.arange(len(order)) - np.searchsorted(columns, columns)
    shape = depths.max(initial=0) + 1, len(env_agents)
    grid = RewardGrid(np.zeros(shape), np.zeros(shape, bool), np.zeros(shape, bool))
    for array, values in zip(
        grid[:3], (data["rewards"][order], data["first"][order], 1), strict=True
    ):
        array[depths, columns] = values
    grid.first[0] |= ~grid.valid[0]
    return grid
