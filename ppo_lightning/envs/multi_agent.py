"""Defines the interface through which the core uses multi-agent environments."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from ppo_lightning.envs.spaces.layout import SpaceLayout
from ppo_lightning.envs.spaces.leaves import MultiAgentSpaces
from ppo_lightning.settings.options import SetOptions, Settings


class MultiAgentSetup(Protocol):
    """Describes the agents of a PettingZoo environment, and supplies all that differs for them.

    A run with a single agent has None in its place. The core's own types are left as `Any` here,
    because they are defined in the layers above.

    Attributes:
        spaces: The spaces of each agent, and of the state.
        agents: The agents' names, in the order of `possible_agents`.
        groups: The agents that share each policy, by the group's name.
        layouts: The layout of each group's policy.
        fixed: The loader of each player of `agents.fixed`, by the agent's index.
        collector: The subclass of `Collector` that steps such environments.
    """

    spaces: MultiAgentSpaces
    agents: list[str]
    groups: dict[str, list[str]]
    layouts: list[SpaceLayout]
    fixed: dict[int, Callable[[], Any]]
    collector: Any

    def role_of(self, agent: Any) -> tuple[int, int]:
        """Return the index of an agent's group, and the agent's index within that group."""

    def require_known_sets(self, sets: SetOptions) -> None:
        """Raise if the settings name a set of elements that no agent observes."""

    def load_fixed_players(self, settings: Settings, loads_now: bool) -> None:
        """Fill `fixed` with a loader for each agent that is not trained.

        A player's checkpoint is read at once with `loads_now`, or else when it first has to act.
        """

    def opponent_digests(self) -> dict[str, str | None]:
        """Return the hash of each fixed player's checkpoint, by its path."""

    def require_opponent_digests(self, digests: Mapping[str, str | None]) -> None:
        """Raise if a fixed player's checkpoint has changed since `opponent_digests` hashed it."""

    def make_local_runner(self, recipe: Any, made: Iterable[tuple[Any, Any]], watch: Any) -> Any:
        """Return an `EnvRunner` that steps multi-agent environments in this process.

        `made` pairs each environment with the function that recreates it after a failure.
        """

    def make_subprocess_runner(self, recipe: Any, env_identities: Sequence[Any], first: Any) -> Any:
        """Return an `EnvRunner` that makes and steps multi-agent environments in subprocesses."""

    def end_rollout(self, state: Any) -> None:
        """Find out from the run's recent episodes whether the agents are rivals."""

    def are_rivals(self, state: Any) -> bool:
        """Return whether one agent's gain is another's loss, so that mean returns say nothing."""

    def score_against_others(
        self, envs: Any, policies: Any, ours: Any, state: Any, n_episodes: int, *how: Any
    ) -> tuple[float, float | None]:
        """Return the mean return against a random player, and against any earlier policies."""
