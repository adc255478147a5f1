"""Games as a run drives them, whether their agents move at once or in turns."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Space, flatdim, flatten

from ppo_lightning.algorithm.randomness import IsolatedGenerators
from ppo_lightning.envs.making.recipe import is_multi_agent
from ppo_lightning.envs.making.wrappers import Watcher
from ppo_lightning.envs.spaces.leaves import MultiAgentSpaces, assemble, leaves_of
from ppo_lightning.envs.stepping.attributes import plain_attributes
from ppo_lightning.envs.stepping.fixed_spaces import FixedSpaces
from ppo_lightning.envs.values import read_frame, read_reward, unpack_reset
from ppo_lightning.errors import PPOError, no_attribute
from ppo_lightning.multiagent.spaces import frame_spaces, own_state
from ppo_lightning.settings.options import EnvOptions

_LARGEST = float(np.finfo(np.float32).max)

# The arguments of `one_seed` for an episode. They are cheaper to send than the seed is to draw.
NextEpisodeSeed = tuple[Any, ...]


class AgentObservation(NamedTuple):
    """What an agent is shown. `terminated` matters only when it leaves."""

    observation: Any
    info: Mapping[str, Any]
    terminated: bool = False


class MultiAgentStep(NamedTuple):
    """What follows a reset or a step. Agents go by their places in `possible_agents`.

    Those who are `due` move next, and those who are `gone` have just left. `state` is for a
    central critic.
    """

    rewards: dict[int, float]
    due: dict[int, AgentObservation]
    gone: dict[int, AgentObservation]
    is_over: bool
    state: Any


class _FrameStack:
    """One agent's latest observations, oldest first. Its first one stands in for earlier ones."""

    def __init__(self, space: Space, count: int) -> None:
        self._space, self._leaves, self._count = space, leaves_of(space, "observation"), count
        self._frames: list[list[np.ndarray]] = []

    def add(self, observation: Any) -> Any:
        frame = read_frame(self._leaves, observation)
        self._frames = [*self._frames[1:], frame] if self._frames else [frame] * self._count
        return assemble(self._space, map(np.array, zip(*self._frames, strict=True)))


class MultiAgentEnv:
    """One step is one call of the environment's `step`."""

    def __init__(
        self,
        env: Any,
        spaces: MultiAgentSpaces,
        options: EnvOptions,
        watch: Watcher | None = None,
        remake: Callable[[Any], Any] | None = None,
    ) -> None:
        self._remake = remake
        self.env, self.options, self._spaces, self._watch = env, options, spaces, watch
        self.agents = list(env.possible_agents)
        self._places = {agent: place for place, agent in enumerate(self.agents)}
        self._frame_spaces = frame_spaces(env, options)
        self._stacks: dict[int, _FrameStack] = {}
        # The agents that have moved, until they leave.
        self._moving: set[int] = set()
        self._generators = IsolatedGenerators()
        self._has_own_state = True
        self._latest_state: Any = None
        self.length, self._limit = 0, math.inf
        self._fixed_spaces = FixedSpaces(self._read_spaces)

    def _read_spaces(self) -> Iterator[tuple[str, Space]]:
        for agent in self.agents:
            yield "action", self.env.action_space(agent)
            yield "observation", self.env.observation_space(agent)

    def renew(self) -> None:
        assert self._remake is not None
        self.env, self._generators = self._remake(self.env), IsolatedGenerators()

    def reset(self, seed: int, cutoff: float = math.inf) -> MultiAgentStep:
        """At the time limit, or after `cutoff` steps if that is sooner, everyone is truncated."""
        self._generators.reseed(seed)
        self.length, self._stacks, self._moving = 0, {}, set()
        self._limit = min(self.options.max_episode_steps or math.inf, cutoff)
        turn = self._generators.call(self._reset, seed)
        self._fixed_spaces.check()
        if turn.is_over:
            raise PPOError("there is no agent in env.agents after the reset")
        return self._shown(turn)

    def step(self, actions: Mapping[int, Any]) -> MultiAgentStep:
        """`actions` has one for each agent that is due."""
        self.length += 1
        play = self._take_turn if self._spaces.takes_turns else self._move_at_once
        turn = self._generators.call(play, actions)
        self._fixed_spaces.after_step()
        if turn.is_over:
            self._fixed_spaces.check()
        self._moving = self._moving.union(actions).difference(turn.gone)
        # In a game of turns, only the end shows who is missing.
        if turn.is_over or not self._spaces.takes_turns:
            for place in self._moving.difference(turn.due):
                raise PPOError(
                    f"{self.agents[place]} has left env.agents, but is neither terminated nor "
                    "truncated"
                )
        return self._shown(turn)

    def _shown(self, turn: MultiAgentStep) -> MultiAgentStep:
        if self._watch:
            self._watch(turn, self.length > 0)
        if self.options.frame_stack > 1:
            for observations_by_agent in (turn.due, turn.gone):
                observations_by_agent.update(
                    {
                        place: self._stacked(place, one)
                        for place, one in observations_by_agent.items()
                    }
                )
            for place in turn.gone:
                self._stacks.pop(place, None)
        return turn

    def _stacked(self, place: int, observed: AgentObservation) -> AgentObservation:
        # One who has left may be shown nothing.
        if observed.observation is None:
            return observed
        if place not in self._stacks:
            self._stacks[place] = _FrameStack(self._frame_spaces[place], self.options.frame_stack)
        try:
            return AgentObservation(
                self._stacks[place].add(observed.observation), observed.info, observed.terminated
            )
        except PPOError as error:
            raise PPOError(f"for {self.agents[place]}, {error}") from None

    def _reset(self, seed: int) -> MultiAgentStep:
        outcome = self.env.reset(seed=seed)
        if self._spaces.takes_turns:
            return self._next_turn({}, has_moved=True)
        observations, infos = unpack_reset(outcome)
        return self._after_all_moved(observations, {}, {}, {}, infos)

    def _move_at_once(self, actions: Mapping[int, Any]) -> MultiAgentStep:
        named = {self.agents[place]: action for place, action in actions.items()}
        outcome = self.env.step(named)
        outcome = outcome if isinstance(outcome, tuple | list) else [outcome]
        if len(outcome) != 5 or not all(isinstance(part, Mapping) for part in outcome):
            raise PPOError(
                "step must return five dicts by agent: observations, rewards, terminations, "
                f"truncations and infos. It returned {[type(part).__name__ for part in outcome]}"
            )
        return self._after_all_moved(*outcome)

    def _after_all_moved(
        self,
        observations: Mapping[Any, Any],
        rewards: Mapping[Any, Any],
        terminations: Mapping[Any, Any],
        truncations: Mapping[Any, Any],
        infos: Mapping[Any, Any],
    ) -> MultiAgentStep:
        due: dict[int, AgentObservation] = {}
        gone: dict[int, AgentObservation] = {}
        leaving = {a for flags in (terminations, truncations) for a, flag in flags.items() if flag}
        for place in sorted(map(self._place_of, leaving.union(self.env.agents))):
            agent = self.agents[place]
            terminated = bool(terminations.get(agent))
            if agent not in observations and not terminated:
                raise PPOError(f"there is no observation for {agent}")
            stays = agent not in leaving and self.length < self._limit
            observed = AgentObservation(observations.get(agent), infos.get(agent, {}), terminated)
            (due if stays else gone)[place] = observed
        # After a termination, nothing is bootstrapped, and the environment may have no state.
        is_needed = due or not all(observed.terminated for observed in gone.values())
        state = self._state(observations) if is_needed else None
        return MultiAgentStep(self._read(rewards), due, gone, not due, state)

    def _take_turn(self, actions: Mapping[int, Any]) -> MultiAgentStep:
        # PettingZoo takes a step without an action for each agent that leaves.
        self.env.step(next(iter(actions.values()), None))
        return self._next_turn(self._read(self.env.rewards), has_moved=bool(actions))

    def _next_turn(self, rewards: dict[int, float], has_moved: bool) -> MultiAgentStep:
        env = self.env
        if not env.agents:
            return MultiAgentStep(rewards, {}, {}, True, None)
        agent, terminations = env.agent_selection, env.terminations
        leaves = terminations[agent] or env.truncations[agent]
        # Those who leave together share the state from before the first of them was removed.
        if self._spaces.state is not None and (has_moved or not leaves):
            has_ended = all(terminations[other] for other in env.agents)
            self._latest_state = None if has_ended else copy.deepcopy(self._state(None))
        state = self._latest_state
        if self.length >= self._limit:
            # `observe` may write each observation over the last.
            last = {
                self._place_of(a): AgentObservation(
                    copy.deepcopy(env.observe(a)), env.infos[a], terminations[a]
                )
                for a in env.agents
            }
            return MultiAgentStep(rewards, {}, dict(sorted(last.items())), True, state)
        observed = AgentObservation(env.observe(agent), env.infos[agent], bool(terminations[agent]))
        shown = {self._place_of(agent): observed}
        if leaves:
            return MultiAgentStep(rewards, {}, shown, False, state)
        return MultiAgentStep(rewards, shown, {}, False, state)

    def _place_of(self, agent: Any) -> int:
        if agent not in self._places:
            raise PPOError(f"{agent!r} takes part, but is not in possible_agents")
        return self._places[agent]

    def _read(self, rewards: Mapping[Any, Any]) -> dict[int, float]:
        found = {}
        for agent, reward in rewards.items():
            number = float(reward) if isinstance(reward, int | float) else read_reward(reward)
            if not abs(number) <= _LARGEST:
                raise PPOError(f"the reward of {agent} is {number}")
            found[self._place_of(agent)] = number
        return found

    def _state(self, observations: Mapping[Any, Any] | None) -> Any:
        """The environment's own, or else every agent's observation, with zeros for the absent."""
        if self._spaces.state is None:
            return None
        if self._has_own_state and (state := own_state(self.env)) is not None:
            return state
        self._has_own_state, parts = False, []
        present = self.env.agents if observations is None else observations
        for agent, space in zip(self.agents, self._frame_spaces, strict=True):
            if agent not in present:
                parts.append(np.zeros(flatdim(space)))
                continue
            seen = self.env.observe(agent) if observations is None else observations[agent]
            parts.append(np.array(flatten(space, seen), np.float32))
        return np.concatenate(parts)

    def _layers(self) -> Iterator[Any]:
        """Its wrappers from the outside in, and then the environment itself."""
        layer = self.env
        while is_multi_agent(layer):
            yield layer
            layer = vars(layer).get("env", vars(layer).get("aec_env"))

    def _owner_of(self, name: str) -> Any:
        # Some of PettingZoo's wrappers pass on what is read, and none what is assigned.
        for layer in self._layers():
            if name in vars(layer) or hasattr(type(layer), name):
                return layer
        raise no_attribute(name)

    def call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        value = getattr(self._owner_of(name), name)
        return value(*args, **kwargs) if callable(value) else value

    def assign(self, name: str, value: Any) -> None:
        setattr(self._owner_of(name), name, value)

    def attributes(self) -> dict[str, Any]:
        return plain_attributes(self._layers())

    def close(self) -> None:
        self.env.close()
