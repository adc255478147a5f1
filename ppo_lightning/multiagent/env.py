"""Wraps PettingZoo's parallel and turn-based (AEC) environments in one interface."""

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
    """One agent's observation and info. `terminated` matters only when the agent leaves."""

    observation: Any
    info: Mapping[str, Any]
    terminated: bool = False


class MultiAgentStep(NamedTuple):
    """The result of a reset or a step, with agents keyed by their indices in `possible_agents`.

    Attributes:
        rewards: The reward that the step gave each agent.
        to_act: The observations of the agents that act next.
        departed: The last observations of the agents that were just terminated or truncated.
        is_over: Whether the episode has ended for all agents.
        state: The global state for a central critic, or None.
    """

    rewards: dict[int, float]
    to_act: dict[int, AgentObservation]
    departed: dict[int, AgentObservation]
    is_over: bool
    state: Any


class _FrameStack:
    """A stack of one agent's latest observations, oldest first, padded with its first one."""

    def __init__(self, space: Space, count: int) -> None:
        self._space, self._leaves, self._count = space, leaves_of(space, "observation"), count
        self._frames: list[list[np.ndarray]] = []

    def add(self, observation: Any) -> Any:
        """Push an observation, and return the stacked frames."""
        frame = read_frame(self._leaves, observation)
        self._frames = [*self._frames[1:], frame] if self._frames else [frame] * self._count
        return assemble(self._space, map(np.array, zip(*self._frames, strict=True)))


class MultiAgentEnv:
    """Wraps one PettingZoo environment, parallel or AEC, so that both kinds step alike.

    It also applies the time limit and frame stacking, checks what the environment returns, and
    isolates its use of the global random number generators. One step is one call of the
    environment's `step`, so in an AEC environment it is one agent's turn.
    """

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
        self._indices = {agent: index for index, agent in enumerate(self.agents)}
        self._frame_spaces = frame_spaces(env, options)
        self._stacks: dict[int, _FrameStack] = {}
        # The agents that have acted and not yet left.
        self._active_agents: set[int] = set()
        self._generators = IsolatedGenerators()
        self._has_own_state = True
        self._latest_state: Any = None
        self.length, self._limit = 0, math.inf
        self._fixed_spaces = FixedSpaces(self._read_spaces)

    def _read_spaces(self) -> Iterator[tuple[str, Space]]:
        """Yield each agent's current action and observation spaces, to check that none changes."""
        for agent in self.agents:
            yield "action", self.env.action_space(agent)
            yield "observation", self.env.observation_space(agent)

    def renew(self) -> None:
        """Replace the environment with a new one, after a failure."""
        assert self._remake is not None
        self.env, self._generators = self._remake(self.env), IsolatedGenerators()

    def reset(self, seed: int, cutoff: float = math.inf) -> MultiAgentStep:
        """Start an episode, and return the first observations.

        All agents are truncated at the time limit, or after `cutoff` steps if that is sooner.
        """
        self._generators.reseed(seed)
        self.length, self._stacks, self._active_agents = 0, {}, set()
        self._limit = min(self.options.max_episode_steps or math.inf, cutoff)
        step = self._generators.call(self._reset, seed)
        self._fixed_spaces.check()
        if step.is_over:
            raise PPOError("there is no agent in env.agents after the reset")
        return self._postprocess(step)

    def step(self, actions: Mapping[int, Any]) -> MultiAgentStep:
        """Step the environment with an action for each agent in the last step's `to_act`."""
        self.length += 1
        step_env = self._step_aec if self._spaces.takes_turns else self._step_parallel
        step = self._generators.call(step_env, actions)
        self._fixed_spaces.after_step()
        if step.is_over:
            self._fixed_spaces.check()
        self._active_agents = self._active_agents.union(actions).difference(step.departed)
        # When agents take turns, only the episode's end shows who is missing.
        if step.is_over or not self._spaces.takes_turns:
            for index in self._active_agents.difference(step.to_act):
                raise PPOError(
                    f"{self.agents[index]} has left env.agents, but is neither terminated nor "
                    "truncated"
                )
        return self._postprocess(step)

    def _postprocess(self, step: MultiAgentStep) -> MultiAgentStep:
        """Pass a step's result to the optional `_watch` callback, and then apply frame stacking."""
        if self._watch:
            self._watch(step, self.length > 0)
        if self.options.frame_stack > 1:
            for observations_by_agent in (step.to_act, step.departed):
                observations_by_agent.update(
                    {
                        index: self._stacked(index, one)
                        for index, one in observations_by_agent.items()
                    }
                )
            for index in step.departed:
                self._stacks.pop(index, None)
        return step

    def _stacked(self, index: int, observed: AgentObservation) -> AgentObservation:
        """Add an observation to its agent's frame stack, and return it with the stacked frames."""
        # An agent that has left may have no observation.
        if observed.observation is None:
            return observed
        if index not in self._stacks:
            self._stacks[index] = _FrameStack(self._frame_spaces[index], self.options.frame_stack)
        try:
            return AgentObservation(
                self._stacks[index].add(observed.observation), observed.info, observed.terminated
            )
        except PPOError as error:
            raise PPOError(f"for {self.agents[index]}, {error}") from None

    def _reset(self, seed: int) -> MultiAgentStep:
        """Reset the PettingZoo environment, and convert its result to a `MultiAgentStep`."""
        outcome = self.env.reset(seed=seed)
        if self._spaces.takes_turns:
            return self._aec_result({}, has_acted=True)
        observations, infos = unpack_reset(outcome)
        return self._parallel_result(observations, {}, {}, {}, infos)

    def _step_parallel(self, actions: Mapping[int, Any]) -> MultiAgentStep:
        """Step a `ParallelEnv` with the actions of all its live agents."""
        named = {self.agents[index]: action for index, action in actions.items()}
        outcome = self.env.step(named)
        outcome = outcome if isinstance(outcome, tuple | list) else [outcome]
        if len(outcome) != 5 or not all(isinstance(part, Mapping) for part in outcome):
            raise PPOError(
                "step must return five dicts by agent: observations, rewards, terminations, "
                f"truncations and infos. It returned {[type(part).__name__ for part in outcome]}"
            )
        return self._parallel_result(*outcome)

    def _parallel_result(
        self,
        observations: Mapping[Any, Any],
        rewards: Mapping[Any, Any],
        terminations: Mapping[Any, Any],
        truncations: Mapping[Any, Any],
        infos: Mapping[Any, Any],
    ) -> MultiAgentStep:
        """Convert a `ParallelEnv`'s five dicts to a `MultiAgentStep`, applying the time limit."""
        to_act: dict[int, AgentObservation] = {}
        departed: dict[int, AgentObservation] = {}
        leaving = {a for flags in (terminations, truncations) for a, flag in flags.items() if flag}
        for index in sorted(map(self._index_of, leaving.union(self.env.agents))):
            agent = self.agents[index]
            terminated = bool(terminations.get(agent))
            if agent not in observations and not terminated:
                raise PPOError(f"there is no observation for {agent}")
            stays = agent not in leaving and self.length < self._limit
            observed = AgentObservation(observations.get(agent), infos.get(agent, {}), terminated)
            (to_act if stays else departed)[index] = observed
        # After a termination, nothing is bootstrapped, and the environment may have no state.
        is_needed = to_act or not all(observed.terminated for observed in departed.values())
        state = self._state(observations) if is_needed else None
        return MultiAgentStep(self._read_rewards(rewards), to_act, departed, not to_act, state)

    def _step_aec(self, actions: Mapping[int, Any]) -> MultiAgentStep:
        """Step an `AECEnv` with the selected agent's action, or None if that agent has left."""
        # PettingZoo takes a step without an action for each agent that leaves.
        self.env.step(next(iter(actions.values()), None))
        return self._aec_result(self._read_rewards(self.env.rewards), has_acted=bool(actions))

    def _aec_result(self, rewards: dict[int, float], has_acted: bool) -> MultiAgentStep:
        """Return the step for an `AECEnv`'s selected agent, or for all at the time limit."""
        env = self.env
        if not env.agents:
            return MultiAgentStep(rewards, {}, {}, True, None)
        agent, terminations = env.agent_selection, env.terminations
        leaves = terminations[agent] or env.truncations[agent]
        # Agents that leave together share the state from before the first of them was removed.
        if self._spaces.state is not None and (has_acted or not leaves):
            has_ended = all(terminations[other] for other in env.agents)
            self._latest_state = None if has_ended else copy.deepcopy(self._state(None))
        state = self._latest_state
        if self.length >= self._limit:
            # `observe` may write each observation over the last.
            last = {
                self._index_of(a): AgentObservation(
                    copy.deepcopy(env.observe(a)), env.infos[a], terminations[a]
                )
                for a in env.agents
            }
            return MultiAgentStep(rewards, {}, dict(sorted(last.items())), True, state)
        observed = AgentObservation(env.observe(agent), env.infos[agent], bool(terminations[agent]))
        selected = {self._index_of(agent): observed}
        if leaves:
            return MultiAgentStep(rewards, {}, selected, False, state)
        return MultiAgentStep(rewards, selected, {}, False, state)

    def _index_of(self, agent: Any) -> int:
        """Return an agent's index in `possible_agents`, or raise if it is not listed."""
        if agent not in self._indices:
            raise PPOError(f"{agent!r} takes part, but is not in possible_agents")
        return self._indices[agent]

    def _read_rewards(self, rewards: Mapping[Any, Any]) -> dict[int, float]:
        """Return the rewards as floats by agent index, and refuse any not finite in float32."""
        found = {}
        for agent, reward in rewards.items():
            number = float(reward) if isinstance(reward, int | float) else read_reward(reward)
            if not abs(number) <= _LARGEST:
                raise PPOError(f"the reward of {agent} is {number}")
            found[self._index_of(agent)] = number
        return found

    def _state(self, observations: Mapping[Any, Any] | None) -> Any:
        """Return the global state for a central critic, or None if there is no such critic.

        It is the environment's own `state()`, or else all agents' flattened observations, with
        zeros for those that are absent.
        """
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
        """Yield the wrappers from the outside in, and then the environment itself."""
        layer = self.env
        while is_multi_agent(layer):
            yield layer
            layer = vars(layer).get("env", vars(layer).get("aec_env"))

    def _owner_of(self, name: str) -> Any:
        """Return the outermost wrapper or environment that itself defines an attribute."""
        # Some of PettingZoo's wrappers forward attribute reads, but none forwards assignments.
        for layer in self._layers():
            if name in vars(layer) or hasattr(type(layer), name):
                return layer
        raise no_attribute(name)

    def call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Return an attribute of the environment, or its result if it is a method."""
        value = getattr(self._owner_of(name), name)
        return value(*args, **kwargs) if callable(value) else value

    def assign(self, name: str, value: Any) -> None:
        """Set an existing attribute, on the wrapper or environment that defines it."""
        setattr(self._owner_of(name), name, value)

    def attributes(self) -> dict[str, Any]:
        """Return the small attributes of the environment and its wrappers that can be stored."""
        return plain_attributes(self._layers())

    def close(self) -> None:
        self.env.close()
