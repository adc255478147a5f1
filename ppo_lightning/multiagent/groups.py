"""Assigns agents to groups that share a policy, and builds each policy's spaces."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from gymnasium.spaces import Dict, Discrete

from ppo_lightning.envs.spaces.layout import AGENT, OWN, STATE, SpaceLayout
from ppo_lightning.envs.spaces.leaves import EnvSpaces, MultiAgentSpaces, leaves_of
from ppo_lightning.errors import PPOError
from ppo_lightning.settings.options import SetOptions, Settings

_NAMING_KEYS = (
    "network.actor_keys",
    "network.critic_only_keys",
    "normalize.observations",
    "sets.ordered",
)


class AgentSlot(NamedTuple):
    """The index of an agent's group, and the agent's index (`place`) within that group."""

    group: int
    place: int


class AgentGroups:
    """Divides an environment's agents into groups, each of which shares one policy.

    A group's policy observes a Dict of the agent's `own` observation, its index in the group as
    `agent`, and for a central critic the `state`.

    Attributes:
        agents: The agents' names as strings, in the order of `possible_agents`.
        groups: The agents in each group, by the group's name.
        slots: Each agent's group and its index there, in the order of `agents`.
        layouts: The layout of each group's policy.
        given_players: The entries of `agents.fixed`, by agent index.
    """

    def __init__(self, spaces: MultiAgentSpaces, settings: Settings) -> None:
        self.spaces, self.agents = spaces, list(spaces.agents)
        given = settings.agents.groups
        self.groups = (
            _checked_groups(given, spaces.agents) if given else _group_by_spaces(spaces.agents)
        )
        slots = {
            agent: AgentSlot(group, place)
            for group, members in enumerate(self.groups.values())
            for place, agent in enumerate(members)
        }
        self.slots = [slots[agent] for agent in self.agents]
        self._slot_of = slots
        self.layouts = [self._layout(members, settings) for members in self.groups.values()]
        for setting in _NAMING_KEYS:
            keys = attrgetter(setting)(settings) or ()
            self._require_observed(setting, () if isinstance(keys, bool) else keys)
        if settings.agents.opponents == "pool" and len(self.agents) < 2:
            raise PPOError("agents.opponents is pool, but the environment has only one agent.")
        self.given_players = self._players_by_agent(settings)
        # Loaders by agent index, so that a checkpoint can predict without loading these players.
        self.fixed: dict[int, Callable[[], Any]] = {}

    def require_known_sets(self, sets: SetOptions) -> None:
        """Raise if a setting for set observations (`sets`) names a key that no agent observes.

        Only new runs are checked, because stored runs may name such keys.
        """
        choose_from = sets.choose_from or {}
        self._require_observed("sets.tables", sets.tables)
        self._require_observed(
            "sets.choose_from",
            [choose_from] if isinstance(choose_from, str) else choose_from.values(),
        )

    def _require_observed(self, setting: str, keys: Iterable[str]) -> None:
        """Raise if a setting names an observation key that no agent has."""
        for key in keys:
            if not any(_has_key(own, key) for own in self.spaces.agents.values()):
                raise PPOError(f"{setting} names {key!r}, which no agent observes.")

    def _players_by_agent(self, settings: Settings) -> dict[int, Any]:
        """Check the `agents.fixed` setting, and return what controls each such agent, by its index.

        These agents do not learn. An agent's own entry overrides its group's.
        """
        given, players = settings.agents.fixed, dict[int, Any]()
        for name in sorted(given, key=self.agents.__contains__):
            if not (members := [name] if name in self.agents else self.groups.get(name)):
                raise PPOError(
                    f"agents.fixed names {name!r}, but the agents are {_listed(self.agents)}, and "
                    f"the groups are {_listed(list(self.groups))}."
                )
            players |= {self.agents.index(agent): given[name] for agent in members}
        if len(players) == len(self.agents):
            raise PPOError("agents.fixed names every agent, which leaves none to the policy.")
        if players and settings.agents.opponents == "pool" and len(self.agents) < len(players) + 2:
            raise PPOError("agents.opponents is pool, but agents.fixed leaves only one agent.")
        return players

    def _layout(self, members: Sequence[str], settings: Settings) -> SpaceLayout:
        """Return the layout of the observations and actions of one group's policy."""
        own = self.spaces.agents[members[0]]
        parts = [(OWN, own.observation), (AGENT, Discrete(len(members)))]
        keys = [f"{OWN}.{key}" for key in settings.network.critic_only_keys if _has_key(own, key)]
        if self.spaces.state is not None:
            parts.append((STATE, self.spaces.state))
            keys.append(STATE)
        movers = 1 if self.spaces.takes_turns else len(members)
        return SpaceLayout(EnvSpaces(Dict(parts), own.action), settings, keys, (OWN,), movers)

    @property
    def sides(self) -> list[list[int]]:
        """The agent indices of each side that competes in self-play, without fixed players.

        Each group is a side if there are several. Otherwise each agent is.
        """
        groups: dict[int, list[int]] = {group: [] for group in range(len(self.groups))}
        for agent, slot in enumerate(self.slots):
            groups[slot.group] += [agent] * (agent not in self.given_players)
        sides = [side for side in groups.values() if side]
        return sides if len(sides) > 1 else [[agent] for agent in sides[0]]

    def role_of(self, agent: Any) -> AgentSlot:
        """Return the index of a named agent's policy-sharing group, and its index in that group.

        An `agent` of None means the environment's only agent.
        """
        if agent is None and len(self.agents) > 1:
            raise PPOError(
                f"Say which agent is meant, with agent= or --agent: {_listed(self.agents)}."
            )
        if (name := self.agents[0] if agent is None else str(agent)) not in self._slot_of:
            raise PPOError(f"There is no agent {agent!r}. The agents are {_listed(self.agents)}.")
        return self._slot_of[name]


def _listed(agents: Sequence[str]) -> str:
    """Return up to 12 names as text for a message, with a count of the rest."""
    return ", ".join(agents[:12]) + f" and {len(agents) - 12} more" * (len(agents) > 12)


def _has_key(spaces: EnvSpaces, key: str) -> bool:
    """Return whether the observation space has an entry at `key`, or nested under it."""
    return any(leaf.is_under(key) for leaf in leaves_of(spaces.observation, "observation"))


def _group_by_spaces(agents: Mapping[str, EnvSpaces]) -> dict[str, list[str]]:
    """Return the default groups, in which agents with equal spaces share a policy.

    A group is named after its first agent, without the trailing number if the names stay distinct.
    """
    groups: list[list[str]] = []
    for agent, spaces in agents.items():
        if (same := next((one for one in groups if agents[one[0]] == spaces), None)) is None:
            groups.append(same := [])
        same.append(agent)
    stems = [re.sub(r"[_\W]*\d+$", "", members[0]) or members[0] for members in groups]
    are_apart = len(set(stems)) == len(stems)
    return {stem if are_apart else one[0]: one for stem, one in zip(stems, groups, strict=True)}


def _checked_groups(
    groups: Mapping[str, Sequence[str]], agents: Mapping[str, EnvSpaces]
) -> dict[str, list[str]]:
    """Return `agents.groups`, if it lists each agent once and a group's spaces are all equal."""
    seen: set[str] = set()
    for name, members in groups.items():
        for agent in members:
            if agent not in agents:
                raise PPOError(
                    f"agents.groups names {agent!r}, but the agents are {_listed(list(agents))}."
                )
            if agent in seen:
                raise PPOError(f"agents.groups names {agent!r} twice.")
            seen.add(agent)
            pairs = zip(("observation", "action"), agents[members[0]], agents[agent], strict=True)
            for kind, first, other in pairs:
                if first != other:
                    raise PPOError(
                        f"agents.groups puts {members[0]} and {agent} in {name!r}, but their "
                        f"{kind} spaces differ: {first} and {other}. Give each a group of its own."
                    )
    if missing := [agent for agent in agents if agent not in seen]:
        raise PPOError(f"agents.groups leaves out {_listed(missing)}. Put every agent in a group.")
    return {name: list(members) for name, members in groups.items()}
